"""The `autoplace` command."""

from autoplace.cli.command import main

__all__ = ["main"]
