"""Models that read values which come from their weights get a plan, and it is not too low."""

import pytest
import torch
from torch import nn

import autoplace
from tests.planning.support import ROOMY, Stack, predicted_over_measured


def finite_guard(model, x):
    h = model.chain(x)
    return h if torch.isfinite(h).all() else h.clamp(-1e4, 1e4)


def checks_of_both_senses(model, x):
    h = model.chain(x)
    assert (h > -1e9).all()
    if (h > 1e9).any() or h.isnan().any():
        raise ValueError("too large")
    return h


def costly_branch(model, x):
    h = model.chain(x)
    return h if h.sum() > 1e9 else h.repeat(1, 16).tanh()


def expert_loop(model, x):
    out, choice = torch.zeros_like(x), model.blocks[0](x)[:, :3].argmax(1)
    for expert in nn.functional.one_hot(choice, 3).sum(0).nonzero():
        (rows,) = torch.where(choice == expert[0])
        out = out.index_add(0, rows, model.blocks[1 + int(expert)](x[rows]).tanh())
    return out


def experts_by_counts(model, x):
    choice = model.blocks[0](x)[:, :3].topk(2).indices.flatten()
    parts = x[choice.argsort() // 2].split(choice.bincount(minlength=3).tolist())
    return torch.cat([expert(part) for expert, part in zip(model.blocks[1:], parts, strict=True)])


def selection(model, x):
    h = model.chain(x)
    return h[h > -1e9].repeat(8).tanh()


def selection_from_a_filled_tensor(model, x):
    out = torch.zeros(x.shape)
    out += model.chain(x).abs()
    return x[out > 0].repeat(8) * out.sum()


def number(model, x):
    h = model.chain(x)
    return h / h.abs().max().item() + float(h.detach().cpu().numpy().mean())


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    "body", [finite_guard, checks_of_both_senses, costly_branch, expert_loop, experts_by_counts, selection, number]
)
def test_the_bound_is_safe(sim, body, train):
    assert min(predicted_over_measured(Stack(body), torch.randn(128, 32), train)) >= 0.98


def test_a_real_tensor_that_fakes_were_written_into_has_no_values():
    plan = autoplace.plan(Stack(selection_from_a_filled_tensor), {0: "1GiB"}, example=torch.randn(128, 32))
    assert sum(plan.peak_bytes.values()) > 8 * 128 * 32 * 4


def test_the_plan_says_where_it_assumed():
    def text(body):
        return " ".join(str(autoplace.plan(Stack(body), ROOMY, example=torch.randn(8, 32))).split())

    assert f"assumed at test_guesses.py:{finite_guard.__code__.co_firstlineno + 2}." in text(finite_guard)
    assert "assumed" not in text(Stack.chain)


def test_a_loop_that_ends_on_a_value_ends():
    def halve(model, x):
        h = model.chain(x)
        while h.norm().item():
            h = h.detach()
        return h

    assert autoplace.plan(Stack(halve), ROOMY, example=torch.randn(8, 32)).peak_bytes


def test_layers_that_are_dropped_at_random_are_counted():
    def dropping(model, x):
        for block in model.blocks:
            x = x if torch.rand([]) < 0.9 else block(x)
        return x

    options = {"example": torch.randn(64, 32), "train": True}
    assert autoplace.plan(Stack(dropping), ROOMY, **options) == autoplace.plan(Stack(Stack.chain), ROOMY, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_cast_inside_forward(sim, dtype):
    def cast(model, x):
        return model.blocks[3].to(dtype)(model.blocks[0](x).to(dtype))

    model = Stack(cast)
    autoplace.plan(model, ROOMY, example=torch.randn(8, 32), train=True)
    assert model.blocks[3].weight.dtype == torch.float32
    assert min(predicted_over_measured(model, torch.randn(128, 32))) >= 0.98
