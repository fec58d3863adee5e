import json
import subprocess
import sys

import huggingface_hub
import pytest
import torch
import transformers

import autoplace
from autoplace.cli import main
from tests import tiny
from tests.planning.support import ROOMY, nbytes, total
from tests.zoo import ZOO

MEMORY = ("--memory", "1GiB,1GiB")
TOY = (*MEMORY, "--sequence-length", "8", "--resolution", "32x16")


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    tiny.flux2_pipeline().save_pretrained(folder)
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    return folder


@pytest.fixture
def llama(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "llama")
    (tmp_path / "llama" / "model.safetensors").unlink()
    return tmp_path / "llama"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            code = main(["plan", *map(str, arguments)])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


def change_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_pipelines_plan_is_saved_shown_and_accepted(run, pipeline, tmp_path, sim):
    training = ("--train", "--lora-rank", 4, "--checkpointing", "--assume-dtype", "fp8", "--cpu", "text_encoder")
    outputs = ("-o", tmp_path / "plan.json", "--html", tmp_path / "plan.html")
    code, out, _ = run(pipeline, *TOY, *training, *outputs, "--dtype", "fp32")
    plan = autoplace.Plan.load(tmp_path / "plan.json")
    assert (code, out) == (0, f"{plan}\n")
    assert "text_encoder on the CPU: about" in out
    assert "gradient checkpointing" in " ".join(out.split())
    assert "not counted" not in out
    assert plan._repr_html_() in (tmp_path / "plan.html").read_text()
    pipe = tiny.flux2_pipeline()
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    pipe.vae.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    autoplace.attach(pipe, plan)
    assert {weight.device for weight in pipe.transformer.parameters()} == set(sim.devices[:2])


def test_json_is_the_plan_that_python_makes(run, llama):
    code, out, _ = run(llama, *MEMORY, "--json", "--train", "--batch-size", 2, "--sequence-length", 16)
    ids = torch.ones(2, 16, dtype=torch.long)
    example = {"input_ids": ids, "labels": ids, "use_cache": False}
    want = autoplace.plan(tiny.llama(), ROOMY, example=example, train=True)
    assert (code, json.loads(out)["device_map"]) == (0, want.device_map)
    assert sum(device["activations"] for device in json.loads(out)["devices"]) == total(want, "activations")


def test_a_model_that_cannot_be_called_says_that_activations_are_not_counted(run, tmp_path):
    transformers.InformerConfig(prediction_length=4).save_pretrained(tmp_path)
    code, out, _ = run(tmp_path / "config.json", "--memory", "2=1GB,1GB,cpu=1GB")
    assert code == 0
    assert "cannot tell how to call" in out and "Activations are not counted" in out
    assert "sim:3" in out


KINDS = ["bert", "t5", "vit", "clip", "whisper", "wav2vec2", "unet_conditional", "dit", "pixart", "sd3", "flux", "vae"]


@pytest.mark.parametrize("name", KINDS)
def test_example_inputs_for_the_common_kinds(run, tmp_path, name):
    model = ZOO[name]()[0]
    model.save_pretrained(tmp_path)
    code, out, err = run(tmp_path, *MEMORY, "--train", "--json", "--sequence-length", 24, "--resolution", 64)
    assert (code, err) == (0, "")
    assert not any("cannot tell" in note for note in json.loads(out)["notes"])
    assert sum(device["activations"] for device in json.loads(out)["devices"]) > 0


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 5),
        ({"quant_method": "fbgemm_fp8"}, 8 + 1 / 32),
        ({"quant_method": "mxfp4"}, 32),  # the loader finds no GPU for its kernels here
        ({"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"num_bits": 4}}}}, 32),
        ({"quant_method": "awq", "modules_to_not_convert": ["model.layers.*"]}, 32),
        ({"quant_method": "gptq", "bits": "many"}, 32),
    ],
)
def test_a_configs_own_quantisation_is_counted(run, llama, config, bits):
    change_config(llama, quantization_config=config)
    model = tiny.llama()
    matrices = sum(weight.numel() for weight in model.model.layers.parameters() if weight.dim() == 2)
    code, out, _ = run(llama, *TOY, "--json")
    assert code == 0 and "says that it is quantised" in out
    weights = sum(device["weights"] for device in json.loads(out)["devices"])
    assert weights == pytest.approx(nbytes(model) - matrices * (32 - bits) / 8, abs=32)


def test_accumulation_ddp_and_four_bits_are_flags(run, llama):
    code, out, _ = run(
        llama, *TOY, "--train", "--lora-rank", 2, "--assume-dtype", "nf4", "--accumulation", "--ddp", "--json"
    )
    assert code == 0
    assert json.loads(out)["purpose"].endswith("nf4, gradient accumulation, DistributedDataParallel")


def test_a_hub_id_fetches_configs_only(run, pipeline, monkeypatch):
    asked = []

    def download(name, filename, revision):
        asked.append((name, filename, revision))
        return pipeline / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert run("maker/model", *TOY, "--revision", "v2")[0] == 0
    names = ["model_index.json", "text_encoder/config.json", "transformer/config.json", "vae/config.json"]
    assert asked == [("maker/model", name, "v2") for name in names]


def test_an_unreachable_hub(run, monkeypatch):
    def download(name, filename, revision):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    code, _, err = run("maker/model", *MEMORY)
    assert code == 4
    assert "not a folder here" in err


def test_a_failing_hub_is_not_taken_for_a_missing_file(run, monkeypatch):
    def download(name, filename, revision):
        if filename == "config.json":
            raise huggingface_hub.errors.EntryNotFoundError("404")
        failure = (kind := huggingface_hub.errors.HfHubHTTPError).__new__(kind)
        raise huggingface_hub.errors.LocalEntryNotFoundError("500 Server Error") from failure

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    code, _, err = run("maker/model", *MEMORY)
    assert code == 4 and "did not give its model_index.json: 500" in err


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({marker!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(run, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()
    marker = tmp_path / "ran"
    (llama / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    change_config(llama, model_type="own", architectures=["Own"], auto_map=classes)
    code, _, err = run(llama, *TOY)
    assert (code, marker.exists()) == (4, False)
    assert "--trust-remote-code" in err
    code, out, _ = run(llama, *TOY, "--trust-remote-code")
    assert (code, marker.exists()) == (0, True)
    assert "Plan for Own" in out


def test_kernels_that_a_config_names_are_not_loaded(run, llama):
    change_config(llama, attn_implementation="maker/kernel", _attn_implementation="maker/kernel")
    assert run(llama, *TOY)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "want", "cause"),
    [
        (["--memory", "lots"], 2, "not an amount of memory"),
        (["--memory", "31,5GiB"], 2, "31 has no unit"),
        ([*MEMORY, "--checkpointing"], 2, "Add --train"),
        ([*MEMORY, "--train", "--optimizer", "lion"], 2, "adamw8bit"),
        ([*MEMORY, "--assume-dtype", "fp7"], 2, "bf16"),
        ([*MEMORY, "--cpu", "encoder"], 2, "lm_head"),
        (["--memory", "0=95KiB", "--sequence-length", "1"], 3, "Add --assume-dtype bf16"),
        ([*MEMORY, "-o", "absent/plan.json"], 5, "folder does not exist"),
    ],
)
def test_failures_have_their_own_codes_and_no_traceback(run, llama, arguments, want, cause):
    code, out, err = run(llama, *arguments)
    assert (code, out) == (want, "")
    assert cause in err
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no config.json"),
        ("{", "cannot be read as JSON"),
        ("[]", "not a config"),
        ('{"_class_name": "logging"}', "diffusers has no model 'logging'"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "cannot be built"),
    ],
)
def test_unusable_configs(run, tmp_path, content, cause):
    if content:
        (tmp_path / "config.json").write_text(content)
    code, _, err = run(tmp_path, *MEMORY)
    assert code == 4
    assert cause in err


def test_a_failure_leaves_the_output_file_and_can_be_json_or_a_traceback(run, llama, tmp_path):
    (tmp_path / "plan.json").write_text("earlier")
    code, out, err = run(llama, "--memory", "1KiB", "--json", "--debug", "-o", tmp_path / "plan.json")
    assert (code, json.loads(out)["error"]) == (3, "does_not_fit")
    assert "Traceback" in err
    assert (tmp_path / "plan.json").read_text() == "earlier"


def test_the_module_runs_as_a_command(pytestconfig):
    command = [sys.executable, "-m", "autoplace", "plan", "--help"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True)
    assert "3 does not fit" in result.stdout
