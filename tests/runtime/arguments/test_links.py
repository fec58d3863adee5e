"""A copy that outlives its call still stands for its source."""

import copy
import pickle

import pytest
import torch
from torch import nn

import autoplace
from tests.bodies import Layer, Pair, placed, rows, split
from tests.rig import MISMATCH, same


def on_both(rig, model, drive):
    x = rows()
    same(drive(placed(model, split(rig)), x.to(rig.a, copy=True)), drive(model, x))


def with_a_bank():
    model = Pair(lambda m, x: m.b(m.a(x)), b=Layer(lambda m, x: (x + m.bank[0], m.bank)))
    model.b.bank = nn.Buffer(torch.zeros(2, 4))
    return model


@pytest.mark.parametrize(
    "write",
    [lambda x: x.add_(1), lambda x: x[1].fill_(2), lambda x: x.data.add_(3), lambda x: x.__setitem__(0, 4)],
)
def test_the_callers_write_reaches_a_returned_buffer(rig, write):
    def drive(model, x):
        write(model(x)[1])
        return model.b.bank.clone(), model(x)[0]

    on_both(rig, with_a_bank(), drive)


def test_a_returned_buffer_follows_its_source_and_is_copied_as_a_plain_tensor(rig):
    def drive(model, x):
        result, bank = model(x)
        model.b.bank.add_(1)
        copies = [bank + 0, copy.deepcopy(bank), pickle.loads(pickle.dumps(bank.cpu())), result]
        assert all(type(each) is torch.Tensor for each in copies) and repr(bank).startswith("tensor(")
        return copies

    on_both(rig, with_a_bank(), drive)


def keeps_and_decays(m, x):
    return x + vars(m).setdefault("kept", x.detach()).mul_(0.5)


def test_a_later_write_to_a_kept_argument_reaches_its_source(rig):
    def drive(model, x):
        with torch.no_grad():
            results = [model(x), model(x + 1)]
            x.add_(1)
            return results, model(x + 2), x

    on_both(rig, Pair(lambda m, x: m.b(x), b=Layer(keeps_and_decays)), drive)


def test_writes_to_both_are_refused(rig):
    kept = []
    model, x = placed(Pair(lambda m, x: m.b(x), b=Layer(lambda m, x: kept.append(x))), split(rig)), rows().to(rig.a)
    model(x)
    x.add_(1)
    kept[0].add_(2)
    with pytest.raises(autoplace.PlacementError, match="both have been written"):
        model(x)


@pytest.mark.parametrize("fills_grad", [False, True])
def test_the_gradient_at_a_returned_hidden_state_is_whole(rig, fills_grad):
    def drive(model, x):
        loss, hidden = model(x)
        if fills_grad:
            (loss + hidden.sum()).backward(inputs=[hidden])
        gradient = hidden.grad if fills_grad else torch.autograd.grad(loss + hidden.sum(), hidden)[0]
        assert gradient.device == hidden.device
        return gradient

    on_both(rig, Pair(lambda m, x: (lambda h: ((h + h).sum(), h))(m.b(m.a(x)))), drive)


def test_the_gradient_of_one_argument_by_another(rig):
    child = Layer(lambda m, y, x: torch.autograd.grad((y + m.project(x)).sum(), x, create_graph=True)[0])
    on_both(rig, Pair(lambda m, x: m.b(m.a(x).tanh(), x), b=child), lambda model, x: model(x.requires_grad_()))


def test_a_write_through_numpy_is_refused(rig):
    with autoplace.repair(), pytest.raises(ValueError, match="read-only"):
        torch.ones(4, device=rig.b).numpy()[0] = 2


def test_a_weight_that_was_made_in_inference_mode_can_be_moved(rig):
    with torch.inference_mode():
        model = Pair(lambda m, x: m.b(m.a(x)))
        want = model(x := rows())
    autoplace.attach(model, split(rig))
    with torch.inference_mode():
        same(model(x), want)
        model.b.weight.t().mul_(1)


def test_layers_that_fetch_their_own_weights_compute_where_their_input_is(rig):
    class Fetching(nn.Linear):
        def forward(self, x):
            seen.append(x.device)
            return nn.functional.linear(x, self.weight.to(x.device), self.bias.to(x.device))

    model, seen = nn.Sequential(nn.Sequential(Fetching(4, 4), Fetching(4, 4)), nn.Linear(4, 4)), []
    x = rows().to(rig.b)
    want = model(x.cpu())
    with pytest.raises(RuntimeError, match=MISMATCH):
        model(x)
    seen.clear()
    for _ in range(3):
        same(autoplace.attach(model)(x) if not seen else model(x), want)
    assert set(seen) == {rig.b}
    autoplace.attach(model, "cpu")(x)
    assert seen[-1].type == "cpu"


def test_the_parent_sees_a_write_to_what_its_child_has_kept(rig):
    def parent(m, x):
        hidden = x + 1
        return m.b(hidden) + m.b(x) + hidden

    on_both(rig, Pair(parent, b=Layer(keeps_and_decays)), lambda model, x: model(x))


def test_a_kept_argument_follows_its_source(rig):
    def drive(model, x):
        model(x)
        x.add_(1)
        return model(x * 2)

    child = Layer(lambda m, x: m.project(x + vars(m).setdefault("kept", x)))
    on_both(rig, Pair(lambda m, x: m.b(x), b=child), drive)


def test_a_result_and_its_view_still_share_memory(rig):
    def drive(model, x):
        view, whole = model(x)
        whole.mul_(2)
        return view, torch.autograd.grad(view.sum(), model.a.weight)

    on_both(rig, Pair(lambda m, x: (lambda y: (y[0], y))(m.b(m.a(x)))), drive)


def test_a_light_weight_on_the_host_keeps_no_work_there(rig):
    tokens, table = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(64, 4))
    x = rows().to(rig.b)
    with pytest.raises(RuntimeError, match=MISMATCH):
        torch.cat([x, tokens])
    with autoplace.repair():
        joined, scores = torch.cat([x, tokens]), nn.functional.linear(x, table)
    same(joined, torch.cat([x.cpu(), tokens]))
    assert joined.device == rig.b and scores.is_cpu


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x.detach(), lambda x: x[1:]])
def test_a_kept_argument_and_its_source_agree_outside_any_call(rig, keep):
    def drive(model, x):
        model(x)
        model.b.kept.add_(1)
        after_a_write = x.clone()
        x.mul_(2)
        return after_a_write, model.b.kept.clone()

    on_both(rig, Pair(lambda m, x: m.b(x), b=Layer(lambda m, x: setattr(m, "kept", keep(x)) or x + 1)), drive)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "views",
    [lambda h: (h[:2], h[1:]), lambda h: (h.T, h[1]), lambda h: (h[1:], h.detach()), lambda h: (h[:, 1:], h[:, :2])],
)
def test_overlapping_results_see_each_others_writes(rig, mode, views):
    def drive(model, x):
        with mode():
            first, second = model(x)
            first.mul_(3)
        if first.requires_grad:
            (first.sum() + second.square().sum()).backward()
        return first, second, model.b.bias.grad

    on_both(rig, Pair(lambda m, x: views(m.b(m.a(x)) + 1)), drive)


def test_results_that_lie_apart_cross_alone(rig):
    model = placed(Pair(lambda m, x: (lambda h: (h[0], h[-1]))(m.b(x))), split(rig))
    assert [each.untyped_storage().nbytes() for each in model(torch.randn(64, 4, device=rig.a))] == [16, 16]
