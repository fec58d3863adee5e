"""A line now and then about work that takes long. Unlike a bar, it suits a log and the script's own bars."""

import time

from autoplace.text.console import say
from autoplace.text.sizes import format_size

_FIRST_LINE, _BETWEEN_LINES = 3.0, 10.0  # seconds


class Progress:
    def __init__(self, what: str, total: int) -> None:
        """`what` ends the sentence, as in "of the model have moved"."""
        self.total, self.done = total, 0
        self._what = what
        self._next_line = time.monotonic() + _FIRST_LINE

    def advance(self, nbytes: int) -> None:
        self.done += nbytes
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _BETWEEN_LINES
            say(f"{format_size(self.done)} of the {format_size(max(self.total, self.done))} {self._what}.")
