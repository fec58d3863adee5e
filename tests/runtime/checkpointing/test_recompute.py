"""Gradient checkpointing changes no gradient, wherever the cut is."""

import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint as torch_checkpoint
from torch.utils.checkpoint import checkpoint

import autoplace
from autoplace._torch import autograd_api
from tests import tiny
from tests.bodies import Layer, OtherCheckpoint, Pair, check, placed, rows, split
from tests.rig import gradients, on, same, scatter

either_form = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


def dropping():
    return nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 4))


def directly(function, *args):
    return function(*args)


def checkpointed(reentrant, **options):
    return lambda function, *args: checkpoint(function, *args, use_reentrant=reentrant, **options)


def outcome(rig, model, run, passes=1, device=None):
    """Gradients, and the next random numbers on each device."""
    torch.manual_seed(1)
    model.zero_grad()
    sum(model(rows().to(device or rig.a), run).square().sum() for _ in range(passes)).backward()
    return gradients(model), [torch.rand(2, device=device) for device in ("cpu", rig.a, rig.b)]


REGIONS = {
    "block at the cut": lambda m, x, run: run(m.b, m.a(x)),
    "block on each side": lambda m, x, run: run(m.b, run(m.a, x.requires_grad_())),
    "forward by name": lambda m, x, run: run(m.b.forward, m.a(x)),
    "plain function": lambda m, x, run: run(lambda h: F.dropout(h * m.b(h)).tanh(), m.a(x)),
    "noise on a weight": lambda m, x, run: run(lambda h: h @ F.dropout(m.b[0].weight).T, m.a(x)),
    "noise made there": lambda m, x, run: run(lambda h: torch.rand(4, device=m.b[0].bias.device) * h, m.a(x)),
    "host tensor": lambda m, x, run: run(lambda h: m.b(h) * torch.rand(4), m.a(x)),
    "parallel branches": lambda m, x, run: sum(run(lambda h: (m.a(h), m.b(h)), m.a(x))),
    "nested": lambda m, x, run: run(lambda h: h * run(m.b, m.a(h)), m.a(x)),
    "same argument twice": lambda m, x, run: (lambda h: run(m.b, h) * run(m.b, h))(m.a(x)),
}


@either_form
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("name", REGIONS)
def test_recomputation_repeats_the_forward_pass(rig, name, reentrant, passes):
    model = placed(Pair(REGIONS[name], dropping(), dropping()), split(rig))
    want = outcome(rig, model, directly, passes)
    same(outcome(rig, model, checkpointed(reentrant), passes), want)


@either_form
def test_plain_hooks_get_it_silently_wrong(rig, reentrant):
    rig.accelerators(2)
    model = scatter(Pair(REGIONS["block at the cut"], b=dropping()), split(rig))
    model.b.register_forward_pre_hook(lambda module, args: on(rig.b, args))
    with pytest.raises(AssertionError, match="not close"):
        same(outcome(rig, model, checkpointed(reentrant)), outcome(rig, model, directly))


@either_form
@pytest.mark.parametrize("options", [{"repair": "never"}, {"hooks": "boundaries"}], ids=str)
def test_with_other_options(rig, reentrant, options):
    model = placed(Pair(REGIONS["block at the cut"], b=dropping()), split(rig), **options)
    same(outcome(rig, model, checkpointed(reentrant)), outcome(rig, model, directly))


@either_form
def test_a_block_cut_in_two(rig, reentrant):
    block = Pair(lambda m, h: h + F.dropout(m.b(m.a(h))), dropping(), dropping())
    model = placed(Pair(REGIONS["block at the cut"], b=block), {"": rig.a, "b.b": rig.b})
    same(outcome(rig, model, checkpointed(reentrant), 2), outcome(rig, model, directly, 2))


@either_form
def test_against_one_device(rig, reentrant):
    run = checkpointed(reentrant)
    check(Pair(lambda m, x: run(lambda h: (h * m.b(h)).tanh(), m.a(x))), split(rig), rows(), device=rig.a)


@either_form
@pytest.mark.parametrize("region", [lambda m: m, lambda m: m.b, lambda m: lambda x: x * m.b(x) * torch.rand(4)])
def test_a_region_that_begins_outside_the_model(rig, reentrant, region):
    model, found = placed(Pair(b=dropping()), split(rig)), []
    for run in (directly, checkpointed(reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        with autoplace.repair():
            result = run(region(model), rows().to(rig.a).requires_grad_())
        assert result.device == rig.a
        result.square().sum().backward()
        found.append(gradients(model))
    same(*found)


@either_form
def test_replay_stays_off_if_the_user_turned_it_off(rig, reentrant):
    model = placed(Pair(REGIONS["block at the cut"], b=dropping()), split(rig))
    with pytest.raises(AssertionError, match="not close"):
        same(outcome(rig, model, checkpointed(reentrant, preserve_rng_state=False)), outcome(rig, model, directly))


def test_a_second_backward_through_the_same_graph(rig):
    model = placed(Pair(REGIONS["plain function"], b=dropping()), split(rig))
    loss = model(rows().to(rig.a), checkpointed(False)).square().sum()
    same(*(torch.autograd.grad(loss, [*model.parameters()], retain_graph=True) for _ in range(2)))


def test_a_gradient_taken_inside_the_region(rig):
    def slope(m, h):
        return torch.autograd.grad(m.b(h).tanh().sum(), h, create_graph=True)[0]

    run = checkpointed(False)
    check(Pair(lambda m, x: run(slope, m, m.a(x))), split(rig), rows(), device=rig.a)


def test_another_librarys_checkpoint_function(rig):
    check(Pair(lambda m, x: OtherCheckpoint.apply(m.b, m.a(x))), split(rig), rows(), device=rig.a)


def test_recomputations_on_two_threads_take_turns(rig):
    """Each lingers between rewinding a generator and drawing from it, so that the other could get in between."""
    together, met, found = threading.Barrier(2), [], {}

    def linger(m, h):
        if threading.current_thread() is not threading.main_thread():
            with contextlib.suppress(threading.BrokenBarrierError):
                met.append(together.wait(0.2))
        return m.project(F.dropout(h))

    def losses(run):
        torch.manual_seed(1)
        return [model(rows().to(rig.a), run).square().sum() for _ in range(2)]

    def backward(index, loss):
        with torch.autograd.set_multithreading_enabled(False):
            found[index] = torch.autograd.grad(loss, model.b.weight)

    model = placed(Pair(REGIONS["block at the cut"], b=Layer(linger)), split(rig))
    threads = [threading.Thread(target=backward, args=each) for each in enumerate(losses(checkpointed(False)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    got, overlapped = dict(found), bool(met)
    for each in enumerate(losses(directly)):
        backward(*each)
    assert not overlapped
    same(got, found)


def flux2_with_lora(rig, dropout):
    from peft import LoraConfig

    model = tiny.flux2()
    targets = ["to_q", "to_qkv_mlp_proj"]
    model.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False, lora_dropout=dropout))
    return placed(model.train(), rig.split(tiny.FLUX2_SPLIT))


@either_form
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_flux2_with_lora_dropout(rig, reentrant):
    model, batch, found = flux2_with_lora(rig, 0.1), on(rig.a, tiny.flux2_inputs()), []
    batch["hidden_states"].requires_grad_()
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        with rig.watch() as seen:
            model(**batch).sample.square().sum().backward()
        found.append((gradients(model), sorted(copy.nbytes for copy in seen.copies)))
        model.enable_gradient_checkpointing(checkpointed(reentrant))
    same(found[1][0], found[0][0])
    assert found[1][1] == found[0][1]  # recomputation reuses the copies


@either_form
def test_llama_with_attention_dropout(rig, reentrant):
    model, ids, found = tiny.llama().train(), torch.randint(64, (2, 6)).to(rig.a), []
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.3
    autoplace.attach(model, rig.split(tiny.LLAMA_SPLIT))
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        found.append(gradients(model))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    same(*found)


@either_form
@pytest.mark.parametrize("backward", [False, True])
def test_kept_copies_go_with_the_graph_and_need_no_garbage_collector(rig, reentrant, backward):
    model, x = placed(Pair(REGIONS["plain function"], b=dropping()), split(rig)), rows().to(rig.a)

    def step():
        result = model(x, checkpointed(reentrant))
        if backward:
            result.sum().backward()
            model.zero_grad()

    step()
    gc.collect()
    before = rig.used(rig.b)
    gc.disable()
    try:
        step()
        assert rig.used(rig.b) == before
    finally:
        gc.enable()


def saved_in_one_region(rig, runs):
    """The autograd nodes of two tensors that one non-reentrant region saved."""

    def region(m, h):
        runs.append(threading.current_thread())
        if len(runs) == 2:
            time.sleep(0.2)  # the other thread comes for its tensor now
        return h.sin(), m.b(h).cos()

    model = placed(Pair(lambda m, x: checkpoint(region, m, m.a(x), use_reentrant=False)), split(rig), outputs="stay")
    return [result.grad_fn for result in model(rows().to(rig.a))]


def test_a_region_that_two_backward_threads_ask_for_is_recomputed_once(rig, monkeypatch):
    """Each device's thread asks, as part of one backward pass."""
    runs = []
    nodes = saved_in_one_region(rig, runs)
    monkeypatch.setattr(autograd_api, "backward_pass", lambda: 7)
    monkeypatch.setattr(torch._C, "_current_graph_task_id", lambda: 7)
    with ThreadPoolExecutor(2) as pool:
        saved = list(pool.map(lambda node: node._saved_self, nodes))
    assert len(runs) == 2
    assert [tensor.device for tensor in saved] == [rig.a, rig.b]


def test_a_thread_that_comes_late_does_not_check_what_the_first_has_used(rig, monkeypatch):
    runs, frames = [], []
    check_tensors = torch_checkpoint._CheckpointFrame.check_recomputed_tensors_match
    monkeypatch.setattr(
        torch_checkpoint._CheckpointFrame,
        "check_recomputed_tensors_match",
        lambda frame, backward_pass: (frames.append(frame), check_tensors(frame, backward_pass)),
    )
    first, _ = saved_in_one_region(rig, runs)
    monkeypatch.setattr(torch._C, "_current_graph_task_id", lambda: 7)
    assert first._saved_self.device == rig.a
    frames[0].check_recomputed_tensors_match(7)  # as the second thread does, after its turn
    assert len(frames) == 1


def offloaded(function, *args):
    with torch.autograd.graph.save_on_cpu():
        return checkpointed(False)(function, *args)


def nested(function, *args):
    return checkpointed(False)(lambda *args: checkpointed(False)(function, *args).sin(), *args)


@pytest.mark.parametrize("run", [offloaded, nested])
def test_a_weight_that_comes_back_detached_still_decides_where_its_operator_runs(rig, run):
    model = Pair(lambda m, x: run(lambda h, scale, w: (scale * h + w).tanh(), m.b(x), 2, m.a.weight[0]))
    check(model, split(rig), rows(), device=rig.a)
