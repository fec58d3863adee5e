"""Device maps, and the bad input that `attach` refuses before anything moves."""

import gc

import pytest
import torch
from torch import nn

import autoplace
from autoplace.structure.device_map import lookup
from tests.bodies import Pair, placed, rows, split
from tests.rig import CPU, same


def nested():
    return nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(2, 2) for _ in range(11)), "head": nn.Linear(2, 2)})


def state(model):
    return [weight.device for weight in model.parameters()], [sorted(vars(module)) for module in model.modules()]


def test_the_longest_dotted_key_wins(rig):
    model = autoplace.attach(nested(), {"layers.1": rig.b, "head.bias": rig.b, "": rig.a})
    on_b = [name for name, weight in model.named_parameters() if weight.device == rig.b]
    assert on_b == ["layers.1.weight", "layers.1.bias", "head.bias"]


@pytest.mark.parametrize("name", [1, "1", "{kind}:1", " {KIND}:1 "])
def test_ways_to_write_a_device(rig, name):
    second = rig.accelerators(2)[1]
    name = name.format(kind=rig.kind, KIND=rig.kind.upper()) if isinstance(name, str) else name
    assert placed(Pair(), name).a.weight.device == placed(Pair(), {"": name}).a.weight.device == second


def test_a_buffer_that_is_not_covered_joins_its_module(rig):
    model = autoplace.attach(nn.BatchNorm1d(2), {"weight": rig.b, "bias": rig.b})
    assert model.running_mean.device == rig.b


def test_a_tied_weight_needs_only_one_of_its_names(rig):
    model = Pair(a=nn.Linear(4, 4, bias=False))
    model.a.weight = model.b.weight
    assert autoplace.attach(model, {"b": rig.b}).a.weight.device == rig.b


BAD = {
    "misspelt name": ({"": 0, "haed": 0}, {}, "no such module.*Did you mean 'head'"),
    "name without its parent": ({"": 0, "10.bias": 0}, {}, "Did you mean 'layers.10.bias'"),
    "uncovered": ({"layers": 0}, {}, r"no device to head\.weight, head\.bias.*add the key ''"),
    "empty": ({}, {}, "no device to layers.0.weight.* and 19 more"),
    "missing device": ({"": 0, "head": 99}, {}, "'head'.*no device .*:99.*Choose one of"),
    "no device": ({"": "gpu0"}, {}, "'gpu0' is not a device"),
    "negative": (-1, {}, "-1 is not a device"),
    "disk": ({"": 0, "head": "disk"}, {}, "dispatch_model"),
    "meta": ("meta", {}, "holds no values"),
    "balanced": ("balanced", {}, r"autoplace\.plan"),
    "budgets": ({0: "32GiB"}, {}, "Keys are module names"),
    "repair": (0, {"repair": True}, "repair=True.*'auto', 'always', 'never'"),
    "hooks": (0, {"hooks": "some"}, "hooks='some'.*'boundaries'"),
    "outputs": (0, {"outputs": "home"}, "outputs='home' is not 'caller'"),
    "skip_keys": (0, {"skip_keys": [1]}, "not a list of names"),
    "methods": (0, {"methods": ["smaple"]}, "'smaple'.*no such method"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_changes_nothing(rig, name):
    device_map, options, message = BAD[name]
    for model in (nested(), autoplace.attach(nested(), rig.b)):
        before = state(model)
        with pytest.raises(autoplace.PlacementError, match=message):
            autoplace.attach(model, device_map, **options)
        assert state(model) == before


def test_tied_weights_sent_apart(rig):
    model = Pair()
    model.b.weight = model.a.weight
    with pytest.raises(autoplace.PlacementError, match=r"tied weights apart: a\.weight to .* and b\.weight to"):
        autoplace.attach(model, split(rig))
    assert model.b.bias.is_cpu


@pytest.mark.parametrize("device_map", [None, 0])
def test_weights_still_on_meta(rig, device_map):
    model = Pair(b=nn.Linear(4, 4, device="meta"))
    with pytest.raises(autoplace.PlacementError, match=r"meta device.*b\.weight.*from_pretrained"):
        autoplace.attach(model, device_map)
    assert model.a.weight.is_cpu


@pytest.mark.parametrize("thing", [None, [nn.ReLU()], {"tokenizer": 1}, {"a.b": nn.ReLU()}])
def test_what_is_not_a_model(thing):
    with pytest.raises(autoplace.PlacementError, match=r"Module|component"):
        autoplace.attach(thing)


def test_running_out_of_memory_puts_the_weights_back(rig):
    model, x = Pair(b=nn.Sequential(nn.Linear(4, 1 << 20), nn.Linear(1 << 20, 4))), rows()
    want = model(x)
    gc.collect()  # or what earlier tests left may go meanwhile
    before, used = state(model), rig.used(rig.b)
    with rig.limit_memory(rig.b, used + (30 << 20)), pytest.raises(autoplace.DoesNotFitError, match="back where"):
        autoplace.attach(model, rig.b)
    assert state(model) == before and rig.used(rig.b) == used
    same(model(x), want)


def test_local_device(sim, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert autoplace.local_device() == sim.devices[0]
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert autoplace.local_device() == sim.devices[2]
    monkeypatch.setenv("AUTOPLACE_DEVICE", "cpu")
    assert autoplace.local_device() == CPU


def test_local_device_without_an_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert autoplace.local_device() == CPU


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("LOCAL_RANK", "4", "LOCAL_RANK is 4, but the last device is sim:3"),
        ("LOCAL_RANK", "one", "whole number"),
        ("AUTOPLACE_DEVICE", "sim:9", "AUTOPLACE_DEVICE=sim:9: There is no device"),
        ("AUTOPLACE_DEVICE", "sim:256", "is not a device"),
    ],
)
def test_local_device_refuses(sim, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(autoplace.PlacementError, match=message):
        autoplace.local_device()


def test_one_lookup_serves_maps_and_plans():
    assert lookup({"q.weight": 0, "": 1}, "q.base_layer.weight") == 0
    assert lookup({"q.weight": 0}, "q.bias") is None


def test_all_faults_of_a_map_come_with_the_corrected_map(sim):
    model = torch.nn.ModuleDict({"body": torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("a", "b")})})
    with pytest.raises(autoplace.PlacementError) as caught:
        autoplace.attach(model, {"body.a": 0, "b": 1, "rotary": 0})
    assert [line.split("'")[1] for line in str(caught.value).splitlines()] == ["b", "rotary"]  # no map has all three
    with pytest.raises(autoplace.PlacementError) as caught:
        autoplace.attach(model, {"body.a": 0, "b": 1})
    last = str(caught.value).splitlines()[-1]
    assert last == "Corrected, the map would be: {'body.a': 0, 'body.b': 1}"


def test_a_map_for_names_that_have_been_rearranged_keeps_each_layers_card(sim):
    layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(12))
    model = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"language": torch.nn.ModuleDict({"layers": layers})})})
    with pytest.raises(autoplace.PlacementError) as caught:
        autoplace.attach(model, {f"language.model.layers.{index}": index // 6 for index in range(12)})
    assert str(caught.value).endswith(str({f"model.language.layers.{index}": index // 6 for index in range(12)}))


def test_a_name_that_two_towers_share_goes_with_its_siblings(sim):
    def tower(*names):
        return torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in names})

    inner = torch.nn.ModuleDict({"visual": tower("rotary"), "language_model": tower("rotary", "norm")})
    with pytest.raises(autoplace.PlacementError) as caught:
        autoplace.attach(torch.nn.ModuleDict({"model": inner}), {"visual": 0, "model.norm": 1, "model.rotary": 1})
    assert str(caught.value).endswith("'model.language_model.rotary': 1}")
