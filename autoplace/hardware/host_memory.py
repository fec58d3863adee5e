"""The host's memory, within the limit of the container if there is one.

psutil is slow to import, so it is loaded here at first use.
"""

import contextlib
import ctypes
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CONTROL_GROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For both versions of Linux's control groups: the folder, the limit, the usage, and the prefix of the statistics.
_VERSIONS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class _Group(NamedTuple):
    limit: int
    free: int


def total_bytes() -> int:
    import psutil

    return min([int(psutil.virtual_memory().total), *(group.limit for group in _groups())])


def free_bytes() -> int:
    import psutil

    return min([int(psutil.virtual_memory().available), *(group.free for group in _groups())])


def _groups() -> list[_Group]:
    """The limits on this process's control group and on those above it. Cached files count as free."""
    try:
        own = {Path(line.split(":", 2)[2].strip("/")) for line in MEMBERSHIP.read_text("utf-8").splitlines()}
    except OSError:
        return []
    found, paths = [], own.union(*(path.parents for path in own))
    for folder, limit_file, usage_file, prefix in _VERSIONS:
        for path in paths:
            group = CONTROL_GROUPS / folder / path
            with contextlib.suppress(OSError, ValueError):  # no such group, or its limit is "max"
                limit, usage = (int((group / name).read_text("utf-8")) for name in (limit_file, usage_file))
                counts = dict(line.split() for line in (group / "memory.stat").read_text("utf-8").splitlines())
                cached = sum(int(counts.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                found.append(_Group(limit, max(limit - usage + cached, 0)))
    return found


def mapped_files() -> list[range]:
    """The addresses at which this process has mapped files. Empty where the system does not say."""
    return [span for span, _ in _mappings()]


def whole_mappings() -> dict[range, str]:
    """The path of each file that is mapped and cannot be changed through its mapping, by its addresses.

    The system may list one mapping in several parts.
    """
    joined: list[tuple[range, str]] = []
    for span, path in _mappings():
        follows = joined and joined[-1][1] == path and joined[-1][0].stop == span.start
        if follows and len(joined[-1][0]) < _size_of(path):
            span = range(joined.pop()[0].start, span.stop)
        joined.append((span, path))
    return dict(joined)


def _size_of(path: str) -> int:
    try:
        return Path(path).stat().st_size
    except OSError:
        return 0


def _mappings() -> list[tuple[range, str]]:
    import psutil

    found = []
    listed: list[Any]
    try:
        listed = getattr(psutil.Process(), "memory_maps", lambda grouped: [])(grouped=False)
    except (psutil.Error, OSError):
        listed = []
    for mapping in listed:
        is_written_through = mapping.perms.startswith("rw") and mapping.perms.endswith("s")
        if not mapping.path.startswith("[") and not is_written_through:
            first, _, end = mapping.addr.partition("-")  # Windows gives the start alone, and the size as `rss`
            found.append((range(int(first, 16), int(end, 16) if end else int(first, 16) + mapping.rss), mapping.path))
    return found


def open_files() -> list[str]:
    import psutil

    try:
        return [file.path for file in psutil.Process().open_files()]
    except (psutil.Error, OSError):
        return []


def release_mapped_files() -> None:
    """Windows counts the parts of mapped files that were read as used, until they leave the process's working set."""
    if sys.platform == "win32":
        ctypes.windll.kernel32.K32EmptyWorkingSet(ctypes.c_void_p(-1))  # the handle of this process


def bytes_at(address: int, count: int) -> NDArray[np.uint8]:
    """A view of memory that the caller keeps alive. `Tensor.numpy()` would mark its storage as not resizable."""
    memory: Any = (ctypes.c_uint8 * count).from_address(address)
    return np.frombuffer(memory, np.uint8)
