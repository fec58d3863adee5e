"""Weights that rest in the files that they came from."""

import itertools
import os
import shutil
import threading

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import autoplace
from autoplace.hardware import host_memory
from autoplace.paging.arrivals import Arrivals, Place
from autoplace.paging.files.file_copy import FileCopy
from autoplace.paging.mode import MODE
from tests import tiny
from tests.paging.support import (
    KIB,
    SPEEDS,
    assert_cured,
    exactly,
    page_everything_out,
    page_of,
    paged_out,
    paging,
    small_devices,
)

pytestmark = pytest.mark.usefixtures("either_torch")
HOST = 256 * KIB  # a quarter of the weights


@pytest.fixture
def weights():
    return {f"w{index:02}": torch.randn(64, 64) for index in range(64)}


@pytest.fixture
def path(tmp_path, weights):
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    torch.save(weights, tmp_path / "w.pt")
    return tmp_path / "w.safetensors"


def opened(path, **options):
    with safetensors.safe_open(path, "pt", **options) as file:
        return {name: file.get_tensor(name).to(0) for name in file.keys()}  # noqa: SIM118


def into_existing(path):
    targets = {name: torch.empty(64, 64, device=0) for name in safetensors.torch.load_file(path)}
    for name, tensor in safetensors.torch.load_file(path).items():
        targets[name].copy_(tensor)
    return targets


def through_pinned_memory(path):
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone().pin_memory().to(0) for name in file.keys()}  # noqa: SIM118


LOADERS = {
    "load_file": lambda path: {name: x.to(0) for name, x in safetensors.torch.load_file(path).items()},
    "safe_open": opened,
    "read in place of mapped": lambda path: opened(path, backend="pread"),
    "read into pinned memory, as for CUDA": through_pinned_memory,
    "torch.load": lambda path: {name: x.to(0) for name, x in torch.load(path.with_suffix(".pt"), mmap=True).items()},
    "torch.load to the device": lambda path: torch.load(path.with_suffix(".pt"), "sim:0", mmap=True),
}


def small_machine():
    return paging(128 * KIB, memory={"cpu": HOST})


@pytest.mark.parametrize("loader", LOADERS)
def test_weights_larger_than_device_and_host_together(loader, path, weights):
    small_machine()
    with pytest.raises(autoplace.DoesNotFitError, match="So is the host"):
        [x.to(0) for x in weights.values()]
    loaded = LOADERS[loader](path)
    for _ in range(3):
        exactly([x.sum() for x in loaded.values()], [x.sum() for x in weights.values()])
    exactly(loaded, weights)


def test_the_buffer_for_reading_fits_in_the_hosts_limit(path, weights):
    small_machine()
    loaded, host = opened(path), MODE.ledger.host
    autoplace.enable({"cpu": (limit := host.used)})
    exactly([x.sum() for x in reversed(loaded.values())], [x.sum() for x in reversed(weights.values())])
    assert MODE.ledger.cards[0].bytes_read and host.peak <= limit


def test_a_load_that_ram_cannot_hold_leaves_pinned_memory_for_reading(path, monkeypatch):
    monkeypatch.setattr("autoplace.paging.host._PINNED_SHARE_OF_LIMIT", 1 / 8)
    monkeypatch.setattr("autoplace.paging.arrivals._PINNED_FOR_OTHERS", -64)  # so that weights ask for all of it
    small_machine()
    model = nn.ParameterDict(safetensors.torch.load_file(path)).requires_grad_(False).to(0)
    assert all(weight.sum().isfinite() for weight in model.values())
    assert MODE.ledger.cards[0].copier.reader._buffer.is_pinned()


def test_free_pinned_memory_is_no_reason_to_take_more_ram(path, monkeypatch):
    places = itertools.chain([Place.PINNED], itertools.repeat(Place.UNPINNED))
    monkeypatch.setattr(Arrivals, "place_for", lambda *_: next(places))
    paging(512 * KIB, memory={"cpu": 768 * KIB})
    model = nn.ParameterDict(safetensors.torch.load_file(path)).requires_grad_(False).to(0)
    assert any(isinstance(page_of(weight).copy, FileCopy) for weight in model.values())
    assert MODE.ledger.host.used <= 0.9 * 768 * KIB


def test_weights_that_are_copied_into_a_model(path, weights):
    paging(128 * KIB, memory={"cpu": 1024 * KIB})
    loaded = into_existing(path)
    without_a_file = [torch.ones(64, 64, device=0) for _ in range(48)]
    assert sum(isinstance(page_of(x).copy, FileCopy) for x in loaded.values()) >= len(without_a_file) - 8
    exactly(loaded, weights)


@pytest.mark.parametrize("how", ["to", "device_map", "auto"])
def test_from_pretrained(how, tmp_path):
    reference = tiny.llama(layers=16, width=64).eval()
    reference.save_pretrained(tmp_path)
    nbytes, ids = sum(x.nbytes for x in reference.parameters()), torch.arange(4)[None]
    early = type(reference).from_pretrained(tmp_path) if how == "auto" else None  # mapped before paging begins
    small_devices(nbytes // 4)
    autoplace.enable({"cpu": nbytes // 4}, SPEEDS)
    if how == "device_map":
        model = type(reference).from_pretrained(tmp_path, device_map={"": torch.device("sim:0")})
    else:
        model = autoplace.attach(early, "auto") if early else type(reference).from_pretrained(tmp_path).to(0)
    with torch.no_grad():
        torch.testing.assert_close(model(ids.to(0)).logits.cpu(), reference(ids).logits)


@pytest.mark.parametrize("habit", ["state_dict", "a call before freezing"])
def test_weights_that_were_never_trained_stay_in_their_file(habit, path, weights):
    small_machine()
    model = nn.ParameterDict(opened(path))
    for name in weights:
        if habit == "state_dict":
            model[name].detach()
        else:
            model[name].sum()
            model[name].requires_grad_(False)
        with torch.no_grad():
            exactly(model[name].sum(), weights[name].sum())


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_mapping_that_the_script_writes_through_is_not_relied_on(library, tmp_path):
    paging(128 * KIB)
    buffer = torch.from_numpy(np.memmap(tmp_path / "buffer", np.float32, "w+", shape=4096))
    if library == "torch":
        buffer = torch.empty(0).set_(torch.UntypedStorage.from_file(str(tmp_path / "buffer"), True, 4 * 4096))
    uploaded = [buffer.fill_(index).to(0) for index in range(16)]
    exactly(uploaded, [torch.full((4096,), float(index)) for index in range(16)])


def test_a_cast_holds_only_the_narrow_weights(path, weights):
    paging(128 * KIB, memory={"cpu": 640 * KIB})
    loaded = {name: x.to(0).half() for name, x in safetensors.torch.load_file(path).items()}
    exactly(loaded, {name: x.half() for name, x in weights.items()})


def in_half():
    return {"dtype": torch.bfloat16}


def in_eight_bits():
    from transformers import TorchAoConfig

    return {"quantization_config": TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())}


@pytest.mark.parametrize("narrowing", [in_half, in_eight_bits])
def test_from_pretrained_narrows_on_the_way_and_never_holds_the_wide_model(narrowing, tmp_path):
    wide = tiny.llama(layers=16, width=64)
    wide.save_pretrained(tmp_path)

    def logits():
        model = type(wide).from_pretrained(tmp_path, device_map={"": torch.device("sim:0")}, **narrowing())
        with torch.no_grad():
            return model(torch.arange(4)[None].to(0)).logits

    assert_cured(logits, 0.4, memory={"cpu": int(0.6 * sum(x.nbytes for x in wide.parameters()))})


def test_what_fits_in_ram_is_not_read_again_and_the_rest_is_read_ahead(path, monkeypatch):
    small_machine()
    loaded = [nn.Parameter(x, requires_grad=False) for x in opened(path).values()]
    readers, read_into = [], FileCopy.read_into
    monkeypatch.setattr(FileCopy, "read_into", lambda *x: readers.append(threading.current_thread()) or read_into(*x))
    for _ in range(5):
        readers.clear()
        for weight in loaded:
            weight @ weight
    assert 40 < len(readers) <= 64 - 5 - 8 and threading.main_thread() not in readers
    assert MODE.ledger.host.used <= HOST


def test_cached_weights_give_way_to_pages_that_have_no_file(path, weights):
    small_machine()
    loaded = opened(path)
    for _ in range(3):
        [x.sum() for x in loaded.values()]
    made = [torch.full((64, 64), index, device=0, dtype=torch.float32) for index in range(12)]
    exactly([loaded, made[0]], [weights, torch.zeros(64, 64)])


@pytest.mark.parametrize("when", ["in the source", "on the device, early", "on the device, late"])
def test_a_weight_that_was_changed_does_not_rest_in_its_file(when, path, weights):
    paging(128 * KIB)
    source = safetensors.torch.load_file(path)["w07"]
    if when == "in the source":
        page_everything_out()
        source[60, 0] += 1
    tensor = source.to(0)
    if when != "in the source":
        (paged_out(tensor) if "late" in when else tensor)[60, 0] += 1
    weights["w07"][60, 0] += 1
    exactly(paged_out(tensor), weights["w07"])


def overwrite(path):
    descriptor = os.open(path, os.O_WRONLY)  # as another program would, where no guard sees it
    os.pwrite(descriptor, bytes(path.stat().st_size), 0)
    os.close(descriptor)


def cut_short(path):
    os.close(os.open(path, os.O_WRONLY | os.O_TRUNC))


@pytest.mark.parametrize(("damage", "words"), [(overwrite, "overwritten"), (cut_short, "cut short")])
def test_a_file_that_another_program_changes_gives_an_error(damage, words, path, weights):
    small_machine()
    loaded, contents = opened(path), path.read_bytes()
    page_everything_out()
    damage(path)
    with pytest.raises(autoplace.PlacementError, match=f"w.safetensors has been {words}"):
        [x.sum() for x in loaded.values()]
    descriptor = os.open(path, os.O_WRONLY)
    os.write(descriptor, contents)
    os.close(descriptor)
    exactly(loaded, weights)


CHANGES = {
    "deleted": os.remove,
    "replaced": lambda path: os.replace(path.with_suffix(".pt"), path),
    "torch.save": lambda path: torch.save({}, path),
    "safetensors": lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path),
    "copied over": lambda path: shutil.copyfile(path.with_suffix(".pt"), path),
    "pathlib": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_script_may_change_the_file(change, path, weights):
    paging(128 * KIB)
    loaded = opened(path)
    CHANGES[change](path)
    exactly(loaded, weights)


def test_a_save_over_weights_that_ram_cannot_hold_is_refused(path, weights):
    small_machine()
    loaded, contents = opened(path), path.read_bytes()
    with pytest.raises(autoplace.DoesNotFitError, match="Save under another name"):
        torch.save({}, path)
    assert path.read_bytes() == contents
    exactly(loaded, weights)


@pytest.mark.parametrize(
    ("folder", "files"),
    [
        ("job", {"memory.max": "1000", "memory.current": "700", "memory.stat": "active_file 50\ninactive_file 150"}),
        (
            "memory/job",
            {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "700", "memory.stat": "total_active_file 200"},
        ),
    ],
)
def test_the_host_is_no_larger_than_its_container(folder, files, tmp_path, monkeypatch):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / "memory.max").write_text("max")
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text)
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(host_memory, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "cgroup")
    assert (host_memory.total_bytes(), host_memory.free_bytes()) == (1000, 500)
