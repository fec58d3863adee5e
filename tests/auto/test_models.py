"""`attach(model, "auto")`."""

import copy
import gc

import pytest
import torch
from torch import nn

import autoplace
from autoplace.paging.mode import MODE
from tests import tiny
from tests.auto.support import Net, SideAdapter, batch, devices_of, places, train, twins
from tests.paging.support import card_of
from tests.rig import same


@pytest.mark.parametrize(
    ("shares", "expected"), [((2, 2), {0}), ((0.75, 0.75), {0, 1}), ((0.4, 0.4), {0, 1}), ((0.5,), {0})]
)
def test_one_device_else_two_and_paging_for_the_rest(shares, expected):
    devices_of(*shares)
    model, reference = twins()
    if shares[0] < 1:
        with pytest.raises(torch.OutOfMemoryError):
            copy.deepcopy(model).to(0)
    weights = list(model.parameters())
    autoplace.attach(model, "auto").to(0)
    same(train(model, rows=(4, 4, 3)), train(reference, "cpu", rows=(4, 4, 3)))
    assert set(map(card_of, weights)) == expected and places(model) == {"sim:0"}
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    same(model(batch(device="cpu")), reference(batch(device="cpu")))


def test_paging_ends_with_the_last_model():
    devices_of(3)
    first, second = Net(2), Net(2)
    names = [set(vars(module)) for module in first.modules()]
    autoplace.attach({"first": first, "second": second}, "auto")
    assert [set(vars(module)) for module in autoplace.detach(first).modules()] == names and MODE.ledger is not None
    del second
    gc.collect()
    assert MODE.ledger is None and places(first) == {"sim:0"}


def test_paging_goes_on_for_a_detached_model_that_does_not_fit_or_if_it_was_asked_for():
    devices_of(0.5)
    model, reference = twins()
    same(autoplace.detach(autoplace.attach(model, "auto"))(batch()), reference(batch(device="cpu")))
    autoplace.enable()
    del model
    autoplace.detach(autoplace.attach(Net(1), "auto"))
    assert MODE.ledger is not None


def test_a_network_finds_the_layers_of_a_mapped_model():
    model = autoplace.attach(Net(2), {"": 0, "blocks.1": 1})
    network = autoplace.attach(nn.ModuleList(SideAdapter(block.up) for block in model.blocks), "auto")
    assert [places(each) for each in network.to(0)] == [{"sim:0"}, {"sim:1"}]


def test_peft_after_attach_and_a_generous_token_limit():
    from peft import LoraConfig, get_peft_model

    reference = tiny.llama(layers=12, width=64)
    devices_of(0.85, 0.85)
    model = get_peft_model(
        autoplace.attach(copy.deepcopy(reference), "auto"), LoraConfig(r=1, target_modules=["q_proj"])
    )
    prompt = torch.ones(1, 2, dtype=torch.long)
    stop = reference.generate(prompt, max_new_tokens=2, do_sample=False)[0, -1].item()
    options = {"max_new_tokens": 32768, "do_sample": False, "eos_token_id": stop}
    same(model.generate(input_ids=prompt.to(0), **options), reference.generate(prompt, **options))
    model(input_ids=prompt.to(0), labels=prompt.to(0)).loss.backward()
    assert set(map(card_of, model.parameters())) == {0, 1}


def test_weights_that_accelerate_offloaded_are_taken_over_and_train():
    from accelerate import cpu_offload

    devices_of(0.8, 0.8)
    model, reference = twins()
    same(train(autoplace.attach(cpu_offload(model, torch.device(0)), "auto")), train(reference, "cpu"))


def test_bad_options_leave_the_model_alone():
    model = Net(2)
    for options in ({"stream": True}, {"stream": ["blocks"]}, {"repair": "no"}, {"methods": ["fly"]}):
        with pytest.raises(autoplace.PlacementError):
            autoplace.attach(model, "auto", **options)
    assert places(model) == {"cpu"} and MODE.ledger is None
