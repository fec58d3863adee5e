"""The allocator's segments, on torch's own CUDA allocator."""

import gc
import random
import weakref

import pytest
import torch

import autoplace
from autoplace._torch import storage_api
from autoplace.paging import room, segments
from autoplace.paging.mode import MODE
from tests.paging.support import SPEEDS, is_out, paged_out

MIB = 1 << 20


def test_the_rows_are_the_shortest_and_never_cross_a_stuck_block():
    blocks = [(4, "a"), (2, None), (4, "b"), (1, segments._STUCK), (5, None), (3, "c"), (9, "d")]
    assert list(segments._rows(blocks, 6)) == [["a"], ["b"], ["c"], ["d"]]
    assert list(segments._rows(blocks, 10)) == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize("seed", range(5))
def test_the_gaps_are_what_the_occupants_leave_of_each_stretch(seed):
    draw, stretches = random.Random(seed), segments.Stretches(torch.device("cpu"))
    stretches._stretches = [(64, 160), (160, 200), (256, 400)]
    slots = [address for start, end in stretches._stretches for address in range(start, end, 8)]
    taken = draw.sample(slots, draw.randrange(len(slots)))
    storages = [storage_api.shell_at(address, torch.device("cpu"), 8) for address in [*taken, 8, 512]]
    want = []
    for start, end in stretches._stretches:
        row = "".join("x" if address in taken else "." for address in range(start, end, 8))
        want += [8 * len(gap) for gap in row.split("x")]
    assert stretches.gaps([*map(weakref.ref, storages), lambda: None]) == want


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only CUDA's allocator shows its segments")
@pytest.mark.parametrize("help_", ["ahead", "after a failure", None])
def test_a_piece_is_found_among_holes(help_, monkeypatch):
    """Without help the allocator fails, and pages leave blindly until it succeeds."""
    if help_ != "ahead":
        monkeypatch.setattr(room, "is_worth_a_look", lambda *_: False)
    if help_ is None:
        monkeypatch.setattr(room, "clear_a_piece", lambda *_: False)
    gc.collect()
    torch.cuda.empty_cache()
    with autoplace.enable({0: 400 * MIB + torch.cuda.memory_reserved(0)}, SPEEDS):
        card = MODE.ledger.card(torch.device("cuda:0"))
        MODE.ledger.wake()
        card.gather_free_memory()
        kept = [torch.empty(12 * MIB, dtype=torch.uint8, device=0) for _ in range(30)]
        kept = sorted(kept, key=storage_address)[::2]
        for tensor in random.Random(0).sample(kept, len(kept)):
            tensor[:1].zero_()
        before = torch.cuda.memory_stats(0)["num_alloc_retries"]
        torch.empty(80 * MIB, dtype=torch.uint8, device=0)
        flushes = torch.cuda.memory_stats(0)["num_alloc_retries"] - before
        assert (flushes == 0) == (help_ == "ahead")
        assert (sum(map(is_out, kept)) <= 3) == (help_ is not None)
        del kept, tensor


def storage_address(tensor):
    return storage_api.address_of(storage_api.storage_of(tensor))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only CUDA's allocator shows its segments")
def test_a_weight_returns_into_the_memory_of_the_stream_that_loaded_it():
    with autoplace.enable(speeds=SPEEDS):
        weight = torch.nn.Parameter(torch.empty(2 * MIB, device=0), requires_grad=False)
        MODE.ledger.wake()
        weight[:1].sum()
        paged_out(weight)
        with torch.cuda.stream(torch.cuda.Stream(0)):
            weight[:1].sum()
        address = storage_address(weight)
        (own,) = [x for x in torch.cuda.memory_snapshot() if 0 <= address - x["address"] < x["total_size"]]
        assert own["stream"] == torch.cuda.current_stream(0).cuda_stream
