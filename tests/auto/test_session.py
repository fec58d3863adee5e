"""`enable` and `disable`."""

import builtins
import sys
import threading

import pytest
import torch
from torch import nn

import autoplace
from autoplace._torch import dispatch_stack
from autoplace.paging import capacity
from autoplace.paging.mode import MODE
from tests.auto.support import Net, batch, places
from tests.paging.support import KIB, exactly, is_out, paged_out, paging, small_devices, values
from tests.rig import MISMATCH, same


def patched():
    owners = (torch.Tensor, torch.UntypedStorage, nn.Module, threading.Thread, torch.optim.Optimizer, builtins)
    return [dict(vars(owner)) for owner in owners], list(sys.meta_path), dispatch_stack.is_empty()


def test_a_block_brings_everything_back_and_leaves_no_trace():
    small_devices(256 * KIB, 2)
    before = patched()
    with autoplace.enable("200KiB,200KiB", repair=True):
        tensor, layer = paged_out(values()), nn.Linear(4, 4)
        layer(torch.ones(4))
        assert patched() != before and torch.sim.get_per_process_memory_fraction(0) < 1
    assert patched() == before and torch.sim.get_per_process_memory_fraction(0) == 1 and "_autoplace" not in vars(layer)
    exactly(tensor, torch.arange(4096.0))


@pytest.mark.parametrize(("memory", "cure"), [("14000", "14000MiB"), ("14", "14GiB"), (8, "8GiB"), ([8], "8GiB")])
def test_a_limit_without_a_unit_is_refused(memory, cure, sim):
    with pytest.raises(autoplace.PlacementError, match=cure):
        autoplace.enable(memory)
    assert MODE.ledger is None


def test_disable_refuses_while_the_tensors_do_not_fit():
    paging()
    tensors = [values(start=index) for index in range(24)]
    with pytest.raises(autoplace.DoesNotFitError, match=r"they take 384.00 KiB.*still on"):
        autoplace.disable()
    exactly(tensors[0], torch.arange(4096.0))
    del tensors[12:]
    autoplace.disable()
    autoplace.disable()
    assert MODE.ledger is None
    exactly(tensors[11], torch.arange(11.0, 4107))


def test_an_inner_block_leaves_paging_on_and_a_second_call_changes_the_limit():
    small_devices(1 << 30)
    early = [values() for _ in range(24)]
    autoplace.load_ipython_extension(None)
    with autoplace.enable({0: 256 * KIB}):
        values()
    values()
    assert any(map(is_out, early)) and torch.sim.memory_allocated(0) <= 256 * KIB


def test_a_second_call_keeps_the_limits_that_it_does_not_name():
    small_devices(1 << 30)
    autoplace.enable({0: 256 * KIB})
    autoplace.enable("cpu=1GiB")
    assert any(map(is_out, [values() for _ in range(24)]))


def test_the_blocks_own_error_is_not_hidden():
    small_devices(256 * KIB)
    with pytest.raises(ZeroDivisionError), autoplace.enable():
        tensors = [values() for _ in range(24)]
        len(tensors) / 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": "0"}, "A limit of 0"),
        ({"memory": 0}, "A limit of 0"),
        ({"memory": "cpu=0GiB"}, "A limit of 0"),
        ({"memory": "7=1GiB"}, "no device sim:7"),
        ({"memory": "24"}, "has no unit"),
        ({"memory": {1}}, "not an amount"),
        ({"speeds": {"link": 1}}, "is not understood"),
        ({"repair": "yes"}, "True or False"),
    ],
)
def test_bad_arguments_change_nothing(options, words):
    before = patched()
    with pytest.raises(autoplace.PlacementError, match=words):
        autoplace.enable(**options)
    assert patched() == before


def test_windows_driver_is_held_to_the_free_memory_at_once(monkeypatch):
    monkeypatch.setattr(capacity, "has_windows_driver", lambda: True)
    paging()
    values()
    assert not MODE.ledger.is_busy and torch.sim.get_per_process_memory_fraction(0) < 1


def test_a_share_that_the_script_sets_is_kept():
    small_devices(512 * KIB)
    torch.sim.set_per_process_memory_fraction(0.5, 0)
    with autoplace.enable():
        assert any(map(is_out, [values() for _ in range(24)]))
    assert torch.sim.get_per_process_memory_fraction(0) == 0.5


def evaluated_before_it_is_moved(model):
    return model(batch()), model.to(0)(batch())


def with_a_hard_coded_device(model):
    return model.to(1)(batch(device=1)) + torch.ones(8).to(0), model(batch(device="cpu"))


@pytest.mark.parametrize("script", [evaluated_before_it_is_moved, with_a_hard_coded_device])
def test_repair_needs_no_edit_and_the_error_names_it(script):
    model = Net(2)
    want = model(batch(device="cpu"))
    autoplace.enable()
    with pytest.raises(RuntimeError, match=MISMATCH) as caught:
        script(model)
    assert len(caught.value.__notes__) == 1 and "--repair" in caught.value.__notes__[0]
    autoplace.enable(repair=True)
    same(script(model.cpu())[1], want)


def test_the_error_suspects_the_scripts_own_offloading():
    autoplace.enable()
    model = Net(2).to(0)
    model.blocks[1].to("cpu")
    with pytest.raises(RuntimeError, match=MISMATCH) as caught:
        model(batch())
    assert "own offloading" in caught.value.__notes__[0] and places(model) == {"sim:0", "cpu"}


def test_trainer_sees_one_device(tmp_path):
    from transformers import TrainingArguments

    arguments = TrainingArguments(tmp_path, use_cpu=True, per_device_train_batch_size=3)
    arguments._n_gpu = 2
    with autoplace.enable():
        assert arguments.train_batch_size == 3
    assert arguments.train_batch_size == 6
