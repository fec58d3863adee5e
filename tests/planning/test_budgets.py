import warnings
from types import SimpleNamespace

import pytest
import torch

import autoplace
from autoplace.hardware.amounts import free_and_total
from autoplace.testing import simulate
from tests.planning.support import document, mlp, nbytes, slabs


def budgets(max_memory, model=None):
    plan = autoplace.plan(slabs(1) if model is None else model, max_memory)
    return {device["device"]: device["budget"] for device in document(plan)["devices"]}


@pytest.mark.parametrize(
    ("amount", "want"),
    [
        (1000, 1000),
        (32e9, 32 * 10**9),
        ("1000", 1000),
        ("32GiB", 32 * 2**30),
        ("32 gb", 32 * 10**9),
        ("32gb", 32 * 10**9),
        (" 31.5G ", 31_500_000_000),
        ("0.5Ti", 2**39),
        ("50%", 16 * 2**30),
    ],
)
def test_amounts(amount, want):
    assert budgets({0: amount}) == {0: want}


@pytest.mark.parametrize(
    "amount",
    [-1, True, None, 0.9, float("nan"), pytest.param(10**400, id="huge"), "", "lots", "101%", "1.5", "3 GiB x"],
)
def test_bad_amounts_are_repeated_in_the_error(amount):
    with pytest.raises(autoplace.PlacementError, match="is not an amount of memory") as error:
        budgets({0: amount})
    assert repr(amount) in str(error.value)


def test_keys_may_have_gaps_and_any_spelling_and_are_filled_in_order():
    plan = autoplace.plan(slabs(5, 5, 5), {"7": 5, 0: 5, "SIM:3": 5, "cpu": 100})
    assert plan.device_map == {"0": 7, "1": 0, "2": 3}


@pytest.mark.parametrize(
    ("max_memory", "cause"),
    [
        ({}, "names no device"),
        ([], "names no device"),
        ({0: 9, "0": 9}, "two budgets"),
        ({"gpu0": 9}, "not a device"),
        ({0: 9, "disk": 9}, "dispatch_model"),
        ({"cuda:0": 9, "xpu:1": 9}, "mixes cuda and xpu"),
        ({9: "90%"}, "cannot be read here"),
    ],
)
def test_bad_budgets(max_memory, cause):
    with pytest.raises(autoplace.PlacementError, match=cause):
        budgets(max_memory)


def test_measured_budgets_keep_a_reserve_and_count_the_model_as_movable(sim):
    simulate(2, [10**8, 2 * 10**8])
    used = sim.used_bytes
    model, other = mlp().to("sim:0"), torch.empty(4000, dtype=torch.uint8, device="sim:1")
    want = {0: 95 * 10**6 - used[sim.devices[0]], 1: 190 * 10**6 - used[sim.devices[1]] - other.nbytes}
    assert budgets(None, model) == want
    assert nbytes(model) > 0
    assert "reserve of 5%" in str(autoplace.plan(model))
    assert "reserve" not in str(autoplace.plan(model, {0: 10**6}))


@pytest.mark.parametrize(("rank", "ranks", "want"), [(0, 2, [0, 1]), (1, 2, [2, 3]), (2, 3, [2]), (0, 1, [0, 1, 2, 3])])
@pytest.mark.parametrize("max_memory", [None, "90%"])
def test_each_rank_plans_over_its_share_of_the_node(monkeypatch, rank, ranks, want, max_memory):
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert list(budgets(max_memory)) == want
    assert list(budgets({3: 9})) == [3]


def test_ranks_cut_at_the_same_place_whatever_their_free_memory(monkeypatch):
    """DistributedDataParallel groups gradients by device, and aborts if the ranks' groups differ."""
    simulate(4, [10**8, 3 * 10**8, 4 * 10**8, 2 * 10**8])
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert list(autoplace.plan(mlp(8)).split_spec) == ["4"]


def test_more_ranks_than_devices(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "5")
    with pytest.raises(autoplace.PlacementError, match="at most 4 processes"):
        budgets(None)


def test_without_an_accelerator_inference_runs_on_the_cpu_and_training_asks(monkeypatch):
    monkeypatch.setattr("autoplace.planning.budgets.accelerator_type", lambda: None)
    assert autoplace.plan(mlp()).device_map == {"": "cpu"}
    with pytest.raises(autoplace.DoesNotFitError, match=r"fixed=\{'': 'cpu'\}"):
        autoplace.plan(mlp(), train=True)
    assert autoplace.plan(mlp(), train=True, fixed={"": "cpu"}).device_map == {"": "cpu"}


def test_a_share_is_read_without_making_a_context(sim, monkeypatch):
    monkeypatch.setattr(torch.sim, "get_device_properties", lambda _: SimpleNamespace(total_memory=4096), raising=False)
    monkeypatch.delattr(torch.accelerator, "get_memory_info")
    with pytest.raises(autoplace.DoesNotFitError, match=r"offers 2\.00 KiB"):
        autoplace.plan(torch.nn.Linear(32, 32), {1: "50%"})


def test_a_budget_that_leaves_no_margin_is_kept_with_a_warning(sim):
    simulate(2, 1000)
    with pytest.warns(UserWarning, match="1000 B of the 1000 B on sim:0 leaves no margin"):
        plan = autoplace.plan(slabs(990), {0: "100%"})
    assert "nearly fills the budget of sim:0" in str(plan)
    with warnings.catch_warnings(action="error"):
        assert "margin" not in str(autoplace.plan(slabs(500), {0: "92%", 5: "1GiB"}))


def test_holes_in_segments_that_are_in_use_are_not_free(sim, monkeypatch):
    gpu = sim.devices[0]
    before = free_and_total(gpu)[0]
    monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda index: sim.used_bytes[gpu] + 1000)
    stats = torch.accelerator.memory_stats(0) | {"inactive_split_bytes.all.current": 400}
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda index: stats)
    assert free_and_total(gpu)[0] == before + 600
