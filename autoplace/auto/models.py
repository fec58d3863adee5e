"""The `"auto"` models. Paging that was started for them ends when the last one is detached or gone."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from autoplace._torch import proofs
from autoplace.auto import limits, session
from autoplace.errors import DoesNotFitError
from autoplace.interop import hooks as library_hooks
from autoplace.paging import pager
from autoplace.runtime import adapters, weights
from autoplace.runtime import attach as runtime

_finalizers: dict[int, weakref.finalize[Any, Any]] = {}  # by the model's id


def arrive(components: Mapping[str, nn.Module]) -> None:
    """Turn paging on, and move the models to this process's first device."""
    proofs.MAPS.require()
    weights.check_loaded(components)
    models = list(components.values())
    for model in models:
        runtime.detach(model)
    home = limits.own_accelerators(session.start({}, {}, repair=False)._pager.limits)[0]
    try:
        for model in models:
            library_hooks.take_over_weights(model)
        weights.place([(model, _map_for(model, home)) for model in models])
    except BaseException:
        stop_if_unused()
        raise
    for model in models:
        if id(model) not in _finalizers:
            _finalizers[id(model)] = weakref.finalize(model, _on_gone, id(model), threading.get_ident())
            _finalizers[id(model)].atexit = False


def _map_for(model: nn.Module, home: torch.device) -> dict[str, torch.device]:
    """A network of adapters leaves each of them beside its layer."""
    if not adapters.place_network(model):
        return {"": home}
    kept = {path: each for path, each in model.named_modules() if adapters.is_kept(each)}
    return {"": home} | {path: weight.device for path, each in kept.items() for weight in each.parameters()}


def release(model: nn.Module) -> None:
    found = [_finalizers.pop(id(part)) for part in model.modules() if id(part) in _finalizers]
    for finalizer in found:
        finalizer.detach()
    if found:
        stop_if_unused()


def stop_if_unused() -> None:
    """While the tensors that are left do not fit, paging has to go on."""
    current = session.Session.current
    if current is not None and not current._is_asked_for and not _finalizers:
        with contextlib.suppress(DoesNotFitError):
            session.disable()


def _on_gone(key: int, thread: int) -> None:
    """Stop paging a little later. The model's weights are still alive here, and an operator may be running."""

    def after_collection(phase: str, info: object) -> None:
        if phase == "stop" and threading.get_ident() == thread and pager.may_stop_here():
            gc.callbacks.remove(after_collection)
            stop_if_unused()

    del _finalizers[key]
    if not _finalizers:
        gc.callbacks.append(after_collection)
