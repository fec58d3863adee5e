"""What autoplace knows about one hooked module."""

import inspect
import weakref
from typing import Any, NamedTuple

from torch import nn

from autoplace import stored
from autoplace.runtime.modules.scan import ModuleScan
from autoplace.runtime.modules.trust import Trust
from autoplace.runtime.options import Options
from autoplace.streaming import Block

ATTRIBUTE = "_autoplace"

_roots = weakref.WeakValueDictionary[int, nn.Module]()  # by id, since a module that is being loaded may not hash yet


class Root(NamedTuple):
    """What `detach` puts back on the module that was given to `attach`."""

    dispatch_hooks: dict[nn.Module, dict[str, Any]]
    hf_device_map: object


class ModuleState:
    """Refers to its module weakly, so that a replaced child frees its weights at once."""

    __slots__ = ("_parameter_names", "module", "options", "path", "root", "scan", "scanned", "trust")

    def __init__(self, module: nn.Module, options: Options, path: str, root: Root | None = None) -> None:
        self.module: weakref.ref[Any] = weakref.ref(module)
        self.options, self.path, self.root = options, path, root
        self.scanned, self.scan = False, ModuleScan()
        self.trust = Trust(self.scan, options)
        self._parameter_names: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}
        if root is not None:
            _roots[id(module)] = module

    def adopt(self, scan: ModuleScan, options: Options, path: str) -> None:
        self.scanned, self.scan, self.options, self.path, self.trust = True, scan, options, path, Trust(scan, options)

    def __reduce__(self) -> tuple[Any, ...]:
        is_root, scan = self.root is not None, self.scan
        return stored.as_call("state", self.module(), self.options, self.path, is_root, scan.skip_keys, scan.block)

    @property
    def label(self) -> str:
        return self.path or type(self.module()).__name__

    @property
    def runs_own_code(self) -> bool:
        """Whether its calls may run anything but the libraries' layers, which keep no argument and hide no write."""
        return (self.scan.holds_user_code or not self.trust.is_library) and not self.scan.unwatchable

    def parameter_names(self, method: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        if method not in self._parameter_names:
            self._parameter_names[method] = parameter_names(getattr(self.module(), method))
        return self._parameter_names[method]


@stored.builds("state")
def restore_state(
    module: nn.Module, options: Options, path: str, is_root: bool, skip_keys: frozenset[str], block: Block | None
) -> ModuleState:
    """The state of a copied or loaded module, which its first call will scan."""
    state = ModuleState(module, options, path, Root({}, None) if is_root else None)
    state.scan = ModuleScan(skip_keys, block=block)
    return state


def parameter_names(function: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names that a function takes by position, and all its names in order."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    positional = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return positional, tuple(p.name for p in parameters)


def state_of(module: object) -> ModuleState | None:
    return getattr(module, "__dict__", {}).get(ATTRIBUTE)


def attached_models() -> list[nn.Module]:
    """The modules that were given to `attach` and are still attached, with their copies and those that were loaded."""
    return [module for module in list(_roots.values()) if (state := state_of(module)) and state.root]
