"""`attach(model, "auto")` for one model."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoplace
from autoplace.auto import choice
from tests.auto.support import Net, SideAdapter, batch, devices_of, mostly_frozen, places, train, twins
from tests.rig import same


@pytest.fixture
def plans(monkeypatch):
    made, provide = [], choice.provide
    monkeypatch.setattr(choice, "provide", lambda *args, **kwargs: made.append(1) or provide(*args, **kwargs))
    return made


@pytest.mark.parametrize(
    ("shares", "expected", "words"),
    [
        ((2, 2), {"sim:0"}, "Net has"),
        ((0.75, 0.75), {"sim:0", "sim:1"}, "Net is split"),
        ((0.45, 0.45), {"sim:0", "sim:1", "cpu"}, "streams"),
        ((0.6,), {"sim:0", "cpu"}, "streams"),
    ],
)
def test_one_device_else_a_split_else_streaming(shares, expected, words, capsys, plans):
    devices_of(*shares)
    model, reference = twins()
    if shares[0] < 1:
        with pytest.raises(torch.OutOfMemoryError):
            copy.deepcopy(model).to(0)
    weights = list(model.parameters())
    autoplace.attach(model, "auto").to(0)
    assert weights[0].device.index == 0
    same(train(model, rows=(4, 4, 3)), train(reference, "cpu", rows=(4, 4, 3)))
    assert places(model) == expected and len(plans) == 1
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    (said,) = capsys.readouterr().err.splitlines()
    assert words in said


@pytest.mark.parametrize("seed", range(6))
def test_any_devices_and_any_order_of_calls(seed):
    draw = random.Random(seed)
    devices_of(*(draw.uniform(0.6, 1.3) for _ in range(draw.randint(1, 3))))
    model, reference = twins(reentrant=draw.choice([None, True, False]))
    autoplace.attach(model, "auto")
    for _ in range(4):
        action, rows = draw.choice(["train", "sample", "park"]), draw.choice([1, 4, 12])
        if action == "train":
            same(train(model, rows=[rows]), train(reference, "cpu", rows=[rows]), atol=1e-4)
        elif action == "park":
            assert places(model.to("cpu")) == {"cpu"}
            model.to(0)
        with torch.inference_mode():
            same(model(batch(rows)), reference(batch(rows, "cpu")), atol=1e-3)


def test_a_larger_batch_plans_again_and_optimizer_state_follows(plans):
    devices_of(1.25, 1.25)
    model, reference = twins()
    rows = (2, 2, 40, 2, 40)
    same(train(autoplace.attach(model, "auto"), rows=rows), train(reference, "cpu", rows=rows))
    assert len(plans) == 2 and places(model) == {"sim:0", "sim:1"}


def test_gradients_that_accumulate_are_planned_for():
    sim = devices_of(3.3, 3.3)
    model = autoplace.attach(Net(), "auto")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(batch(100)).sum().backward()
    assert places(model) == {"sim:0"}
    model(batch(100)).sum().backward()
    optimizer.step()
    assert places(model) == {"sim:0", "sim:1"} and all(sim.used_bytes.values())


def test_weights_that_moved_while_sampling_still_train():
    devices_of(2.8, 2.8)
    reference = Net()
    model = autoplace.attach(copy.deepcopy(reference), "auto")
    with torch.inference_mode():
        model(batch())
    same(train(model), train(reference, "cpu"), atol=1e-3)
    assert places(model) == {"sim:0", "sim:1"}


def test_nothing_moves_under_a_graph_that_awaits_its_backward():
    devices_of(1.6, 1.6)
    model, reference = twins()
    first = autoplace.attach(model, "auto")(batch(1))
    with torch.no_grad():
        model(batch(90))
    assert places(model) == {"sim:0"}
    first.sum().backward()
    reference(batch(1, "cpu")).sum().backward()
    same(model.stem.weight.grad, reference.stem.weight.grad)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_first_call_inside_a_checkpoint_is_planned_as_training(reentrant, capsys):
    devices_of(1.6, 1.6)
    model = autoplace.attach(Net(), "auto").eval()  # its gradients do not fit beside it
    checkpoint(model, batch().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert places(model) == {"sim:0", "sim:1"} and "margin" not in capsys.readouterr().err


def test_a_model_that_the_planner_cannot_follow_gets_a_margin(capsys):
    class Opaque(Net):
        def forward(self, x):
            if type(self.stem.weight.data) is not torch.Tensor:
                raise NotImplementedError("a raw kernel")
            return super().forward(x)

    devices_of(0.8, 0.8)
    reference = mostly_frozen(Opaque())
    same(train(autoplace.attach(copy.deepcopy(reference), "auto")), train(reference, "cpu"))
    assert "plus a margin" in capsys.readouterr().err


def test_a_model_that_cannot_fit_gets_remedies():
    devices_of(0.6, 0.6)
    model = autoplace.attach(Net(), "auto")
    with pytest.raises(autoplace.DoesNotFitError, match=r"(?s)Net does not fit: training needs.*would fit with"):
        train(model)
    same(*(train(each, device) for each, device in ((copy.deepcopy(mostly_frozen(model)).cpu(), "cpu"), (model, 0))))


@pytest.mark.parametrize("route", ["part", "blocks"])
def test_parts_that_are_called_directly(route):
    devices_of(0.85, 0.85)
    inner, reference = twins()
    autoplace.attach(holder := nn.ModuleDict({"inner": inner}), "auto")

    def by_blocks(x):
        x = inner.stem(x)
        for block in inner.blocks:
            x = x + block(x)
        return inner.head(x)

    same(train(inner if route == "part" else by_blocks, trained=holder), train(reference, "cpu"))
    assert places(holder) == {"sim:0", "sim:1"}


@pytest.mark.parametrize("shares", [(0.8, 0.8), (0.7,)])
def test_a_separate_network_stays_beside_its_layers(shares, capsys):
    def adapted(place):
        torch.manual_seed(0)
        model = Net().requires_grad_(False)
        network = nn.ModuleList(SideAdapter(block.up) for block in model.blocks)
        return place(model), network

    sim = devices_of(*shares)
    model, network = adapted(lambda model: autoplace.attach(model, "auto"))
    reference, its_network = adapted(lambda model: model)
    same(train(model, trained=network.to(0)), train(reference, "cpu", trained=its_network))
    sim.reset()
    for part in (network, *network):
        part.to(0)
    assert not any(copy.nbytes for copy in sim.copies) and places(network[-1]) == {f"sim:{len(shares) - 1}"}
    assert "margin" not in capsys.readouterr().err
    autoplace.detach(model)
    assert places(network.to(0)) == {"sim:0"}


def test_a_network_finds_the_layers_of_a_mapped_model():
    model = autoplace.attach(Net(2), {"": 0, "blocks.1": 1})
    network = autoplace.attach(nn.ModuleList(SideAdapter(block.up) for block in model.blocks), "auto")
    assert [places(each) for each in network.to(0)] == [{"sim:0"}, {"sim:1"}]


def test_peft_after_attach_and_generate_to_its_full_length(capsys):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 12, "num_attention_heads": 4}
    reference = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).eval()
    devices_of(0.85, 0.85)
    model = autoplace.attach(copy.deepcopy(reference), "auto")
    assert "cpu" in places(model)
    model = get_peft_model(model, LoraConfig(r=1, target_modules=["q_proj"]))
    assert {x.device.type for x in model.parameters() if x.requires_grad} == {"sim"}
    prompt, options = torch.ones(1, 2, dtype=torch.long), {"max_new_tokens": 6, "do_sample": False}
    same(model.generate(input_ids=prompt.to(0), **options), reference.generate(prompt, **options))
    model(input_ids=prompt.to(0), labels=prompt.to(0)).loss.backward()
    assert places(model) == {"sim:0", "sim:1"} and "margin" not in capsys.readouterr().err


def test_generate_is_planned_for_its_longest_sequence():
    from transformers import LlamaConfig, LlamaForCausalLM

    from autoplace.auto.need import Request, at_its_largest

    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=0, num_attention_heads=1))
    request = Request(model, "generate", (torch.ones(2, 5),), {"max_new_tokens": 100, "num_beams": 3})
    assert at_its_largest(request).kwargs["input_ids"].shape == (6, 105)


def test_weights_that_accelerate_offloaded_are_taken_over_and_train():
    from accelerate import cpu_offload

    devices_of(0.8, 0.8)
    model, reference = twins()
    same(train(autoplace.attach(cpu_offload(model, torch.device(0)), "auto")), train(reference, "cpu"))


def test_a_copy_is_placed_on_its_own_and_detach_leaves_no_trace():
    devices_of(1.3, 1.3)
    model, reference = twins()
    names = [set(vars(module)) for module in model.modules()]
    twin = copy.deepcopy(autoplace.attach(model, "auto"))
    want = train(reference, "cpu")
    same([train(model), train(twin)], [want, want])
    assert places(model) | places(twin) == {"sim:0", "sim:1"}
    assert [set(vars(module)) for module in autoplace.detach(model).modules()] == names


def test_bad_options_leave_the_model_alone():
    model = Net(2)
    for options in ({"stream": ["blocks"]}, {"repair": "no"}, {"methods": ["fly"]}):
        with pytest.raises(autoplace.PlacementError):
            autoplace.attach(model, "auto", **options)
    assert places(model) == {"cpu"}
