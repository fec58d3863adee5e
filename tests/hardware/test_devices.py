"""What real devices demand, and simulated ones would let pass."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import autoplace
from tests import tiny
from tests.bodies import Layer, Pair, placed, rows, split
from tests.rig import CPU, DeliversZeros, same, scatter


def test_a_link_that_delivers_zeros_is_refused_before_any_weight_moves(rig):
    first, second = rig.accelerators(2)
    model = Pair()
    with DeliversZeros(second, first):
        with pytest.raises(autoplace.PlacementError, match=f"from {second} to {first} arrived.*IOMMU"):
            autoplace.attach(model, split(rig))
        assert {weight.device for weight in model.parameters()} == {CPU}
        autoplace.attach(model, second)


def test_an_unused_first_device_is_never_set(rig, monkeypatch):
    second, chosen = rig.accelerators(2)[1], []
    model = placed(Layer(lambda m, x: rig.current()), second)
    monkeypatch.setattr(rig.backend, "set_device", lambda i, real=rig.backend.set_device: (chosen.append(i), real(i)))
    assert model(rows()) == second
    assert 0 not in chosen and rig.current().index == 0


class RawKernel(nn.Module):
    def __init__(self, current):
        super().__init__()
        self.current = current

    def forward(self, x):
        assert self.current() == x.device, "illegal memory access"
        return x


@pytest.mark.parametrize("as_module", [True, False])
def test_a_kernel_without_weights_starts_on_its_tensors_device(rig, as_module):
    first, second = rig.accelerators(2)
    kernel = RawKernel(lambda: rig.current())
    model = Pair(lambda m, x: (kernel if as_module else kernel.forward)(m.b(m.a(x).to(second)).contiguous()))
    model.kernel, x = kernel, rows().to(first)
    with pytest.raises(AssertionError, match="illegal memory access"):
        scatter(model, split(rig))(x)
    assert autoplace.attach(model, split(rig))(x).device == first == rig.current()


def test_a_device_without_an_index_keeps_its_meaning(rig):
    first, _ = rig.accelerators(2)
    model = Pair(lambda m, x: (m.b(x).sin(), torch.ones(1, device=rig.kind).device, m.b(x).to(rig.kind).device)[1:])
    assert placed(model, split(rig))(rows()) == (first, first)


@torch.library.custom_op("autoplace_tests::packed_attention", mutates_args=())
def packed_attention(x: torch.Tensor, cu_seqlens: torch.Tensor) -> torch.Tensor:
    return x * cu_seqlens[-1]


class ThirdPartyLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x)


def test_a_third_partys_layer_does_not_keep_lengths_on_the_host(rig):
    (gpu,), block = rig.accelerators(1), nn.EmbeddingBag(4, 4)
    block.projection = ThirdPartyLinear(4, 4)
    autoplace.attach(block, gpu)
    with autoplace.trace() as moved:
        block(torch.tensor([0, 1, 2], device=gpu), torch.tensor([0, 1]))
    assert [(copy.kind, copy.name) for copy in moved] == [("input", "offsets")]


def test_a_custom_operator_that_refuses_host_lengths_gets_them_on_the_device(rig):
    (gpu,), x, lengths = rig.accelerators(1), rows(), torch.tensor([0, 3])

    class RefusesHostLengths(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "packed_attention" in str(func) and args[1].is_cpu:
                raise RuntimeError("cu_seqlens must be on CUDA")
            return func(*args, **(kwargs or {}))

    model = Layer(lambda m, x, lengths: packed_attention(m.project(x), lengths)).requires_grad_(False)
    want = model(x, lengths)
    with RefusesHostLengths():
        with pytest.raises(RuntimeError, match="must be on CUDA"):
            scatter(model, {"": gpu})(x.to(gpu), lengths)
        same(placed(model, gpu)(x, lengths), want)


def test_a_move_sends_no_float64_to_a_device_that_lacks_it(rig):
    class NoFloat64(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float64 and not result.is_cpu:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return result

    model = placed(Pair(), rig.b)
    with NoFloat64():
        assert model.to(rig.b, torch.float16).a.weight.dtype == torch.float16


@pytest.mark.parametrize(("head", "compiles"), [(0, True), (1, False), ("cpu", False)])
def test_generate_compiles_only_a_whole_model_of_its_own_accord(rig, monkeypatch, head, compiles):
    rig.accelerators(2)
    model = tiny.llama()
    if not hasattr(model, "_valid_auto_compile_criteria"):
        pytest.skip("this transformers decides elsewhere")
    monkeypatch.setattr(type(model), "_valid_auto_compile_criteria", lambda *_: True)  # as on a GPU
    autoplace.attach(model, {"": 0, "lm_head": head})
    assert model._valid_auto_compile_criteria({}, model.generation_config) == compiles


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_a_split_parent_leaves_the_current_device_alone(rig, reentrant):
    first, second = rig.accelerators(2)

    def body(m, x):
        hidden = torch.utils.checkpoint.checkpoint(m.b, m.b(m.a(x)) * 2, use_reentrant=reentrant)
        return hidden, x.cpu().to(rig.kind).device

    _, named = placed(Pair(body), {"a": first, "b": second})(rows().to(first))
    assert (named, rig.current()) == (first, first)


@pytest.mark.parametrize("on_windows", [False, True])
def test_a_driver_that_spills_gets_torchs_cache_back_around_a_move(rig, monkeypatch, on_windows):
    model, seen = Pair(), []
    monkeypatch.setattr("autoplace.runtime.weights.has_windows_driver", lambda: on_windows)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: seen.append(model.b.weight.device))
    autoplace.attach(autoplace.attach(model, rig.b), rig.b)  # the second moves nothing
    assert seen == ([CPU, rig.b] if on_windows else [])
