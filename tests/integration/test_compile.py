"""`torch.compile` with the aot_eager backend: it traces forward and backward as inductor does, with no kernels."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import autoplace
from tests import tiny
from tests.integration.support import (
    fails_when_placed_by_hand,
    flux2_step,
    flux2_with_lora,
    lora,
    text_batch,
    twins,
)
from tests.rig import MISMATCH, gradients, on, same

pytestmark = pytest.mark.slow


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def short_flux2():
    """Compiling takes seconds a block, so keep the fewest that have both classes and a cut."""
    model = flux2_with_lora()
    del model.transformer_blocks[1:], model.single_transformer_blocks[2:]
    return model


def llama_step(model, batch):
    model.zero_grad()
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    return loss


CASES = {"flux2_lora": (tiny.flux2_inputs, flux2_step), "llama": (text_batch, llama_step)}


def check_steps(rig, case, call, model, whole):
    """Three steps equal the one-device steps, and only the first may compile."""
    make_inputs, step = CASES[case]
    for stance in ("default", "fail_on_recompile", "fail_on_recompile"):
        inputs = make_inputs()
        with torch.compiler.set_stance(stance):
            output = step(call, on(rig.a, inputs))
        same(output, step(whole, inputs))
        same(gradients(model), gradients(whole))
        assert output.device == rig.a


@pytest.mark.parametrize("hooks", ["all", "boundaries"])
def test_the_whole_model_is_one_graph(rig, backend, hooks):
    model, whole = twins(lambda: tiny.llama(layers=2))
    device_map = rig.split({"": 0, "model.layers.1": 1, "model.norm": 1, "lm_head": 1})
    fails_when_placed_by_hand(model, device_map, text_batch())
    autoplace.attach(model, device_map, hooks=hooks)
    check_steps(rig, "llama", torch.compile(model, backend=backend, fullgraph=True), model, whole)
    assert backend.frame_count == 1


def test_compiling_in_place_with_checkpointing(rig, backend):
    model, whole = twins(short_flux2)
    fails_when_placed_by_hand(model, rig.split(tiny.FLUX2_SPLIT), tiny.flux2_inputs())
    model.enable_gradient_checkpointing()
    autoplace.attach(model, rig.split(tiny.FLUX2_SPLIT)).compile(backend=backend, fullgraph=True)
    check_steps(rig, "flux2_lora", model, model, whole)
    assert backend.frame_count == 1


def test_each_flux2_block(rig, backend):
    model, whole = twins(short_flux2)
    model.enable_gradient_checkpointing()
    autoplace.attach(model, rig.split(tiny.FLUX2_SPLIT)).compile_repeated_blocks(backend=backend, fullgraph=True)
    check_steps(rig, "flux2_lora", model, model, whole)
    # One graph for each class of block on each device, and one more for the first block, whose input needs no gradient.
    assert 0 < backend.frame_count <= 4


def test_blocks_on_one_device_share_a_graph_although_they_were_compiled_before_attach(rig, backend):
    model, whole = twins(lambda: tiny.llama(layers=12))
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    autoplace.attach(model, {"": rig.a} | {f"model.layers.{index}": rig.b for index in range(6, 12)})
    check_steps(rig, "llama", model, model, whole)
    assert 0 < backend.frame_count <= 2


def flux2_with_dropout(rig):
    torch.manual_seed(0)
    model = tiny.flux2().requires_grad_(False)
    del model.transformer_blocks[:], model.single_transformer_blocks[2:]
    model.add_adapter(lora("to_qkv_mlp_proj", lora_dropout=0.5))
    return autoplace.attach(model.train(), rig.split(tiny.FLUX2_SPLIT))


def test_dropout_under_checkpointing_is_right_in_compiled_blocks(rig, backend):
    model, plain, inputs = flux2_with_dropout(rig), flux2_with_dropout(rig), on(rig.a, tiny.flux2_inputs())
    model.enable_gradient_checkpointing()
    for block in model.single_transformer_blocks:
        block.compile(backend=backend, fullgraph=True)
    for each in (model, plain):
        torch.manual_seed(1)
        flux2_step(each, inputs)
    same(gradients(model), gradients(plain))


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(lambda h, layer=layer: nn.functional.dropout(layer(h)), x, use_reentrant=False)
        return x


@pytest.mark.gpu
def test_dropout_under_checkpointing_is_right_in_one_graph(backend):
    """The last mask shows in the result, and so does in the gradient of the last bias if it is replayed."""
    if not torch.cuda.is_available() or torch.cuda.device_count() < 2:
        pytest.skip("torch compiles a recomputed draw only for its own kinds of device, and this needs two")
    model = autoplace.attach(Dropping(), {"layers.0": 0, "layers.1": 1})
    result = torch.compile(model, backend=backend, fullgraph=True)(torch.randn(1, 64, device=0))
    with torch.autograd.set_multithreading_enabled(False):  # or each card's thread would have it as its current one
        result.sum().backward()
    same(model.layers[1].bias.grad, 2.0 * (result[0] != 0))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def test_a_residual_across_the_cut_compiles_by_block_only(rig, backend):
    (model, whole), x = twins(Residual), torch.randn(2, 4)
    autoplace.attach(model, {"blocks.0": rig.a, "blocks.1": rig.b})
    with pytest.raises(RuntimeError, match=f"{MISMATCH}|two different devices"):
        torch.compile(model, backend=backend)(x.to(rig.a))
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    same(model(x.to(rig.a)), whole(x))
