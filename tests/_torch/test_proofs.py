"""With any one private API broken, the feature that needs it refuses to run, and says why."""

import re
import subprocess
import sys

import pytest
import torch
from torch.utils import checkpoint as torch_checkpoint

import autoplace
from autoplace._torch import autograd_api, checkpoint_api, dispatch_api, fake_api, module_api, proofs, tensor_api
from tests.bodies import Pair, placed, rows, split

REFUSAL = rf"does not work with torch {re.escape(torch.__version__)}.*supports torch 2\.10 to 2\.16"


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        return left * right

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


def checkpointed(reentrant):
    def use(rig):
        model = Pair(lambda m, x: torch_checkpoint.checkpoint(m.b, m.a(x), use_reentrant=reentrant))
        placed(model, split(rig))(rows()).sum().backward()

    return use


USES = {
    "attach": lambda rig: autoplace.attach(Pair(), repair="never")(rows()),
    "map": lambda rig: placed(Pair(), split(rig), repair="never"),
    "repair": lambda rig: autoplace.attach(Pair())(rows()),
    "function": lambda rig: placed(Pair(lambda m, x: Product.apply(m.a(x), m.b(x))), split(rig))(rows()),
    "checkpoint": checkpointed(False),
    "reentrant": checkpointed(True),
    "plan": lambda rig: autoplace.plan(Pair(), {0: "1GiB"}),
    "example": lambda rig: autoplace.plan(Pair(), {0: "1GiB"}, example=(rows(),), train=True),
}


def nothing(*_):
    return None


# What is broken, what it is replaced with, a use that needs it, and one that does not.
BREAKS = [
    (module_api, "CALL", "_renamed", "attach", "plan"),
    (module_api, "set_hooks", nothing, "attach", "plan"),
    (module_api, "layout", nothing, "attach", "plan"),
    (module_api, "behaviour", nothing, "attach", "plan"),
    (module_api, "has_other_hooks", nothing, "attach", "plan"),
    (module_api, "children", lambda module: [], "plan", None),
    (module_api, "stores", lambda module: ({}, {}), "attach", None),
    (module_api, "APPLY", "_renamed", "map", "repair"),
    (module_api, "apply_to_own", nothing, "map", "repair"),
    (tensor_api, "memory_of", nothing, "attach", "plan"),
    (tensor_api, "known_version", lambda tensor: 0, "attach", "plan"),
    (tensor_api, "collect_hooks", nothing, "attach", "plan"),
    (tensor_api, "view_base", lambda tensor: tensor, "attach", "plan"),
    (dispatch_api, "push_mode", nothing, "repair", "map"),
    (dispatch_api, "_pop_mode", nothing, "repair", "map"),
    (dispatch_api, "_mode_at", nothing, "repair", "map"),
    (dispatch_api, "mode_count", lambda: 0, "repair", "map"),
    (dispatch_api, "schemas", lambda *_: [], "repair", "map"),
    (dispatch_api, "is_custom_operator", nothing, "repair", "map"),
    (autograd_api, "replace_backward", nothing, "function", "checkpoint"),
    (autograd_api, "gradient_devices", lambda context: [], "function", "checkpoint"),
    (checkpoint_api, "outside_custom_function", lambda: True, "reentrant", "repair"),
    (autograd_api, "backward_pass", lambda: -1, "checkpoint", "function"),
    (checkpoint_api, "saved_tensor_hooks", nothing, "checkpoint", "function"),
    (checkpoint_api, "nodes_made", nothing, "reentrant", "repair"),
    (checkpoint_api, "context_in", nothing, "reentrant", "function"),
    (checkpoint_api, "running_checkpoints", lambda frames: [], "checkpoint", "function"),
    (checkpoint_api.Checkpoint, "take_random_states", nothing, "checkpoint", "function"),
    (fake_api, "FakeTensor", nothing, "example", "plan"),
    (fake_api, "running_node_number", nothing, "example", "plan"),
    (fake_api, "newest_node_number", lambda: -5, "example", "plan"),
    (fake_api, "run_backward", nothing, "example", "plan"),
    (fake_api, "writes_any_argument", nothing, "example", "plan"),
]


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    for feature in proofs.FEATURES:
        monkeypatch.setattr(feature, "proven", False)


@pytest.mark.parametrize("use", USES)
def test_this_torch_passes(rig, use):
    USES[use](rig)
    assert any(feature.proven for feature in proofs.FEATURES)


@pytest.mark.parametrize(("owner", "name", "broken", "needs", "spared"), BREAKS, ids=[each[1] for each in BREAKS])
def test_a_break_stops_only_what_needs_it(rig, monkeypatch, owner, name, broken, needs, spared):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(autoplace.PlacementError, match=REFUSAL):
        USES[needs](rig)
    if spared:
        USES[spared](rig)


def test_a_proof_disturbs_nothing_of_the_callers():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        for feature in proofs.FEATURES:
            feature.require()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_name_that_torch_dropped_does_not_stop_the_import(pytestconfig):
    script = """
import torch
del torch._C._push_on_torch_function_stack, torch._C._autograd._top_saved_tensors_default_hooks
import autoplace
autoplace.attach(torch.nn.Linear(1, 1), repair="never")(torch.ones(1))
autoplace.attach(torch.nn.Linear(1, 1))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert re.search(f"line 6.*Operator repair {REFUSAL}", result.stderr, re.S)
