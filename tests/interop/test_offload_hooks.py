"""Weights that a trainer has left on the host."""

import warnings

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook

import autoplace
from tests.auto.support import Net, batch, places, train, twins
from tests.rig import same


@pytest.mark.filterwarnings("ignore:The device map")
@pytest.mark.parametrize("hook_first", [False, True])
def test_a_mapped_model_wakes_up_under_model_cpu_offload(rig, hook_first):
    first, second = rig.accelerators(2)
    model, reference = twins(depth=2)
    steps = [
        lambda: autoplace.attach(model, {"": first, "blocks.1": second}),
        lambda: cpu_offload_with_hook(model, first),
    ]
    for step in steps[:: -1 if hook_first else 1]:
        step()
    for _ in range(2):
        same(train(model, first), train(reference, "cpu"))
        assert places(model) == {str(first), str(second)}
        model.to("cpu")


def test_host_weights_that_no_map_asked_for(rig):
    model = Net(2)
    model.stem.to(rig.b)
    with pytest.warns(UserWarning, match=r"weights on the CPU.*head\.weight"):
        autoplace.attach(model)
    with warnings.catch_warnings(action="error"):
        autoplace.attach(model, {"": "cpu", "stem": rig.b})(batch(device=rig.b))


def test_offloaded_weights_say_that_they_do_not_learn(rig):
    model = autoplace.attach(cpu_offload(Net(1), rig.b))
    with warnings.catch_warnings(action="error"), torch.no_grad():
        model(batch(device=rig.b))
    with pytest.warns(UserWarning, match=r"get no gradients: stem\.weight"):
        model(batch(device=rig.b))
