"""Run and train any PyTorch model on any mix of devices, without editing it."""

import importlib
import itertools
import os
import sys
from typing import TYPE_CHECKING, Any

from autoplace import _torch
from autoplace.launch import shadows

if TYPE_CHECKING:
    from autoplace._api import *  # noqa: F403

_is_loaded = False


def _load() -> None:
    """Import torch and the public names, and start paging if the environment asks for that."""
    global _is_loaded
    if _is_loaded:
        return
    _is_loaded = True
    try:
        _torch.require_version(importlib.import_module("torch").__version__)
        with shadows.past_the_scripts_files():
            api = importlib.import_module("autoplace._api")
    except BaseException:
        _is_loaded = False
        raise
    globals().update({name: getattr(api, name) for name in (*api.__all__, *api.FOR_IPYTHON, "__all__")})
    api.start_if_asked()


def __getattr__(name: str) -> Any:
    if not _is_loaded and (name == "__all__" or not name.startswith("_")):
        _load()
        return getattr(sys.modules[__name__], name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _is_the_launcher() -> bool:
    """`autoplace run` leaves the import of torch to the script, which may set torch's variables first."""
    names = [os.path.basename(word).removesuffix(".exe") for word in sys.orig_argv]
    return "torch" not in sys.modules and ("autoplace", "run") in itertools.pairwise(names)


if not _is_the_launcher():
    _load()
