"""The methods of a tensor that reach its memory while no mode is watching."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor

from autoplace._torch import dispatch_stack, storage_api
from autoplace.paging import access
from autoplace.paging.guards import pointers
from autoplace.paging.guards.patches import Patches, guarded
from autoplace.paging.ledger import Ledger
from autoplace.paging.mode import MODE

Original = Callable[..., Any]

_NUMBERS = ("__float__", "__int__", "__index__", "__complex__", "__bool__")  # `torch.tensor([x[0]])` calls them
_CUDA_ARRAY = "__cuda_array_interface__"


def install(patches: Patches) -> None:
    for name in ("data_ptr", "const_data_ptr"):
        patches.guard(Tensor, name, _address)
    for name in _NUMBERS:
        patches.guard(Tensor, name, _read)
    patches.guard(Tensor, "__repr__", _print)
    patches.guard(Tensor, "__new__", _construct)
    for owner, name in (*storage_api.EXPORTERS, (torch, "to_dlpack"), (torch.utils.dlpack, "to_dlpack")):
        patches.guard(owner, name, _export)
    patches.replace(Tensor, _CUDA_ARRAY, property(guarded(vars(Tensor)[_CUDA_ARRAY].fget, _export_to_cuda)))


def _construct(ledger: Ledger, original: Original, kind: type, *args: Any, **kwargs: Any) -> Any:
    """`MyTensor(data)`. A mode would give the new tensor a Python object of the wrong class first."""
    with dispatch_stack.without(MODE) if kind is not Tensor else contextlib.nullcontext():
        return original(kind, *args, **kwargs)


def _address(ledger: Ledger, original: Original, tensor: Tensor) -> Any:
    if not storage_api.is_plain_on_device(tensor):
        return original(tensor)
    start = pointers.address(ledger, storage_api.storage_of(tensor))
    return start + tensor.storage_offset() * tensor.element_size() if start and tensor.numel() else original(tensor)


def _read(ledger: Ledger, original: Original, tensor: Tensor) -> Any:
    if not ledger.is_busy or not storage_api.is_plain_on_device(tensor):
        return original(tensor)
    key = storage_api.key_of(tensor)
    # In this order, since a young one may become a page.
    if ledger.lender is None and not ledger.is_young(key) and key not in ledger.pages:
        return original(tensor)
    with access.reading(ledger, tensor):
        return original(tensor)


def _print(ledger: Ledger, original: Original, tensor: Tensor, **options: Any) -> Any:
    """torch turns modes off to print, and then computes a little on the device."""
    if not ledger.is_busy or not storage_api.is_initialised(tensor):
        return original(tensor, **options)
    with access.reading(ledger, tensor), dispatch_stack.without(MODE):
        return access.allocate(ledger, tensor.device, 0, lambda: original(tensor, **options))


def _export(ledger: Ledger, original: Original, *args: Any, **kwargs: Any) -> Any:
    """Another library gets a pointer for as long as it likes, so the storage stays for good."""
    tensor = args[0] if args else kwargs.get("data")
    if isinstance(tensor, Tensor) and storage_api.is_plain_on_device(tensor):
        with access.writing(ledger, tensor):
            ledger.keep(storage_api.storage_of(tensor))
    return original(*args, **kwargs)


def _export_to_cuda(ledger: Ledger, original: Original, tensor: Tensor) -> Any:
    return _export(ledger, original, tensor) if tensor.is_cuda else original(tensor)
