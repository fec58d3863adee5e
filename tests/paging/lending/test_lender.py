"""Operators on a borrowed card, which the script must not be able to tell from its own."""

import copy
import ctypes
import io
import sys

import pytest
import torch
from torch import nn

import autoplace
from autoplace._torch import operator_api, storage_api
from autoplace.paging.lending.carrier import Carrier
from autoplace.paging.mode import MODE
from autoplace.testing._machine import machine
from tests.paging.support import (
    KIB,
    SPEEDS,
    borrow,
    card_of,
    exactly,
    page_everything_out,
    page_of,
    paged_out,
    seated_on,
    send_away,
    small_devices,
    values,
)

WANT = torch.arange(4096.0)


@pytest.fixture(autouse=True)
def lending(no_mirror):
    simulation = small_devices(256 * KIB, 3)
    autoplace.enable(speeds=SPEEDS)
    borrow(1, 2)
    return simulation


def away(tensor=None, index=1):
    tensor = values() if tensor is None else tensor
    send_away(tensor, index=index)
    assert card_of(tensor) == index and not storage_api.size_of(storage_api.storage_of(tensor))
    return tensor


def test_a_result_is_labelled_with_the_home_card_and_takes_none_of_its_memory(lending):
    tensor = away()
    before = lending.used_bytes[tensor.device]
    result = (tensor * 2).view(64, 64).T[1:].sum(0)
    assert (result.device, card_of(result), lending.used_bytes[tensor.device]) == (tensor.device, 1, before)
    exactly(result, (WANT * 2).view(64, 64).T[1:].sum(0))


def test_a_kernel_that_passes_every_guard_fails_loudly():
    tensor = away()
    with operator_api.unobserved(), pytest.raises(RuntimeError, match="illegal memory access"):
        tensor + 1


def test_a_write_on_any_card_reaches_the_views_on_all():
    tensor = values()
    view = tensor[::2]
    for index in (1, 0, 2, 1, 0, 2):  # after this each card has a copy
        with seated_on(index):
            view.sum()
    for index in (1, 0, 2):
        with seated_on(index):
            tensor.add_(1)
        for reader in (0, 1, 2):
            with seated_on(reader):
                total = view.sum()
            exactly(total, tensor.cpu()[::2].sum())
    exactly(tensor, WANT + 3)


def test_a_tensor_that_both_cards_read_stops_crossing(lending):
    mask = values()
    for turn in range(6):
        lending.reset()
        with seated_on(turn % 2):
            mask + 1
    assert not lending.copies


def test_there_is_one_stream_of_random_numbers():
    def draws(index):
        torch.manual_seed(0)
        own = torch.sim.get_rng_state(1)
        with seated_on(index):
            first = torch.rand(8, device=0)
        assert card_of(first) == index and torch.equal(own, torch.sim.get_rng_state(1))
        return first, torch.rand(8, device=0), torch.sim.get_rng_state(0)

    exactly(draws(1), draws(0))


def test_the_default_generator_advances_when_it_is_given():
    def draws(index):
        generator = torch.Generator("sim:0").manual_seed(0)
        own, machine.cards[0].generator = machine.cards[0].generator, generator
        with seated_on(index):
            results = [torch.rand(8, device=0, generator=generator) for _ in range(2)]
        machine.cards[0].generator = own
        return results

    exactly(draws(1), draws(0))


def test_lists_run_where_their_rows_are(lending):
    tensors = [away(), values(), away(index=2), away()]
    lending.reset()
    torch._foreach_mul_(tensors, [1, 2, 3, 4])
    results = torch._foreach_add(tensors, [4, 3, 2, 1])
    assert not lending.copies and list(map(card_of, results)) == [1, 0, 2, 1]
    exactly(results, [WANT * factor + 5 - factor for factor in (1, 2, 3, 4)])


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.unsqueeze_(0).t_(),
        lambda x: torch.add(x, 1, out=x[:0].clone()),
        lambda x: x.unsafe_split(1024)[1].add_(1) + x[1024:2048],
        lambda x: x.view(torch.int32) + 1,
        lambda x: torch.view_as_complex(x.view(-1, 2)).conj() * 2,
        lambda x: torch.tensor([x[1], x[2]]),
        lambda x: copy.deepcopy(x),
        lambda x: torch.tensor(x.untyped_storage().nbytes()),
        lambda x: torch.tensor(list(repr(x[:3]).partition("device")[0].strip(" ,)").encode())),
    ],
)
def test_unusual_uses(use):
    exactly(use(away()), use(WANT.clone()))


def test_a_view_beyond_the_storage_is_still_refused():
    with pytest.raises(RuntimeError, match="out of bounds"):
        away().as_strided((4097,), (1,))


def test_a_view_in_inference_mode_keeps_its_kind():
    tensor = away()
    with torch.inference_mode():
        made, view = tensor + 1, tensor[1:]
    assert made[1:].is_inference() and not view.is_inference()


def test_saving_does_not_bring_it_home():
    tensor = away()
    page_everything_out()
    torch.save(tensor, file := io.BytesIO())
    assert card_of(tensor) == 1 and b"sim:1" not in file.getvalue()
    exactly(torch.load(io.BytesIO(file.getvalue()), "cpu"), WANT)


def test_a_raw_pointer_brings_it_home_and_keeps_the_block_there(capsys):
    class Clears(nn.Module):
        def forward(self, x):
            with seated_on(1) as seat:
                address = x.data_ptr()
                before = x + 0
                ctypes.memset(address, 0, x.nbytes)
                return before, x + 0, seat.index

    before, after, index = Clears()(away())
    exactly([before, after], [WANT, torch.zeros(4096)])
    assert index == 0 and "stay on sim:0" in capsys.readouterr().err


def test_a_block_that_is_kept_at_home_cancels_the_choice_of_weights_that_stay():
    weight = values()
    page_of(weight).note_dealt(stays=True)
    with seated_on(1):
        MODE.ledger.lender._keep_block_at_home("a kernel")
    assert page_of(weight).stays is None


def test_memory_that_another_library_points_into_stays_at_home():
    tensor = values()
    tensor.__dlpack__()
    address = tensor.data_ptr()
    with seated_on(1):
        first = tensor + tensor[:1]
        ctypes.memset(address, 0, tensor.nbytes)
        second = tensor + 0
        tensor.add_(1)
    exactly([first, second, tensor], [WANT, torch.zeros(4096), torch.ones(4096)])
    assert tensor.data_ptr() == address and card_of(first) == 1


def test_an_operator_that_the_borrowed_card_has_no_room_for_runs_at_home(lending):
    torch.sim.set_per_process_memory_fraction(0.1, 1)
    with seated_on(1) as seat:
        result = values(16384) + 1
    assert seat.index == 0
    exactly(result, torch.arange(1.0, 16385))


def test_a_mistake_names_only_the_home_card():
    with seated_on(1) as seat, pytest.raises(RuntimeError, match="sim:0 and cpu"):
        away() + WANT
    assert seat.index == 1


def test_a_card_that_the_script_begins_to_use_is_given_back(capsys):
    tensor = away()
    own = torch.ones(4, device=1)
    with seated_on(1):
        result = tensor + 1
    assert card_of(result) == card_of(tensor) == 0 and "sim:1 no longer helps" in capsys.readouterr().err
    exactly([result, own], [WANT + 1, torch.ones(4)])


def test_the_scripts_own_stream_orders_copies_from_and_to_the_host(lending):
    tensor, pinned = away(), torch.zeros(4096).pin_memory()
    with lending.timeline() as line:
        pinned.copy_(values(start=1), non_blocking=True)
        tensor.copy_(pinned, non_blocking=True)
        snapshot = (tensor + 1).to("cpu", non_blocking=True)
        torch.sim.current_stream().synchronize()
        assert torch.equal(snapshot, WANT + 2)
    assert not line.races


def test_side_streams_do_not_race_with_crossings(lending):
    side, main = torch.sim.Stream(), torch.sim.current_stream()
    with lending.timeline() as line:
        tensor = values()
        side.wait_stream(main)
        with torch.sim.stream(side):
            tensor[:2048].add_(1)
        with seated_on(1):
            tensor[2048:].add_(1)
        with seated_on(0):
            tensor[2048:].sum()
        with torch.sim.stream(side), seated_on(0):
            tensor[:2048].add_(1)
        main.wait_stream(side)
        exactly(tensor, WANT + 1 + (WANT < 2048))
    assert not line.races


def test_disable_brings_everything_home_or_changes_nothing():
    tensors = [away(index=1 + number % 2) for number in range(20)]
    with pytest.raises(autoplace.DoesNotFitError):
        autoplace.disable()
    assert all(map(card_of, tensors))
    del tensors[4:]
    autoplace.disable()
    exactly(tensors, [WANT] * 4)


def test_ctrl_c_at_any_line_of_a_crossing_loses_nothing():
    def there_and_back(tensor):
        for index in (1, 0):
            with seated_on(index):
                tensor.add_(0)

    def interrupted(countdown):
        def trace(frame, event, _):
            nonlocal countdown
            if (
                frame.f_code.co_filename != Carrier.send.__code__.co_filename
                and "vacate" not in frame.f_code.co_qualname
            ):
                return None
            countdown -= event == "line"
            if not countdown:
                raise KeyboardInterrupt
            return trace

        tensor = values()
        sys.settrace(trace)
        try:
            there_and_back(tensor)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        page_everything_out()
        there_and_back(tensor)
        exactly(tensor, WANT)
        return countdown <= 0

    lines = next(count for count in range(1, 500) if not interrupted(count))
    assert lines > 50 and not MODE.ledger.is_moving()


def test_a_weight_that_moves_keeps_its_place_in_ram():
    weight = paged_out(nn.Parameter(values(), requires_grad=False))
    page_of(weight).note_reading(may_be_trained=False)
    page_of(weight).note_dealt(stays=False)
    address = page_of(weight).copy.address()
    send_away(weight)
    assert page_of(MODE.ledger.twins.with_bytes(weight)).copy.address() == address
    exactly(weight, WANT)
