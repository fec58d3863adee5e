"""An amount of memory means the same to `plan`, `enable` and the command."""

import json

import pytest
import torch

import autoplace
from autoplace.cli import main
from autoplace.hardware.amounts import read_amounts
from autoplace.hardware.devices import accelerators
from autoplace.testing import simulate
from tests.planning.support import document, mlp

MIB = 1 << 20
MEANINGS = {
    "3MiB": {0: 3 * MIB, 1: 3 * MIB},
    3 * MIB: {0: 3 * MIB, 1: 3 * MIB},
    "0=3MiB": {0: 3 * MIB},
    "3MiB, 2 MiB": {0: 3 * MIB, 1: 2 * MIB},
    "3MiB,cpu=64MiB": {0: 3 * MIB, 1: 3 * MIB, None: 64 * MIB},
    "50%": {0: 4 * MIB, 1: 8 * MIB},
}


@pytest.fixture(autouse=True)
def two_cards():
    simulate(2, ["8MiB", "16MiB"])


def budgets_in(plan_file):
    return {each["device"]: each["budget"] for each in plan_file["devices"]}


@pytest.mark.parametrize(("given", "want"), MEANINGS.items())
def test_plan_and_enable_read_it_alike(given, want):
    assert autoplace.enable(given)._pager.limits == want
    autoplace.disable()
    assert budgets_in(document(autoplace.plan(mlp(), given))) == {key: want[key] for key in want if key is not None}


def test_the_command_reads_it_alike(tmp_path, capsys):
    from transformers import LlamaConfig

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    LlamaConfig(num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--memory", "3MiB", "--sequence-length", "8", "--json"]) == 0
    assert budgets_in(json.loads(capsys.readouterr().out)) == MEANINGS["3MiB"]


def test_without_cards_one_amount_is_for_one():
    assert read_amounts("3MiB", list) == {torch.device("sim", 0): 3 * MIB}


@pytest.mark.parametrize(
    ("given", "message"), [("0=1MiB,0=2MiB", "two budgets"), ("14", "has no unit"), ("", "amount")]
)
def test_bad_text_is_refused(given, message):
    with pytest.raises(autoplace.PlacementError, match=message):
        read_amounts(given, accelerators)
