"""Streamed weights that are mapped from files need no RAM of their own, and cost the disk's time."""

import json
import sys
import warnings

import pytest
import torch
import yaml

import autoplace
from autoplace.cli import main
from autoplace.planning.mapped import mapped_weights
from tests import tiny
from tests.planning.support import document
from tests.rig import CPU, same
from tests.streaming.support import BLOCK_BYTES, Stack, step

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not list a process's mappings")

SPEEDS = {"link": 1e9, "flops": 4e9}
DISK_WARNING = "the disk sets the speed"
LLAMA_BUDGETS = {0: "200KiB", "cpu": "50KiB"}


@pytest.fixture
def mapped(tmp_path):
    model = Stack(12)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    return model


def planned(model, host_blocks, train=False, speeds=SPEEDS, **options):
    budgets = {0: 5 * BLOCK_BYTES} | ({} if host_blocks is None else {"cpu": int(host_blocks * BLOCK_BYTES)})
    example = torch.ones(2, 4)
    return autoplace.plan(model, budgets, example=example, train=train, stream=True, speeds=speeds, **options)


def streaming_of(plan):
    return document(plan)["streaming"]


def test_a_small_host_takes_mapped_weights_and_refuses_private_ones(rig, mapped):
    private, gpu = Stack(12), rig.devices[0]
    private.load_state_dict(mapped.state_dict())
    with pytest.raises(autoplace.DoesNotFitError, match="on cpu"):
        planned(private, 1, train=True)
    with pytest.warns(UserWarning, match=DISK_WARNING):
        plan = planned(mapped, 1, train=True)
    assert plan.peak_bytes[CPU] == 0
    assert streaming_of(plan)["mapped"]["nbytes"] == len(plan.streamed) * BLOCK_BYTES > 4 * BLOCK_BYTES
    assert DISK_WARNING in " ".join(str(plan).split()) and DISK_WARNING in plan._repr_html_()
    same(step(autoplace.attach(mapped, plan), gpu), step(private.to(gpu), gpu))


def test_only_the_private_part_counts_against_the_host(mapped):
    for weight in mapped.blocks[6:].parameters():
        weight.data = weight.data.clone()
    plan = planned(mapped, 100)
    copied = [name for name in plan.streamed if int(name.rpartition(".")[2]) >= 6]
    assert 0 < plan.peak_bytes[CPU] == len(copied) * BLOCK_BYTES < streaming_of(plan)["host_bytes"]
    with pytest.raises(autoplace.DoesNotFitError, match="are mapped from files and not counted"):
        planned(mapped, len(copied) - 0.5)


def test_with_room_in_ram_nothing_is_read_and_nothing_warns(mapped):
    with warnings.catch_warnings(action="error"):
        plan = planned(mapped, 14)
    assert streaming_of(plan)["mapped"]["read_bytes"] == 0
    assert streaming_of(plan)["slowdown"] == streaming_of(planned(Stack(12), 14))["slowdown"]


@pytest.mark.filterwarnings(f"ignore:.*{DISK_WARNING}")
@pytest.mark.parametrize("cached", [0, 3, 6])
def test_what_a_step_reads(mapped, cached):
    """Inference runs one way, and always wants the block that was dropped last. Backward begins among cached blocks."""
    inference, training = (planned(mapped, 2 + cached, train) for train in (False, True))
    assert streaming_of(inference)["mapped"]["read_bytes"] == len(inference.streamed) * BLOCK_BYTES
    misses = 2 * (len(training.streamed) - cached) if cached else 2 * len(training.streamed) - 1
    assert streaming_of(training)["mapped"]["read_bytes"] == misses * BLOCK_BYTES


@pytest.mark.filterwarnings(f"ignore:.*{DISK_WARNING}")
def test_a_slow_disk_costs_what_a_link_of_its_speed_would(mapped):
    from_disk = streaming_of(planned(mapped, 1, speeds=SPEEDS | {"disk": 1e7}))["slowdown"]
    assert from_disk == pytest.approx(streaming_of(planned(Stack(12), 99, speeds=SPEEDS | {"link": 1e7}))["slowdown"])
    assert from_disk > 10 * streaming_of(planned(mapped, 99, speeds=SPEEDS | {"disk": 1e7}))["slowdown"]


@pytest.mark.parametrize("disk", [0, -1, "fast", float("nan"), float("inf"), True])
def test_a_bad_disk_speed(mapped, disk):
    with pytest.raises(autoplace.PlacementError, match="the disk's bytes"):
        planned(mapped, 99, speeds={"disk": disk})


def test_cached_files_are_not_counted_twice_in_a_measured_host(rig, mapped, monkeypatch):
    monkeypatch.setattr("autoplace.hardware.host_memory.total_bytes", lambda: 100 * BLOCK_BYTES)
    monkeypatch.setattr("autoplace.hardware.host_memory.free_bytes", lambda: 10 * BLOCK_BYTES)
    with pytest.warns(UserWarning, match=DISK_WARNING):
        assert streaming_of(planned(mapped, None))["mapped"]["room"] == 3 * BLOCK_BYTES


def test_for_another_machine_the_plan_says_how_much_ram_would_do(mapped):
    plan = autoplace.plan(mapped, {99: 5 * BLOCK_BYTES}, stream=True, speeds={"disk": 1e5})
    assert "of RAM to spare, the disk sets the speed" in " ".join(str(plan).split())


def test_weights_that_will_be_cast_are_private(mapped):
    assert streaming_of(planned(mapped, 99, assume_dtype=torch.float32))["mapped"] is not None
    assert streaming_of(planned(mapped, 99, assume_dtype=torch.bfloat16))["mapped"] is None
    llama = tiny.llama(layers=8).to("meta")
    narrow = autoplace.plan(llama, {0: "70KiB"}, stream=True, assume_dtype=torch.float8_e4m3fn)
    assert streaming_of(narrow)["mapped"] is None


def test_shared_memory_is_no_file():
    assert mapped_weights({"": Stack(2).share_memory()}) == set()


def test_the_file_keeps_the_figures(mapped, tmp_path):
    for plan in (planned(mapped, 99), autoplace.plan(mapped, {99: 5 * BLOCK_BYTES}, stream=True)):
        plan.save(tmp_path / "plan.json")
        (tmp_path / "plan.yaml").write_text(yaml.safe_dump(document(plan), sort_keys=False))
        assert autoplace.Plan.load(tmp_path / "plan.json") == autoplace.Plan.load(tmp_path / "plan.yaml") == plan
    damaged = document(plan)
    damaged["streaming"]["mapped"]["disk_speed"] = 0
    (tmp_path / "plan.json").write_text(json.dumps(damaged))
    with pytest.raises(autoplace.PlacementError, match="'disk_speed' is missing or damaged"):
        autoplace.Plan.load(tmp_path / "plan.json")


@pytest.mark.skipif(sys.platform == "win32", reason="transformers does not map its files there")
@pytest.mark.filterwarnings(f"ignore:.*{DISK_WARNING}", "ignore:This plan streams")
@pytest.mark.parametrize("with_the_map", [False, True])
def test_a_meta_models_plan_comes_true_when_it_is_loaded(rig, tmp_path, with_the_map):
    whole, ids = tiny.llama(layers=8), torch.tensor([[5, 6, 7]])
    whole.save_pretrained(tmp_path)
    plan = autoplace.plan(tiny.llama(layers=8).to("meta"), LLAMA_BUDGETS, stream=True)
    model = type(whole).from_pretrained(tmp_path, device_map=plan.device_map if with_the_map else None)
    same(autoplace.attach(model.requires_grad_(False), plan)(ids).logits, whole(ids).logits)
    in_files = mapped_weights({"": model})
    assert streaming_of(plan)["mapped"]["nbytes"] == sum(x.nbytes for x in model.parameters() if id(x) in in_files)


def test_a_meta_model_is_private_if_no_loader_will_map_it(monkeypatch):
    with pytest.raises(autoplace.DoesNotFitError, match="on cpu"):
        planned(Stack(12).to("meta"), 1)
    monkeypatch.setattr(sys, "platform", "win32")
    assert mapped_weights({"": tiny.llama().to("meta")}) == set()


@pytest.mark.skipif(sys.platform == "win32", reason="transformers does not map its files there")
@pytest.mark.parametrize(
    ("stored", "says", "fits"),
    [
        (torch.float32, "config", True),
        (torch.bfloat16, "config", False),
        (torch.float32, "header", True),
        (torch.bfloat16, "header", False),
        (torch.float32, "a damaged header", True),
    ],
)
def test_the_command_counts_weights_as_mapped_unless_loading_casts_them(tmp_path, capsys, stored, says, fits):
    tiny.llama(layers=8).to(stored).save_pretrained(tmp_path)
    if says == "header":
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": None, "torch_dtype": None}))
    else:
        (tmp_path / "model.safetensors").write_bytes(b"\xff" * 40)
    if says == "config":
        (tmp_path / "model.safetensors").unlink()
    flags = ["--stream", "--memory=0=200KiB,cpu=50KiB", "--sequence-length=4", "--dtype=fp32", "--disk-speed=0.5"]
    assert main(["plan", str(tmp_path), *flags]) == (0 if fits else 3)
    printed = " ".join(capsys.readouterr().out.split())
    assert (DISK_WARNING in printed and "at 0.5 GB/s" in printed) == fits
