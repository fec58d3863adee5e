"""Walks the stack, and tells the user's frames from torch's and ours."""

import sys
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType

_PLUMBING = ("autoplace", "torch", "contextlib", "functools")


def is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING


def stack(up_to: CodeType | None = None) -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not up_to:
        yield frame
        frame = frame.f_back


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame that is not plumbing, and its `stacklevel` as seen from the caller."""
    frame, level = sys._getframe(1), 1
    while is_plumbing(frame) and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    return frame, level


def user_line() -> str:
    frame = user_frame()[0]
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=user_frame()[1])
