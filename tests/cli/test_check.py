import contextlib

import pytest
import torch

from autoplace._torch import checkpoint_api, proofs
from autoplace.cli import check, check_lending, check_paging, main
from autoplace.errors import PlacementError
from autoplace.paging.card import Card
from autoplace.paging.lending.lender import Lender
from autoplace.runtime.checkpointing import recompute
from autoplace.testing import simulate
from tests import nullcuda
from tests.rig import DeliversZeros

PAGING_CHECKS = check_paging.checks


@pytest.fixture
def run(capsys, monkeypatch, request):
    if "gpu" not in request.keywords:
        monkeypatch.setattr(check_paging, "checks", lambda devices: ())  # they are slow, and have tests of their own
        monkeypatch.setattr(check_lending, "checks", lambda devices: ())
    elif nullcuda.is_on():  # null cards launch a Triton kernel, but give it no values
        monkeypatch.setattr(
            check_paging, "checks", lambda devices: [x for x in PAGING_CHECKS(devices) if "Triton" not in x[0]]
        )

    def run():
        code, out = main(["check"]), capsys.readouterr().out
        return code, out, [line for line in out.splitlines() if line.startswith("FAULT")]

    return run


def test_a_sound_machine(rig, run):
    code, out, faults = run()
    assert (code, faults) == (0, [])
    for fact in (f"torch {torch.__version__}", "free of", f"copy from {rig.a} to {rig.b}: ", "GB/s", "replays dropout"):
        assert fact in out


def test_one_device_is_split_with_the_host(sim, run):
    simulate(1)
    code, out, _ = run()
    assert code == 0 and "step on cpu, sim:0 equals one device" in out


def test_a_torch_without_process_groups_is_no_fault(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("use_libuv was requested but PyTorch was built without libuv support")

    assert check._try_process_group() == "a process group starts"
    monkeypatch.setattr(torch.distributed, "TCPStore", refuse)
    assert "use one process. It says: use_libuv" in check._try_process_group()


def test_a_faulty_link(rig, run):
    first, second = rig.accelerators(2)
    with DeliversZeros(first, second):
        code, _, faults = run()
    assert code == 6 and f"copy from {first} to {second}: it arrived with other values" in faults[0]


def test_wrong_gradients(rig, run, monkeypatch):
    rig.accelerators(2)
    monkeypatch.setattr(recompute.Region, "will_use", lambda *_: None)
    code, _, faults = run()
    assert code == 6 and len(faults) == 2 and all("replays dropout: " in fault for fault in faults)


def test_an_unsupported_torch(rig, run, monkeypatch):
    monkeypatch.setattr(proofs.CHECKPOINTING, "proven", False)
    monkeypatch.setattr(checkpoint_api, "running_checkpoints", lambda frames: [])
    code, _, faults = run()
    assert code == 6 and "supports torch 2.10" in faults[0]


@pytest.mark.parametrize(("cards", "want"), [([], 0), (["GeForce RTX 4090, driver 550.54"], 6)])
def test_no_accelerator_is_a_fault_only_if_the_driver_has_a_card(run, monkeypatch, cards, want):
    monkeypatch.setattr(check, "accelerators", list)
    monkeypatch.setattr(check, "_cards_of_the_driver", lambda: cards)
    code, out, _ = run()
    assert code == want and ("FAULT  GPU" if cards else "no copy or step was checked") in out


def test_repair_everywhere_is_checked(sim, run, monkeypatch):
    simulate(1)
    monkeypatch.setattr("autoplace.runtime.repair.everywhere.start", lambda user: None)
    code, _, faults = run()
    assert code == 6 and len(faults) == 1 and "repair='everywhere'" in faults[0]


def test_paging_is_checked(sim, monkeypatch):
    checks = dict(PAGING_CHECKS(list(simulate(2).devices)))
    monkeypatch.setattr(Card, "drop_copy", lambda card, page: None)
    with pytest.raises(PlacementError, match="is off by"):
        checks["paged convolutions on sim:0, trained and saved"]()


def test_the_command_includes_paging(sim, run, monkeypatch):
    simulate(1)
    monkeypatch.setattr(check_paging, "checks", PAGING_CHECKS)
    code, out, _ = run()
    assert code == 0 and "ok     paged convolutions on sim:0, trained and saved: within 0e+00" in out


def test_two_cards_are_checked_as_one_device(sim, monkeypatch):
    equal, speed = (function for _, function in check_lending.checks(list(simulate(2).devices)))
    assert equal() == "within 0e+00, with dropout" and "of one card's" in speed()
    monkeypatch.setattr(Lender, "_drawing_at_home", lambda *_: contextlib.nullcontext())
    with pytest.raises(PlacementError, match="is off by"):
        equal()
