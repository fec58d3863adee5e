"""What cannot be repaired is explained."""

import sys
import traceback

import pytest
import torch
from torch import nn

import autoplace
from tests.bodies import Layer, Pair, placed, rows, split
from tests.rig import MISMATCH, same


def note_of(function, *args, kind=RuntimeError):
    with pytest.raises(kind) as caught:
        function(*args)
    assert type(caught.value) is kind
    (note,) = caught.value.__notes__
    return note, caught.value


def test_a_mismatch_under_never(rig):
    def residual(m, x):
        hidden = m.b(m.a(x))
        return x + hidden

    model = placed(nn.Sequential(Pair(residual)), {"0.a": rig.a, "0.b": rig.b}, repair="never")
    note, error = note_of(model, rows().to(rig.a))
    assert "in 0 (Pair)" in note
    assert f"x on {rig.a}, hidden on {rig.b}" in note and f"b.weight, b.bias on {rig.b}" in note
    assert "repair='auto'" in note
    assert "return x + hidden" in [frame.line for frame in traceback.extract_tb(error.__traceback__)]


def test_other_errors_pass_through_untouched(rig):
    with pytest.raises(RuntimeError, match="shapes") as caught:
        placed(Pair(), split(rig))(torch.ones(3, 5))
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.filterwarnings("ignore")
def test_data_parallel_around_a_split_model(rig, monkeypatch):
    monkeypatch.setattr(sys.modules[nn.DataParallel.__module__], "_check_balance", lambda devices: None)
    rig.accelerators(2)
    model = placed(Pair(), split(rig))
    wrapper = nn.DataParallel(model, device_ids=[0, 1])
    autoplace.detach(model)
    autoplace.attach(wrapper)
    note, error = note_of(wrapper, rows().to(rig.a))
    assert "must have its parameters and buffers on device" in str(error)
    assert "DistributedDataParallel" in note and f"b.bias on {rig.b}" in note


class Stack(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.layers = [nn.Linear(4, 4)]

    def forward(self, x):
        return self.layers[0](super().forward(x))


def test_layers_in_a_plain_list(rig):
    model, x = Stack(), rows()
    note, _ = note_of(placed(model, rig.b, repair="never"), x)
    assert "Stack.layers keeps layers in a plain list" in note and "nn.ModuleList" in note
    attached = placed(model, rig.b)
    with pytest.warns(UserWarning, match=r"Stack\.layers keeps layers in a plain list.*optimizer") as caught:
        same([attached(x), attached(x)], [model(x)] * 2)
    assert len(caught) == 1


def test_a_trusted_module_that_fails_is_watched_again(rig):
    model, x = nn.BatchNorm1d(4, affine=False).eval(), rows()
    attached = placed(model, rig.b, hooks="boundaries")
    attached(x)
    attached.running_mean = attached.running_mean.to(rig.a)
    note, _ = note_of(attached, x)
    assert "Call attach again" in note
    same(attached(x), model(x))


def test_a_kernel_that_autoplace_cannot_see(rig):
    def kernel(m, x):
        with torch._C.DisableTorchFunction():
            return x + torch.ones(4)

    with pytest.raises(RuntimeError, match=MISMATCH) as caught:
        placed(Layer(kernel), rig.b)(rows())
    assert "raw kernel" in caught.value.__notes__[0]
