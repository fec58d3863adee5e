"""A copy that outlives its call still stands for its source."""

import copy
import pickle

import pytest
import torch
from torch import nn

import autoplace
from autoplace.hardware import links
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


def test_writes_to_both_during_one_call_are_refused(rig):
    def body(m, x):
        m.b(x)
        torch._foreach_add_([x], 1)
        m.b.kept.add_(2)

    model = placed(Pair(body, b=Layer(keeps)), split(rig), repair="never")
    with pytest.raises(autoplace.PlacementError, match="both have been written"):
        model(rows().to(rig.a))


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


def test_a_kept_weight_follows_a_fused_optimizer(rig):
    def drive(model, x):
        weight = nn.Parameter(x)
        optimizer, results = torch.optim.AdamW([weight], 0.5, fused=True), []
        for _ in range(3):
            results.append(model(weight))
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        return results

    on_both(rig, Pair(lambda m, x: m.b(x), b=Layer(lambda m, x: vars(m).setdefault("kept", x.detach()) + 1)), drive)


def test_a_returned_buffer_follows_writes_that_raise_no_version_and_outlives_its_model(rig):
    def drive(model, x):
        bank = model(x)[1]
        model.b.bank.data.add_(1)
        del model.b.bank
        return bank + 0

    on_both(rig, with_a_bank(), drive)


def test_statistics_that_cross_a_cut_are_updated_at_every_call(rig):
    def drive(model, x):
        mean, variance = x.new_zeros(4), x.new_ones(4)
        for _ in range(3):
            model(x, mean, variance)
        return mean, variance

    class Normalising(nn.Linear):
        def forward(self, x, mean, variance):
            return nn.functional.batch_norm(x, mean, variance, self.bias, training=True)

    on_both(rig, Pair(lambda m, *args: m.b(*args), b=Normalising(4, 4)), drive)


def keeps(m, x):
    m.kept = x
    return m.bias + 0


@pytest.mark.parametrize("writes_the_source", [False, True])
def test_the_parent_writes_what_its_child_has_kept_and_autograd_follows(rig, writes_the_source):
    def body(m, x):
        m.b(h := m.a(x))
        written, other = (h, m.b.kept) if writes_the_source else (m.b.kept, h)
        written.mul_(3)
        return other + 0

    def drive(model, x):
        (result := model(x)).sum().backward()
        return result, model.a.bias.grad

    on_both(rig, Pair(body, b=Layer(keeps)), drive)


def test_a_kept_argument_of_a_subclass(rig):
    class Tagged(torch.Tensor):
        pass

    def drive(model, x):
        model(tagged := x.as_subclass(Tagged))
        tagged.add_(1)
        return model(tagged + 1).as_subclass(torch.Tensor)

    on_both(rig, Pair(lambda m, x: m.b(x), b=Layer(lambda m, x: x + vars(m).setdefault("kept", x))), drive)


def slice_and_its_loss(m, x):
    part = (h := m.b(x))[:2]
    return h, part, part.square().sum()


@pytest.mark.parametrize("name", [lambda x: x, torch.autograd.graph.get_gradient_edge])
def test_the_gradient_at_a_slice_of_another_result_is_whole(rig, name):
    def drive(model, x):
        whole, part, loss = model(x)
        (gradient,) = torch.autograd.grad(loss + part.sum() + whole.sum(), name(part))
        whole.detach().add_(1)
        return gradient, part.detach()

    on_both(rig, Pair(slice_and_its_loss), drive)


def test_a_write_that_autograd_could_not_follow_to_such_a_slice_is_refused(rig):
    whole, part, _ = placed(Pair(slice_and_its_loss), split(rig))(rows().to(rig.a))
    whole.mul_(2)
    with pytest.raises(RuntimeError, match="modified inplace"):
        part.sum()


def test_a_link_that_attach_did_not_know_of_is_checked_at_its_first_copy(rig, monkeypatch):
    first, second = rig.accelerators(2)
    monkeypatch.setattr(links, "_checked", set())
    monkeypatch.setattr(links, "delivers", lambda *_: False)
    model = autoplace.attach(nn.Linear(4, 4), second)
    with pytest.raises(autoplace.PlacementError, match="arrived with other values"):
        model(rows().to(first))


def test_a_hook_that_is_registered_under_repair_is_repaired(rig):
    x = torch.ones(4, device=rig.b, requires_grad=True)
    with autoplace.repair():
        x.register_hook(lambda gradient: gradient * torch.arange(4.0))
    x.sum().backward()
    same(x.grad, torch.arange(4.0))


class FetchesItsBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.after = nn.Buffer(torch.eye(4)), nn.ReLU()

    @torch.no_grad()
    def forward(self, x):
        return self.after(x @ self.weight.to(x.device)), str(x.device)


def test_a_layer_may_fetch_a_buffer_in_a_decorated_forward_of_its_base_class(rig):
    class Derived(FetchesItsBuffer):
        def forward(self, x):
            return super().forward(x)

    assert autoplace.attach(nn.Sequential(Derived()))(rows().to(rig.b))[1] == str(rig.b)
