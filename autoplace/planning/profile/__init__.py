"""Running one step on fake tensors, to learn its order and its memory."""
