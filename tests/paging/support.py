"""Small devices, and ways to see and to force where a page is."""

import contextlib
import gc

import pytest
import torch
from torch.utils import _pytree as pytree

import autoplace
from autoplace._torch import storage_api
from autoplace.paging import room
from autoplace.paging.lending.lender import Lender
from autoplace.paging.lending.seats import Seat, current
from autoplace.paging.mode import MODE, run_paged
from autoplace.paging.page import OUT
from autoplace.testing import simulate

KIB = 1024
SPEEDS = {"link": 1e9, "flops": 1e10}
SLOW = {"link": 1e9, "flops": 1e6}  # a toy block takes so long that cards take turns


def small_devices(nbytes, count=1, **options):
    """Each has `nbytes` free."""
    gc.collect()
    used = [torch.accelerator.memory_allocated(index) for index in range(min(count, torch.accelerator.device_count()))]
    return simulate(count, [int(nbytes) + each for each in used + [0] * (count - len(used))], **options)


def paging(nbytes=256 * KIB, **options):
    """One small device, with paging on."""
    simulation = small_devices(nbytes)
    autoplace.enable(speeds=SPEEDS, **options)
    return simulation


def values(count=4096, start=0):
    """16 KiB on the device, by default."""
    return torch.arange(start, start + count, dtype=torch.float32).to(0)


def page_of(tensor):
    return MODE.ledger.pages.get(storage_api.key_of(tensor))


def is_out(tensor):
    page = page_of(tensor)
    return page is not None and page.state is OUT


def page_everything_out():
    """Evict all that paging itself would be allowed to."""
    ledger = MODE.ledger
    with ledger.lock:
        ledger.wake()
        ledger.find_pages()
        ledger.settle()
        for card in ledger.cards.values():
            room.force(card, 1 << 60, ledger.holds.keys())


def paged_out(tensor):
    page_everything_out()
    assert is_out(tensor)
    return tensor


def on_host(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def exactly(got, want):
    torch.testing.assert_close(on_host(got), on_host(want), rtol=0, atol=0, equal_nan=True)


def seeded(script):
    torch.manual_seed(0)
    return on_host(script())


def assert_cured(script, share, devices=1, compare=exactly, **options):
    """Both halves: on devices with a share of its peak it runs out of memory alone, and paged it gives the same."""
    simulation = small_devices(1 << 32)
    before = torch.accelerator.memory_allocated(0)
    want = seeded(script)
    nbytes = share * (simulation.peak_bytes[simulation.devices[0]] - before)
    small_devices(nbytes, devices)
    with pytest.raises(torch.OutOfMemoryError):
        seeded(script)
    simulation = small_devices(nbytes, devices)
    session = autoplace.enable(speeds=SPEEDS, **options)
    compare(seeded(script), want)
    return simulation, session


def borrow(*indices):
    """Make device 0 the home of a lender, with no model."""
    ledger = MODE.ledger
    cards = {
        index: ledger.card(torch.device(torch.accelerator.current_accelerator().type, index)) for index in (0, *indices)
    }
    ledger.wake()
    if ledger.lender is None:
        ledger.lender = Lender(ledger, cards[0], run_paged)
    for index in indices:
        ledger.lender.borrow(cards[index])


@contextlib.contextmanager
def seated_on(index):
    """As inside a block that has been dealt to this device."""
    current.seat = Seat(index)
    try:
        yield current.seat
    finally:
        current.seat = None


def send_away(*tensors, index=1):
    ledger = MODE.ledger
    with ledger.twins.lock:
        for tensor in tensors:
            if storage_api.is_plain_on_device(tensor):
                ledger.lender._carrier.send(storage_api.storage_of(tensor), index, is_written=True)


def card_of(tensor):
    return MODE.ledger.twins.with_bytes(tensor).get_device()
