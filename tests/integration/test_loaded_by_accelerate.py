"""`attach` on a model that `from_pretrained(device_map=...)` has already placed and hooked."""

import pytest
import torch
from accelerate import cpu_offload

import autoplace
from tests import tiny
from tests.integration.support import complete, devices_of, flux2_step, text_batch, twins
from tests.rig import CPU, gradients, on, same

CASES = {
    "transformers": (tiny.llama, tiny.LLAMA_SPLIT, text_batch),
    "diffusers": (tiny.flux2, tiny.FLUX2_SPLIT, tiny.flux2_inputs),
}


def load(whole, folder, device_map, **options):
    whole.save_pretrained(folder / "model")
    indexed = {name: device_map_value(device) for name, device in complete(whole, device_map).items()}
    return type(whole).from_pretrained(folder / "model", device_map=indexed, **options)


def device_map_value(device):
    return device.index if isinstance(device, torch.device) else device


def step(model, inputs):
    output = model(**inputs)[0]
    output.square().mean().backward()
    return output


@pytest.mark.parametrize("with_map", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_attach_moves_no_weight_and_a_call_copies_nothing_twice(rig, tmp_path, case, with_map):
    first, _ = rig.accelerators(2)
    build, layout, make_inputs = CASES[case]
    (direct, whole), inputs, device_map = twins(build), make_inputs(), rig.split(layout)
    model = load(whole, tmp_path, device_map)
    with rig.watch() as attaching:
        autoplace.attach(model, device_map if with_map else None)
    assert all(copy.nbytes == 64 for copy in attaching.copies)  # the test of the links

    def copies(model):
        placed = on(first, inputs)
        with rig.watch() as seen, torch.no_grad():
            model(**placed)
        return seen.copies

    assert copies(model) == copies(autoplace.attach(direct, device_map))
    same(step(model, on(first, inputs)), step(whole, inputs))
    same(gradients(model), gradients(whole))


def test_checkpointed_dropout_is_right_only_after_attach(rig, tmp_path):
    first, _ = rig.accelerators(2)
    model, inputs = load(tiny.flux2(), tmp_path, rig.split(tiny.FLUX2_SPLIT)), on(first, tiny.flux2_inputs())
    for block in model.single_transformer_blocks:
        block.norm = torch.nn.Sequential(block.norm, torch.nn.Dropout(0.5))

    def run(checkpointed):
        model.enable_gradient_checkpointing() if checkpointed else model.disable_gradient_checkpointing()
        torch.manual_seed(1)
        flux2_step(model.train(), inputs)
        return gradients(model)

    want = run(checkpointed=False)
    with pytest.raises(AssertionError, match="not close"):
        same(run(checkpointed=True), want)
    autoplace.attach(model)
    same(run(checkpointed=True), want)


@pytest.mark.filterwarnings("ignore:.*map")
def test_a_loaded_model_takes_a_new_map_and_keeps_it(rig, tmp_path):
    first, second = rig.accelerators(2)
    whole, batch = tiny.llama(), text_batch()
    model = autoplace.attach(load(whole, tmp_path, rig.split(tiny.LLAMA_SPLIT)), {"": second, "model.layers.3": first})
    wanted = devices_of(model)
    assert (wanted["model.embed_tokens.weight"], wanted["model.layers.3.mlp.up_proj.weight"]) == (second, first)
    assert devices_of(model.to("cpu").to(first)) == wanted
    same(model(**on(first, batch)).logits, whole(**batch).logits)


def test_detach_leaves_a_loaded_model_working(rig, tmp_path):
    first, _ = rig.accelerators(2)
    whole, batch = tiny.llama(), text_batch()
    model = load(whole, tmp_path, rig.split(tiny.LLAMA_SPLIT))
    loaded_map = dict(model.hf_device_map)
    autoplace.detach(autoplace.attach(model))
    assert model.hf_device_map == loaded_map
    same(model(**on(first, batch)).logits, whole(**batch).logits)


@pytest.mark.parametrize("store", ["cpu", "disk"])
@pytest.mark.parametrize(("case", "block"), [("transformers", "model.layers.1"), ("diffusers", "transformer_blocks.1")])
@torch.no_grad()
def test_offloaded_modules_stay_offloaded_and_work(rig, tmp_path, case, block, store):
    first, _ = rig.accelerators(2)
    build, layout, make_inputs = CASES[case]
    whole, inputs = build(), make_inputs()
    model = load(whole, tmp_path, rig.split(layout) | {block: store}, offload_folder=tmp_path / "offload")
    autoplace.attach(model)
    for _ in range(2):
        output = model(**on(first, inputs))[0]
        same(output, whole(**inputs)[0])
        assert output.device == first
    assert all(weight.is_meta for weight in model.get_submodule(block).parameters())


@torch.no_grad()
def test_a_wholly_offloaded_model_generates(rig):
    (model, whole), ids = twins(tiny.llama), text_batch(1)["input_ids"]
    autoplace.attach(cpu_offload(model, rig.b))
    got = model.generate(ids, max_new_tokens=3, do_sample=False)
    same(got, whole.generate(ids, max_new_tokens=3, do_sample=False))
    assert got.device == CPU
