"""A seeded sample of the differential fuzzer."""

import collections

import pytest

from autoplace.runtime.checkpointing import relay
from tests.runtime import alternating, fuzzer


def test_random_programs_give_the_one_device_result(rig):
    verdicts = {seed: fuzzer.judge(seed, rig.accelerators(2)) for seed in range(250)}
    assert {seed: found for seed, found in verdicts.items() if found[0] in ("different", "raised")} == {}
    assert collections.Counter(verdict for verdict, _ in verdicts.values())["equal"] > 150


def test_the_fuzzer_notices_lost_writes(rig, monkeypatch):
    monkeypatch.setattr("autoplace.transfer.overwrite", lambda *_: None)
    assert any(fuzzer.judge(seed, rig.accelerators(2))[0] == "different" for seed in range(100))


def judge_alternating(rig, seed):
    count = min(2 + seed % 2, max(len(rig.devices), 2))
    return alternating.judge(seed, rig.accelerators(count), getattr(rig, "simulation", None))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_early_recomputation_changes_nothing_on_alternating_maps(rig):
    verdicts = {seed: judge_alternating(rig, seed) for seed in range(60)}
    assert {seed: found for seed, found in verdicts.items() if found[0] in ("different", "raised")} == {}
    assert collections.Counter(verdict for verdict, _ in verdicts.values())["equal"] > 40


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_the_fuzzer_notices_a_recomputation_that_backward_did_not_need(rig, monkeypatch):
    monkeypatch.setattr(relay.region_graph, "will_run", lambda node: True)
    assert any(judge_alternating(rig, seed)[0] == "different" for seed in range(60))
