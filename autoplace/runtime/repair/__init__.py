"""Operator repair: bringing tensors together where they meet outside a submodule call."""
