"""Streaming and paging draw on one budget of pinned memory."""

import gc

import pytest
import torch

import autoplace
from autoplace.transfer import pinned
from tests.paging.support import KIB, exactly, page_everything_out, paging, values
from tests.streaming.support import Stack

RAM = 1024 * KIB


@pytest.fixture(autouse=True)
def small_host(monkeypatch):
    """With nothing pinned yet."""
    gc.collect()
    monkeypatch.setattr(pinned, "total_bytes", lambda: RAM)
    for kind in ("slabs", "buffers"):
        monkeypatch.setattr(pinned._budget, kind, 0)


def test_streaming_and_paging_together_keep_to_the_share():
    paging()
    model = autoplace.attach(Stack(8), 0, stream=True)
    by_streaming = pinned._budget.slabs
    tensors = [values(start=index) for index in range(40)]
    page_everything_out()
    model(torch.ones(2, 4, device=0))
    exactly([tensor - 1 for tensor in tensors], [torch.arange(4096.0) + index - 1 for index in range(40)])
    assert 0.2 * RAM < by_streaming < pinned._budget.slabs <= 0.4 * RAM
    assert pinned._budget.slabs < pinned.pinned_bytes() <= 0.45 * RAM


def test_memory_that_is_freed_returns_to_the_budget_and_to_the_system(monkeypatch):
    emptied = []
    monkeypatch.setattr(pinned, "empty_host_cache", lambda: emptied.append(True))
    view = pinned.slab(256 * KIB)[:8]
    emptied.clear()
    assert pinned.slab(256 * KIB) is None
    del view
    assert pinned.slab(256 * KIB) is not None and emptied


def test_the_processes_of_a_node_share_the_budget(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert pinned.slab(256 * KIB) is None and pinned.slab(128 * KIB) is not None
