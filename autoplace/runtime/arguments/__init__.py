"""Moving nested arguments and results, and remembering the copies."""
