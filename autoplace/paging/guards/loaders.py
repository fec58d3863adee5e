"""Loaders of weights: which files they read, and a `device_map="auto"` that would offload."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from autoplace.hardware.devices import accelerator_type, current_index
from autoplace.paging.guards.patches import Patches, guarded
from autoplace.paging.ledger import Ledger
from autoplace.text.console import say

Original = Callable[..., Any]

_CHOOSER = "infer_auto_device_map"
_CHOOSING = ("accelerate.big_modeling", "transformers.integrations.accelerate", "transformers.modeling_utils")
_CHOOSING += ("diffusers.models.model_loading_utils",)  # type: ignore[assignment]


def install(patches: Patches) -> None:
    patches.guard(torch.UntypedStorage, "from_file", _map)
    patches.when_imported("safetensors", functools.partial(_guard_safe_open, patches))
    for name in _CHOOSING:
        patches.when_imported(name, lambda module: patches.guard(module, _CHOOSER, _choose_map))


def _map(ledger: Ledger, original: Original, *args: Any, **kwargs: Any) -> Any:
    storage = original(*args, **kwargs)
    if not (args[1] if len(args) > 1 else kwargs.get("shared")):  # or a write to the storage would change the file
        ledger.resting.files.note_mapping(storage, os.fspath(args[0] if args else kwargs["filename"]))
    return storage


def _guard_safe_open(patches: Patches, safetensors: ModuleType) -> None:
    """It is a class that cannot be changed or subclassed, and that libraries import by name."""
    real = safetensors.safe_open
    opener = guarded(real, _open)

    class StandsIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return opener(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    stand_in = StandsIn(real.__name__, (), {"__doc__": real.__doc__, "__module__": "safetensors"})
    for module in list(sys.modules.values()):
        is_a_user = type(module) is ModuleType and vars(module).get("safe_open") is real
        if is_a_user and not module.__name__.startswith("safetensors._"):
            patches.replace(module, "safe_open", stand_in)


def _open(ledger: Ledger, original: Original, *args: Any, **kwargs: Any) -> Any:
    file = original(*args, **kwargs)
    ledger.resting.files.note_reading(args[0] if args else kwargs["filename"])
    return file


def _choose_map(ledger: Ledger, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Weights that accelerate offloads get no gradients. On one card they are paged, and other cards still help."""
    device_map, kind = original(model, *args, **kwargs), accelerator_type()
    if ledger.ended_by or kind is None or not {"cpu", "disk"} & set(device_map.values()):
        return device_map
    allowed = args[0] if args else kwargs.get("max_memory")
    cards = [key for key, nbytes in (allowed or {current_index(kind): 1}).items() if isinstance(key, int) and nbytes]
    if not cards:
        return device_map
    index = current_index(kind) if current_index(kind) in cards else cards[0]
    say(
        f"{type(model).__name__} is loaded onto {kind}:{index} and paged, where its device_map would have offloaded it."
    )
    return {"": index}
