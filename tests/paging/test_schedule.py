"""The schedule, on the modelled clock. The benchmark has the targets; these show that each part does its job."""

import functools
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autoplace
from autoplace.paging import room
from autoplace.paging.mode import MODE
from autoplace.paging.readings import Listener
from autoplace.paging.schedule import costs, recording
from autoplace.paging.schedule.cursor import Cursor
from autoplace.paging.schedule.recording import Recording
from autoplace.paging.schedule.schedule import Schedule
from autoplace.transfer.speeds import Speeds
from tests.paging.support import KIB, exactly, page_everything_out, small_devices, values

LAYERS, ROWS = 32, 16
SPEEDS = {"flops": 2 * ROWS * 1e9, "link": 4e9 / 1.5}  # a layer's upload takes 1.5 times its forward
WEIGHTS = LAYERS * 16 * KIB


def stack(share, trains=False):
    sim = small_devices(share * WEIGHTS)
    autoplace.enable(speeds=SPEEDS)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(LAYERS))).requires_grad_(trains)
    return sim, model.to(0), torch.ones(ROWS, 64, device=0)


def steady(sim, step, repeats=3):
    MODE.ledger.listener = Listener()  # the report would wait for the device, to time the first steps
    for _ in range(repeats):
        step()
    with sim.timeline(**SPEEDS) as line:
        step()
        assert not line.races and not line.host_waits
    return line


def test_a_loop_over_too_many_weights_hides_its_uploads(monkeypatch):
    sim, model, x = stack(0.75)
    line = steady(sim, lambda: model(x))
    assert line.seconds < 1.02 * sum(line.busy.values())
    assert sum(line.uploaded.values()) < 0.5 * WEIGHTS and sum(line.downloaded.values()) <= x.nbytes  # no weight
    monkeypatch.setattr(Schedule, "page_to_prefetch", lambda *_: None)
    line = steady(sim, lambda: model(x))
    assert line.seconds > 1.3 * sum(line.busy.values())


def test_weights_that_are_no_parameters_are_told_apart_too():
    sim = small_devices(0.75 * WEIGHTS)
    autoplace.enable(speeds=SPEEDS)
    x, weights = torch.ones(ROWS, 64, device=0), [torch.eye(64, device=0) for _ in range(LAYERS)]
    line = steady(sim, lambda: functools.reduce(torch.mm, weights, x), repeats=4)
    assert sum(line.uploaded.values()) < 0.6 * WEIGHTS and sum(line.downloaded.values()) <= x.nbytes


def test_an_operator_that_cannot_fit_is_refused_under_a_schedule_without_uploading_in_vain():
    sim, model, x = stack(0.75)
    for _ in range(3):
        model(x)
    tall = torch.ones(ROWS * LAYERS * 2, 64, device=0)
    sim.reset()
    with pytest.raises(autoplace.DoesNotFitError, match="One operator does not fit"):
        model(tall)
    assert sum(copy.nbytes for copy in sim.copies if copy.source.type == "cpu") < 2 * WEIGHTS


def test_it_finds_its_place_after_other_work_and_other_sizes():
    sim, model, x = stack(0.75)
    steady(sim, lambda: model(x))
    for layer in reversed(model):
        layer.weight.sum()
    model(x[:5])
    line = steady(sim, lambda: model(torch.cat([x, x[:3]])), repeats=2)
    assert line.seconds < 1.05 * sum(line.busy.values())


def test_a_growing_cache():
    sim, model, x = stack(0.85)
    caches = [x[:0]] * LAYERS

    def step():
        hidden = x
        for index, layer in enumerate(model):
            hidden = layer(hidden)
            caches[index] = torch.cat([caches[index], hidden[:1]])

    line = steady(sim, step, repeats=6)
    assert line.seconds < 1.1 * sum(line.busy.values())


@pytest.mark.parametrize("has_buckets", [True, False])
def test_adamw_moves_each_page_once(has_buckets, monkeypatch):
    if not has_buckets:
        monkeypatch.setattr("autoplace.paging.guards.optimizers.install", lambda patches: None)
    sim, model, x = stack(1, trains=True)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    model(x).sum().backward()
    assert (sum(steady(sim, optimizer.step, repeats=5).uploaded.values()) <= 4 * WEIGHTS) == has_buckets


def test_a_wrong_schedule_costs_only_time(monkeypatch):
    draw = random.Random(0)
    monkeypatch.setattr(Cursor, "_jump", lambda self, code: None)
    monkeypatch.setattr(Schedule, "_distance", lambda self, page: draw.randrange(1000))
    _, model, x = stack(0.3)
    exactly([model(x).cpu() for _ in range(3)], [on_the_host(model, x)] * 3)


def on_the_host(model, x):
    x = x.cpu()
    for layer in model:
        x = nn.functional.linear(x, layer.weight.cpu())
    return x


def test_the_recording_stops_growing(monkeypatch):
    monkeypatch.setattr(recording, "LONGEST", 256)
    sim, model, x = stack(0.75)
    line = steady(sim, lambda: model(x), repeats=30)
    schedule = MODE.ledger.cards[0].schedule
    assert schedule.recording.start > 512 and len(schedule.recording.codes) < 256 and len(schedule._victims) < 1200
    assert line.seconds < 1.02 * sum(line.busy.values())


def test_the_device_is_measured_once_unless_speeds_are_given(monkeypatch):
    calls, measure = [], costs.speeds.flops_per_second
    monkeypatch.setattr(costs, "_measured", {})
    monkeypatch.setattr(costs.speeds, "flops_per_second", lambda *args: calls.append(1) or measure(*args))
    small_devices(256 * KIB)
    for speeds, count in ((SPEEDS, 0), (None, 1), (None, 1)):
        with autoplace.enable(speeds=speeds):
            values()
            page_everything_out()
            assert len(calls) == count and min(MODE.ledger.cards[0].schedule.rates) > 0


@pytest.mark.parametrize("seed", range(5))
def test_the_cursor_follows_a_loop_with_strays(seed):
    draw, past = random.Random(seed), Recording()
    cursor, loop, found = Cursor(past), [draw.randrange(40) for _ in range(200)], 0
    for repeat in range(4):
        for code in loop:
            for each in [code] + [1000 + draw.randrange(1000)] * (draw.random() < 0.02):
                position = cursor.find(each, is_landmark=False)
                assert position is None or past.codes[position] == each
                found += repeat == 3 and position is not None and past.end - position > 150
                past.add(each, 0.0, 0, [])
    assert found > 180


def repeating_schedule():
    """It has recorded two products, one with little arithmetic and a large result, and expects them again."""
    schedule = Schedule({}, Speeds(link=1e9, flops=1e9))
    for code, seconds in [(1, 1.0), (2, 1e-6)]:
        schedule.end(code, schedule.begin(code, True, seconds)[0], seconds, 1 << 30, [], [])
    return schedule


def test_the_pace_follows_arithmetic_alone():
    schedule = repeating_schedule()
    for code, seconds in [(1, 2.0), (2, 2e-6)]:
        schedule.begin(code, True, seconds)
        assert schedule._pace == pytest.approx(2)


def test_a_turn_that_starts_late_has_time_for_the_next_upload():
    schedule, page = repeating_schedule(), SimpleNamespace(nbytes=1e9)
    schedule.begin_turn(idle=0)  # a turn and an upload each take about a second
    schedule._up_free = arrival = schedule.now + 1
    assert not schedule._fits_in_turn(page)
    assert schedule.expect_wait(arrival) == pytest.approx(1) and schedule._fits_in_turn(page)


def test_a_prefetch_clears_small_activations_and_no_large_one():
    def page(nbytes, copy, due):
        return SimpleNamespace(nbytes=nbytes, copy=copy, due=due)

    schedule, wanted = repeating_schedule(), page(80, "pinned", 1)
    small, large = [page(70, "pinned", 99), page(10, None, 99)], [page(69, "pinned", 999), page(11, None, 999)]
    assert schedule.best_to_clear([small, large], wanted) is small and not schedule.best_to_clear([large], wanted)


def test_pages_are_copied_out_ahead_beyond_the_room_that_prefetches_leave():
    _, model, x = stack(0.75, trains=True)
    for _ in range(3):
        model(x).sum().backward()
    card = MODE.ledger.cards[0]

    def leaving(headroom):
        card.schedule.headroom, card.next_prefetch = headroom, card.schedule.recording.end + 1
        room.look_ahead(card, 0, 0.0, tuple)
        return card.schedule.leaving_bytes

    assert leaving(0) < leaving(card.budget // 4)
