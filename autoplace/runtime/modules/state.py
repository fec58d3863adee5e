"""What autoplace knows about one hooked module."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import torch
from torch import nn

from autoplace.runtime.options import Options

ATTRIBUTE = "_autoplace"


class Site:
    """Refers to modules weakly, so that a replaced child frees its weights at once."""

    __slots__ = (
        *("module", "options", "path", "is_root", "forward_names", "dispatch_hooks"),
        *("earlier_hf_device_map", "surveyed", "home", "devices", "witness", "own_store", "own_key", "skip_keys"),
        *("holds_user_code", "unwatchable", "snapshot", "behaviour", "forward", "training", "is_library", "trusted"),
        *("needed_repair", "holds_reader_of_lengths", "_parameter_names"),
    )

    def __init__(self, module: nn.Module, options: Options, path: str, is_root: bool = False) -> None:
        self.module: weakref.ref[Any] = weakref.ref(module)
        self.options = options
        self.path = path
        self.is_root = is_root

        # Of a root only. The last two are what `detach` puts back.
        self.forward_names: tuple[str, ...] = ()
        self.dispatch_hooks: dict[nn.Module, dict[str, Any]] = {}
        self.earlier_hf_device_map: object = None

        # Set by a survey.
        self.surveyed = False
        self.home: torch.device | None = None
        self.devices: frozenset[torch.device] = frozenset()
        self.witness: tuple[weakref.ref[Any], int, str] | None = None
        self.own_store: dict[str, Any] | None = None  # where the witness is, if it is the module's own
        self.own_key = ""
        self.skip_keys: frozenset[str] = frozenset()
        self.holds_user_code = False
        self.holds_reader_of_lengths = False
        self.unwatchable = False
        self.snapshot: tuple[list[weakref.ref[Any]], object] | None = None

        # Learned from calls: see trust.py.
        self.behaviour: object = None
        self.forward: object = None
        self.training: object = None
        self.is_library = False
        self.trusted = False
        self.needed_repair = False

        self._parameter_names: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"skip_keys": self.skip_keys, "forward_names": self.forward_names}
        return Site, (self.module(), self.options, self.path, self.is_root), (None, state)

    @property
    def label(self) -> str:
        return self.path or type(self.module()).__name__

    def parameter_names(self, method: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names that a method takes by position, and all its names in order."""
        if method not in self._parameter_names:
            try:
                parameters = list(inspect.signature(getattr(self.module(), method)).parameters.values())
            except (TypeError, ValueError):
                parameters = []
            positional = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
            self._parameter_names[method] = positional, tuple(p.name for p in parameters)
        return self._parameter_names[method]


def site_of(module: object) -> Site | None:
    return getattr(module, "__dict__", {}).get(ATTRIBUTE)
