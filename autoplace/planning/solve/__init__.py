"""Choosing the cuts, or saying why none fits."""
