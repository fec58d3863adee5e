"""Predictions against the bytes that simulated devices really hold."""

import copy
import functools
import types

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import autoplace
from autoplace.hardware import attention_rule
from autoplace.hardware.attention_rule import Kernels, why_unfused
from autoplace.testing import simulate
from benchmarks.planner_training import Job, measured_peaks, train
from tests import tiny
from tests.planning.support import ROOMY, Stack, document, labelled_tokens, mlp, nbytes, total

FP8 = torch.float8_e4m3fn
LORA = Job("FLUX.2", lora=True, checkpointing=False)


def toy(family, checkpointing=False):
    if family == "llama":
        model, inputs = tiny.llama(), labelled_tokens(length=32) | {"use_cache": False}
        enable = model.activation_checkpointing_enable
    else:
        model, inputs = tiny.flux2(), tiny.flux2_inputs()
        enable = model.enable_gradient_checkpointing
    if checkpointing:
        enable()
    return model, inputs


def assert_predicts(plan, model, inputs, run=train, least=0.98):
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    measured = measured_peaks(simulate(2), model, plan, tensors, lambda model, moved: run(model, inputs | moved))
    for device, peak in measured.items():
        assert least <= plan.peak_bytes[device] / peak <= 1.10


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["flux2", "llama"])
def test_training_peak(sim, family, lora, checkpointing):
    model, inputs = toy(family, checkpointing)
    plan = autoplace.plan(model, ROOMY, example=inputs, train=True, lora_rank=8 if lora else None)
    model = LORA.with_adapters(model) if lora else model
    assert document(plan)["trainable"] == sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert_predicts(plan, model, inputs)


def test_training_is_planned_in_train_mode_whatever_mode_each_part_is_in():
    """peft's wrapper starts in train mode around a model that from_pretrained left in eval mode."""
    model, inputs = toy("llama", checkpointing=True)
    model = LORA.with_adapters(model.eval())
    mixed = autoplace.plan(model, ROOMY, example=inputs, train=True)
    assert mixed == autoplace.plan(model.train(), ROOMY, example=inputs, train=True)


def test_inference_peak_with_a_cache(sim):
    model, inputs = tiny.llama(), {"input_ids": torch.randint(64, (4, 64))}
    plan = autoplace.plan(model, ROOMY, example=inputs)
    assert_predicts(plan, model, inputs, torch.no_grad()(lambda model, inputs: model(**inputs)))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_peak_under_autocast(sim, checkpointing):
    model, inputs = toy("flux2", checkpointing)
    model = LORA.with_adapters(model)
    with torch.autocast("sim", torch.bfloat16):
        plan = autoplace.plan(model, ROOMY, example=inputs, train=True)
    assert plan.peak_bytes != autoplace.plan(model, ROOMY, example=inputs, train=True).peak_bytes
    model.forward = torch.autocast("sim", torch.bfloat16)(model.forward)
    assert_predicts(plan, model, inputs)


@pytest.mark.parametrize(
    ("optimizer", "per_parameter"), [("adamw", 8), ("sgd", 0), ("AdamW-8bit", 2 + 8 / 256), (12, 12), (0.5, 0.5)]
)
def test_optimizer_state(optimizer, per_parameter):
    model = mlp(width=64)
    model[0].requires_grad_(False)
    plan = autoplace.plan(model, ROOMY, train=True, optimizer=optimizer)
    assert total(plan, "gradients") == 3 * 64 * 64 * 4
    assert total(plan, "optimizer") == 3 * 64 * 64 * per_parameter
    assert total(plan, "activations") == 0
    assert "Activations are not counted" in str(plan)


def test_activations_move_the_cut():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(6)))
    model[0].append(nn.Sequential(*(nn.Tanh() for _ in range(4))))
    assert autoplace.plan(model, ROOMY, train=True).split_spec.keys() == {"3"}
    assert autoplace.plan(model, ROOMY, train=True, example=torch.ones(4096, 32)).split_spec.keys() < {"1", "2"}


def test_attention_takes_linear_memory_even_with_dropout():
    def activations(length):
        layer = nn.TransformerEncoderLayer(32, 4, 32, dropout=0.1, batch_first=True)
        return total(autoplace.plan(layer, {0: "1GiB"}, example=torch.ones(1, length, 32), train=True), "activations")

    assert activations(2048) < 2.2 * activations(1024)


def test_a_wide_assumed_type_equals_casting_the_model():
    inputs = tiny.flux2_inputs()
    assumed = autoplace.plan(tiny.flux2(), ROOMY, example=inputs, assume_dtype=torch.bfloat16)
    cast = autoplace.plan(tiny.flux2().bfloat16(), ROOMY, example={k: x.bfloat16() for k, x in inputs.items()})
    assert assumed.peak_bytes == cast.peak_bytes


@pytest.mark.parametrize("checkpointing", [False, True])
def test_layerwise_casting_is_predicted_before_and_after_it_is_enabled(sim, checkpointing):
    model, inputs = toy("flux2", checkpointing)
    assumed = autoplace.plan(model, ROOMY, example=inputs, train=True, lora_rank=8, assume_dtype=FP8)
    model = LORA.with_adapters(model)
    model.enable_layerwise_casting(FP8, torch.float32)
    plan = autoplace.plan(model, ROOMY, example=inputs, train=True)
    assert total(assumed, "weights") == total(plan, "weights") == nbytes(model)
    assert assumed.peak_bytes == plan.peak_bytes
    assert ("together with 8-bit weights" in " ".join(str(plan).split())) != checkpointing
    assert_predicts(plan, model, inputs)


def test_trainable_fp8_is_refused():
    model = tiny.flux2()
    model.enable_layerwise_casting(FP8, torch.float32)
    with pytest.raises(autoplace.PlacementError, match="add adapters before"):
        autoplace.plan(model, ROOMY, train=True)


def test_lora_rank_is_refused_when_there_are_adapters():
    with pytest.raises(autoplace.PlacementError, match="Leave lora_rank out"):
        autoplace.plan(LORA.with_adapters(tiny.llama()), ROOMY, train=True, lora_rank=4)


def with_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def with_quanto(model):
    quanto = pytest.importorskip("optimum.quanto")
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)
    return model.requires_grad_(False)


def with_bitsandbytes(model, layer, **options):
    kind = getattr(pytest.importorskip("bitsandbytes").nn, layer)
    return nn.Sequential(*(kind(x.in_features, x.out_features, bias=False, **options) for x in model))


WIDTH = 256
SQUARE = WIDTH * WIDTH
BITSANDBYTES = [
    functools.partial(with_bitsandbytes, layer="Linear8bitLt", has_fp16_weights=False),
    functools.partial(with_bitsandbytes, layer="Linear4bit", compress_statistics=False),
    functools.partial(with_bitsandbytes, layer="Linear4bit", compress_statistics=True),
]


@pytest.mark.parametrize(
    ("quantise", "layer_bytes"),
    [(with_torchao, SQUARE + 5 * WIDTH), (with_quanto, SQUARE + 4 * WIDTH + 8)],
    ids=["torchao", "quanto"],
)
def test_wrapped_weights_count_their_data_and_scales(quantise, layer_bytes):
    assert total(autoplace.plan(quantise(mlp(2, WIDTH)), ROOMY), "weights") == 2 * layer_bytes


@pytest.mark.parametrize("quantise", BITSANDBYTES, ids=["int8", "4bit", "4bit-compressed"])
def test_bitsandbytes_weights_count_as_packed_even_before_they_are(quantise):
    model, options = quantise(mlp(2, WIDTH)), {"example": torch.ones(4, WIDTH), "train": True, "lora_rank": 2}
    before = autoplace.plan(model, ROOMY, **options)
    model.to("cpu")  # packs them
    assert autoplace.plan(model, ROOMY, **options).peak_bytes == before.peak_bytes
    stored = sum(x.nbytes for name, x in model.state_dict().items() if "quant_state" not in name and x.dim())
    assert total(autoplace.plan(model, ROOMY), "weights") == pytest.approx(stored, abs=8)


@pytest.mark.parametrize(("bits", "least"), [(8, 0.95), (4, 0.98)])
def test_training_peak_with_bitsandbytes_and_checkpointing(sim, tmp_path, bits, least):
    """The 8-bit layer is imitated only in what it keeps for backward, so its prediction runs a little low."""
    pytest.importorskip("bitsandbytes")
    model, inputs = toy("llama")
    model.save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = type(model).from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    model.activation_checkpointing_enable()
    model = LORA.with_adapters(model)
    assert_predicts(autoplace.plan(model, ROOMY, example=inputs, train=True), model, inputs, least=least)


@pytest.mark.filterwarnings("ignore:TorchaoLoraLinear")
@pytest.mark.parametrize("quantise", [with_torchao, with_quanto])
def test_training_peak_with_quantised_weights(sim, quantise):
    model, inputs = toy("flux2")
    model = LORA.with_adapters(quantise(model.requires_grad_(False)))
    assert_predicts(autoplace.plan(model, ROOMY, example=inputs, train=True), model, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_is_quadratic_where_torch_takes_the_math_kernel(sim, dtype):
    model, inputs = tiny.llama().to(dtype), labelled_tokens(1, 256) | {"use_cache": False}
    with sdpa_kernel(SDPBackend.MATH):
        plan = autoplace.plan(model, ROOMY, example=inputs, train=True)
        assert "math kernel" in " ".join(str(plan).split())
        assert_predicts(plan, copy.deepcopy(model), inputs)
    fused = autoplace.plan(model.bfloat16(), ROOMY, example=inputs, train=True)
    assert total(plan, "activations") > 2 * total(fused, "activations")


@pytest.mark.parametrize(
    ("dtype", "key_heads", "has_mask", "kernels", "is_fused"),
    [
        (torch.bfloat16, 2, False, Kernels(True, True, False), True),
        (torch.float32, 8, True, Kernels(True, True, False), True),
        (torch.float32, 2, False, Kernels(True, True, True), True),
        (torch.float32, 2, False, Kernels(True, True, False), False),
        (torch.bfloat16, 2, True, Kernels(True, True, False), False),
        (torch.bfloat16, 2, False, Kernels(False, True, False), False),
        (torch.bfloat16, 8, False, Kernels(False, True, True, fuses_bfloat16=False), False),
        (torch.float64, 8, False, Kernels(True, True, True), False),
    ],
)
def test_which_attention_is_fused(dtype, key_heads, has_mask, kernels, is_fused):
    query, key = torch.empty(1, 8, 4, 64), torch.empty(1, key_heads, 4, 64)
    assert (why_unfused(query, key, dtype, has_mask, kernels) is None) == is_fused


def test_accumulation_keeps_the_gradients_beside_the_activations(sim):
    def accumulate(model, inputs):
        for _ in range(2):
            model(**inputs).loss.backward()

    model, inputs = toy("llama")
    options = {"example": inputs, "train": True, "optimizer": "sgd"}
    plan = autoplace.plan(model, ROOMY, accumulation=True, **options)
    assert sum(plan.peak_bytes.values()) > 1.05 * sum(autoplace.plan(model, ROOMY, **options).peak_bytes.values())
    assert_predicts(plan, model, inputs, accumulate)


@pytest.mark.parametrize("example", [None, torch.ones(64, 32)])
def test_ddp_adds_a_copy_of_the_gradients(example):
    plain, ddp = (autoplace.plan(mlp(), {0: "1GiB"}, example=example, train=True, ddp=ddp) for ddp in (False, True))
    assert total(ddp, "peak") - total(plain, "peak") == total(ddp, "gradients") / 2 == nbytes(mlp())


@pytest.mark.parametrize("options", [{"ddp": True}, {"train": True, "accumulation": 4}, {"assume_dtype": "nf3"}])
def test_bad_assumptions_are_refused(options):
    with pytest.raises(autoplace.PlacementError, match=f"^{[*options][-1]}="):
        autoplace.plan(mlp(), ROOMY, **options)


@pytest.mark.parametrize("stored", ["nf4", "int4", torch.float4_e2m1fn_x2])
def test_four_bit_weights_count_their_scales(stored):
    assert total(autoplace.plan(mlp(2, WIDTH), ROOMY, assume_dtype=stored), "weights") == 2 * SQUARE * 4.5 / 8


def test_assumed_nf4_is_what_bitsandbytes_stores():
    options = {"example": torch.ones(4, WIDTH), "train": True, "lora_rank": 2}
    real = autoplace.plan(BITSANDBYTES[1](mlp(2, WIDTH).bfloat16()), ROOMY, **options)
    assumed = autoplace.plan(mlp(2, WIDTH), ROOMY, assume_dtype="nf4", **options)
    assert total(assumed, "weights") == pytest.approx(total(real, "weights"), rel=0.01)


def test_a_part_that_the_example_leaves_idle_has_no_gradients_but_a_skipped_block_has():
    model = Stack(lambda m, x: m.blocks[0](x))
    model.tower = mlp()
    plan = autoplace.plan(model, ROOMY, example=torch.ones(2, 32), train=True)
    assert total(plan, "gradients") == nbytes(model.blocks)
    assert "does not train tower.0" in str(plan)


class Widens(nn.Linear):
    def __init__(self, function):
        super().__init__(32, 32)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x).repeat(1, 8))[:, :32].bfloat16().contiguous()


@pytest.mark.parametrize("name", ["rsqrt", "expm1", "log1p", "reciprocal", "square", "sinh", "exp", "tanh"])
def test_the_operators_that_autocast_widens(sim, name):
    model, x = Stack(Stack.chain, lambda: Widens(getattr(torch, name))), torch.randn(512, 32)
    with torch.autocast("sim", torch.bfloat16):
        plan = autoplace.plan(model, ROOMY, example=x, train=True, optimizer="sgd")
    model.forward = torch.autocast("sim", torch.bfloat16)(model.forward)
    assert_predicts(plan, model, {"x": x}, lambda model, inputs: model(**inputs).backward())


OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, foreach=True),
    "adam": functools.partial(torch.optim.Adam, foreach=True),
    "adamw_fused": functools.partial(torch.optim.AdamW, fused=True),
    "adam_fused": functools.partial(torch.optim.Adam, fused=True),
    "amsgrad": functools.partial(torch.optim.AdamW, amsgrad=True, foreach=True),
    "amsgrad_fused": functools.partial(torch.optim.AdamW, amsgrad=True, fused=True),
    "adadelta": functools.partial(torch.optim.Adadelta, foreach=True),
    "adagrad": functools.partial(torch.optim.Adagrad, foreach=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, foreach=True),
    "sgd_momentum": functools.partial(torch.optim.SGD, momentum=0.9, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizers_peak(sim, name):
    def run(model, inputs):
        optimizer = OPTIMIZERS[name](model.parameters())
        for _ in range(2):
            model(inputs["input"]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    model, inputs = mlp(width=128), {"input": torch.ones(1, 128)}
    assert_predicts(autoplace.plan(model, ROOMY, example=inputs, train=True, optimizer=name), model, inputs, run)


@pytest.mark.parametrize("fused", [False, True])
def test_rocm_is_asked_whether_it_fuses_attention(monkeypatch, fused):
    asked, kinds = [], ["gfx1100", "gfx1100", "gfx1030"]
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: types.SimpleNamespace(gcnArchName=kinds[i]))
    monkeypatch.setattr(attention_rule, "_fused_on", lambda x: asked.append(x.index) or (fused or x.index < 2,) * 2)
    assert attention_rule.kernels_here()[:2] == (fused, fused) and sorted(asked) == [1, 2]


def test_torch_can_be_asked_about_fused_attention():
    assert attention_rule._fused_on(torch.device("cpu")) == (False, False)
