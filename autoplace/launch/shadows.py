"""A script's own `html.py`, say, must be neither hidden by our import of that name nor taken for what we import."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder

_ours: set[str] = set()  # modules of the standard library that only autoplace has imported


@contextlib.contextmanager
def past_the_scripts_files() -> Iterator[None]:
    """For our imports. Python puts the script's folder first on the path."""
    is_the_scripts = (
        bool(sys.path) and not sys.flags.safe_path and not os.path.exists(os.path.join(sys.path[0], "os.py"))
    )
    folders = [sys.path.pop(0)] if is_the_scripts else []
    sys.path.extend(folders)
    theirs = {name: sys.modules.pop(name) for name in _found_in(folders, sys.modules) if _is_in(folders, name)}
    before = set(sys.modules)
    try:
        yield
    finally:
        for folder in folders:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
            sys.path.insert(0, folder)
        _ours.update(name for name in sys.modules.keys() - before if name.partition(".")[0] in sys.stdlib_module_names)
        give_way(folders)
        sys.modules.update(theirs)


def note_launchers_imports() -> None:
    """Python lists modules as their imports end, and `site` is the last that a script would find there."""
    names = list(sys.modules)
    later = names[names.index("site") + 1 :] if "site" in names else []
    _ours.update(name for name in later if name.partition(".")[0] in sys.stdlib_module_names)


def give_way(folders: list[str]) -> None:
    """Forget those of our imports whose names these folders have too. Our modules keep what they have imported."""
    for name in _found_in(folders, _ours):
        for each in [each for each in _ours if each.partition(".")[0] == name]:
            _ours.discard(each)
            sys.modules.pop(each, None)


def _found_in(folders: list[str], names: Iterable[str]) -> list[str]:
    """Those that are names in the standard library, and of a module in one of the folders."""
    return [name for name in list(names) if name in sys.stdlib_module_names and _origin(folders, name) is not None]


def _is_in(folders: list[str], name: str) -> bool:
    return getattr(sys.modules[name], "__file__", None) == _origin(folders, name)


def _origin(folders: list[str], name: str) -> str | None:
    spec = PathFinder.find_spec(name, [folder or os.getcwd() for folder in folders])
    return None if spec is None else spec.origin
