"""Whole models that were saved with `torch.save(model)`.

Each fixture is `layers()`, saved after a call on two simulated devices: by one of the releases, or in the format of
`autoplace.stored`. They stand for users' files, so never make them again.
"""

import copy
import pickle
import pickletools
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn

import autoplace
from autoplace import stored
from autoplace.runtime import old_pickles
from autoplace.runtime.overrides.method import Method
from tests.rig import same

FIXTURES = sorted(Path(__file__).with_name("fixtures").glob("*.pt"))
FIXTURES_OF = {"0.1.0": ["first", "second", "third"]}  # three releases had this number
ROOT = Path(__file__).parents[2]


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Linear(8, 8) for _ in range(4)])


def our_names(model):
    steps = pickletools.genops(pickle.dumps(model, protocol=2))
    return {name for step, name, _ in steps if step.name == "GLOBAL" and name.startswith("autoplace")}


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
@pytest.mark.parametrize("map_location", [None, "cpu"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_saved_model_loads_and_runs(sim, path, map_location):
    model, want = torch.load(path, map_location, weights_only=False), layers()
    same(model.state_dict(), want.state_dict())
    x = torch.ones(2, 8, device=next(model.parameters()).device)
    same([model(x), copy.deepcopy(model)(x)], [want(x.cpu())] * 2)
    same(autoplace.attach(model, {"": 1, "3": 0})(x), want(x.cpu()))
    same(autoplace.detach(model).cpu()(x.cpu()), want(x.cpu()))


def test_each_release_has_fixtures():
    """The changelog lists the releases. The newest is still being made, and needs files once another follows it."""
    releases = re.findall(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"))
    assert releases[0] == tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    for release in releases[1:]:
        for prefix in FIXTURES_OF.get(release, [release]):
            assert any(path.stem.startswith(f"{prefix}-") for path in FIXTURES), f"save models with {release}"


@pytest.mark.parametrize("form", ["map", "parked", "stream", "graph"])
def test_a_pickle_names_one_function_of_ours(sim, form):
    model = torch.fx.symbolic_trace(layers()) if form == "graph" else layers().requires_grad_(False)
    autoplace.attach(model, {"": 0, "2": 1}, stream=form == "stream")(torch.ones(8))
    model = model.cpu() if form == "parked" else model
    assert our_names(model) == our_names(pickle.loads(pickle.dumps(model))) == {"autoplace.stored restore"}


def test_an_override_that_is_gone_leaves_the_plain_method():
    class Retired(Method):
        def __reduce__(self):
            return stored.as_call("method", "NoSuchOverride", self._module, self._name, self._previous)

    Retired.install(model := layers(), "forward")
    same(pickle.loads(pickle.dumps(model))(torch.ones(8)), layers()(torch.ones(8)))


def test_a_file_from_a_later_release_says_so():
    with pytest.raises(autoplace.PlacementError, match="later release"):
        stored.restore("something new")


def test_a_name_is_provided_although_its_whole_package_is_gone(monkeypatch):
    monkeypatch.setattr(old_pickles, "_STAND_INS", {"autoplace.gone.file": {"Name": 5}})
    old_pickles.provide_names()
    try:
        assert pickle.loads(b"cautoplace.gone.file\nName\n.") == 5
    finally:
        del sys.modules["autoplace.gone.file"]
