"""Keeps threads from drawing random numbers while a recomputation has rewound the generators, which they all share."""

import contextlib
import threading
from collections.abc import Iterator

from autoplace.diagnostics import frames

PATIENCE = 5.0  # seconds; the other thread may itself be waiting for this one

# Each device recomputes on its own thread, and torch rewinds the generator of every argument's device.
turn = threading.RLock()
_forward_threads: set[int] = set()
_left = threading.Event()


def begin_forward() -> None:
    acquired = turn.acquire(timeout=PATIENCE)
    _forward_threads.add(threading.get_ident())
    if acquired:
        turn.release()
    else:
        _warn()


def end_forward() -> None:
    _forward_threads.discard(threading.get_ident())
    _left.set()


def await_forwards() -> None:
    """With the turn held, so that no new one begins."""
    while _forward_threads - {threading.get_ident()}:
        _left.clear()
        if _forward_threads - {threading.get_ident()} and not _left.wait(PATIENCE):
            _warn()
            _forward_threads.clear()  # or each later block would wait as long


@contextlib.contextmanager
def given_up() -> Iterator[None]:
    """For a backward pass inside a call or a recomputation, which may wait for a thread that waits for its turn."""
    held, in_forward = 0, threading.get_ident() in _forward_threads
    with contextlib.suppress(RuntimeError):
        while True:
            turn.release()
            held += 1
    end_forward()
    try:
        yield
    finally:
        for _ in range(held):
            turn.acquire()
        if in_forward:
            begin_forward()


def _warn() -> None:
    frames.warn(
        "One thread runs a model while another recomputes a checkpoint. If either draws random numbers, as dropout "
        "does, the gradients may be wrong. Run them one after the other."
    )
