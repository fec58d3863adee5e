"""A storage that is out tells its true size, has an address of its own, and gives its bytes to whoever asks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from autoplace._torch import operator_api, storage_api
from autoplace.hardware.devices import is_accelerator
from autoplace.paging import access
from autoplace.paging.copier import row_of
from autoplace.paging.guards import pointers
from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger
from autoplace.paging.page import OUT

Original = Callable[..., Any]


def install(patches: Patches) -> None:
    for name in ("nbytes", "size", "__len__"):
        patches.guard(UntypedStorage, name, _size)
    patches.guard(UntypedStorage, "data_ptr", _address)
    patches.guard(UntypedStorage, "copy_", _copy)
    patches.guard(UntypedStorage, "__new__", _allocate)
    for names, guard in ((storage_api.READERS, _read), (storage_api.WRITERS, _write), (storage_api.TAKE_OVER, _take)):
        for name in names:
            patches.guard(UntypedStorage, name, guard)


def _is_for_us(ledger: Ledger, storage: Any) -> bool:
    """False for the host's storages, and for paging's own calls. Only the thread with the lock can be moving a page."""
    if not isinstance(storage, UntypedStorage) or not is_accelerator(storage.device):
        return False
    with ledger.lock:
        return not ledger.is_moving()


def _size(ledger: Ledger, original: Original, storage: UntypedStorage) -> Any:
    key = storage_api.key_of_storage(storage)
    if (twin := ledger.twins.away(key)) is not None and _is_for_us(ledger, storage):
        return twin.nbytes
    if not ledger.is_young(key) and key not in ledger.pages:
        return original(storage)
    with ledger.lock:
        page = ledger.pages.get(key)
        is_out = page is not None and page.state is OUT and not ledger.is_moving()
        return page.nbytes if page is not None and is_out else original(storage)


def _address(ledger: Ledger, original: Original, storage: UntypedStorage) -> Any:
    return pointers.address(ledger, storage) if _is_for_us(ledger, storage) else original(storage)


def _read(ledger: Ledger, original: Original, storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    if not _is_for_us(ledger, storage):
        return original(storage, *args, **kwargs)
    with access.reading(ledger, storage):
        result = original(storage, *args, **kwargs)
        if isinstance(result, UntypedStorage):  # a slice points into it
            with access.writing(ledger, storage):
                ledger.keep(storage)
        return result


def _write(ledger: Ledger, original: Original, storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    if not _is_for_us(ledger, storage):
        return original(storage, *args, **kwargs)
    with access.writing(ledger, storage):
        return original(storage, *args, **kwargs)


def _take(ledger: Ledger, original: Original, storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    """Someone else manages this storage from now on, as FSDP does when it resizes one."""
    if not _is_for_us(ledger, storage):
        return original(storage, *args, **kwargs)
    storages = [storage, *(each for each in args if isinstance(each, UntypedStorage))]
    with access.writing(ledger, *storages):
        for each in storages:
            ledger.keep(each)
        is_resize = len(args) == 1 and type(args[0]) is int
        nbytes = max(args[0] - storage_api.size_of(storage), 0) if is_resize else 0
        result = access.allocate(ledger, storage.device, nbytes, lambda: original(storage, *args, **kwargs))
        with ledger.lock:
            for each in storages:
                if (page := ledger.pages.get(storage_api.key_of_storage(each))) is not None:
                    ledger.follow_size(page)
        return result


def _copy(ledger: Ledger, original: Original, target: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    source = storage_api.untyped(args[0] if args else kwargs.get("src"))
    if not _is_for_us(ledger, target) and not _is_for_us(ledger, source):
        return original(target, *args, **kwargs)
    twin = ledger.twins.away(storage_api.key_of_storage(source)) if target.device.type == "cpu" else None
    far = None if twin is None else next(iter(twin.far.values()), None)
    if far is not None:  # a saver's copy need not go through the home card
        source = storage_api.storage_of(far)
    if target.device.type == "cpu" and _copy_from_host(ledger, target, source):
        return target
    with access.reading(ledger, source), access.writing(ledger, target):
        if far is None:
            return original(target, *args, **kwargs)
        with operator_api.unobserved():
            return original(target, source)  # it blocks, since the script cannot wait for that card's copy


def _copy_from_host(ledger: Ledger, target: UntypedStorage, source: UntypedStorage) -> bool:
    """A saver's copy of a page that is out need not go through the device. False if the page is not out."""
    with ledger.lock:
        page = ledger.pages.get(storage_api.key_of_storage(source))
        if page is None or page.state is not OUT or page.copy is None or page.nbytes != storage_api.size_of(target):
            return False
        with operator_api.unobserved():
            row_of(target).copy_(ledger.cards[page.index].copier.bytes_on_host(page.copy))
        return True


def _allocate(ledger: Ledger, original: Original, kind: type, *args: Any, **kwargs: Any) -> Any:
    """`torch.load` and `copy.deepcopy` allocate this way, where the mode cannot see it."""
    device = kwargs.get("device")
    if device is None or len(args) != 1 or type(args[0]) is not int or not is_accelerator(torch.device(device)):
        return original(kind, *args, **kwargs)
    storage = access.allocate(ledger, torch.device(device), args[0], lambda: original(kind, *args, **kwargs))
    ledger.count_new(storage)
    return storage
