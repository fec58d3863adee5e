"""Signal handlers that use tensors."""

import signal

import pytest
import torch

import autoplace
from autoplace.paging.copier import Copier
from tests.paging.support import exactly, paged_out, paging, values

pytestmark = pytest.mark.usefixtures("either_torch")


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.fixture
def signal_in_the_next_upload(monkeypatch):
    upload = Copier._upload

    def interrupted(*args):
        monkeypatch.setattr(Copier, "_upload", upload)
        signal.raise_signal(signal.SIGTERM)
        upload(*args)

    monkeypatch.setattr(Copier, "_upload", interrupted)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_handler_that_saves_waits_for_the_operator(is_early, tmp_path, signal_in_the_next_upload):
    def save(*_):
        torch.save([weight, other + 1], tmp_path / "saved.pt")

    if is_early:
        signal.signal(signal.SIGTERM, save)
    paging()
    if not is_early:
        signal.signal(signal.SIGTERM, save)
    weight, other = values(), values()
    paged_out(weight).add_(1)
    exactly(torch.load(tmp_path / "saved.pt"), [torch.arange(1.0, 4097)] * 2)


def test_a_handler_can_end_the_script(signal_in_the_next_upload):
    def leave(*_):
        raise SystemExit

    paging()
    signal.signal(signal.SIGTERM, leave)
    weight = paged_out(values())
    with pytest.raises(SystemExit):
        weight.sum().item()


def test_the_script_sees_only_its_own_handlers():
    paging()
    signal.signal(signal.SIGTERM, print)
    assert signal.getsignal(signal.SIGTERM) is print and signal.signal(signal.SIGTERM, repr) is print
    autoplace.disable()
    assert signal.getsignal(signal.SIGTERM) is repr
