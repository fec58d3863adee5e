"""`attach(model, "auto")`: placement that is decided at a model's first call. It stands above runtime and planning."""
