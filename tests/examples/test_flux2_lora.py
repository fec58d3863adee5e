import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import Flux2Pipeline, Flux2Transformer2DModel
from PIL import Image
from transformers import Mistral3ForConditionalGeneration

import autoplace
from autoplace.testing import simulate
from examples import captioned_images, toy_flux2
from tests import tiny
from tests.rig import CPU, MISMATCH, gradients, on, same

EXAMPLES = Path(toy_flux2.__file__).parent


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("flux2_lora")


@pytest.fixture
def data(tmp_path):
    return toy_flux2.write_pictures(tmp_path / "data")


@pytest.fixture(scope="module")
def saved_pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    tiny.flux2_pipeline().save_pretrained(folder)
    return folder


def from_disk(saved_pipeline, data):
    return [f"--model={saved_pipeline}", f"--data={data}", "--resolution=16", "--tokens=8", "--lr=1e-2"]


def put_on_one_device(pipe, device):
    """By hand, with no autoplace: the transformer and the VAE on `device`, and the encoder on the CPU."""
    pipe.transformer.to(device)
    pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: on(device, (args, kwargs)), with_kwargs=True)
    pipe.transformer.register_forward_hook(lambda _, args, output: type(output)(sample=output.sample.cpu()))


@pytest.mark.parametrize("variant", ["toy", "bf16", "bf16_fp8"])
def test_losses_and_gradients_equal_the_one_device_run(rig, example, data, saved_pipeline, variant):
    first, *_ = rig.accelerators(2)
    arguments = [] if variant == "toy" else from_disk(saved_pipeline, data)
    options = example.parse([*arguments, "--steps=3", *(["--fp8"] if "fp8" in variant else [])])
    pairs = captioned_images.find(data)[:2]

    def history(pipe, samples):
        steps = example.train(pipe, samples, options)
        return [(loss, {name: x.clone() for name, x in gradients(pipe.transformer).items()}) for loss in steps]

    whole = example.load_pipeline(options)
    wanted_samples = example.encode(whole, pairs, options)
    put_on_one_device(whole, first)

    pipe = example.load_pipeline(options)
    example.place(pipe, options)
    assert len({weight.device for weight in pipe.transformer.parameters()} - {CPU}) > 1
    assert {weight.device for weight in pipe.text_encoder.parameters()} == {CPU}
    rtol, atol = (1e-3, 1e-5) if variant == "toy" else (5e-2, 2e-3)
    with rig.watch() as seen:
        samples = example.encode(pipe, pairs, options)
    assert (first, CPU, 8 * options.tokens) in seen.copies, "the tokens never were on the first device"
    same(samples, wanted_samples, rtol, 10 * atol)
    same(history(pipe, samples), history(whole, samples), rtol, atol)

    autoplace.detach(pipe)
    for stage in (lambda: example.encode(pipe, pairs, options), lambda: history(pipe, samples)):
        with pytest.raises(RuntimeError, match=MISMATCH):
            stage()


def test_fp8_stores_the_frozen_weights_narrow_and_the_lora_wide(example, data, saved_pipeline):
    model = example.load_pipeline(example.parse([*from_disk(saved_pipeline, data), "--fp8"])).transformer
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    assert model.single_transformer_blocks[0].attn.to_qkv_mlp_proj.base_layer.weight.dtype == torch.float8_e4m3fn


def test_every_block_gets_an_adapter_on_its_output(example):
    names = [name for name, _ in example.load_pipeline(example.parse([])).transformer.named_modules()]
    assert sum("attn.to_out" in name and name.endswith("lora_A") for name in names) == 2 + 4


def test_a_real_model_is_refused_without_a_gpu(example, data, saved_pipeline, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.delattr(example, "load_pipeline")
    with pytest.raises(SystemExit, match="needs a GPU"):
        example.main(from_disk(saved_pipeline, data))


def test_the_default_run_learns_and_saves_an_adapter_that_diffusers_loads(tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, EXAMPLES / "flux2_lora.py", "--steps=8"]
    result = subprocess.run(command, cwd=tmp_path, env=hidden, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "simulated devices" in result.stdout
    assert re.search(r"What crossed.*sim:0.*sim:1", result.stdout, re.DOTALL)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", result.stdout).groups())
    assert after < 0.9 * before

    pipe = tiny.flux2_pipeline()
    bare = tiny.render(pipe)
    pipe.load_lora_weights(tmp_path / "flux2-lora", weight_name="pytorch_lora_weights.safetensors")
    assert (tiny.render(pipe) - bare).abs().max() > 1e-2


def test_a_pipeline_on_disk_encodes_each_caption_once_and_saves_what_it_trained(
    rig, example, data, saved_pipeline, monkeypatch
):
    Image.new("L", (40, 24)).save(data / "wide.JPG")
    (data / "wide.txt").write_text("a red square", "utf-8-sig")
    pipes, encodings, load = [], [], example.load_pipeline

    def load_and_watch(options):
        pipes.append(load(options))
        pipes[0].text_encoder.register_forward_hook(lambda *_: encodings.append(1))
        return pipes[0]

    monkeypatch.setattr(example, "load_pipeline", load_and_watch)
    example.main([*from_disk(saved_pipeline, data), "--steps=6", "--fp8", "--output=adapter"])
    assert len(encodings) == 4

    fresh = tiny.flux2_pipeline()
    fresh.load_lora_weights("adapter", weight_name="pytorch_lora_weights.safetensors", adapter_name="default")
    trained, loaded = (
        {name: weight for name, weight in pipe.transformer.named_parameters() if "lora" in name}
        for pipe in (pipes[0], fresh)
    )
    same(loaded, trained)


def test_latents_are_those_that_the_pipeline_decodes(example, data):
    options, picture = example.parse([]), data / "red.png"
    Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 20).save(picture)
    pipe = example.load_pipeline(options)
    (sample,) = example.encode(pipe, [(picture, "a square")], options)

    seen = {}
    pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    replace = {"callback_on_step_end": lambda *_: {"latents": sample["latents"]}}
    decoded = pipe(prompt="a square", **tiny.RENDER, **replace).images
    pixels = pipe.image_processor.preprocess(captioned_images.load(picture))
    same(decoded, pipe.image_processor.postprocess(pipe.vae(pixels).sample, "pt"))
    for name in ("img_ids", "txt_ids", "encoder_hidden_states"):
        same(sample[name], seen[name])


def test_the_full_size_model_fits_two_32_gb_cards_only_with_fp8(sim, example, monkeypatch, data):
    from diffusers import AutoencoderKLFlux2
    from transformers import Mistral3Config

    def on_meta(folder, dtype):
        with torch.device("meta"):
            encoder = Mistral3ForConditionalGeneration(Mistral3Config(tie_word_embeddings=False))
            models = {"transformer": Flux2Transformer2DModel(), "vae": AutoencoderKLFlux2(), "text_encoder": encoder}
        return Flux2Pipeline(**tiny.flux2_pipeline().components | {name: x.to(dtype) for name, x in models.items()})

    def plan(*flags):
        options = example.parse(["--model=FLUX.2-dev", f"--data={data}", *flags])
        return example.place(example.load_pipeline(options), options)

    simulate(2, "32GB")
    monkeypatch.setattr(Flux2Pipeline, "from_pretrained", on_meta)
    monkeypatch.setattr(autoplace, "attach", lambda pipe, plan: pipe)  # there are no weights to move
    peaks = plan("--fp8").peak_bytes
    assert all(15e9 < peaks[device] < 24e9 for device in sim.devices[:2])
    with pytest.raises(autoplace.DoesNotFitError):
        plan()


def pipeline_folder(index, parts=()):
    def make(data):
        for part in ("", *parts):
            Path("model", part).mkdir()
        Path("model/model_index.json").write_text(json.dumps(index))
        return ["--model=model"]

    return make


def changed(name, content):
    def make(data):
        (data / name).unlink() if content is None else (data / name).write_bytes(content)
        return []

    return make


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: ["--data=missing"], "missing is not a folder"),
        (lambda data: ["--data=."], "holds no images"),
        (changed("red.txt", None), "red.png has no caption. Write one in red.txt"),
        (changed("red.txt", b"\xff\xfe"), "red.txt is not UTF-8"),
        (changed("red.png", b"not a picture"), "red.png cannot be read as an image"),
        (lambda data: ["--model=missing"], "missing has no readable model_index.json.*--exclude flux2-dev"),
        (pipeline_folder([]), "model has no readable model_index.json"),
        (pipeline_folder({"_class_name": "FluxPipeline"}), "holds a FluxPipeline"),
        (pipeline_folder({"_class_name": "Flux2Pipeline"}, ["scheduler", "tokenizer"]), "lacks text_encoder, transf"),
        (lambda data: [f"--output={data / 'red.txt'}"], "cannot use .*red.txt"),
    ],
)
def test_bad_folders_are_refused_before_any_model_loads(example, data, monkeypatch, make, message):
    monkeypatch.delattr(example, "load_pipeline")
    with pytest.raises(SystemExit, match=message):
        example.main([f"--data={data}", *make(data)])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--model=folder", "--model needs --data"),
        ("--resolution=500", "not a multiple of 16"),
        ("--steps=0", "not a positive number"),
        ("--lr=nan", "not a positive number"),
    ],
)
def test_bad_flags_are_refused(example, capsys, argument, message):
    with pytest.raises(SystemExit):
        example.parse([argument])
    assert message in capsys.readouterr().err
