"""A trainer's own `.to()` calls leave the map in place."""

import pytest
import torch
from peft import get_peft_model
from torch import nn

import autoplace
from tests import tiny
from tests.integration.support import devices_of, flux2_step, lora, text_batch, twins
from tests.rig import CPU, gradients, on, same, scatter

MOVES = {
    "to": lambda model, device: model.to(device),
    "to_by_keyword": lambda model, device: model.to(device=device, dtype=torch.float32, non_blocking=True),
    "cuda": lambda model, device: getattr(model, device.type)(),
    "parked_first": lambda model, device: model.to("cpu").to(device),
    "through_a_parent": lambda model, device: nn.ModuleList([model]).to(device),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_move_keeps_the_map_and_the_result(rig, move):
    first, _ = rig.accelerators(2)
    (model, whole), inputs, device_map = twins(tiny.flux2), tiny.flux2_inputs(), rig.split(tiny.FLUX2_SPLIT)
    by_hand = scatter(model, device_map)
    wanted = devices_of(by_hand)
    MOVES[move](by_hand, first)
    assert set(devices_of(by_hand).values()) == {first}

    autoplace.attach(model, device_map)
    with pytest.warns(UserWarning, match="map"):
        MOVES[move](model, first)
    assert devices_of(model) == wanted
    same(flux2_step(model, on(first, inputs)), flux2_step(whole, inputs))
    same(gradients(model), gradients(whole))


@pytest.mark.filterwarnings("ignore:.*map")
def test_parking_frees_the_devices_and_each_weight_comes_straight_back(rig):
    first, second = rig.accelerators(2)
    model = autoplace.attach(tiny.flux2(), rig.split(tiny.FLUX2_SPLIT))
    weights = list(model.parameters())
    with rig.watch() as seen:
        model.to(first)
    assert sum(copy.nbytes for copy in seen.copies) == 0

    model.cpu()
    assert set(devices_of(model).values()) == {CPU}
    with rig.watch() as seen:
        model.to(second)
    routes = [(copy.source, copy.target) for copy in seen.copies if copy.nbytes]
    assert routes == [(CPU, weight.device) for weight in weights]
    assert all(after is before for after, before in zip(model.parameters(), weights, strict=True))


@pytest.mark.filterwarnings("ignore:.*map")
def test_a_move_with_a_dtype_casts(rig):
    first, _ = rig.accelerators(2)
    (model, whole), batch = twins(tiny.llama), on(first, text_batch())
    wanted = devices_of(autoplace.attach(model, rig.split(tiny.LLAMA_SPLIT)))
    model.to(first, torch.bfloat16)
    assert devices_of(model) == wanted
    same(model(**batch).logits, whole.to(first, torch.bfloat16)(**batch).logits)


@pytest.mark.filterwarnings("ignore:.*map")
def test_adapters_added_later_are_parked_and_restored_with_their_layers(rig):
    first, _ = rig.accelerators(2)
    model = get_peft_model(autoplace.attach(tiny.llama(), rig.split(tiny.LLAMA_SPLIT)), lora("q_proj"))
    batch = on(first, text_batch())
    wanted, logits = devices_of(model), model(**batch).logits
    model.to("cpu").to(first)
    assert devices_of(model) == wanted
    same(model(**batch).logits, logits)


@pytest.mark.filterwarnings("ignore:.*map")
def test_training_goes_on_after_parking(rig):
    first, _ = rig.accelerators(2)
    (model, whole), inputs = twins(tiny.flux2), on(first, tiny.flux2_inputs())

    def train(model):
        optimizer, samples = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
        for _ in range(3):
            samples.append(flux2_step(model.to(first), inputs))
            optimizer.step()
            model.to("cpu")
        return samples

    same(train(autoplace.attach(model, rig.split(tiny.FLUX2_SPLIT))), train(whole))
