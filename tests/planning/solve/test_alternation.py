"""A plan alternates blocks where that is faster, and its figures stay true."""

import copy
import itertools
import json
import random

import pytest
import torch
from accelerate.utils import check_device_map
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import autoplace
from autoplace import PlacementError, Plan
from autoplace.planning.solve import step_time
from autoplace.testing import simulate
from benchmarks.planner_training import measured_peaks
from tests.planning.support import ROOMY, document, labelled_tokens, place
from tests.rig import MISMATCH, gradients, same, scatter

FAST_LINK = {"link": 1e10, "flops": 1e8}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, depth=12, width=32, block=Block, **options):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, width), nn.ModuleList(block(width) for _ in range(depth))
        self.head, self.options = nn.Linear(width, 1), {"use_reentrant": False} | options

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, **self.options) if self.training else block(x)
        return self.head(x).square().mean()


def planned(model, budgets=ROOMY, rows=256, **options):
    options = {"train": True, "optimizer": "sgd", "speeds": FAST_LINK} | options
    return autoplace.plan(model, budgets, example=(torch.randn(rows, 4),), **options)


def pattern(plan, model):
    return "".join(str(place(plan, f"blocks.{index}")) for index in range(len(model.blocks)))


def turns(plan, model):
    return len(list(itertools.groupby(pattern(plan, model))))


def step(model, inputs):
    model(**inputs).backward()


def test_blocks_alternate_and_train_as_on_one_device(rig):
    model, x = Net(), torch.randn(256, 4)
    plan = planned(model, dict.fromkeys(rig.accelerators(2), "1GiB"))
    assert pattern(plan, model) == "01" * 6
    check_device_map(model, plan.device_map)
    with pytest.raises(RuntimeError, match=MISMATCH):
        scatter(model, plan.device_map)(x.to(rig.a))
    placed = autoplace.attach(copy.deepcopy(model), plan)
    for twin, device in ((placed, rig.a), (model, "cpu")):
        twin(x.to(device)).backward()
    same(gradients(placed), gradients(model))


def test_a_slower_link_gets_longer_turns_and_at_last_one_cut():
    model = Net(24)
    counts = [turns(planned(model, speeds={"link": link, "flops": 1e8}), model) for link in (1e10, 3e5, 1e3)]
    assert counts[0] == 24 and 2 < counts[1] < 24 and counts[2] == 2


@pytest.mark.parametrize("seed", range(8))
def test_a_plan_is_never_slower_than_one_cut_and_its_peaks_hold(sim, seed):
    """On the modelled clock of simulated devices, which counts products and copies."""
    rng = random.Random(seed)
    model, count, x = Net(rng.randint(6, 14)), rng.choice([2, 3]), torch.randn(256, 4)
    model.blocks[: rng.choice([0, 0, 2])].requires_grad_(False)
    speeds = {"link": 10 ** rng.uniform(4, 8), "flops": 1e8}
    one_cut = planned(model, dict.fromkeys(range(count), "1GiB"), alternate=False)
    budgets = {index: int(rng.uniform(1.05, 2.5) * max(one_cut.peak_bytes.values())) for index in range(count)}
    seconds = []
    for alternate in (False, True):
        plan, simulation = planned(model, budgets, speeds=speeds, alternate=alternate), simulate(count)
        for device, peak in measured_peaks(simulation, copy.deepcopy(model), plan, {"x": x}, step).items():
            if plan.peak_bytes[device]:  # one cut may leave a card empty, but for the caller's input
                assert 0.98 * peak <= plan.peak_bytes[device] <= min(1.15 * peak, budgets[device.index])
        placed = autoplace.attach(copy.deepcopy(model), plan)
        # This clock has no memory-bound work, so its products get the time that the plan expects of all the work.
        flops = 4 * 2 * 256 * sum(weight.numel() for weight in model.parameters())
        without_copies = planned(model, budgets, speeds=speeds | {"link": 1e15}, alternate=False).step_seconds
        with simulation.timeline(flops=flops / without_copies, link=speeds["link"]) as line:
            placed(x.to(0)).backward()
        seconds.append(line.seconds)
        del placed
    assert seconds[1] <= seconds[0]


def test_whole_turns_are_counted_and_given_to_attach(sim):
    model, x = Net(24), torch.randn(256, 4)
    plan = planned(model, speeds={"link": 3e5, "flops": 1e8})
    assert plan._regions_ahead() > 1
    with_plan = measured_peaks(simulate(2), copy.deepcopy(model), plan, {"x": x}, step)
    with_map = measured_peaks(simulate(2), copy.deepcopy(model), plan.device_map, {"x": x}, step)
    for device, peak in with_plan.items():
        assert with_map[device] < 0.98 * peak <= plan.peak_bytes[device] <= 1.1 * peak


def test_turns_are_as_long_as_the_memory_allows():
    model, speeds = Net(24), {"link": 3e5, "flops": 1e8}
    roomy = planned(model, speeds=speeds)
    budget = int(0.93 * max(roomy.peak_bytes.values()))
    tight = planned(model, {0: budget, 1: budget}, speeds=speeds)
    assert tight.step_seconds > roomy.step_seconds and turns(tight, model) > 2
    assert max(tight.peak_bytes.values()) <= budget


def test_a_faster_card_gets_more_blocks(monkeypatch):
    cards = {torch.device("sim", index): step_time.CardSpeed(rate, rate / 190) for index, rate in enumerate((1e8, 3e8))}
    monkeypatch.setattr(
        "autoplace.planning.solve.alternation.machine_of", lambda *_: step_time.MachineSpeeds(cards, 1e10, "")
    )
    model = Net(24)
    assert pattern(planned(model), model).count("1") > 15


class Reads(Block):
    def forward(self, x):
        return super().forward(x if x.sum().item() else -x)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Net(), {"alternate": False}),
        (Net(), {"train": False}),
        (Net(use_reentrant=True), {}),
        (Net(block=Reads), {}),
        (Net(), {"speeds": {"link": 24e9, "flops": 150e12}}),
    ],
    ids=["asked for", "inference", "reentrant", "blocks that read values", "bound by Python"],
)
def test_one_cut_stays_where_turns_would_not_gain(model, options):
    assert turns(planned(model.train(options.get("train", True)), **options), model) == 2


def test_fixed_blocks_stay():
    model = Net()
    found = pattern(planned(model, fixed={"blocks.3": 0, "blocks.4": 0, "blocks.5": 0}), model)
    assert found[3:6] == "000" and "1" in found[:3]


def test_tied_weights_stay_together():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, tie_word_embeddings=True, use_cache=False, **sizes))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    plan = autoplace.plan(model, ROOMY, example=labelled_tokens(), train=True, speeds={"link": 1e10, "flops": 1e7})
    assert place(plan, "lm_head") == place(plan, "model.embed_tokens")
    assert len(list(itertools.groupby(place(plan, f"model.layers.{index}") for index in range(8)))) > 2


def test_speeds_are_measured_on_cards_that_are_here(rig):
    plan = planned(Net(), dict.fromkeys(rig.accelerators(2), "1GiB"), speeds=None)
    assert plan.step_seconds > 0 and "measured speeds" in str(plan)


@pytest.mark.parametrize("reason", ["absent cards", "a replica"])
def test_without_speeds_it_is_one_cut_with_a_note(monkeypatch, reason):
    model, budgets = Net(), {10: "1GiB", 11: "1GiB"} if reason == "absent cards" else ROOMY
    if reason == "a replica":
        monkeypatch.setenv("WORLD_SIZE", "2")
    plan = planned(model, budgets, speeds=None)
    assert plan.step_seconds is None and len(plan.split_spec) == 1 and "give speeds=" in " ".join(str(plan).split())


def test_stages_of_a_pipeline_are_those_of_one_cut():
    assert planned(Net()).split_spec == planned(Net(), alternate=False).split_spec
    example, options = {"net": (torch.randn(256, 4),)}, {"train": True, "optimizer": "sgd", "speeds": FAST_LINK}
    assert (
        autoplace.plan({"net": Net()}, ROOMY, example=example, **options)["net"].split_spec == planned(Net()).split_spec
    )


def test_the_plan_shows_and_saves_its_time(tmp_path):
    plan = planned(Net(24), speeds={"link": 3e5, "flops": 1e8})
    assert f"an estimated {plan.step_seconds:.3g} s" in str(plan) and "Blocks alternate" in plan._repr_html_()
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan

    damaged = document(plan)
    damaged["step_time"]["ahead"] = 0
    (tmp_path / "plan.json").write_text(json.dumps(damaged))
    with pytest.raises(PlacementError, match="'ahead' is missing or damaged"):
        Plan.load(tmp_path / "plan.json")


def test_alternate_takes_only_true_or_false():
    with pytest.raises(PlacementError, match="alternate=4 is not True or False"):
        planned(Net(), alternate=4)


def test_a_trace_does_not_advise_against_the_plans_turns(sim):
    def advice(device_map):
        with autoplace.trace() as crossings:
            autoplace.attach(model, device_map)(torch.randn(8, 4).to(0))
        return str(crossings)

    model = Net()
    plan = planned(model)
    assert "Nothing to change" in advice(plan) and "bounces" in advice(plan.device_map)
    assert "blocks.{0, 2, 4, 6, 8, 10}" in str(plan)


def test_speeds_in_gigabytes_and_teraflops_are_refused():
    with pytest.raises(PlacementError, match="24e9"):
        planned(Net(), speeds={"link": 24, "flops": 150})
