"""New tensors that are not pages yet, and the shortcut for operators that use only those."""

import pytest
import torch
from torch import nn

from autoplace._torch import storage_api
from autoplace.paging import attempts, nursery, operators
from autoplace.paging.mode import MODE
from autoplace.paging.page import TRAINED
from tests.paging.support import (
    KIB,
    SPEEDS,
    assert_cured,
    exactly,
    is_out,
    page_of,
    paged_out,
    paging,
    values,
)

pytestmark = pytest.mark.usefixtures("no_mirror")
WANT = torch.arange(512.0)


@pytest.fixture
def simulation():
    simulation = paging()
    paged_out(values())
    return simulation


@pytest.fixture
def card(simulation):
    return MODE.ledger.cards[0]


def young():
    tensor = values(512) * 1
    assert MODE.ledger.is_young(storage_api.key_of(tensor))
    return tensor


def test_operators_on_young_tensors_are_not_recorded(card):
    tensor = young()
    before = card.schedule.recording.end
    for _ in range(50):
        tensor = tensor + 1
    assert card.schedule.recording.end == before and card.nursery.nbytes == tensor.nbytes
    exactly(tensor, WANT + 50)


def test_an_optimizers_lists_of_young_tensors_are_not_recorded(card):
    tensors = [young(), young()]
    before = card.schedule.recording.end
    torch._foreach_add_(tensors, torch._foreach_mul(tensors, 2))
    assert card.schedule.recording.end == before
    exactly(tensors, [WANT * 3] * 2)


def test_a_list_that_is_half_written_is_not_written_again(card, monkeypatch):
    def fails_midway(tensors, number):
        tensors[0].add_(number)
        raise torch.OutOfMemoryError("out of memory")

    tensors = [young(), young()]
    torch._foreach_add_(tensors, 1)
    monkeypatch.setattr(operators.known[id(torch.ops.aten._foreach_add_.Scalar)], "call", fails_midway)
    with pytest.raises(torch.OutOfMemoryError):
        torch._foreach_add_(tensors, 1)
    exactly(tensors, [WANT + 2, WANT + 1])


def test_one_that_lives_on_becomes_a_page(card):
    tensor, old = young(), values()
    for _ in range(nursery.AGE + 1):
        old.add_(1)
    assert page_of(tensor) is not None and not card.nursery.nbytes
    exactly(paged_out(tensor) + 1, WANT + 1)


def test_the_young_alone_can_overflow_the_device():
    def script():
        kept = [values(256) * 1]
        for _ in range(400):
            kept.append(kept[-1] + 1)
        return [tensor.cpu() for tensor in kept]

    assert_cured(script, 0.4)


def test_room_is_made_before_the_allocator_fails(card, monkeypatch):
    monkeypatch.setattr(type(card), "note_setback", lambda _: pytest.fail("it ran out of memory"))
    kept = [young()]
    for _ in range(200):
        kept.append(kept[-1] + 1)
    assert is_out(kept[0])


def test_the_young_leave_for_an_operator_that_needs_the_whole_device(card):
    kept = [young() for _ in range(16)]
    torch.empty(240 * KIB, dtype=torch.uint8, device=0)
    exactly(kept, [WANT] * 16)


def test_a_young_operand_returns_after_the_last_remedy_has_evicted_it(card):
    tensor = young()

    def kernel(operand):
        if card.evictions == before:
            raise torch.OutOfMemoryError("out of memory")
        return is_out(operand)

    operator, before = operators.describe(torch.ops.aten.neg.default), card.evictions
    with MODE.ledger.holds.holding(tensor):
        assert not attempts.run(MODE.ledger, operator, kernel, (tensor,), {})


def test_a_large_result_of_small_operands_is_a_page(card):
    tensor = young()
    exactly(paged_out(tensor.repeat(16)), WANT.repeat(16))


@pytest.mark.parametrize("use", [lambda weight: weight * 2, lambda weight: weight.view(2, -1)], ids=["itself", "view"])
def test_a_young_weight_is_known_to_be_trained(card, use):
    weight = nn.Parameter(young())
    use(weight)
    assert page_of(weight).role is TRAINED


def test_a_write_on_a_new_stream_is_waited_for(simulation):
    backend = torch.get_device_module("sim")
    with simulation.timeline(**SPEEDS) as timeline:
        tensor, stream = young(), backend.Stream(0)
        stream.wait_stream(backend.current_stream(0))
        with backend.stream(stream):
            tensor.add_(1)
        paged_out(tensor)
        assert not timeline.races
    exactly(tensor, WANT + 1)
