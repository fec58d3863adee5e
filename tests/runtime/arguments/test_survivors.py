"""Wherever the program holds a copy after its call, that and its source behave as one tensor."""

import copy
import functools
import gc
import io
import os
import random
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from autoplace.interop import extensions
from autoplace.runtime.arguments import link, linked, links
from tests.bodies import Layer, Pair, fails_without_autoplace, placed, rows, split
from tests.rig import same, write_unseen


class Tagged(torch.Tensor):
    pass


def on_both(rig, body, drive):
    """`body` is the forward of a layer on the other device, and gets a list that no module holds."""

    def run(place, device):
        torch.manual_seed(0)
        outside, x = [], rows().to(device)
        model = Pair(lambda m, x: m.b(x), b=Layer(lambda m, x: body(m, x, outside)))
        model.b.bank = nn.Buffer(torch.zeros(3, 4))
        return drive(place(model), x, outside)

    same(run(lambda model: placed(model, split(rig)), rig.a), run(lambda model: model, "cpu"))


@pytest.fixture
def extension(monkeypatch):
    """torch's own C++ functions stand in for another library's."""
    module = types.ModuleType("raw_kernels")
    module.__loader__, module.run = extensions.LOADER("raw_kernels", "kernels.so"), torch._C._has_storage
    monkeypatch.setitem(sys.modules, "raw_kernels", module)


def as_data_of_the_bank(m, x):
    m.bank.data = x
    return m.bank


ALIASES = {
    "itself": lambda m, x: x,
    "detached": lambda m, x: x.detach(),
    "a row": lambda m, x: x[1],
    "expanded": lambda m, x: x[:1].expand(2, 4)[0],
    "a parameter": lambda m, x: nn.Parameter(x, requires_grad=False),
    "a subclass": lambda m, x: x.as_subclass(Tagged),
    "another tensor's data": as_data_of_the_bank,
}
WRITES = [lambda x: x.mul_(2), lambda x: x.data.add_(1), lambda x: x[-1].fill_(3), lambda x: x.copy_(x.flip(0))]


def keeping(alias_of):
    return lambda m, x, outside: outside.append(alias_of(m, x)) or m.project(x)


def plain(tensor):
    return tensor.detach().as_subclass(torch.Tensor).clone()


def test_the_case_fails_without_autoplace(rig):
    fails_without_autoplace(Pair(lambda m, x: m.b(x)), split(rig), rows().to(rig.a))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("name", ALIASES)
def test_any_order_of_writes_to_a_kept_argument_and_its_source(rig, name, mode):
    def drive(model, x, outside):
        choices, seen = random.Random(name), []
        with mode():
            result = model(x)
        for _ in range(12):
            choices.choice(WRITES)(choices.choice([x, outside[0]]))
            if choices.random() < 0.3:
                model.a(rows().to(x.device))
            seen.append(plain(choices.choice([x, outside[0]])))
        return result, seen

    on_both(rig, keeping(ALIASES[name]), drive)


def test_an_argument_that_is_first_kept_by_a_later_call(rig):
    def drive(model, x, outside):
        results = [model(x) for _ in range(2)]
        outside.append(None)
        results.append(model(x))
        x.add_(1)
        return outside[1] + 0

    on_both(rig, lambda m, x, outside: (outside and outside.append(x.detach())) or m.project(x), drive)


def test_a_repeating_program_is_searched_once(rig, monkeypatch):
    model, x = placed(Pair(lambda m, x: m.b(x), b=Layer(Layer.project)), split(rig)), torch.ones(2, 3, 4, device=rig.a)
    searches, get_objects = [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda *generation: searches.append(generation) or get_objects(*generation))
    results = [model(x) for _ in range(4)]
    assert searches.count(()) == 1 and len(searches) == 3 and all(type(each) is torch.Tensor for each in results)


def test_a_checkpoints_own_arguments_stay_plain(rig):
    seen = []

    def inner(m, x):
        seen.append(type(x))
        return m.project(x).tanh()

    child = Layer(lambda m, x: checkpoint(lambda: inner(m, x), use_reentrant=False))
    x = rows().to(rig.a)
    placed(Pair(lambda m, x: m.b(x), b=child), split(rig))(x).sum().backward()
    assert seen == [torch.Tensor] * 2


def test_what_the_model_keeps_in_a_container_is_found_beside_a_checkpoint(rig):
    def body(m, x, outside):
        m.kept = {"inputs": [x.detach()]}
        return checkpoint(m.project, x + 1, use_reentrant=False)

    def drive(model, x, outside):
        model(x)
        x.add_(1)
        return model.b.kept["inputs"][0] + 0

    on_both(rig, body, drive)


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_is_kept_and_returned_inside_a_checkpoint(rig, reentrant):
    def body(m, x, outside):
        m.kept = x.detach()
        return m.project(x).tanh(), m.bank.detach()

    def drive(model, x, outside):
        result, bank = checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)
        result.sum().backward()
        x.data.add_(1)
        model.b.bank.add_(2)
        return model.b.kept + 0, x.grad, bank.detach() + 0

    on_both(rig, body, drive)


def test_a_kept_result_keeps_the_history_that_a_reentrant_checkpoint_gives_it(rig):
    def drive(model, x, outside):
        result = checkpoint(model, x.requires_grad_(), use_reentrant=True)
        assert not result.is_leaf
        (result.square().sum() + x.sum()).backward()
        return x.grad, model.b.bias.grad

    on_both(rig, lambda m, x, outside: outside.append(m.project(x)) or outside[-1], drive)


def test_a_weight_that_was_returned_in_inference_mode_trains_later(rig):
    def drive(model, x, outside):
        with torch.inference_mode():
            first = model(x)
        (model(x).sum() + first.sum()).backward()
        return model.b.bias.grad

    on_both(rig, lambda m, x, outside: m.bias, drive)


def test_a_result_with_a_history_that_the_model_keeps(rig):
    def drive(model, x, outside):
        model(x.requires_grad_()).mul_(3)
        outside[0].sum().backward()
        return outside[0], x.grad

    on_both(rig, lambda m, x, outside: outside.append(m.project(x)) or outside[0], drive)


def test_a_kept_result_of_a_checkpoint_that_has_ended(rig):
    def body(m, x, outside):
        m.kept = checkpoint(m.project, x, use_reentrant=False)
        return m.kept

    def drive(model, x, outside):
        model(x).detach().mul_(3)
        return model.b.kept

    on_both(rig, body, drive)


def test_a_result_that_only_the_graph_keeps_stays_plain(rig):
    model = placed(Pair(lambda m, x: m.b(x).tanh()), split(rig))
    assert type(model(rows().to(rig.a))) is torch.Tensor


@pytest.mark.parametrize("view", [lambda b: b[0].expand(2, 4), lambda b: b.as_subclass(Tagged)])
def test_unusual_views_of_a_returned_buffer(rig, view):
    def drive(model, x, outside):
        result = model(x)
        model.b.bank.add_(1)
        before = plain(result)
        result[0].add_(2)
        return before, model.b.bank

    on_both(rig, lambda m, x, outside: view(m.bank), drive)


def test_overlapping_views_of_a_returned_buffer(rig):
    def drive(model, x, outside):
        first, second = model(x)
        first.add_(1)
        model.b.bank.mul_(2)
        return plain(second), model.b.bank

    on_both(rig, lambda m, x, outside: (m.bank[:2], m.bank[1:]), drive)


@pytest.mark.parametrize("gives_the_source", [False, True])
def test_new_data_reaches_the_other_tensor_and_not_its_views(rig, gives_the_source):
    def drive(model, x, outside):
        model(x)
        view, (given, other) = outside[0][0], (x, outside[0]) if gives_the_source else (outside[0], x)
        given.data = torch.ones(5, 2, device=given.device)
        first = tuple(other.shape), plain(other)
        x.add_(1)
        return first, plain(outside[0]), plain(view)

    on_both(rig, keeping(ALIASES["itself"]), drive)


def test_a_returned_weight_is_trained_and_frozen_as_the_weight(rig):
    def drive(model, x, outside):
        weight = model(x)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (weight.square().sum() + model.b.bias.sum().to(weight.device)).backward()
            weight.grad.mul_(2)
            optimizer.step()
        trained = plain(model.b.bias), plain(model.b.bias.grad), weight.is_leaf
        weight.requires_grad = False
        frozen = model.b.bias.requires_grad
        model.b.bias.requires_grad_().grad = None
        weight.sum().backward()
        return trained, frozen, model.b.bias.grad

    on_both(rig, lambda m, x, outside: m.bias, drive)


def test_a_returned_buffer_is_copied_saved_printed_and_compiled(rig):
    def drive(model, x, outside):
        bank, file = model(x), io.BytesIO()
        copy.copy(bank).add_(1)
        copy.deepcopy(bank).add_(5)
        torch.compile(lambda y: y.add_(1) * 2, backend="eager")(bank)
        torch.save(bank, file)
        return model.b.bank, torch.load(io.BytesIO(file.getvalue()), "cpu"), f"{bank[0, 0]:.1f}" == "2.0"

    on_both(rig, lambda m, x, outside: m.bank, drive)


def test_threads_share_a_returned_buffer(rig, request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)

    def drive(model, x, outside):
        bank = model(x)
        writer = threading.Thread(target=lambda: [bank.add_(1) for _ in range(200)])
        writer.start()
        while writer.is_alive():
            bank.sum()
        return model.b.bank

    on_both(rig, lambda m, x, outside: m.bank, drive)


def test_no_other_thread_updates_a_link_during_an_operator(rig):
    class Index:
        def __index__(self):
            with ThreadPoolExecutor(1) as pool:
                assert not pool.submit(links.lock.acquire, blocking=False).result()
            return 0

    model = placed(Pair(lambda m, x: m.b.bias), split(rig))
    same(model(rows().to(rig.a))[Index()], model.b.bias[0])


def linked_copy_of(source):
    """On the host, for what the stand-ins for a card cannot do."""
    twin = source.clone()
    links.rest(links.add(source, twin, "b"))
    linked.mark(twin)
    return twin


@pytest.mark.parametrize("make", [torch.Tensor.to_sparse, torch._neg_view, lambda x: (x * 1j).conj()])
def test_sparse_tensors_and_lazy_signs(make):
    values = rows()
    source = make(values.clone())
    twin = linked_copy_of(source)
    source.mul_(2)
    same(twin.to_dense().clone(), make(values).to_dense() * 2)
    twin.mul_(3)
    same(source.to_dense(), make(values).to_dense() * 6)


def test_a_kept_wrapper(rig):
    from torch.testing._internal.two_tensor import TwoTensor

    def drive(model, x, outside):
        model(x := TwoTensor(x, x + 1))
        x.mul_(2)
        outside[0].add_(1)
        return x.a, x.b

    on_both(rig, lambda m, x, outside: outside.append(x), drive)


def test_collected_copies_cost_later_calls_nothing_and_release_their_sources(rig, monkeypatch):
    kept, compared = [], []
    model = placed(Pair(lambda m, x: m.b(x), b=Layer(lambda m, x: kept.append(x))), split(rig))
    sources = [rows().to(rig.a) for _ in range(8)]
    for source in sources:
        model(source)
    monkeypatch.setattr(link, "_are_alike", lambda *pair: compared.append(None) or True)
    model(rows().to(rig.a))
    assert len(compared) <= 4
    monkeypatch.undo()
    sources[0].add_(1)
    want, memory = sources[0].clone(), weakref.ref(sources[0].untyped_storage())
    del sources[0]
    for _ in range(4):
        model(sources[0])
    assert memory() is None
    same(kept[0] + 0, want)
    assert type(kept[0]) is torch.Tensor


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.copy_(x.flip(0)), lambda x: x[-1, -1].neg_()])
def test_an_extension_writes_to_an_argument(rig, extension, write):
    def drive(model, x, outside):
        return [(model(x), x.clone()) for _ in range(3)]

    on_both(rig, lambda m, x, outside: write_unseen(x, write) or m.bias + 0, drive)


def test_a_kernel_that_is_given_an_address_first_writes_at_a_later_call(rig):
    def body(m, x, outside):
        if outside and x[1].data_ptr():
            write_unseen(x, lambda values: values.add_(1))
        return m.bias + 0

    def drive(model, x, outside):
        for _ in range(3):
            model(x)
        outside.append(None)
        model(x)
        return x

    on_both(rig, body, drive)


def test_a_first_call_that_fails_does_not_count_as_checked(rig, extension):
    def drive(model, x, outside):
        with pytest.raises(IndexError):
            model(x[:1])
        model(x)
        return x

    on_both(rig, lambda m, x, outside: write_unseen(x, lambda values: values[1].add_(1)) or m.bias + 0, drive)


def test_a_returned_weight_has_one_copy_which_is_current_after_a_step(rig):
    def drive(model, x, outside):
        optimizer, weight = torch.optim.SGD(model.parameters(), 0.1), model(x)
        assert model(x) is weight
        weight.square().sum().backward()
        optimizer.step()
        with torch._C.DisableTorchFunctionSubclass():
            unrefreshed = weight.clone()
        return unrefreshed, copy.deepcopy(weight)

    on_both(rig, lambda m, x, outside: m.bias, drive)


def test_a_returned_weight_enters_a_compiled_loss():
    source = nn.Parameter(torch.ones(4))
    weight = linked_copy_of(source)
    torch.compile(lambda w: (w * 2).sum(), backend="eager")(weight).backward()
    same(source.grad, torch.full((4,), 2.0))


@pytest.mark.parametrize("cuts_the_source", [False, True])
def test_cutting_the_history_of_a_kept_result(rig, cuts_the_source):
    def body(m, x, outside):
        outside[:] = [m.project(x) + sum(outside)]
        return outside[0]

    def drive(model, x, outside):
        for _ in range(3):
            (state := model(x)).sum().backward(retain_graph=True)
            (outside[0] if cuts_the_source else state).detach_()
        return model.b.bias.grad, state.requires_grad

    on_both(rig, body, drive)


def test_a_write_through_a_numpy_array_that_is_held(rig):
    def drive(model, x, outside):
        array = model(x.cpu()).numpy()
        for _ in range(2):
            model.b(x)
        array += 1
        return model(x) + 0

    on_both(rig, lambda m, x, outside: m.bank, drive)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_forked_worker_reads_a_returned_buffer_without_its_source(rig):
    model = placed(Pair(lambda m, x: m.b.bank), split(rig))
    model.b.bank = nn.Buffer(torch.zeros(2, device=rig.b))
    bank = model(rows())
    model.b.bank.add_(1)

    def collate(batch):
        return links.of(bank) is None, sum(batch).item()

    loader = DataLoader(bank, 2, num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    assert [tuple(each) for each in loader] == [(True, 2.0)]
