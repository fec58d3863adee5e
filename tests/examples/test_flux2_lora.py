import gc
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from PIL import Image

import autoplace
from examples import captioned_images, toy_flux2
from tests import tiny
from tests.integration.test_ddp import free_port
from tests.rig import CPU, MISMATCH, gradients, on, same

EXAMPLES = Path(toy_flux2.__file__).parent
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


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


def on_one_device(model, device):
    """By hand, with no autoplace."""
    model.register_forward_pre_hook(lambda _, args, kwargs: on(device, (args, kwargs)), with_kwargs=True)
    model.register_forward_hook(lambda _, args, output: type(output)(sample=output.sample.cpu()))
    return model.to(device)


def prepared(example, data, *arguments):
    options = example.flags.parse(arguments)
    return options, example.encoding.samples_of(captioned_images.find(data), options)


def saved_state(folder):
    state = torch.load(Path(folder, "training_state.pt"), map_location="cpu")
    return state["weights"], state["optimizer"]


@pytest.fixture
def encoded(example, monkeypatch):
    """What each run encodes: the names of the images, and the captions."""
    runs, encode = [], example.encoding.encode

    def watched(pipe, images, captions, options):
        runs.append(([path.name for _, path in images], [caption for _, caption in captions]))
        encode(pipe, images, captions, options)

    monkeypatch.setattr(example.encoding, "encode", watched)
    return runs


@pytest.mark.parametrize("variant", ["toy, split", "bf16, streamed", "fp8, split", "fp8, streamed"])
def test_losses_and_gradients_equal_the_one_device_run(rig, example, data, saved_pipeline, variant):
    first, second = rig.accelerators(2)
    arguments = [] if "toy" in variant else from_disk(saved_pipeline, data)
    options, samples = prepared(example, data, *arguments, "--steps=2", *["--fp8"] * ("fp8" in variant))
    training, (inputs, _) = example.training, example.training.noisy_inputs(samples[0], torch.Generator())

    def history(model):
        steps = training.train(model, training.optimizer_of(model, options), samples, options)
        return [(loss, {name: x.clone() for name, x in gradients(model).items()}) for _, loss in steps]

    whole, model = example.transformer.load(options), example.transformer.load(options)
    if options.fp8:
        whole.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    if "streamed" in variant:
        with example.transformer.mixed_precision(whole):
            resident = autoplace.plan(whole, {first: "1GB"}, example=inputs, train=True).peak_bytes[first]
        options.memory = {first: resident - 5000}
    example.transformer.place(model, inputs, options)
    devices = {weight.device for weight in model.parameters()}
    assert devices == {first, CPU} if "streamed" in variant else {first, second} <= devices and CPU not in devices
    assert [weight.dtype for weight in model.parameters()] == [weight.dtype for weight in whole.parameters()]
    same(history(model), history(on_one_device(whole, first)), *((1e-3, 1e-5) if "toy" in variant else (5e-2, 2e-3)))
    with pytest.raises(RuntimeError, match=MISMATCH):
        history(autoplace.detach(model))


def test_narrow_blocks_never_gather_on_the_host(rig, example, data, saved_pipeline, monkeypatch):
    options, samples = prepared(example, data, *from_disk(saved_pipeline, data), "--fp8")
    model = example.transformer.load(options)
    monkeypatch.setattr(autoplace, "attach", lambda model, plan: model)
    example.transformer.place(model, example.training.noisy_inputs(samples[0], torch.Generator())[0], options)
    frozen = [x for name, x in model.named_parameters() if "blocks" in name and not x.requires_grad]
    assert {(x.dtype, x.is_cpu) for x in frozen if x.dim() == 2} == {(torch.float8_e4m3fn, False)}
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}


def test_every_block_gets_an_adapter_on_its_output(example):
    names = [name for name, _ in example.transformer.load(example.flags.parse([])).named_modules()]
    assert sum("attn.to_out" in name and name.endswith("lora_A") for name in names) == 2 + 4


def test_the_encoder_streams_unless_told_not_to_and_is_freed(rig, example, data, monkeypatch):
    encoders, load, results = [], example.encoding.load_encoders, {}

    def watched(options, text):
        pipe = load(options, text)
        encoders.append(weakref.ref(pipe.text_encoder))
        return pipe

    monkeypatch.setattr(example.encoding, "load_encoders", watched)
    gc.collect()
    before = rig.used(rig.devices[0])
    for cache, flags in {"streamed": [], "host": ["--cpu-encoder"]}.items():
        with autoplace.trace() as traced:
            results[cache] = list(prepared(example, data, f"--cache={cache}", *flags)[1])
        assert sum(copy.kind == "upload" and "language_model" in copy.module for copy in traced) == (0 if flags else 30)
        assert encoders[-1]() is None and (rig.kind != "sim" or rig.used(rig.devices[0]) == before)
    same(results["streamed"], results["host"])


def test_only_what_has_changed_is_encoded_again(rig, example, data, saved_pipeline, encoded):
    model = shutil.copytree(saved_pipeline, "model")

    def encodes(*flags):
        encoded.clear()
        prepared(example, data, *from_disk(model, data), *flags)
        return encoded[0] if encoded else None

    Image.new("L", (40, 24)).save(data / "wide.JPG")
    (data / "wide.txt").write_text("a red square", "utf-8-sig")
    images, captions = encodes()
    assert (len(images), len(captions), encodes()) == (5, 4, None)
    (data / "red.txt").write_text("a square")
    Image.new("RGB", (32, 32), "navy").save(data / "blue.png")
    assert encodes() == (["blue.png"], ["a square"])
    assert list(map(len, encodes("--resolution=32"))) == [5, 0]
    assert list(map(len, encodes("--tokens=4"))) == [0, 5]
    for part, counts in {"vae": [5, 0], "text_encoder": [0, 5]}.items():
        os.utime(next(Path(model, part).glob("*.safetensors")), (1, 1))
        assert list(map(len, encodes())) == counts


def test_a_real_model_is_refused_without_a_gpu(example, data, saved_pipeline, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.delattr(example, "run")
    with pytest.raises(SystemExit, match="needs a GPU"):
        example.main(from_disk(saved_pipeline, data))


@pytest.mark.slow
def test_the_default_run_learns_and_saves_an_adapter_that_diffusers_loads(tmp_path):
    command = [sys.executable, EXAMPLES / "flux2_lora.py", "--steps=8", "--trace"]
    result = subprocess.run(command, cwd=tmp_path, env=NO_GPU, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "simulated devices" in result.stdout
    assert re.search(r"What crossed.*sim:0.*sim:1", result.stdout, re.DOTALL)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", result.stdout).groups())
    assert after < 0.9 * before

    pipe = tiny.flux2_pipeline()
    pipe.load_lora_weights(
        tmp_path / "flux2-lora", weight_name="pytorch_lora_weights.safetensors", adapter_name="default"
    )
    same(
        {name: x for name, x in pipe.transformer.named_parameters() if "lora" in name},
        saved_state(tmp_path / "flux2-lora")[0],
    )
    assert (tiny.render(pipe) - tiny.render(tiny.flux2_pipeline())).abs().max() > 1e-2


def test_a_resumed_run_equals_an_unbroken_one(sim, example, data, monkeypatch, encoded):
    arguments, draw = [f"--data={data}", "--steps=5", "--save-every=2", "--cache=cache"], example.training.draw

    def interrupted(samples, number, seed):
        if number == 3:
            raise KeyboardInterrupt
        return draw(samples, number, seed)

    example.main([*arguments, "--output=unbroken"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(example.training, "draw", interrupted)
        example.main(arguments)
    assert saved_state("flux2-lora")[1][0]["step"] == 2
    with pytest.raises(SystemExit, match="Give --rank 16"):
        example.main([*arguments, "--resume", "--rank=4"])
    example.main([*arguments, "--resume"])
    same(saved_state("flux2-lora"), saved_state("unbroken"), 0, 0)
    assert len(encoded) == 1


@pytest.mark.slow
def test_two_streaming_replicas_have_the_gradients_of_one_process(sim, example, data):
    arguments = [f"--data={data}", "--steps=3", "--memory=1200KiB"]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launch, f"--master-port={free_port()}", EXAMPLES / "flux2_lora.py", *arguments]
    result = subprocess.run([*command, "--trace"], env=NO_GPU, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert re.search(r"What crossed.*upload", result.stdout, re.DOTALL)

    options, samples = prepared(example, data, *arguments, "--cpu-encoder", "--cache=own")
    model, training = example.transformer.load(options), example.training
    optimizer, weights = training.optimizer_of(model, options), training.trained_weights(model)
    for step in range(3):
        optimizer.zero_grad()
        losses = [training.loss_of(model, *training.draw(samples, 2 * step + rank, 0)) for rank in range(2)]
        torch.stack(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
    # Adam's moments are sums of each step's gradients and of their squares.
    got_weights, moments = saved_state("flux2-lora")
    same(moments, optimizer.state_dict()["state"], 1e-3, 1e-6)
    same(got_weights, weights, 1e-3, 1e-4)


def test_latents_are_those_that_the_pipeline_decodes(example, data):
    picture, pipe, seen = data / "red.png", tiny.flux2_pipeline(), {}
    Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 20).save(picture)
    (sample,) = example.encoding.samples_of([(picture, "a square")], example.flags.parse([]))

    pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    replace = {"callback_on_step_end": lambda *_: {"latents": sample["latents"]}}
    decoded = pipe(prompt="a square", **tiny.RENDER, **replace).images
    pixels = pipe.image_processor.preprocess(captioned_images.load(picture))
    same(decoded, pipe.image_processor.postprocess(pipe.vae(pixels).sample, "pt"))
    for name in ("img_ids", "txt_ids", "encoder_hidden_states"):
        same(sample[name], seen[name])


def test_the_full_size_model_in_fp8_streams_on_one_card_and_not_on_two(sim, example):
    from benchmarks.streaming_plans import full_size, plan_for

    model, inputs = full_size(512)
    assert not plan_for(model, inputs, cards=2, gib=32, fp8=True).streamed
    assert 12 < plan_for(model, inputs, cards=1, gib=24, fp8=True).peak_bytes[CPU] / 2**30 < 20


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
        (lambda data: [f"--cache={data / 'red.txt'}"], "cannot use .*red.txt"),
        (lambda data: ["--resume"], "--resume finds no"),
        (lambda data: [*changed("training_state.pt", b"cut")(data), "--resume", f"--output={data}"], "cannot be read"),
    ],
)
def test_bad_folders_are_refused_before_any_model_loads(example, data, monkeypatch, make, message):
    monkeypatch.delattr(example, "run")
    with pytest.raises(SystemExit, match=message):
        example.main([f"--data={data}", *make(data)])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--model=folder", "--model needs --data"),
        ("--resolution=500", "not a multiple of 16"),
        ("--steps=0", "not a positive number"),
        ("--memory=24", "not an amount of memory"),
        ("--lr=nan", "not a positive number"),
    ],
)
def test_bad_flags_are_refused(example, capsys, argument, message):
    with pytest.raises(SystemExit):
        example.flags.parse([argument])
    assert message in capsys.readouterr().err
