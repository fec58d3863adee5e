"""The parts of flux2_lora.py."""
