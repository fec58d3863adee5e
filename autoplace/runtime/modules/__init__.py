"""What is known about each hooked module: where it runs, and whether its code needs watching."""
