"""What accelerate, transformers and diffusers leave on a model, and what they look for on it."""
