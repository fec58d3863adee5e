"""Paging changes no result."""

import random

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import autoplace
from autoplace.paging.mode import MODE
from tests import tiny
from tests.auto.support import Net, batch, train
from tests.paging import life_cycles, operator_samples
from tests.paging.support import KIB, assert_cured, exactly, is_out, paged_out, paging, seeded, small_devices, values
from tests.rig import needs_torchscript


@pytest.mark.parametrize("seed", range(6))
def test_life_cycles(seed):
    paged, _ = life_cycles.check(seed)
    assert paged


@pytest.mark.parametrize(("seed", "devices"), [(0, 2), (1, 2), (3, 3), (4, 3)])
def test_life_cycles_on_several_devices(seed, devices):
    _, has_borrowed = life_cycles.check(seed, devices)
    assert has_borrowed


@pytest.mark.parametrize("devices", [1, 2])
def test_a_seeded_part_of_torchs_operator_samples(devices):
    pytest.importorskip("expecttest")
    pairs = operator_samples.pairs()
    complex_solvers = [x for x in pairs if x[0].name in ("linalg.pinv", "linalg.lstsq") and x[1].is_complex]
    small_devices(64 << 20, devices)
    with operator_samples.every_storage_a_page():
        chosen = [*random.Random(devices).sample(pairs, 25), *complex_solvers]
        compared = [operator_samples.check(*pair, is_lent=devices > 1) for pair in chosen]
    assert sum(compared) > 50


@pytest.mark.usefixtures("either_torch")
def test_a_full_fine_tune_with_dropout():
    def script():
        model = tiny.llama(layers=3, width=64).train().to(0)
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.1
        optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(16)[None].to(0)
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        assert all(x.device.type == "sim" and not x._backward_hooks for x in model.parameters())
        assert not any("_autoplace" in vars(x) or x._forward_pre_hooks for x in model.modules())
        return model.state_dict()

    assert_cured(script, 0.2)


@pytest.mark.usefixtures("no_mirror")
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("sim", torch.bfloat16)])
def test_inference_mode_and_autocast(context):
    def script():
        model = Net().requires_grad_(False).to(0)
        with context():
            return model(batch()), model.blocks[0].up.weight.T.reshape(-1).to(torch.float64)

    assert_cured(script, 0.4)


@pytest.mark.usefixtures("no_mirror")
def test_function_transforms():
    def script():
        model = Net(6).to(0)
        weights = {name: x.detach() for name, x in model.named_parameters()}
        loss = torch.func.grad(lambda weights, x: torch.func.functional_call(model, weights, (x,)).sum())
        return torch.func.vmap(loss, (None, 0))(weights, batch(2))

    assert_cured(script, 0.5)


class Packed(torch.Tensor):
    """A weight that wraps its bytes, as torchao's and quanto's do."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Packed(args[0].inner)
        return op(*(x.inner.float() if isinstance(x, Packed) else x for x in args), **(kwargs or {}))


class Movable(Packed):
    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Movable(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return Movable(op(args[0].inner, *args[1:], **(kwargs or {})))


@pytest.mark.usefixtures("no_mirror")
def test_wrapped_weights_are_paged_and_copied_out_once():
    sim = paging()
    weight = nn.Parameter(Packed(values().half()), requires_grad=False)
    for _ in range(3):
        paged_out(weight.inner)
        exactly(weight + 1, torch.arange(4096).half().float() + 1)
    assert [copy.nbytes for copy in sim.copies].count(8 * KIB) == 1 + 3


def test_a_result_that_is_resized_is_paged_at_its_new_size():
    paging()
    result, large = paged_out(values(256)).resize_(0), values()
    torch.add(large, 1, out=result)
    exactly(paged_out(result), large + 1)


@pytest.mark.usefixtures("no_mirror")
def test_enabling_inside_another_mode_and_planning_under_paging():
    small_devices(256 * KIB)
    with FlopCounterMode(display=False) as counter:
        autoplace.enable()
        square = paged_out(values().view(64, 64))
        square @ square
    assert counter.get_total_flops() == 2 * 64**3
    exactly(paged_out(square).sum(), torch.arange(4096.0).sum())
    pages = len(MODE.ledger.pages)
    assert autoplace.plan(Net(2), {0: "1GiB"}, example=batch(device="cpu"), train=True).device_map
    assert len(MODE.ledger.pages) == pages


def test_a_script_that_fits_makes_the_same_copies():
    runs = []
    for is_paged in (False, True):
        sim = small_devices(1 << 30)
        if is_paged:
            autoplace.enable()
        runs.append((seeded(lambda: train(Net(2).to(0))), list(sim.copies), sim.syncs))
    exactly(runs[0][0], runs[1][0])
    assert runs[0][1:] == runs[1][1:] and not MODE.ledger.is_busy


def test_streams_of_the_script_are_followed():
    sim = paging()
    side = torch.sim.Stream()
    with sim.timeline() as line:
        tensors = [values() for _ in range(24)]
        side.wait_stream(torch.sim.current_stream())
        with torch.sim.stream(side):
            for tensor in tensors:
                tensor.add_(1)
        torch.sim.current_stream().wait_stream(side)
        exactly(tensors, [torch.arange(1.0, 4097)] * 24)
    assert any(map(is_out, tensors)) and not line.races


def test_wrapped_weights_that_do_not_fit_wait_on_the_host_as_they_load():
    sim = paging()
    model = nn.ParameterList(nn.Parameter(Movable(torch.full((4096,), float(i))), False) for i in range(32)).to(0)
    assert not any(copy.target.type == "cpu" for copy in sim.copies) and any(is_out(x.inner) for x in model)
    assert [weight.inner[0].item() for weight in model] == list(range(32))


def test_operators_over_lists_raise_the_versions_of_what_they_write():
    def script():
        written, read = values(), values()
        torch._foreach_add_([written], [read])
        return written._version, read._version

    want = script()
    paging()
    assert script() == want == (1, 0)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_trace_with_numbers_of_a_model_that_has_not_run():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2.5 + 1

    paging()
    model, x = nn.Sequential(Shifted(4, 4), Shifted(4, 4)).to(0), torch.ones(2, 4, device=0)
    exactly(torch.jit.trace(model, x)(x), model(x))
