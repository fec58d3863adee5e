"""The rig must count the same things on both kinds of device, or a test would mean two things."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.rig import CPU, MISMATCH, gradients, on, same, scatter


def test_the_pair_does_not_mix(rig):
    with pytest.raises(RuntimeError, match=MISMATCH):
        torch.ones(2, device=rig.a) + torch.ones(2, device=rig.b)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_watch_counts_inside_its_block_only(rig, mode):
    x = torch.ones(4).to(rig.a)
    with mode(), rig.watch() as seen:
        y = x.to(rig.b).to(rig.b).double()
        assert seen.copies == [(rig.a, rig.b, 16)]
        y.sum().item()
        y[torch.tensor([0])]
        y.to(CPU, non_blocking=True)
    y.cpu()
    assert seen.copies == [(rig.a, rig.b, 16), (CPU, rig.b, 8), (rig.b, CPU, 32)]
    assert (seen.syncs, seen.async_to_host) == (1, 1)


def test_watch_sees_backward(rig):
    loss = torch.ones(4, device=rig.a, requires_grad=True).to(rig.b).sum()
    with rig.watch() as seen:
        loss.backward()
    assert seen.copies == [(rig.b, rig.a, 16)]


def test_watch_keeps_the_peak(rig):
    before = rig.used(rig.b)
    with rig.watch() as seen:
        torch.empty(4096, dtype=torch.uint8, device=rig.b)
    assert (seen.peak_bytes[rig.b], rig.used(rig.b)) == (before + 4096, before)


def test_memory_limit_ends_with_its_block(rig):
    with rig.limit_memory(rig.b, rig.used(rig.b) + (32 << 20)), pytest.raises(torch.OutOfMemoryError):
        torch.empty(64 << 20, dtype=torch.uint8, device=rig.b)
    assert torch.empty(64 << 20, dtype=torch.uint8, device=rig.b).device == rig.b


def test_current_device(rig):
    first, second = rig.accelerators(2)
    assert rig.current() == first
    with torch.get_device_module(rig.kind).device(second):
        assert rig.current() == second


def test_scatter_takes_the_longest_whole_key_and_keeps_ties(rig):
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(11)])
    model[3].weight = model[2].weight
    placed = scatter(model, {"": rig.a, "1": rig.b, "1.bias": "cpu"})
    assert [placed[1].weight.device, placed[1].bias.device, placed[10].weight.device] == [rig.b, CPU, rig.a]
    assert placed[3].weight is placed[2].weight
    assert model[1].weight.is_cpu


@given(width=st.integers(1, 5))
def test_rig_serves_property_tests(rig, width):
    model, x = nn.Linear(width, 2), torch.randn(3, width)
    placed = scatter(model, {"": rig.b})
    placed(on(rig.b, x)).sum().backward()
    model(x).sum().backward()
    same(gradients(placed), gradients(model))
