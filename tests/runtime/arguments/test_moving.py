"""Nested arguments reach a module's home with their types, and what need not move stays."""

import collections
import dataclasses
import functools
import types
from collections.abc import Mapping

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import autoplace
from tests.bodies import Layer, Pair, check, fails_without_autoplace, placed, rows, split
from tests.rig import gradients, on, same

Point = collections.namedtuple("Point", "x label")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    derived: int = dataclasses.field(init=False, default=3)


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class ReadOnly(Mapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def batch_encoding(x):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x})


def model_output(x):
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=x)


CONTAINERS = {
    "tuple": (lambda x: (1, x), lambda c: c[1]),
    "named tuple": (lambda x: Point(x, "a"), lambda c: c.x),
    "return type": (lambda x: torch.sort(x), lambda c: c.values),
    "list": (lambda x: [[x]], lambda c: c[0][0]),
    "long list": (lambda x: [*range(99), x], lambda c: c[-1]),
    "deque": (lambda x: collections.deque([x], maxlen=2), lambda c: c[0]),
    "dict": (lambda x: {0: x}, lambda c: c[0]),
    "ordered dict": (lambda x: collections.OrderedDict(x=x), lambda c: c["x"]),
    "default dict": (lambda x: collections.defaultdict(list, x=x), lambda c: (c["new"], c["x"])[1]),
    "attribute dict": (lambda x: AttributeDict(x=x), lambda c: c.x),
    "read-only mapping": (lambda x: ReadOnly({"x": x}), lambda c: c["x"]),
    "mapping proxy": (lambda x: types.MappingProxyType({"x": x}), lambda c: c["x"]),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda c: c.x),
    "dataclass": (Frozen, lambda c: c.x),
    "BatchEncoding": (batch_encoding, lambda c: c.x),
    "ModelOutput": (model_output, lambda c: c.last_hidden_state),
}
NOT_IN_A_GRAPH = {"deque", "read-only mapping", "mapping proxy", "namespace", "BatchEncoding"}


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """What becomes of an attached model before it is called."""
    torch.compiler.reset()
    container = request.node.callspec.params.get("name")
    breaks_on_old_torch = torch.__version__ < "2.12" and container in ("list", "namespace", "dataclass")
    fullgraph = "break" not in request.node.name and not breaks_on_old_torch
    yield functools.partial(torch.compile, backend="aot_eager", fullgraph=fullgraph, disable=request.param == "eager")
    torch.compiler.reset()


@pytest.fixture
def receiver(run):
    def make(device, **options):
        """A model whose layer is on `device`, and the list of the arguments that the layer got."""
        got = []
        layer = Layer(lambda m, *args, **kwargs: got.append((args, kwargs)))
        model = Caller(layer)
        return run(placed(model, {"layer": device, "other": "cpu"}, **options)), got

    return make


class Caller(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.other = layer, nn.Linear(1, 1)

    def forward(self, /, *args, **kwargs):
        return self.layer(*args, **kwargs)


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_keeps_its_type_and_the_original_is_untouched(rig, receiver, name):
    wrap, unwrap = CONTAINERS[name]
    container = wrap(rows().to(rig.a))
    module, got = receiver(rig.b, repair="never")
    if name in NOT_IN_A_GRAPH and module.__class__ is not Caller:
        with pytest.warns(UserWarning, match="cannot move the tensors in a"):
            module(container, unit=rows())
        return
    module(container, named=container, unit=rows())  # the compiler skips a call without a tensor
    (arrived,), named = got[0]
    assert type(arrived) is type(container)
    assert unwrap(named["named"]) is unwrap(arrived)
    assert (unwrap(arrived).device, unwrap(container).device) == (rig.b, rig.a)
    same(unwrap(arrived), unwrap(container))


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_with_nothing_to_move_is_the_same_object(rig, receiver, name):
    container = CONTAINERS[name][0](rows().to(rig.b))
    module, got = receiver(rig.b)
    module(container, rows().to(rig.a))
    assert got[0][0][0] is container


def test_nested_arguments_give_the_one_device_result(rig):
    layer = Layer(lambda m, x, batch: m.project(x) * batch["rows"][0][1])
    model = Pair(lambda m, x, batch: m.b(m.a(x), batch), b=layer)
    check(model, split(rig), rows(), {"rows": [("id", rows())]}, device=rig.a, repair="never")


def test_packed_sequence_keeps_its_batch_sizes_on_the_host(rig):
    def body(m, x):
        packed = pack_padded_sequence(m.a(x), [2, 3], batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(m.b(packed)[0])[0]

    check(Pair(body, b=nn.GRU(4, 4)), split(rig), torch.randn(2, 3, 4), device=rig.a, repair="never")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8, torch.bool])
def test_moving_never_casts(rig, receiver, dtype):
    module, got = receiver(rig.b)
    module(rows().to(rig.a, dtype))
    assert got[0][0][0].dtype == dtype


def test_host_scalars_and_skipped_names_stay(rig, receiver):
    module, got = receiver(rig.b, skip_keys=["keep"])
    scalar, x = torch.tensor(2.0), rows().to(rig.a)
    module(scalar, {"keep": x, "other": x}, keep=x)
    (arrived, nested), named = got[0]
    assert arrived is scalar and named["keep"] is x and nested["keep"] is x
    assert nested["other"].device == rig.b


@pytest.mark.parametrize("attribute", ["_skip_keys_device_placement", "_skip_keys"])
def test_the_models_own_skip_keys_apply_by_position_too(rig, run, attribute):
    class Block(nn.Linear):
        def forward(self, x, memory):
            return memory.device

    model = Pair(lambda m, x: m.b(x, x), b=Block(4, 4))
    x = rows().to(rig.a)
    assert run(placed(model, split(rig)))(x) == rig.b
    setattr(model, attribute, ["memory"])
    assert run(placed(model, split(rig)))(x) == rig.a


def test_caches_keep_their_identity(rig, receiver):
    from transformers import DynamicCache

    class ListCache(list):
        pass

    module, got = receiver(rig.b)
    caches = DynamicCache(), ListCache([rows().to(rig.a)])
    module(rows().to(rig.a), *caches)
    assert all(arrived is cache for arrived, cache in zip(got[0][0][1:], caches, strict=True))


READERS = {
    "pack": lambda h, lengths: pack_padded_sequence(h, lengths, batch_first=True).data,
    "tolist": lambda h, lengths: torch.cat([row[:n] for row, n in zip(h, lengths.tolist(), strict=True)]),
    "item": lambda h, lengths: h[:, : int(lengths.min())],
    "slice": lambda h, lengths: h[:, : lengths[1]],
    "tensor_split": lambda h, lengths: torch.tensor_split(h, lengths.flip(0), dim=1)[0],
    "mask": lambda h, lengths: h * (torch.arange(3, device=h.device) < lengths[:, None])[..., None],
}


@pytest.mark.parametrize("name", READERS)
def test_host_lengths_stay_usable_without_a_sync(rig, name):
    model = Pair(lambda m, x, lengths: READERS[name](m.a(x), lengths))
    inputs = torch.randn(2, 3, 4), torch.tensor([3, 2])
    attached = check(model, {"": rig.b}, *inputs, device="cpu")
    autoplace.attach(attached, outputs="stay")
    with rig.watch() as seen:
        attached(*inputs)
    assert seen.syncs == 0
    assert all(copy.target == rig.b for copy in seen.copies)


def test_host_token_ids_are_not_taken_for_lengths(rig, receiver):
    module, got = receiver(rig.b)
    module(torch.arange(3))
    assert got[0][0][0].device == rig.b


def test_a_host_scalar_reaches_a_trusted_layer_that_needs_it_on_its_device(rig):
    model = nn.Embedding(5, 4)
    attached = placed(model, rig.b)
    attached(torch.tensor(1).to(rig.b))
    same(attached(torch.tensor(3)), model(torch.tensor(3)))


def test_what_an_earlier_hook_puts_in_is_moved(rig):
    model = nn.Linear(4, 4)
    x = rows()
    model.register_forward_pre_hook(lambda module, args: (x,))
    same(placed(model, rig.b, repair="never")(rows().to(rig.b)), model(rows()))


def test_cyclic_arguments(rig):
    batch = {"x": rows().to(rig.a), "others": []}
    batch["others"].append(batch)
    model = Layer(lambda m, b: m.project(b["x"] + b["others"][0]["x"]))
    same(placed(model, rig.b)(batch), model.project(2 * batch["x"].cpu()))


def test_very_deep_arguments(rig):
    def innermost(value):
        while isinstance(value, list):
            (value,) = value
        return value

    x = nested = rows().to(rig.a)
    for _ in range(5000):
        nested = [nested]
    model = Layer(lambda m, value: m.project(innermost(value)))
    got = placed(model, rig.b)(nested)
    same(got, model.project(x.cpu()))
    assert got.device == rig.a


def test_arguments_that_share_exponentially_many_paths(rig):
    nested = [rows().to(rig.a)]
    for _ in range(60):
        nested = [nested, nested]
    got = []
    module = placed(Layer(lambda m, value: got.append(value)), rig.b)
    with rig.watch() as seen:
        module(nested)
    assert len(seen.copies) == 1
    assert got[0][0] is got[0][1]


def test_arguments_may_have_any_name(rig, receiver):
    module, got = receiver(rig.b)
    named = dict.fromkeys(["site", "module", "args", "kwargs", "function"], rows())
    module(**on(rig.a, named))
    same(got[0][1], named)


def adds_one(m, total, log):
    total.add_(1)
    log["calls"] += 1


def adds_one_before_a_break(m, total, log):
    total.add_(1)
    torch._dynamo.graph_break()
    log["calls"] += 1


@pytest.mark.parametrize("write", [adds_one, adds_one_before_a_break])
@pytest.mark.parametrize("writer", ["child", "model"])
def test_writes_to_moved_arguments_reach_the_caller(rig, run, write, writer):
    model = placed(Pair(lambda m, *args: m.b(*args), b=Layer(write)), split(rig)) if writer == "child" else None
    model = run(model or placed(Layer(write), rig.b))
    total = torch.zeros(2, device=rig.a)
    log = {"calls": 0, "total": total}
    for calls in (1, 2):
        model(total, log)
        assert (total.tolist(), log["calls"], log["total"] is total) == ([calls] * 2, calls, True)


def test_a_write_in_one_graph_gives_the_one_device_gradients(rig):
    def body(m, x):
        hidden = m.a(x)
        return m.b(hidden).to(x.device) + hidden

    torch.compiler.reset()
    model, x = Pair(body, b=nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))), rows()
    fails_without_autoplace(model, split(rig), x.to(rig.a))
    attached = placed(model, split(rig))
    got, want = torch.compile(attached, backend="aot_eager", fullgraph=True)(x.to(rig.a)), model(x)
    (got.sum() + want.sum().to(rig.a)).backward()
    same((got, gradients(attached)), (want, gradients(model)))
