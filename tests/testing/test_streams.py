"""Each race beside its cure, and the modelled clock."""

import pytest
import torch


def reads_an_upload(cured):
    side, target = torch.sim.Stream(0), torch.empty(8, device=0)
    side.wait_stream(torch.sim.current_stream(0))
    with side:
        target.copy_(torch.ones(8).pin_memory(), non_blocking=True)
    if cured:
        side.record_event().wait()
    target.sum()


def fills_fresh_memory(cured):
    torch.ones(8, device=0).sum()
    side, target = torch.sim.Stream(0), torch.empty(8, device=0)
    if cured:
        side.wait_stream(torch.sim.current_stream(0))
    with torch.sim.stream(side):
        target.fill_(1)


def refills_a_source(cured):
    source = torch.ones(8).pin_memory()
    source.to(0, non_blocking=True)
    if cured:
        torch.sim.current_stream(0).synchronize()
    source.zero_()
    torch.accelerator.synchronize(0)  # too late


@pytest.mark.parametrize("program", [reads_an_upload, fills_fresh_memory, refills_a_source])
@pytest.mark.parametrize("cured", [False, True])
def test_a_missing_wait_is_a_race(sim, program, cured):
    with sim.timeline() as line:
        program(cured)
    assert bool(line.races) != cured


@pytest.mark.parametrize("cured", [False, True])
def test_freeing_memory_from_before_the_block_while_another_stream_reads_it(sim, cured):
    tensor, side = torch.ones(8, device=0), torch.sim.Stream(0)
    with sim.timeline() as line:
        with side:
            tensor.sum()
        if cured:
            tensor.record_stream(side)
        del tensor
        torch.zeros(8, device=0)
    assert [__file__ in race for race in line.races] == [True] * (not cured)


def test_a_download_has_no_values_until_the_host_has_waited(sim):
    with sim.timeline():
        host = torch.ones(2, device=0).to("cpu", non_blocking=True)
        event = torch.sim.current_stream(0).record_event()
        assert host.isnan().all() and not event.query()
        assert host.to(0, non_blocking=True).sum().item() == 2
        assert host.tolist() == [1, 1] and event.query()


@pytest.mark.parametrize(("pinned", "overlapped", "seconds"), [(True, True, 2), (True, False, 3), (False, True, 4)])
def test_the_clock_overlaps_only_a_pinned_copy_on_another_stream(sim, pinned, overlapped, seconds):
    matrix, host = torch.ones(10, 10, device=0), torch.ones(100).pin_memory() if pinned else torch.ones(100)
    start, end = torch.sim.Event(), torch.sim.Event()
    with sim.timeline(flops=1000, link=400) as line:
        start.record()
        with torch.sim.stream(torch.sim.Stream(0) if overlapped else None):
            host.to(0, non_blocking=True)
        matrix @ matrix
        end.record()
    assert (line.seconds, start.elapsed_time(end), line.host_waits) == (seconds, 1000 * seconds, not pinned)
    assert (line.busy, line.uploaded) == ({matrix.device: 2}, {matrix.device: 400})


def test_part_of_a_pinned_block_is_pinned(sim):
    block = torch.zeros(64, dtype=torch.uint8).pin_memory()
    assert torch.frombuffer(block.numpy(), dtype=torch.float32, offset=32).is_pinned()
    assert not block.clone().is_pinned()
