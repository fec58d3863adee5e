"""The card on which a block runs, and the block that each thread is in."""

from __future__ import annotations

import dataclasses
import threading


@dataclasses.dataclass(slots=True)
class Seat:
    index: int  # of the card
    is_fixed: bool = False  # at home, since the block has something that cannot travel
    has_recomputed: bool = False


class _Current(threading.local):
    seat: Seat | None = None
    # The card of the block that was last recomputed, since its backward comes next, and the number of that pass.
    recomputed: tuple[int, int] = (-1, -1)


current = _Current()
