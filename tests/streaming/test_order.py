"""What is uploaded, what stays on the device, and the order of the streams."""

import gc
import sys

import pytest
import torch

import autoplace
from autoplace.runtime.overrides.streamed import blocks_of
from autoplace.transfer import pinned
from tests.rig import same
from tests.streaming.support import BLOCK_BYTES, Stack, check, host_names, no_races, step, twins

every_form = pytest.mark.parametrize("reentrant", [None, False, True])


@every_form
def test_two_blocks_are_on_the_device_and_none_after_the_step(sim, reentrant):
    gc.collect()
    (gpu, *_), model = sim.devices, autoplace.attach(Stack(reentrant=reentrant), 0, stream=True)
    step(model, gpu)
    before = sim.used_bytes[gpu]
    sim.reset()
    with autoplace.trace() as traced, sim.timeline() as line:
        model(torch.ones(1, 4, device=gpu)).sum().backward()
    assert 2 * BLOCK_BYTES < sim.peak_bytes[gpu] - before < 3 * BLOCK_BYTES
    assert (sim.used_bytes[gpu], line.host_waits, line.races) == (before, 2, [])
    # The last block of forward stays for backward.
    assert [(copy.kind, copy.count) for copy in traced] == [("upload", 2)] * 7 + [("upload", 1)]
    assert line.uploaded[gpu] == sum(copy.bytes for copy in traced) == 15 * BLOCK_BYTES


def test_a_graph_that_is_dropped_takes_its_block_with_it(sim):
    gc.collect()
    (gpu, *_), model = sim.devices, autoplace.attach(Stack(), 0, stream=True)
    before = sim.used_bytes[gpu]
    output = model(torch.ones(1, 4, device=gpu))
    assert sim.used_bytes[gpu] > before + BLOCK_BYTES
    del output
    assert sim.used_bytes[gpu] == before


def test_uploads_overlap_with_compute(sim):
    model, x = autoplace.attach(Stack(), 0, stream=True), torch.ones(1, 4, device=0)
    with sim.timeline(flops=BLOCK_BYTES, link=BLOCK_BYTES) as line, torch.no_grad():
        model(x)
    assert line.busy[x.device] > 3.9 and 8 < line.seconds < 8.6


def test_a_write_through_data_between_calls_is_seen(rig):
    gpu = rig.devices[0]
    models = twins(Stack(2), gpu)
    outputs = [model(torch.ones(4, device=gpu)) for model in models]  # their graphs keep a block each
    torch.accelerator.synchronize(gpu.index)
    for model in models:
        for block in model.blocks:
            block.up.weight.data.mul_(2)
    same(*(model(torch.ones(4, device=gpu)) for model in models))
    same(*outputs)


def test_loading_waits_for_the_last_calls_uploads(rig):
    gpu, other = rig.devices[0], Stack().state_dict()
    (streamed, resident), x = twins(Stack(), gpu), torch.ones(4, device=gpu)
    frozen = {name: value for name, value in other.items() if name in host_names(streamed)}
    with no_races(rig), torch.no_grad():
        streamed(x)
        streamed.load_state_dict(frozen, strict=False)
    resident.load_state_dict(frozen, strict=False)
    same(streamed(x), resident(x))


@pytest.mark.parametrize("lacks", ["streams", "pinned memory"])
def test_a_device_that_lacks(sim, monkeypatch, lacks):
    if lacks == "streams":
        monkeypatch.delattr(torch.sim, "Stream")
    else:
        monkeypatch.setattr(pinned, "_allocate", lambda nbytes, is_buffer: None)
    streamed, resident = twins(Stack(), sim.devices[0])
    same(step(streamed, 0), step(resident, 0))


def test_a_caller_that_changes_streams(sim):
    model, other = autoplace.attach(Stack(4), 0, stream=True), torch.sim.Stream(0)

    def on_the_other_stream(x, block=model.blocks[2]):
        other.wait_stream(torch.sim.current_stream(0))
        with other:
            result = block(x)
        torch.sim.current_stream(0).wait_stream(other)
        return result

    model.blocks[2] = torch.nn.Identity()
    model.blocks[2].forward = on_the_other_stream
    with sim.timeline() as line, torch.no_grad():
        for _ in range(2):
            model(torch.ones(4, device=0))
    assert line.races == []


@every_form
@pytest.mark.parametrize("fault", [ValueError, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("call", [1, 2])
def test_an_error_in_forward_or_recomputation(rig, reentrant, fault, call):
    gpu = rig.devices[0]
    (streamed, resident), calls = twins(Stack(4, reentrant), gpu), []
    weights = dict(streamed.named_parameters())

    def fail(*_):
        calls.append(None)
        if len(calls) == (1 if reentrant is None else call):
            raise fault

    before = rig.used(gpu)
    with streamed.blocks[1].up.register_forward_hook(fail), no_races(rig), pytest.raises(fault):
        step(streamed, gpu)
    assert all(weight is weights[name] for name, weight in streamed.named_parameters())
    # The error reaches this thread before the card's autograd thread has let go of the pass. Wait for that thread.
    torch.ones(1, device=gpu, requires_grad=True).sum().backward()
    gc.collect()
    assert rig.used(gpu) < before + BLOCK_BYTES
    check(rig, streamed, resident, gpu)


@pytest.mark.parametrize("blocks", [0.5, 1.5])
def test_room_for_one_block_is_enough_and_less_is_an_error(rig, blocks):
    gpu = rig.devices[0]
    (streamed, resident), x = twins(Stack(4), gpu), torch.ones(4, device=gpu)
    want = resident(x).detach()
    with rig.limit_memory(gpu, rig.used(gpu) + int(blocks * BLOCK_BYTES)), no_races(rig), torch.no_grad():
        if blocks < 1:
            with pytest.raises(torch.OutOfMemoryError):
                streamed(x)
        else:
            same(streamed(x), want)
    check(rig, streamed, resident, gpu)


@pytest.mark.parametrize("pin", [0, 0.4])
def test_ctrl_c_at_any_function_call(sim, pin):
    (streamed, resident), x = twins(Stack(2), sim.devices[0], pin=pin), torch.ones(4, device=0)
    want, names, count, remaining = resident(x), host_names(streamed), 0, 0

    def interrupt(frame, event, _):
        nonlocal remaining
        name, module = frame.f_code.co_name, frame.f_globals["__name__"]
        is_ours = module.startswith(("autoplace.streaming", "autoplace.transfer"))
        if is_ours and name[0] != "<" and not frame.f_code.co_flags & 0x20 and name != "_free":
            remaining -= 1
            if remaining == 0:
                raise KeyboardInterrupt

    while remaining <= 0:
        remaining = count = count + 1
        with sim.timeline() as line, torch.no_grad():
            sys.settrace(interrupt)
            try:
                streamed(x)
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            assert host_names(streamed) == names
            same(streamed(x), want)
        assert line.races == []
    assert count > 50


def test_pinned_memory_is_not_freed_under_an_upload(sim, monkeypatch):
    gc.collect()
    model = autoplace.attach(Stack(3), 0, stream=True)
    with torch.no_grad():
        model(torch.ones(4, device=0))
    monkeypatch.setattr(torch.sim.Stream, "query", lambda stream: False)
    sim.reset()
    del model
    gc.collect()
    assert sim.syncs > 0


def test_a_weight_that_is_too_large_to_pin_leaves_the_others_pinned(rig, monkeypatch):
    monkeypatch.setattr("autoplace.streaming.slabs.LARGEST_SLAB", 1024)
    streamed, resident = twins(Stack(2), rig.devices[0])
    assert [weight.is_pinned() for weight in streamed.blocks[0].up.parameters()] == [False, True]
    check(rig, streamed, resident, rig.devices[0])


def test_a_schedule_that_dies_in_mid_pass_waits_for_its_prefetch(sim):
    gc.collect()  # freeing a pinned slab would wait too
    model = autoplace.attach(Stack(2), 0, stream=True, pin=0)
    with sim.timeline() as line:
        blocks_of(model)[0].order.begin_call("forward")  # as if Ctrl-C had stopped the call's clean-up
        del model
        gc.collect()
        torch.ones(4, device=0)
    assert line.uploaded[sim.devices[0]] == BLOCK_BYTES and line.races == []


def test_a_call_that_ends_early_waits_for_its_prefetch(sim):
    model = autoplace.attach(Stack(2), 0, stream=True)
    model.order = [0]
    with sim.timeline() as line, torch.no_grad():
        model(torch.ones(4, device=0)).neg()
    assert line.uploaded[sim.devices[0]] == 2 * BLOCK_BYTES and line.races == []


def test_an_unusual_order_is_learnt_and_wastes_no_upload(sim):
    model, x, uploads = autoplace.attach(Stack(6), 0, stream=True), torch.ones(1, 4, device=0), []
    model.order = [4, 1, 3, 0]
    for _ in range(2):
        with autoplace.trace() as traced, torch.no_grad():
            model(x)
        uploads.append(sum(copy.count for copy in traced))
    assert uploads[0] > uploads[1] == 4
