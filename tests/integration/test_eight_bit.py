"""Frozen weights in 8 bits or fewer under a LoRA, in each library's own representation."""

import gc

import pytest
import torch
import transformers
from peft import get_peft_model
from torch import nn

import autoplace
from autoplace.interop.quantised import stored_bytes
from tests import tiny
from tests.integration.support import complete, devices_of, flux2_step, lora, text_batch
from tests.rig import CPU, MISMATCH, gradients, on, same
from tests.streaming.support import no_races

pytestmark = pytest.mark.filterwarnings("ignore:.*map", "ignore:MatMul8bitLt")


@pytest.fixture(autouse=True)
def without_compiling():
    """bitsandbytes compiles its plain operators anew for each shape, which takes over a minute."""
    with torch.compiler.set_stance("force_eager"):
        yield


def layerwise_fp8(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def frozen_linears(model):
    return {name: x for name, x in model.named_modules() if type(x) is nn.Linear and not x.weight.requires_grad}


def torchao(config):
    def quantise(model):
        library, names = pytest.importorskip("torchao.quantization"), frozen_linears(model)
        library.quantize_(model, getattr(library, config)(), lambda module, name: name in names)

    return quantise


def quanto(kind):
    def quantise(model):
        library, names = pytest.importorskip("optimum.quanto"), list(frozen_linears(model))
        library.quantize(model, weights=getattr(library, kind), include=names)
        library.freeze(model)

    return quantise


def bitsandbytes(at_once):
    """Its layers quantise at their first `.to()`, even one to the CPU."""

    def quantise(model):
        library = pytest.importorskip("bitsandbytes")
        for name, layer in frozen_linears(model).items():
            narrow = library.nn.Linear8bitLt(layer.in_features, layer.out_features, False, has_fp16_weights=False)
            narrow.load_state_dict(layer.state_dict())
            model.set_submodule(name, narrow.to(CPU) if at_once else narrow)

    return quantise


def bitsandbytes_4bit(model):
    library = pytest.importorskip("bitsandbytes")
    for name, layer in frozen_linears(model).items():
        narrow = library.nn.Linear4bit(layer.in_features, layer.out_features, False, quant_type="nf4")
        narrow.load_state_dict(layer.state_dict())
        model.set_submodule(name, narrow)


QUANTISERS = {
    "layerwise_fp8": layerwise_fp8,
    "torchao_int8": torchao("Int8WeightOnlyConfig"),
    "torchao_fp8": torchao("Float8WeightOnlyConfig"),
    "quanto_int8": quanto("qint8"),
    "quanto_fp8": quanto("qfloat8"),
    "bitsandbytes_int8": bitsandbytes(at_once=True),
    "bitsandbytes_int8_at_the_move": bitsandbytes(at_once=False),
    "bitsandbytes_nf4": bitsandbytes_4bit,
}


def build(quantiser):
    torch.manual_seed(0)
    model = tiny.flux2().requires_grad_(False)
    model.add_adapter(lora("to_q", "to_qkv_mlp_proj"))
    model.enable_gradient_checkpointing()
    QUANTISERS[quantiser](model)
    return model


def on_one_device(quantiser, device):
    # bitsandbytes itself leaves its scales behind when a parent moves a layer that is quantised already.
    return build("bitsandbytes_int8_at_the_move" if quantiser == "bitsandbytes_int8" else quantiser).to(device)


def kinds(model):
    return {name: (type(weight), weight.dtype) for name, weight in model.named_parameters()}


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_a_split_trains_as_one_device_does(rig, quantiser):
    first, second = rig.accelerators(2)
    model, whole, inputs = build(quantiser), on_one_device(quantiser, first), on(first, tiny.flux2_inputs())
    autoplace.attach(model, rig.split(tiny.FLUX2_SPLIT))
    assert set(devices_of(model).values()) == {first, second}
    assert kinds(model) == kinds(whole)
    for _ in range(2):
        same(flux2_step(model, inputs), flux2_step(whole, inputs))
        same(gradients(model), gradients(whole))
    with rig.watch() as seen, torch.no_grad():
        model(**inputs)
    assert len(seen.copies) <= 6, "a weight or a scale was left behind, and is fetched at every call"

    autoplace.detach(model)
    with pytest.raises(RuntimeError, match=MISMATCH):
        model(**inputs)


@pytest.mark.parametrize("checkpointed", [True, False])
@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_streamed_blocks_train_as_resident_ones_do(rig, quantiser, checkpointed):
    gpu, inputs, held = rig.devices[0], on(rig.devices[0], tiny.flux2_inputs()), []
    model, whole = autoplace.attach(build(quantiser), gpu, stream=True), on_one_device(quantiser, gpu)
    for each in () if checkpointed else (model, whole):
        each.disable_gradient_checkpointing()
    for _ in range(2):
        with no_races(rig):
            got = flux2_step(model, inputs)
        same((got, gradients(model)), (flux2_step(whole, inputs), gradients(whole)))
    assert kinds(model) == kinds(whole)
    assert all(weight.is_cpu != weight.requires_grad for weight in model.single_transformer_blocks.parameters())
    for each in (model, whole):
        gc.collect()
        before, output = rig.used(gpu), each(**inputs)
        held.append(rig.used(gpu) - before)
        del output
    last_block = sum(map(stored_bytes, model.single_transformer_blocks[-1].parameters()))
    assert held[0] - held[1] < 2 * last_block, "the graph holds the streamed weights"


def test_streamed_weights_are_packed_on_the_device(rig, monkeypatch):
    functional, seen = pytest.importorskip("bitsandbytes").functional, set()
    pack, model = functional.quantize_4bit, nn.Sequential(*(nn.Linear(64, 64, False) for _ in range(3)))
    monkeypatch.setattr(functional, "quantize_4bit", lambda x, **options: seen.add(x.device) or pack(x, **options))
    bitsandbytes_4bit(model.requires_grad_(False))
    autoplace.attach(model, rig.devices[0], stream=True)
    assert seen == {rig.devices[0]} and model[1].weight.is_cpu and model[1].weight.quant_state.absmax.is_cpu


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_parking_and_coming_back_change_nothing(rig, quantiser):
    first, second = rig.accelerators(2)
    inputs = on(first, tiny.flux2_inputs())
    model = autoplace.attach(build(quantiser), rig.split(tiny.FLUX2_SPLIT))
    gc.collect()  # an earlier test's model must not leave the device halfway through
    with torch.no_grad():
        want, wanted, used = model(**inputs).sample, (devices_of(model), kinds(model)), rig.used(second)
        model.to("cpu")
        assert rig.used(second) < used
        model.to(first)
        assert (devices_of(model), kinds(model), rig.used(second)) == (*wanted, used)
        same(model(**inputs).sample, want)


@pytest.mark.parametrize("quantiser", [name for name in QUANTISERS if "at_the_move" not in name])
def test_quantising_after_attach(rig, quantiser):
    first, _ = rig.accelerators(2)
    if quantiser == "bitsandbytes_int8":
        quantiser = "bitsandbytes_int8_at_the_move"
    whole, inputs = on_one_device(quantiser, first), on(first, tiny.flux2_inputs())
    torch.manual_seed(0)
    model = tiny.flux2().requires_grad_(False)
    model.add_adapter(lora("to_q", "to_qkv_mlp_proj"))
    wanted = devices_of(autoplace.attach(model, rig.split(tiny.FLUX2_SPLIT)))
    QUANTISERS[quantiser](model)
    model.to(first)  # bitsandbytes makes its layers on the CPU
    assert devices_of(model).items() >= wanted.items()
    same(flux2_step(model, inputs), flux2_step(whole, inputs))
    same(gradients(model), gradients(whole))


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_the_plan_counts_the_bytes_that_are_stored(sim, quantiser):
    devices, model = sim.devices[:2], build(quantiser)
    plan = autoplace.plan(model, dict.fromkeys(devices, "1GiB"))
    gc.collect()
    before = sim.used_bytes
    autoplace.attach(model, plan)
    stored = {device: sim.used_bytes[device] - before[device] for device in devices}
    assert plan.peak_bytes == pytest.approx(stored, rel=0.01)
    assert sum(stored.values()) < 0.4 * sum(weight.nbytes for weight in tiny.flux2().parameters())


LOADERS = {
    "bitsandbytes-int8": lambda library: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "bitsandbytes-nf4": lambda library: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "torchao.quantization-int8": lambda library: transformers.TorchAoConfig(library.Int8WeightOnlyConfig()),
    "optimum.quanto-int8": lambda library: transformers.QuantoConfig("int8"),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_quantising_while_transformers_loads(rig, tmp_path, loader):
    first, second = rig.accelerators(2)
    library, bare, batch = pytest.importorskip(loader.partition("-")[0]), tiny.llama(), on(first, text_batch())
    bare.save_pretrained(tmp_path)

    def step(device_map, prepare):
        model = type(bare).from_pretrained(
            tmp_path, device_map=device_map, quantization_config=LOADERS[loader](library)
        )
        assert type(model.model.layers[0].mlp.up_proj.weight) is not nn.Parameter
        torch.manual_seed(1)
        model = get_peft_model(prepare(model), lora("q_proj"))
        loss = model(**batch).loss
        loss.backward()
        return loss, gradients(model)

    got = step(complete(bare, tiny.LLAMA_SPLIT), autoplace.attach)
    assert {gradient.device for gradient in got[1].values()} == {first, second}
    same(got, step({"": 0}, lambda model: model))
