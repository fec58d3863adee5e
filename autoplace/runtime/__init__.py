"""Everything that runs with the model: hooks, moving inputs, operator repair, recomputation and tracing."""
