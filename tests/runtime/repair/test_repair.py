"""Tensors that meet outside a submodule call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import autoplace
from autoplace.runtime.repair.rules import rule_for
from tests.bodies import DEVICE_ERROR, Layer, Pair, check, mode_is_on, placed, rows, split
from tests.rig import CPU, MISMATCH, same


def written(write):
    def body(m, x):
        h = m.a(x).clone()
        write(h, m.b(x.to(m.b.weight.device)))
        return h

    return body


def into_out(m, x):
    out = torch.empty(3, 4, device=m.b.weight.device)
    assert torch.add(x, x, out=out) is out
    return m.b(out)


def scalar_total(m, x):
    total = torch.tensor(0.0)
    total += m.a(x).sum()
    return total


def seed():
    return torch.Generator().manual_seed(1)


# `x` and `m.a` are on one device, and `far(m, x)` is on another.
def far(m, x):
    return m.b(x.to(m.b.weight.device))


ACROSS_DEVICES = {
    "residual": lambda m, x: x + far(m, x),
    "reflected": lambda m, x: x.__rsub__(far(m, x)),
    "cat": lambda m, x: torch.cat([m.a(x), far(m, x)]),
    "stack by keyword": lambda m, x: torch.stack(tensors=(m.a(x), far(m, x))),
    "matmul": lambda m, x: m.a(x) @ far(m, x).T,
    "einsum": lambda m, x: torch.einsum("ij,kj->ik", m.a(x), far(m, x)),
    "attention": lambda m, x: F.scaled_dot_product_attention(x[None], far(m, x)[None], m.a(x)[None], x[:, :3] > -9),
    "loss": lambda m, x: F.cross_entropy(far(m, x), x.argmax(1), weight=x[0].abs()),
    "loss module": lambda m, x: nn.MSELoss()(far(m, x), x),
    "mask": lambda m, x: far(m, x).masked_fill(x > 0, 0.0),
    "where": lambda m, x: torch.where(x > 0, far(m, x), m.a(x)),
    "index": lambda m, x: m.a(x)[far(m, x).argmax(0), :],
    "boolean index": lambda m, x: m.a(x)[far(m, x) > 0],
    "gather": lambda m, x: far(m, x).gather(1, x.argsort(1)),
    "device scalar": lambda m, x: m.a(x) * far(m, x).sum(),
    "child's weight": lambda m, x: F.linear(m.a(x), m.b.weight, m.a.bias),
    "view of a weight": lambda m, x: m.a(x) @ m.b.weight.T,
    "in-place operator": written(lambda h, y: h.__iadd__(y)),
    "in-place method": written(lambda h, y: h.addcmul_(y, y)),
    "masked write": written(lambda h, y: h.__setitem__(y > 0, y[y > 0])),
    "index_add_": written(lambda h, y: h.index_add_(0, y.argmax(0)[:3], y)),
    "write into a view": written(lambda h, y: h[1:].sub_(y[1:])),
    "out": into_out,
    "foreach": lambda m, x: torch._foreach_add([m.a(x), far(m, x)], [far(m, x), far(m, x)])[0],
    "distribution": lambda m, x: torch.distributions.Normal(m.a(x), far(m, x).exp()).log_prob(x),
    "aten operator": lambda m, x: torch.ops.aten.add.Tensor(x, far(m, x)),
}

FROM_THE_HOST = {
    "made in forward": lambda m, x: m.a(x) + torch.arange(4.0),
    "table with a device index": lambda m, x: m.a(x) * m.table[x.argmax(1)],
    "embedding of a host scalar": lambda m, x: F.embedding(torch.tensor(1), m.a.weight),
    "clamp at a host scalar": lambda m, x: m.a(x).clamp(min=torch.tensor(0.1)),
    "stack of scalars": lambda m, x: torch.stack([m.a(x).sum(), torch.tensor(1.0)]),
    "fill of a host tensor": lambda m, x: torch.ones(3, 4).masked_fill(torch.eye(3, 4) > 0, m.a(x).sum()),
    "sum into a host scalar": scalar_total,
    "lengths on the device": lambda m, x: pack_padded_sequence(m.a(x)[..., None], (x > -9).sum(0)).data,
    "sections on the device": lambda m, x: torch.tensor_split(m.a(x), (x[:1] > -9).sum(0)[:1])[1],
    "numpy": lambda m, x: m.a(x) * float(x.numpy().sum()),
    "randn": lambda m, x: m.a(x) + torch.randn(3, 4, device=x.device, generator=seed()),
    "randperm": lambda m, x: m.a(x)[torch.randperm(3, device=x.device, generator=seed())],
    "normal_": lambda m, x: m.a(x) + torch.empty_like(x).normal_(generator=seed()),
    "init": lambda m, x: m.a(x) + nn.init.uniform_(torch.empty_like(x), generator=seed()),
    "multinomial": lambda m, x: m.a(x).gather(1, torch.multinomial(x.softmax(1), 2, generator=seed())),
}


@pytest.mark.parametrize("name", ACROSS_DEVICES)
def test_across_devices(rig, name):
    check(Pair(ACROSS_DEVICES[name]), split(rig), rows(), device=rig.accelerators(2)[0])


@pytest.mark.parametrize("name", FROM_THE_HOST)
def test_from_the_host(rig, name):
    model = Pair(FROM_THE_HOST[name])
    model.table = torch.randn(4, 4)
    check(model, {"": rig.b}, rows(), device=rig.b)


def test_a_layer_left_on_the_host(rig):
    with rig.watch() as seen:
        check(Pair(lambda m, x: m.a(x) + m.b(x)), {"a": rig.b, "b": "cpu"}, rows(), device=rig.b)
    assert seen.async_to_host == 0


def test_a_tensor_cached_on_an_old_device(rig):
    def body(m, x):
        if not hasattr(m, "cached"):
            m.cached = torch.ones_like(x)
        return m.a(x) + m.cached

    model, x = autoplace.attach(Pair(body).to(rig.a)), rows().to(rig.a)
    want = model(x)
    same(model.to(rig.b)(x), want)
    with pytest.raises(RuntimeError, match=MISMATCH):
        autoplace.detach(model)(x.to(rig.b))


def test_the_target_is_the_written_tensor_then_a_weight_then_the_most_bytes(rig):
    one, two = rig.accelerators(2)
    small, large = torch.ones(4, device=one), torch.ones(9, 4, device=two)
    with autoplace.repair():
        assert (small + large).device == (large + small).device == two
        assert (small + torch.ones(99, 4)).device == one
        assert (large * nn.Parameter(small)).device == one
        assert torch.ones(9, 4).add_(nn.Parameter(small)).device == CPU


LEGAL = {
    "to": lambda near, far: near.to(far),
    "type_as": lambda near, far: near.type_as(far),
    "expand_as": lambda near, far: near.expand_as(far),
    "copy_": lambda near, far: near.copy_(far),
    "host scalar": lambda near, far: far * torch.tensor(2.0) + (far > torch.tensor(0.0)),
    "host scalar as a size": lambda near, far: far.view(torch.tensor(12)).topk(torch.tensor(2)).values,
    "host scalar as an index": lambda near, far: far[torch.tensor(1), : torch.tensor(2)],
    "host scalar as a fill": lambda near, far: far.masked_fill(far > 0, torch.tensor(1.0)),
    "host index": lambda near, far: far[torch.tensor([0, 2])],
    "foreach": lambda near, far: torch._foreach_add([near, far], 1.0)[0],
}


@pytest.mark.parametrize("name", LEGAL)
def test_what_torch_allows_is_left_alone(rig, name):
    near, far = rows().to(rig.a), rows().to(rig.b)
    want = LEGAL[name](near.clone(), far)
    with autoplace.trace() as traced, autoplace.repair():
        got = LEGAL[name](near.clone(), far)
    same(got, want)
    assert got.device == want.device
    assert traced.copies == []


@torch.library.custom_op("autoplace_tests::add_into", mutates_args=["total"])
def add_into(x: torch.Tensor, total: torch.Tensor, lengths: torch.Tensor) -> None:
    assert lengths.is_cpu
    total += x


def test_a_custom_operator_writes_where_its_schema_says_and_keeps_host_lengths(rig):
    x, total = torch.ones(3, 4, device=rig.a), torch.zeros(3, 4, device=rig.b)
    with autoplace.repair():
        torch.ops.autoplace_tests.add_into(x, total, torch.tensor([1]))
    same(total, x)


def test_every_function_that_a_mode_can_see_has_a_rule():
    functions = [each for group in torch.overrides.get_overridable_functions().values() for each in group]
    assert len({rule_for(function).name for function in functions}) > 800


def test_repair_as_a_context_and_a_decorator(rig):
    def loss(prediction, target):
        return F.mse_loss(prediction, target)

    prediction, target = rows().requires_grad_(), rows()
    pair = prediction.to(rig.b), target.to(rig.a)
    with autoplace.repair(), autoplace.repair():
        same(loss(*pair), loss(prediction, target))
    autoplace.repair()(loss)(*pair).backward()
    same(prediction.grad, (prediction - target) / 6)
    with pytest.raises(RuntimeError, match=MISMATCH):
        loss(*pair)


def test_a_model_called_inside_repair_still_answers_its_caller(rig):
    attached = placed(Pair(), split(rig))
    with autoplace.repair():
        assert attached(rows()).device == CPU
        assert mode_is_on()


def test_repair_keeps_no_copy_between_operators(rig):
    weight, x = torch.ones(4), torch.ones(4, device=rig.b)
    with autoplace.repair():
        first = x + weight
        weight.numpy()[:] = 5
        same((first, x + weight), (torch.full((4,), 2.0), torch.full((4,), 6.0)))


def test_another_mode_on_top_of_ours(rig):
    class Passes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    def body(m, x):
        with Passes(), torch.device("cpu"):
            return x + m.b(m.a(x))

    check(Pair(body), split(rig), rows(), device=rig.a)
    assert not mode_is_on()


def test_never_moves_inputs_only(rig):
    attached = placed(Pair(lambda m, x: x + m.b(m.a(x))), split(rig), repair="never")
    with pytest.raises(RuntimeError, match=DEVICE_ERROR):
        attached(rows().to(rig.a))


def test_a_custom_function_whose_tensors_are_on_two_devices(rig):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, scale, second):
            ctx.save_for_backward(first, second)
            return first * second * scale

        @staticmethod
        def backward(ctx, gradient):
            first, second = ctx.saved_tensors
            return gradient * second * 2, None, gradient * first * 2

    check(Pair(lambda m, x: Product.apply(m.a(x), 2, far(m, x))), split(rig), rows(), device=rig.a)


def test_a_users_layer_that_answers_library_code_from_another_device(rig):
    elsewhere = nn.Linear(4, 4).to(rig.a)
    block = nn.TransformerDecoderLayer(4, 2, 4, dropout=0.0)
    attached = placed(block, rig.b)
    x = rows().to(rig.b)
    attached(x, x)
    attached.linear2.forward = Layer(lambda m, h: elsewhere(h)).forward
    block.linear2.load_state_dict(elsewhere.state_dict())
    same(attached(x, x), block(x.cpu(), x.cpu()))
