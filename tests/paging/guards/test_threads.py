"""Threads, forks, and what rules paging out."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import autoplace
from autoplace._torch import operator_api
from autoplace.paging.mode import MODE
from tests.paging.guards.test_storages import WANT
from tests.paging.support import (
    assert_cured,
    exactly,
    is_out,
    page_everything_out,
    paged_out,
    paging,
    small_devices,
    values,
)

pytestmark = pytest.mark.usefixtures("no_mirror")


@pytest.mark.parametrize("is_early", [True, False], ids=["started before", "started after"])
def test_another_thread_reads_a_page(is_early):
    with ThreadPoolExecutor(1) as pool:
        if is_early:
            pool.submit(int).result()
        paging()
        exactly(pool.submit(torch.add, paged_out(values()), 1).result(), WANT + 1)


def test_threads_share_a_full_device():
    def script():
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(16))).requires_grad_(False).to(0)
        # BLAS rounds differently on a new thread, until torch has told it how many cores to use.
        with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(lambda rows: model(torch.ones(rows, 64, device=0)).cpu(), range(1, 13)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        assert_cured(script, 0.2)
    finally:
        sys.setswitchinterval(interval)


def test_what_a_search_finds_stays_while_another_threads_kernel_may_be_filling_it():
    paging()
    ledger = MODE.ledger
    ledger.wake()
    with operator_api.unobserved():
        inside_a_kernel = values()
    ledger.holds.running[-1] = (), {}, None
    page_everything_out()
    assert not is_out(inside_a_kernel)
    ledger.holds.running[-1] = None
    exactly(paged_out(inside_a_kernel), WANT)


@torch.library.custom_op("autoplace_tests::ask_a_thread", mutates_args=())
def ask_a_thread(x: torch.Tensor) -> torch.Tensor:
    with ThreadPoolExecutor(1) as pool:
        return x + pool.submit(lambda: values().sum().item()).result(timeout=10)


def test_an_operator_may_wait_for_another_threads_operator():
    paging()
    paged_out(tensor := values())
    exactly(ask_a_thread(torch.zeros(())), WANT.sum())
    assert is_out(tensor)


def test_a_thread_that_outlives_paging_goes_on():
    paging()
    tensor, go, results = paged_out(values()), threading.Event(), []
    thread = threading.Thread(target=lambda: go.wait(10) and results.append(tensor + 1))
    thread.start()
    autoplace.disable()
    go.set()
    thread.join()
    exactly(results, [WANT + 1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_drops_paging():
    class Asks(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return MODE.ledger is None and torch._C._len_torch_dispatch_stack() == 0

    paging()
    tensor = paged_out(values())
    assert list(torch.utils.data.DataLoader(Asks(), None, num_workers=1, multiprocessing_context="fork")) == [True]
    exactly(tensor, WANT)


@pytest.fixture
def data_parallel(monkeypatch):
    """Simulated devices have no NCCL, so only its place in the call is real."""
    monkeypatch.setattr(nn.DataParallel, "forward", lambda self, x: self.module(x))
    small_devices(256 << 10, 2)
    return nn.DataParallel(nn.Identity(), [0, 1])


def test_data_parallel_ends_paging_if_everything_fits(data_parallel):
    autoplace.enable()
    tensor = paged_out(values())
    data_parallel(tensor)
    assert not is_out(tensor)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        [values() for _ in range(32)]
    assert "DataParallel cannot run beside paging" in caught.value.__notes__[0]


def test_data_parallel_is_refused_while_pages_do_not_fit(data_parallel):
    autoplace.enable()
    tensors = [values() for _ in range(32)]
    with pytest.raises(autoplace.DoesNotFitError, match="DataParallel needs every tensor on its device"):
        data_parallel(tensors[0])
    exactly(tensors, [WANT] * 32)


def test_a_cuda_graph_ends_paging(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda graph: is_out(tensor), raising=False)
    small_devices(256 << 10)
    autoplace.enable()
    tensor = paged_out(values())
    assert torch.cuda.CUDAGraph.capture_begin(None) is False
    autoplace.disable()
