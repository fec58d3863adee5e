"""When a card is borrowed, and which blocks it gets."""

import gc
import itertools
import random

import pytest
import torch
from torch import nn

import autoplace
from autoplace.hardware import links
from autoplace.paging.lending import dealing
from autoplace.paging.mode import MODE
from autoplace.transfer.speeds import Speeds
from tests.auto.support import WIDTH, Net, SideAdapter, batch, devices_of, mostly_frozen, places, train
from tests.paging.support import SLOW, SPEEDS, assert_cured, card_of, exactly


def launched(*shares, speeds=SPEEDS):
    simulation = devices_of(*shares)
    autoplace.enable(speeds=speeds)
    return simulation


def cards_of(model):
    return [card_of(block.up.weight) for block in model.blocks]


def with_dropout(model):
    for block in model.blocks:
        block.down = nn.Sequential(block.down, nn.Dropout(0.3))
    return model


@pytest.mark.parametrize(("devices", "reentrant"), [(2, None), (2, True), (3, False)])
def test_dropout_hooks_and_aliases_give_the_result_of_one_card(devices, reentrant):
    def script():
        model = with_dropout(Net(6, reentrant)).to(0)
        mask, held = torch.rand(WIDTH, device=0), model.state_dict()
        model.blocks[-1].up.weight.register_hook(lambda gradient: gradient * mask)
        train(model)
        for block in model.blocks:
            block.up.weight.data.to(0).mul_(0.5)
        assert places(model) == {"sim:0"}
        return held, model(batch())

    simulation, _ = assert_cured(script, 0.25, devices)
    assert all(simulation.peak_bytes.values())


def test_work_that_fits_across_the_cards_stops_paging_and_state_stays_with_its_weight():
    simulation, model = launched(1.7, 1.7), Net(6).to(0)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(5):
        simulation.reset()
        model(batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert max(copy.nbytes for copy in simulation.copies) < 8192 and sorted(set(cards_of(model))) == [0, 1]
    for block in model.blocks:
        assert card_of(optimizer.state[block.up.weight]["exp_avg_sq"]) == card_of(block.up.weight)


@pytest.mark.parametrize(("reentrant", "cuts"), [(False, 11), (None, 1)])
def test_checkpointed_blocks_take_turns_and_then_both_cards_work_at_once(reentrant, cuts):
    simulation, model = launched(0.9, 0.9, speeds=SLOW), mostly_frozen(Net(reentrant=reentrant)).to(0)
    train(model, rows=[4] * 3)
    with simulation.timeline(**SLOW) as line:
        model(batch()).sum().backward()
    seats = cards_of(model)
    assert sum(a != b for a, b in itertools.pairwise(seats)) == cuts and not line.races
    assert (line.seconds < 0.8 * line.busy.total()) == (cuts > 1)


def test_a_model_that_fits_is_dealt_only_if_the_limits_name_the_cards_and_it_gains():
    devices_of(9, 9, 9)
    for memory, speeds, used in ((None, SLOW, {0}), ("0=99%,2=99%", SPEEDS, {0}), ("0=99%,2=99%", SLOW, {0, 2})):
        with autoplace.enable(memory, speeds):
            model = mostly_frozen(Net(reentrant=False)).to(0)
            train(model)
            assert set(cards_of(model)) == used


def test_work_that_fits_stays_although_an_idle_model_was_paged_out():
    simulation = launched(1.5, 1.5)
    idle, model = Net().to(0), mostly_frozen(Net()).to(0)
    train(model, rows=[4] * 6)
    assert MODE.ledger.cards[0].evictions and not simulation.peak_bytes[simulation.devices[1]] and idle


def test_two_models_that_fit_apart_stop_paging():
    simulation = launched(1.6, 1.6)
    teacher, student = (Net().requires_grad_(False).to(0) for _ in range(2))
    for _ in range(4):
        simulation.reset()
        (teacher(batch()) - student(batch())).sum()
    assert max(copy.nbytes for copy in simulation.copies) < 4096


def test_a_separate_network_follows_its_layers():
    def script():
        model = Net().requires_grad_(False).to(0)
        network = nn.ModuleList(SideAdapter(block.up) for block in model.blocks).to(0)
        results = train(model, trained=network)
        assert MODE.ledger is None or [card_of(x.up.weight) for x in network] == cards_of(model) != [0] * 12
        return results

    assert_cured(script, 0.6, devices=2)


def uses_it(monkeypatch):
    return torch.ones(4, device=1)


def is_another_ranks(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")


def is_in_a_group(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)


def is_a_child(monkeypatch):
    monkeypatch.setattr("multiprocessing.parent_process", object)


def is_filled_by_another_program(monkeypatch):
    real = torch.accelerator.get_memory_info
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda x: (real(x)[0] // (1 + x), real(x)[1]))


def is_kept_busy(monkeypatch):
    monkeypatch.setattr(torch.sim, "utilization", lambda index: 90, raising=False)


def has_a_faulty_link(monkeypatch):
    monkeypatch.setattr(links, "delivers", lambda source, target, count: source.index == 0)


def is_not_named(monkeypatch):
    autoplace.enable("0=100%")


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (uses_it, "the script uses it"),
        (is_another_ranks, "one of several"),
        (is_in_a_group, "one of several"),
        (is_a_child, "a sibling"),
        (is_filled_by_another_program, "other programs have"),
        (is_kept_busy, "keeps it busy"),
        (has_a_faulty_link, "arrived with other values"),
        (is_not_named, "do not name it"),
    ],
)
def test_a_card_that_is_not_ours_is_left_alone_and_one_line_says_why(cause, words, monkeypatch, capsys):
    launched(0.7, 0.7)
    reference, kept = Net().requires_grad_(False), cause(monkeypatch)
    want, model = reference(batch(device="cpu")), reference.to(0)
    for _ in range(3):
        exactly(model(batch()), want)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "sim:1" in line]
    assert "is left alone" in line and words in line and set(cards_of(model)) == {0}, kept


def test_the_scripts_wait_covers_the_borrowed_card():
    simulation, model = launched(0.7, 0.7, speeds=SLOW), Net().requires_grad_(False).to(0)
    x = batch()
    model(x)
    last = next(block for block in model.blocks if card_of(block.up.weight))
    for wait in (
        torch.sim.synchronize,
        torch.accelerator.synchronize,
        lambda: torch.sim.current_stream().synchronize(),
    ):
        with simulation.timeline(**SLOW) as line:
            last(model.stem(x))
            wait()
            assert line._host.time == line.seconds > line.busy[x.device]


@pytest.mark.parametrize("seed", range(20))
def test_no_deal_is_estimated_to_be_slower_than_one_card(seed):
    draw = random.Random(seed)
    blocks = [dealing.Load(draw.uniform(1e11, 2e12), draw.uniform(1e8, 1e9)) for _ in range(draw.randint(1, 40))]
    work = dealing.Work(
        blocks, draw.randint(1, 1 << 27), backward := draw.choice([0, 1, 2]), bool(backward and seed % 2)
    )
    offers = [
        dealing.Offer(draw.uniform(-1e9, 2e10), Speeds(draw.uniform(5e8, 3e10), draw.uniform(1e12, 2e14)))
        for _ in range(draw.randint(1, 4))
    ]
    deal = dealing.best_deal(work, offers)
    assert dealing.seconds_of(deal, work, offers) <= dealing.seconds_of([0] * len(blocks), work, offers)
    assert not any(dealing.best_deal(work, [offers[0], dealing.Offer(1e12, Speeds(3e10, 1e6))]))


def test_a_model_that_is_called_by_a_method_is_dealt_as_a_whole():
    dealt = []
    for call in (lambda model, x: model(x), lambda model, x: model.forward(x)):
        launched(0.8, 0.8)
        model = Net(6).to(0)
        for _ in range(2):
            call(model, batch()).sum().backward()
        dealt.append(cards_of(model))
        del model
        gc.collect()
        autoplace.disable()
    assert dealt[0] == dealt[1] and set(dealt[0]) == {0, 1}


def test_a_model_whose_weights_are_buffers_is_dealt():
    model = Net(6).requires_grad_(False)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, weight.data)
    launched(0.4, 0.4)
    model.to(0)(batch())
    assert set(cards_of(model)) == {0, 1}


@pytest.mark.parametrize(("modules", "is_bound"), [(10, False), (10_000, True)])
def test_many_small_layers_are_bound_by_python(modules, is_bound):
    work = dealing.Work([dealing.Load(1e12, 1e9, modules)] * 4, crossing=1e6, backward=1, recomputes=True)
    assert dealing.is_bound_by_python(work, dealing.Offer(3e9, Speeds(link=24e9, flops=150e12))) == is_bound
