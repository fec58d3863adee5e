"""A map survives `.to()`."""

import warnings

import pytest
import torch
from torch import nn

import autoplace
from tests.bodies import Pair, placed, rows, split
from tests.rig import CPU, same

pytestmark = pytest.mark.filterwarnings("ignore:The device map of")


def devices(model):
    return [model.a.weight.device, model.b.weight.device]


def test_parking_and_coming_back_warns_once(rig):
    model, x = Pair(), rows()
    attached = placed(model, split(rig))
    assert devices(attached.to("cpu")) == [CPU, CPU]
    with pytest.warns(UserWarning, match="overrode a move") as caught:
        assert devices(attached.to(rig.b)) == [rig.a, rig.b]
        assert devices(getattr(attached.cpu(), rig.kind)()) == [rig.a, rig.b]
    assert len(caught) == 1
    same(attached(x), model(x))


def test_a_move_that_agrees_with_the_map_is_silent(rig):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert devices(placed(Pair(), rig.b).cpu().to(rig.b)) == [rig.b, rig.b]


def test_nothing_is_copied_when_the_weights_are_in_place(rig):
    attached = placed(Pair(), split(rig))
    with rig.watch() as seen:
        nn.Sequential(attached).to(rig.b)
    assert sum(copy.nbytes for copy in seen.copies) == 0
    assert devices(attached) == [rig.a, rig.b]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_dtype_changes_apply(rig, dtype):
    attached = placed(Pair().half(), split(rig))
    attached.register_buffer("steps", torch.tensor(1))
    assert attached.to(rig.b).b.weight.dtype == torch.float16
    attached.to(rig.b, dtype)
    assert (attached.a.weight.dtype, attached.steps.dtype, devices(attached)) == (dtype, torch.int64, [rig.a, rig.b])
    assert devices(attached.half()) == [rig.a, rig.b]


def test_memory_format_changes_apply(rig):
    attached = placed(Pair(b=nn.Conv2d(2, 2, 2)), split(rig))
    assert attached.to(rig.b).b.weight.is_contiguous()
    assert attached.to(rig.b, memory_format=torch.channels_last).b.weight.stride(1) == 1


def test_a_later_layer_joins_its_neighbours(rig):
    attached = placed(Pair(b=Pair()), {"a": rig.a, "b.a": rig.b, "b.b": rig.b})
    attached.b.adapter = nn.Linear(4, 4)
    assert attached.to(rig.b).b.adapter.weight.device == rig.b


def test_to_empty_after_meta(rig):
    assert devices(placed(Pair(), split(rig)).to("meta").to_empty(device=rig.b)) == [rig.a, rig.b]


def test_without_a_map_to_means_what_it_always_did(rig):
    attached = autoplace.attach(Pair())
    attached.b.to(rig.b)
    assert devices(attached.to(rig.b)) == [rig.b, rig.b]


@pytest.mark.filterwarnings("ignore:.*device map")
@pytest.mark.parametrize(("layer", "layout"), [("Conv2d", torch.channels_last), ("Conv3d", torch.channels_last_3d)])
def test_a_memory_format_applies(rig, layer, layout):
    model = torch.nn.Sequential(*(getattr(torch.nn, layer)(2, 2, 2) for _ in range(2)))
    autoplace.attach(model, {"0": rig.a, "1": rig.b}).to(rig.b, memory_format=layout)
    assert model[0].weight.is_contiguous(memory_format=layout) and not model[0].weight.is_contiguous()
