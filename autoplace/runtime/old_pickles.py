"""Keeps whole models loadable that the first two releases saved. Their pickles name our files as they were then.

A name that has gone gets a stand-in here. The others still exist, and `tests/runtime/fixtures` holds them in place.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from torch import nn

from autoplace.runtime.calls import hooks
from autoplace.runtime.modules.scan import ModuleScan
from autoplace.runtime.modules.state import ModuleState, Root
from autoplace.runtime.options import Options
from autoplace.runtime.overrides.entries import Entry
from autoplace.runtime.overrides.kept_map import KeepsMap
from autoplace.runtime.overrides.method import without_override
from autoplace.streaming import Block, BlockOrder


class _Site(ModuleState):
    """The first release's `ModuleState`."""

    __slots__ = ()

    def __init__(self, module: nn.Module, options: Options, path: str, is_root: bool) -> None:
        super().__init__(module, options, path, Root({}, None) if is_root else None)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self.scan = ModuleScan(state[1]["skip_keys"])


class _Nothing:
    """Loads as None. pickle wants a class where it stored a named tuple."""

    def __new__(cls, *fields: object) -> Any:
        return None


def _graph_module(rebuild: Any, parts: Any, methods: dict[str, Any], options: Options, path: str, root: object) -> Any:
    kinds = {name: kind.__name__ for name, kind in methods.items()}
    return hooks.restore_graph_module(rebuild, parts, kinds, options, path, root is not None)


_STAND_INS: dict[str, dict[str, object]] = {
    "autoplace.runtime.hooks": {
        "move_inputs": hooks.move_inputs,
        "call_module": hooks.call_module,
        "call_compiled": hooks.call_compiled,
        "replicate": hooks.replicate,
    },
    "autoplace.runtime.site": {"Site": _Site},
    "autoplace.runtime.methods": {"Entry": Entry},
    "autoplace.runtime.kept_map": {"KeepsMap": KeepsMap},
    "autoplace.runtime.data_parallel": {"ExplainsRefusal": without_override},
    "autoplace.runtime.calls.hooks": {"_rebuild_graph_module": _graph_module},
    "autoplace.runtime.streaming.block": {"Block": Block},
    "autoplace.runtime.streaming.schedule": {"Schedule": BlockOrder},
    "autoplace.auto.model": {"PlansFirst": without_override, "FollowsMoves": without_override},
    "autoplace.auto.adapters": {"StaysBeside": without_override},
    "autoplace.auto.placement": {"Settings": _Nothing},
}


def provide_names() -> None:
    """Make each old name importable. Whatever really has that name keeps it."""
    for path, names in _STAND_INS.items():
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):  # the file is there, and lacks something itself
                raise
            module = sys.modules[path] = ModuleType(path)
        for name, stand_in in names.items():
            vars(module).setdefault(name, stand_in)
