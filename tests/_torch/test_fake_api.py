"""Each of these fails when torch changes a private API that the planner uses."""

import logging

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from autoplace._torch import fake_api, module_api, tensor_api
from autoplace.planning.profile.fake_ops import ShapesOnly

aten = torch.ops.aten


class Operators(fake_api.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, fake_api.running_node_number()))
        return op(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_a_fake_is_a_host_tensor_whose_views_share_one_storage_object():
    fake = ShapesOnly().empty((2**20, 2**20), torch.float32)
    assert isinstance(fake, fake_api.FakeTensor)
    assert fake.is_cpu
    assert fake.t().untyped_storage() is fake.untyped_storage()
    assert fake.untyped_storage().nbytes() == 2**42


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), torch.nonzero])
def test_reading_a_fakes_values_raises(read):
    with pytest.raises(fake_api.NEEDS_VALUES) as error:
        read(ShapesOnly().empty((3,), torch.float32))
    assert error.value.func.namespace == "aten"


def test_fake_errors_are_not_logged():
    logger = logging.getLogger(fake_api.FakeTensor.__module__)
    with fake_api.quiet_fake_errors():
        assert not logger.isEnabledFor(logging.ERROR)
    assert logger.isEnabledFor(logging.ERROR)


def test_attention_on_fakes_is_fused():
    query = ShapesOnly().empty((1, 2, 8, 4), torch.float32)
    with Operators() as mode:
        nn.functional.scaled_dot_product_attention(query, query, query)
    assert fake_api.HOST_ATTENTION in [op.overloadpacket for op, _ in mode.seen]


@pytest.mark.parametrize(
    "shapes", [((8, 4), (2, 4, 12)), ((2, 8, 4), (4, 8)), ((4, 8), (8, 12)), ((2, 8, 4), (2, 4, 12))]
)
def test_the_grouped_products_shape(shapes):
    left, right = map(torch.ones, shapes)
    offsets = None if left.dim() == right.dim() == 3 else torch.tensor([4, 8], dtype=torch.int32)
    run = ShapesOnly()
    fakes = [run.empty(shape, torch.float32) for shape in shapes]
    got = run.run(fake_api.GROUPED_PRODUCT, (*fakes, offsets), {}, fakes, may_write=True)
    assert got.shape == fake_api.GROUPED_PRODUCT(left, right, offsets).shape


def test_backward_knows_which_forward_operator_it_serves():
    result = torch.ones((), requires_grad=True).sin()
    number = fake_api.newest_node_number()
    with Operators() as mode:
        fake_api.run_backward(result)
    assert (aten.cos.default, number) in mode.seen
    assert fake_api.running_node_number() is None


def test_function_modes_see_recomputation_unless_switched_off():
    x = torch.ones((), requires_grad=True)
    with Functions() as mode:
        fake_api.run_backward(checkpoint(torch.sin, x, use_reentrant=False))
        with fake_api.without_function_modes():
            torch.sin(x)
    assert mode.seen.count(torch.sin) == 2
    assert x.grad == x.cos()


def test_an_inner_autocast_can_be_made_the_outermost():
    with torch.autocast("cpu"):
        with fake_api.outside_autocast():
            assert not torch.is_autocast_enabled("cpu")
            assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
        assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (2, 1)


def test_schemas_say_what_is_written():
    ops = aten.add.Tensor, aten.add_.Tensor, aten.add.out, aten.view.default
    assert list(map(fake_api.writes_first_argument, ops)) == [False, True, False, False]
    assert list(map(fake_api.writes_any_argument, ops)) == [False, True, True, False]


def test_module_slots():
    layer, plain = nn.Linear(1, 1), torch.ones(1, 1)
    module_api.stores(layer)[0]["weight"] = plain
    assert layer.weight is plain
    assert list(dict(module_api.children(nn.Sequential(layer, layer)))) == ["0", "1"]


def test_a_compiled_module_can_be_unwrapped():
    layer = nn.Linear(1, 1)
    assert module_api.uncompiled(torch.compile(layer, backend="eager")) is module_api.uncompiled(layer) is layer


def test_wrapper_subclasses_list_their_data():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert tensor_api.inner_tensors(nested)[0].tolist() == [1] * 5
    assert tensor_api.inner_tensors(torch.ones(1)) is None


def test_tree_map():
    assert fake_api.tree_map_only(int, str, ([1], {"a": 2.0})) == (["1"], {"a": 2.0})


def test_a_fake_gives_the_device_object_that_it_was_given():
    mode, label = fake_api.new_fake_mode(), torch.device("cpu")
    fake = fake_api.fake_on_host(mode, torch.empty(2, device="meta"))
    fake_api.set_device_object(fake, label)
    assert fake.device is label
    assert fake_api.is_fake_of(mode, fake) and not fake_api.is_fake_of(fake_api.new_fake_mode(), fake)


def test_math_attention_and_reading_a_number():
    x = torch.randn(1, 2, 3, 4)
    want = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    torch.testing.assert_close(fake_api.MATH_ATTENTION(x, x, x, None, 0.0, True, enable_gqa=True)[0], want)
    assert fake_api.READ_NUMBER(torch.tensor(3)) == 3
