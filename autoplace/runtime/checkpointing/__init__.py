"""Making a recomputation repeat its forward pass."""
