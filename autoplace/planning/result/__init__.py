"""A finished plan: its data, its file, its views, and checking it against a model."""
