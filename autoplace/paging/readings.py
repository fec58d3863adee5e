"""What paging tells those who watch it."""

from typing import NamedTuple

import torch


class Reading(NamedTuple):
    """One device at one moment. Times and traffic count up from the start of paging."""

    device: torch.device
    limit: int  # what the process may fill
    budget: int  # the part of that which paging aims to stay within
    in_pages: int  # the bytes of its pages, wherever they are
    young: int  # the bytes of new tensors that may become pages
    unpaged: int  # the bytes of all else on it
    uploaded: int = 0
    downloaded: int = 0
    evictions: int = 0
    position: int = 0  # how many operators it has recorded
    repeats_every: int = 0  # so many operators; 0 if the program is not known to repeat
    latest_use_of_evicted: int = -1  # a position
    seconds: float = 0.0  # on the schedule's clock, which is an estimate, and the waits for files
    flops: int = 0  # of its products, convolutions and attention
    read: int = 0  # the bytes of its uploads that came from files
    scripts_own: int = 0  # the bytes that the script itself has sent to it from the host


class Listener:
    """Paging calls these under its lock, but for `on_error`."""

    wants_operators = False

    def on_first_eviction(self, reading: Reading) -> None:
        """A device has run out of room."""

    def on_borrowing(self) -> None:
        """Another card has begun to help."""

    def on_operator(self, reading: Reading) -> None:
        """An operator has been recorded. It is called only while `wants_operators` is set."""

    def on_error(self, error: BaseException) -> None:
        """An operator has raised this, and the script is about to get it."""
