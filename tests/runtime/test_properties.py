"""Random module trees, placements and nested arguments."""

import collections
import copy
import dataclasses

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoplace
from tests.bodies import Layer, mode_is_on, placed
from tests.rig import CPU, gradients, same

JOINS = {
    "chain": lambda m, x: m.right(m.left(x)),
    "residual": lambda m, x: x + m.left(x) * m.right(x).tanh(),
    "cat": lambda m, x: torch.cat([m.left(x), m.right(x)], 1)[:, ::2],
    "mask": lambda m, x: torch.where(x > 0, m.left(x), m.right(x)),
    "in place": lambda m, x: m.left(x).clone().add_(m.right(x)),
    "host tensor": lambda m, x: m.left(x) + torch.arange(4.0) * m.right(x),
    "own weight": lambda m, x: m.left(x * m.scale) - m.right(x),
    "child's weight": lambda m, x: m.left(x) * next(m.right.parameters(), m.scale).mean(),
    "shared": lambda m, x: m.left(m.right(m.left(x))),
    "checkpoint": lambda m, x: checkpoint(lambda h: m.left(h) * m.right(h), x, use_reentrant=False),
    "reentrant": lambda m, x: checkpoint(lambda h: m.left(h) * m.right(h), x, use_reentrant=True),
}
LEAVES = {"linear": lambda: nn.Linear(4, 4), "tanh": nn.Tanh, "norm": lambda: nn.BatchNorm1d(4)}


class Node(nn.Module):
    def __init__(self, join, left, right):
        super().__init__()
        self.join, self.left, self.right = join, build(left), build(right)
        self.scale = nn.Parameter(torch.rand(4)) if join == "own weight" else torch.ones(4)

    def forward(self, x):
        return JOINS[self.join](self, x)


def build(tree):
    if isinstance(tree, str):
        return LEAVES[tree]()
    return nn.Sequential(*map(build, tree)) if isinstance(tree, list) else Node(*tree)


trees = st.recursive(
    st.sampled_from(sorted(LEAVES)),
    lambda inner: st.tuples(st.sampled_from(sorted(JOINS)), inner, inner) | st.lists(inner, min_size=2, max_size=2),
    max_leaves=7,
)


@settings(max_examples=120)
@given(tree=trees, hooks=st.sampled_from(["all", "boundaries"]), data=st.data())
def test_any_placement_of_any_tree_gives_the_one_device_result(rig, tree, hooks, data):
    torch.manual_seed(0)
    devices = st.sampled_from([*rig.devices[:3], CPU])
    model, x = nn.Sequential(nn.Linear(4, 4), build(tree)).double(), torch.randn(3, 4, dtype=torch.float64)
    attached = placed(model, {name: data.draw(devices) for name, _ in model.named_modules()}, hooks=hooks)
    for caller in (data.draw(devices), data.draw(devices)):
        got, want = attached(x.to(caller)), model(x)
        assert got.device == caller and not mode_is_on()
        got.square().sum().backward()
        want.square().sum().backward()
        same((got, gradients(attached), attached.state_dict()), (want, gradients(model), model.state_dict()))
    copied = copy.deepcopy(attached)
    same(copied(x), autoplace.detach(attached).cpu()(x))


Two = collections.namedtuple("Two", "first second")


@dataclasses.dataclass
class Record:
    value: object


def shape_of(value, device_of):
    """The same nest with plain types, and `device_of(tensor)` and its values in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return device_of(value), value.tolist()
    if isinstance(value, (Record, dict)):
        items = vars(value) if isinstance(value, Record) else value
        return type(value), {key: shape_of(item, device_of) for key, item in items.items()}
    return (type(value), [shape_of(item, device_of) for item in value]) if isinstance(value, (list, tuple)) else value


def nests(devices):
    tensors = st.builds(lambda size, device: torch.rand(size).to(device), st.sampled_from([(), (0,), (2, 1)]), devices)
    return st.recursive(
        tensors | st.none() | st.text(max_size=2),
        lambda inner: st.one_of(
            st.lists(inner, max_size=3),
            st.lists(inner, max_size=3).map(tuple),
            st.dictionaries(st.integers(0, 3), inner, max_size=3),
            st.builds(Two, inner, inner),
            st.builds(Record, inner),
        ),
        max_leaves=8,
    )


@given(data=st.data())
def test_any_nest_arrives_whole_and_the_callers_is_unchanged(rig, data):
    nest = data.draw(nests(st.sampled_from([rig.a, rig.b, CPU])))
    before = shape_of(nest, lambda tensor: tensor.device)
    module = placed(Layer(lambda m, value: [str(shape_of(value, lambda tensor: tensor.device))]), rig.b)
    assert module(nest) == [str(shape_of(nest, lambda tensor: CPU if tensor.is_cpu and not tensor.dim() else rig.b))]
    assert shape_of(nest, lambda tensor: tensor.device) == before
