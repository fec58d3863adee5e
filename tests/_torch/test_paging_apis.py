"""The private APIs of paging. A guard is skipped where its name is missing, so a rename would otherwise go unseen."""

import threading

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import autoplace
from autoplace._torch import dispatch_stack, operator_api, optimizer_api, proofs, replica_api, storage_api

aten = torch.ops.aten
NEWER_THAN_THE_OLDEST_TORCH = {"_swap_data_ptr_", "_resize_with_addr_"}
STORAGE_METHODS = {*storage_api.READERS, *storage_api.WRITERS, *storage_api.TAKE_OVER} - NEWER_THAN_THE_OLDEST_TORCH
GUARDED = [
    *((torch.UntypedStorage, name) for name in sorted(STORAGE_METHODS)),
    *storage_api.EXPORTERS,
    (torch._C.ScriptModule, "save"),
    (torch._C.ScriptModule, "save_to_buffer"),
    (torch.serialization, storage_api.OPENS_FOR_SAVE),
    (torch.optim.Optimizer, optimizer_api.GROUPING),
    (torch.distributed, replica_api.BROADCAST),
    (threading.Thread, dispatch_stack.THREAD_START),
]


class Recorder(dispatch_stack.TorchDispatchMode):
    def __init__(self, run=lambda op, args, kwargs: op(*args, **kwargs)):
        super().__init__()
        self.seen, self.run = [], run

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return self.run(op, args, kwargs or {})


@pytest.mark.parametrize(("owner", "name"), GUARDED, ids=[name for _, name in GUARDED])
def test_what_is_guarded_exists(owner, name):
    assert callable(getattr(owner, name))


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (dispatch_stack, "push", lambda mode: None),
        (storage_api, "key_of", id),
        (storage_api, "with_geometry", torch.as_strided),
    ],
    ids=["push", "key_of", "with_geometry"],
)
def test_paging_refuses_a_torch_that_has_changed(owner, name, broken, monkeypatch):
    monkeypatch.setattr(proofs.PAGING, "proven", False)
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(autoplace.PlacementError, match="Paging does not work with torch"):
        autoplace.enable()


def test_a_schema_says_what_is_written_and_made():
    schema = operator_api.schema_of(aten.add.out)
    assert (schema.namespace, schema.name, schema.makes_tensors) == ("aten", "add", False)
    assert [x.name for x in schema.parameters if x.is_written and x.is_out] == ["out"]
    assert operator_api.schema_of(aten.add.Tensor).makes_tensors
    assert operator_api.schema_of(aten.set_.source_Storage).parameters[1].is_storage


def test_kinds_of_operator():
    linear, product, add = aten.linear.default, aten.mm.default, aten.add.Tensor
    assert [operator_api.is_composite(op, "cpu") for op in (linear, product)] == [True, False]
    assert [operator_api.has_autocast_rule(op) for op in (product, add)] == [True, False]
    assert [operator_api.is_higher_order(op) for op in (torch.ops.higher_order.cond, add)] == [True, False]


def test_a_mode_sees_inside_a_composite_and_nothing_of_what_is_unobserved():
    x = torch.ones(2, 2)
    with Recorder() as mode:
        operator_api.call_composite(aten.linear.default, (x, x), {})
        operator_api.call_below_modes(aten.neg.default, [x], (x,), {})
        with operator_api.unobserved():
            x + x
    assert mode.seen == [aten.t.default, aten.mm.default]


def test_lazy_signs_can_be_honoured_under_a_mode():
    matrix = torch.randn(3, 3, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    with Recorder(lambda op, args, kwargs: operator_api.honour_lazy_signs() or op(*args, **kwargs)):
        inverse = torch.linalg.pinv(matrix)
    assert torch.equal(inverse, torch.linalg.pinv(matrix))


def test_autocast_can_be_honoured_under_a_mode():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"), Recorder(lambda *_: operator_api.honour_autocast() or torch.mm(x, x)):
        assert x.neg().dtype == torch.bfloat16


def test_backward_passes_have_numbers():
    numbers, weight = [], torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: numbers.append(operator_api.backward_pass_id()))
    for _ in range(2):
        weight.sin().backward()
    assert operator_api.backward_pass_id() < 0 <= numbers[0] < numbers[1]


def test_a_mode_outlives_a_block_that_was_open_when_it_was_inserted():
    ours, x = Recorder(), torch.ones(1)
    try:
        with Recorder():
            dispatch_stack.insert_beneath(ours)
        x.neg()
    finally:
        dispatch_stack.remove(ours)
    assert ours.seen == [aten.neg.default] and dispatch_stack.is_empty()


def test_the_tensors_that_hold_the_bytes():
    left, right = torch.ones(2), torch.zeros(2)
    assert list(map(id, storage_api.dense_parts([TwoTensor(left, right), left]))) == [id(left), id(right), id(left)]
    assert [part.tolist() for part in storage_api.dense_parts([left.to_sparse()])] == [[[0, 1]], [1.0, 1.0]]


@pytest.mark.skipif(not storage_api.CAN_MIRROR, reason="this torch cannot swap a storage's memory")
def test_a_storage_can_show_other_memory():
    tensor, other = torch.zeros(4), torch.arange(4.0)
    tensor.untyped_storage().resize_(0)
    shell = storage_api.shell_at(other.data_ptr(), other.device, other.nbytes)
    storage_api.swap_memory(tensor.untyped_storage(), shell)
    assert torch.equal(tensor, other) and storage_api.size_of(shell) == 0


def test_the_tensors_on_a_storage_are_counted():
    tensor = torch.ones(2)
    view = tensor[1:]
    assert storage_api.tensors_on(view.untyped_storage()) == 2
