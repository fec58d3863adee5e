"""Traces, warnings and notes on errors."""
