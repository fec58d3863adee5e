"""Several `"auto"` models in one process."""

import gc

import torch

import autoplace
from autoplace.auto.placement import Placement
from tests.auto.support import Net, batch, devices_of, places, train, twins
from tests.rig import same


def test_the_trained_model_evicts_an_encoder_once():
    devices_of(0.95, 0.95)
    (encoder, its_reference), (model, reference) = twins(), twins()
    autoplace.attach({"encoder": encoder.requires_grad_(False), "model": model}, "auto")
    moves = []
    for _ in range(4):
        with torch.no_grad():
            same(encoder(batch()), its_reference(batch(device="cpu")))
        same(train(model, rows=[4]), train(reference, "cpu", rows=[4]))
        moves.append(Placement.moves)
    assert places(model) == {"sim:0", "sim:1"} and "cpu" in places(encoder)
    assert moves[1] == moves[-1]


def test_the_model_that_is_called_most_takes_the_room():
    devices_of(1.6)
    encoder, model = (autoplace.attach(Net().requires_grad_(False), "auto") for _ in range(2))
    encoder(batch())
    model(batch())
    assert places(encoder) == {"sim:0"} and "cpu" in places(model)
    for _ in range(8):
        model(batch())
    assert places(model) == {"sim:0"} and "cpu" in places(encoder)


def test_a_deleted_model_gives_its_room_back():
    devices_of(1.6)
    first, second = (autoplace.attach(Net().requires_grad_(False), "auto") for _ in range(2))
    first(batch())
    second(batch())
    assert "cpu" in places(second)
    gc.disable()
    try:
        del first
        second(batch())
    finally:
        gc.enable()
    assert places(second) == {"sim:0"}


def test_a_parked_model_that_has_lost_its_room_streams():
    devices_of(1.6)
    encoder, (model, _) = autoplace.attach(Net().requires_grad_(False), "auto"), twins()
    want = encoder(batch()).cpu()
    encoder.to("cpu")
    train(autoplace.attach(model, "auto"))
    same(encoder.to(0)(batch()), want)
    assert places(model) == {"sim:0"} and "cpu" in places(encoder)
