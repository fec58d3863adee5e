"""The `autoplace` command."""

import sys
from collections.abc import Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # `run` has a parser of its own, and must not import the libraries that a script may configure first.
    if words[:1] == ["run"]:
        from autoplace.launch import run

        return run.main(words[1:])
    from autoplace.cli import command

    return command.main(words)
