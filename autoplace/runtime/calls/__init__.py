"""What happens when a hooked module is called, eagerly or in a compiled graph."""
