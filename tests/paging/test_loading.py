"""Models that are too large for their device: loading them, parking them on the host, and deleting them."""

import copy
import gc
import os

import pytest
import safetensors.torch
import torch
from torch import nn

import autoplace
from autoplace.paging.mode import MODE
from autoplace.text import progress
from tests.paging.support import KIB, SPEEDS, exactly, page_of, paging, small_devices, values
from tests.paging.test_files import overwrite

pytestmark = pytest.mark.usefixtures("either_torch")
WEIGHTS = 64 * 16 * KIB
SHORT = {"cpu": WEIGHTS // 4}


@pytest.fixture
def reference():
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(64))).requires_grad_(False)


@pytest.fixture
def path(tmp_path, reference):
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


def loaded(reference, path):
    model = copy.deepcopy(reference)
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    return model


def traffic(simulation):
    """The bytes up and the bytes down."""
    return [sum(x.nbytes for x in simulation.copies if x[end].type == "cpu") for end in (0, 1)]


def run(model, device=0):
    return model(torch.ones(4, 64, device=device))


def test_loading_uploads_nothing_that_it_would_download(reference):
    simulation = paging()
    model = copy.deepcopy(reference).to(0)
    up, down = traffic(simulation)
    assert 0 < up < 256 * KIB and down < KIB  # paging tries its mirror on a few bytes
    exactly(run(model), run(reference, "cpu"))


def test_the_weights_that_stay_need_no_ram_and_none_is_ever_downloaded(reference):
    simulation = paging()
    model = copy.deepcopy(reference).to(0)
    staying = [weight for weight in model.parameters() if page_of(weight).copy is None]
    for _ in range(8):
        run(model)
    assert len(staying) >= 8 and all(page_of(weight).copy is None for weight in staying)
    assert traffic(simulation)[1] < 16 * KIB


def test_a_huge_weight_stays_although_it_comes_last(reference):
    paging()
    model = reference.append(nn.Linear(64, 192, bias=False).requires_grad_(False)).to(0)
    assert page_of(model[-1].weight).copy is None


def test_a_card_in_fragments_is_emptied_once_and_gives_the_same(reference):
    paging()
    model = [layer.to(0) for layer in copy.deepcopy(reference)]  # so that no load gathers the memory
    card = MODE.ledger.cards[0]
    for has_emptied in (True, False):
        staying = torch.ones(4, 64, device=0) * 2
        for _ in range(4):
            card.lower_budget()
        exactly(model[0](staying), reference[0](staying.cpu()))
        assert all(page_of(layer.weight).copy is not None for layer in model)
        assert (card.budget > 0.95 * card.capacity.nbytes) == has_emptied


def test_a_large_tensor_that_finds_room_only_in_sum_has_the_memory_gathered():
    small_devices(256 * KIB, caching_allocator=True)
    autoplace.enable(speeds=SPEEDS)
    torch.empty(240 * KIB, dtype=torch.uint8, device=0)  # its segment is then cut up
    kept = [values(1024, index) for index in range(80)]
    del kept[::2]
    exactly(kept[-1].repeat(24)[-1024:], torch.arange(79.0, 1103))
    exactly(kept[0] + 1, torch.arange(2.0, 1026))
    assert MODE.ledger.cards[0].copier.moves == 1


def test_an_idle_model_gives_up_its_place(reference):
    paging()
    idle, busy = (copy.deepcopy(reference).to(0) for _ in range(2))
    for _ in range(8):
        run(busy)
    assert all(page_of(weight).copy is not None for weight in idle.parameters())


def test_a_long_move_shows_its_progress(reference, monkeypatch, capsys):
    paging()
    copy.deepcopy(reference).to(0)
    assert "have moved" not in capsys.readouterr().err
    monkeypatch.setattr(progress, "_FIRST_LINE", 0)
    reference.to(0)
    assert capsys.readouterr().err.count("16.00 KiB of the 1.00 MiB of Sequential have moved.") == 1


def test_a_deleted_model_gives_its_ram_back(reference):
    paging()
    model = copy.deepcopy(reference).to(0)
    assert MODE.ledger.host.used > WEIGHTS // 2
    del model
    gc.collect()
    torch.accelerator.empty_cache()
    assert MODE.ledger.host.used == 0


def test_no_weight_is_lost_to_an_overwritten_file_while_ram_has_room(reference, path, capsys):
    paging()
    model = loaded(reference, path).to(0)
    run(model)
    overwrite(path)
    exactly(run(model), run(reference, "cpu"))
    assert "RAM is short" not in capsys.readouterr().err


def test_one_line_names_the_files_that_must_stay(reference, path, capsys):
    paging(memory=SHORT)
    run(loaded(reference, path).to(0))
    assert capsys.readouterr().err.count(f"leave {path}") == 1


def test_a_parked_model_rests_in_its_file_and_comes_back(reference, path):
    paging(memory=SHORT)
    model, contents = loaded(reference, path).to(0).to("cpu"), path.read_bytes()
    assert sum(hasattr(x.untyped_storage(), "_autoplace_mapped_from") for x in model.parameters()) >= 48
    for each in (model, reference):
        each[3].weight.mul_(2)
    assert path.read_bytes() == contents
    exactly(run(model.to(0)), run(reference, "cpu"))


def test_a_weight_that_was_changed_is_parked_with_its_change(reference, path):
    paging(memory=SHORT)
    model = loaded(reference, path).to(0)
    for each in (model, reference):
        each[40].weight.add_(1)
    exactly(model.to("cpu").state_dict(), reference.state_dict())


def test_two_parked_copies_do_not_see_each_others_writes(reference, path):
    paging(memory=SHORT)
    model = loaded(reference, path).to(0)
    first, second = ([weight.cpu() for weight in model.parameters()] for _ in range(2))
    for weight in first:
        weight.zero_()
    exactly(second, list(reference.parameters()))


def test_a_parked_model_guards_its_file(reference, path):
    paging(memory=SHORT)
    model = loaded(reference, path).to(0).to("cpu")
    with pytest.raises(autoplace.DoesNotFitError, match="Save under another name"):
        torch.save({}, path)
    os.utime(path, ns=(0, 0))
    exactly(run(model, "cpu"), run(reference, "cpu"))
    overwrite(path)
    for use in (model.state_dict, lambda: run(model, "cpu"), lambda: model.to(0)):
        with pytest.raises(autoplace.PlacementError, match="has been overwritten"):
            use()


class CastsForEachCall(nn.Linear):
    """As diffusers stores a layer in fewer bits."""

    change = 0

    def forward(self, x):
        self.float()
        if self.change:
            self.weight.data.add_(self.change)
        result = super().forward(x)
        self.half()
        return result


@pytest.mark.parametrize("change", [0, 0.01])
def test_a_weight_that_is_cast_up_and_back_keeps_its_copy_unless_it_was_written(change, monkeypatch):
    monkeypatch.setattr(CastsForEachCall, "change", change)
    reference = nn.Sequential(*(CastsForEachCall(64, 64, bias=False) for _ in range(64))).half().requires_grad_(False)
    simulation = paging()
    model = copy.deepcopy(reference).to(0)
    for _ in range(4):
        simulation.reset()
        result, want = run(model), run(reference, "cpu")
    assert (traffic(simulation)[1] < 8 * KIB) == (not change)
    exactly([result, model.state_dict()], [want, reference.state_dict()])
