import pytest
import torch
from torch import nn

import autoplace
from tests import tiny
from tests.planning.support import ROOMY, blocks, mlp, nbytes, place, total
from tests.zoo import ZOO


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.down(self.up(x))


class Net(nn.Module):
    """Registers its parts in another order than it runs them."""

    def __init__(self):
        super().__init__()
        self.head, self.spare = nn.Linear(8, 8), nn.Linear(8, 8)
        self.layers = nn.ModuleList([Pair(), Pair()])
        self.offset = nn.Parameter(torch.zeros(8))
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = x + self.offset
        x = self.attention(x, x, x)[0]
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def test_members_of_lists_and_layers_with_parts_stay_whole():
    assert blocks(autoplace.plan(Net(), ROOMY)) == ["offset", "head", "spare", "layers.0", "layers.1", "attention"]


def test_an_example_gives_the_order_of_execution():
    plan = autoplace.plan(Net(), ROOMY, example=(torch.randn(3, 8),))
    assert blocks(plan) == ["offset", "attention", "layers.0", "layers.1", "head", "spare"]


@pytest.mark.parametrize("no_split", [["LlamaMLP"], "LlamaMLP", [type(tiny.llama(1).model.layers[0].mlp)]])
def test_no_split_overrides_the_models_own_list(no_split):
    assert "model.layers.0" in blocks(autoplace.plan(tiny.llama(), ROOMY))
    found = blocks(autoplace.plan(tiny.llama(), ROOMY, no_split=no_split))
    assert {"model.layers.0.mlp", "model.layers.0.self_attn.q_proj"} <= set(found)


def test_a_wrapper_uses_the_list_of_the_model_inside():
    wrapper = nn.ModuleDict({"student": tiny.llama(2), "teacher": tiny.llama(2)})
    assert "teacher.model.layers.1" in blocks(autoplace.plan(wrapper, ROOMY))


def test_tied_weights_share_a_device_and_count_once():
    model = mlp(6)
    model[5].weight, model[3].weight = model[0].weight, model[2].weight
    plan = autoplace.plan(model, dict.fromkeys(range(4), "1MiB"))
    assert place(plan, "0") == place(plan, "5") != place(plan, "2") == place(plan, "3")
    assert total(plan, "weights") == nbytes(model)


def test_a_module_used_twice_is_listed_under_both_names():
    shared = nn.Linear(32, 32)
    plan = autoplace.plan(nn.Sequential(shared, *mlp(2), shared), ROOMY, example=torch.ones(1, 32))
    assert plan.device_map["0"] == plan.device_map["3"] != plan.device_map["2"]


@pytest.mark.parametrize("name", ZOO)
def test_maps_are_complete_and_do_not_overlap(name):
    model, inputs = ZOO[name]()
    device_map = autoplace.plan(model, dict.fromkeys(range(3), "1GiB"), example=inputs, train=True).device_map
    assert {type(device) for device in device_map.values()} == {int}
    for path, _ in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        assert sum(key in ("", path) or path.startswith(f"{key}.") for key in device_map) == 1


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (nn.ReLU(), {}, "nothing to place"),
        (nn.Sequential(nn.LazyLinear(3)), {}, "0 is lazy"),
        (Net(), {"no_split": ["Pear"]}, "no_split names Pear.*Pair"),
        (Net(), {"fixed": {"tail": 0}}, "no weights there.*head"),
        (Net(), {"fixed": {"layers.0.up": 0}}, "layers.0 stays whole"),
        (Net(), {"fixed": {"head": 3}}, "no budget"),
        (Net(), {"fixed": ["head"]}, "not a dict"),
        (Net(), {"optimizer": "lion"}, "adamw8bit"),
        (Net(), {"optimizer": -1}, "bytes of state"),
        (Net(), {"lora_rank": 0}, "not a rank"),
        (Net(), {"assume_dtype": "fp8"}, "float8_e4m3fn"),
        (Net(), {"train": "lora"}, "True or False"),
        (Net(), {"example": 3}, "tuple of positional"),
        (Net().requires_grad_(False), {"train": True}, "no parameter requires a gradient"),
        (nn.Conv1d(1, 1, 1), {"lora_rank": 4}, "linear layers"),
        ({"a": Net(), "b": Net()}, {"example": (1,)}, "whose inputs"),
    ],
)
def test_bad_input_names_its_cause(model, options, cause):
    with pytest.raises(autoplace.PlacementError, match=cause):
        autoplace.plan(model, ROOMY, **options)
