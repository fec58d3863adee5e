"""CUDA's same-device rule and its exceptions. Under `-m gpu` the same tests check that it is CUDA's."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.rig import CPU, MISMATCH, on, same

BINARY = {
    "add": torch.add,
    "add_": lambda x, y: x.clone().add_(y),
    "matmul": torch.matmul,
    "cat": lambda x, y: torch.cat([x, y]),
    "stack": lambda x, y: torch.stack([x, y]),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "linear": F.linear,
    "convolution": lambda x, y: F.conv1d(x[None], y[..., None]),
    "layer_norm": lambda x, y: F.layer_norm(x, (3,), y[0]),
    "embedding": lambda x, y: F.embedding(x.argmax(1), y),
    "gather": lambda x, y: x.gather(0, y.argsort(0)),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 0.0),
    "cross_entropy": lambda x, y: F.cross_entropy(x, y.argmax(1)),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None, None], y[None, None], y[None, None]),
}


@pytest.mark.parametrize("name", BINARY)
def test_an_operator_takes_one_device_only(rig, name):
    operator, x, y = BINARY[name], torch.randn(3, 3), torch.randn(3, 3)
    result = operator(x.to(rig.b), y.to(rig.b))
    same(result, operator(x, y))
    assert result.device == rig.b
    for other in (rig.a, CPU):
        with pytest.raises(RuntimeError, match=MISMATCH):
            operator(x.to(rig.b), y.to(other))


def test_the_error_names_both_devices(rig):
    with pytest.raises(RuntimeError, match=f"{rig.b} and cpu|cpu and {rig.b}"):
        torch.ones(2, device=rig.b) * torch.ones(2)


def test_a_host_scalar_joins_arithmetic_on_either_side(rig):
    x, two = torch.ones(2, device=rig.b), torch.tensor(2.0)
    same([x * two, two - x], [torch.full((2,), 2.0), torch.ones(2)])
    assert (two - x).device == rig.b


def test_a_scalar_on_another_accelerator_does_not(rig):
    first, second = rig.accelerators(2)
    with pytest.raises(RuntimeError, match=MISMATCH):
        torch.ones(2, device=first) * torch.tensor(2.0, device=second)


def test_a_host_scalar_cannot_be_written_from_a_device(rig):
    with pytest.raises(RuntimeError, match=MISMATCH):
        torch.tensor(0.0).add_(torch.tensor(1.0, device=rig.b))


def test_a_checked_operator_refuses_even_a_host_scalar(rig):
    with pytest.raises(RuntimeError, match=MISMATCH):
        torch.ones(2, device=rig.b).gather(0, torch.tensor(0))


def test_indices_may_be_on_the_host_but_on_no_third_device(rig):
    x, index = torch.arange(4.0), torch.tensor([3, 1])
    same(x.to(rig.b)[index], x[index])
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        x.to(rig.a)[index.to(rig.b)]


def test_a_fill_value_may_be_anywhere(rig):
    same(torch.zeros(2, device=rig.a).fill_(torch.tensor(3.0, device=rig.b)), torch.full((2,), 3.0))


def test_numpy_needs_the_host(rig):
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(2, device=rig.b).numpy()


def test_a_missing_device_is_refused(sim):
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(2, device=f"sim:{len(sim.devices)}")


def test_integers_have_a_histogram(rig):
    counts = torch.histc(torch.tensor([0, 2, 2], dtype=torch.int32, device=rig.b), bins=3, min=0, max=2)
    same(counts, torch.tensor([1, 0, 2], dtype=torch.int32))


STEPS = {
    "tanh": lambda x, weight: x.tanh(),
    "transpose": lambda x, weight: x.T,
    "flip": lambda x, weight: x.flip(0),
    "softmax": lambda x, weight: x.softmax(-1),
    "scale_in_place": lambda x, weight: x.clone().mul_(2),
    "write_a_row": lambda x, weight: x.clone().index_fill_(0, torch.tensor([1], device=x.device), 0.5),
    "broadcast_a_row": lambda x, weight: x[1].expand(3, 3),
    "add": lambda x, weight: x + weight,
    "matmul": lambda x, weight: x @ weight,
}


@given(st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 2)), min_size=1, max_size=8))
def test_any_program_that_moves_its_own_tensors_gives_the_cpus_numbers(rig, program):
    start = torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0))

    def run(devices):
        x, weight = leaves = [tensor.to(devices[0], copy=True).requires_grad_() for tensor in start]
        for name, where in program:
            x = STEPS[name](*on(devices[where], (x, weight)))
            assert x.device == devices[where]
        return x, torch.autograd.grad(x.square().sum(), leaves, materialize_grads=True)

    same(run([rig.a, rig.b, CPU]), run([CPU] * 3), atol=1e-4)
