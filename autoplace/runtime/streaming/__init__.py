"""Frozen weights that wait on the host, and visit their device block by block."""
