"""One card recomputes while another runs backward, and nothing changes but the time."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import autoplace
from autoplace._torch import proofs, region_graph
from autoplace.runtime.modules.state import state_of
from tests.rig import MISMATCH, SimulatedRig, gradients, same, scatter

WIDTH = 16
CHECKPOINT = functools.partial(checkpoint, use_reentrant=False)
SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
FORMS = {
    "plain": CHECKPOINT,
    "selective": functools.partial(CHECKPOINT, context_fn=SELECTIVE),
    "nested": functools.partial(CHECKPOINT, CHECKPOINT),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "without an early stop": functools.partial(CHECKPOINT, early_stop=False),
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), dropout

    def forward(self, x):
        return x + self.down(F.dropout(self.up(x).tanh(), self.dropout))


class Net(nn.Module):
    def __init__(self, depth=6, run=CHECKPOINT, dropout=0.0, between=None):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, WIDTH), nn.ModuleList(Block(dropout) for _ in range(depth))
        self.run, self.between = run, between

    def forward(self, x):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = self.run(block, x)
            x = self.between(index, x) if self.between else x
        return x


def in_turns(rig, model, turn):
    cards = rig.accelerators(2)
    return {"stem": cards[0]} | {f"blocks.{index}": cards[index // turn % 2] for index in range(len(model.blocks))}


def placed(rig, model, turn=1, ahead=None):
    """`ahead=0` turns early recomputation off."""
    model = autoplace.attach(copy.deepcopy(model), in_turns(rig, model, turn))
    if ahead is not None:
        state_of(model).options.ahead = ahead
    return model


def loss_of(rig, model):
    torch.manual_seed(1)
    return model(torch.randn(8, 4).to(rig.a)).square().sum()


def outcome(rig, model, finish=torch.Tensor.backward):
    model.zero_grad()
    loss = loss_of(rig, model)
    found = finish(loss) or gradients(model)
    return loss.detach(), found, [torch.rand(2, device=device) for device in ("cpu", rig.a, rig.b)]


def events_of_backward(rig, model, finish=torch.Tensor.backward):
    """ "r2" is the recomputation of block 2, and "g2" the arrival of its last gradient."""
    events = []
    for index, block in enumerate(model.blocks):
        block.up.register_forward_hook(lambda *_, index=index: events.append(f"r{index}"))
        if block.up.weight.requires_grad:
            block.up.weight.register_hook(lambda _, index=index: events.append(f"g{index}"))
    loss = loss_of(rig, model)
    events.clear()
    finish(loss)
    return " ".join(events)


def test_an_alternating_map_fails_without_autoplace_and_equals_one_device_with_it(rig):
    model = Net()
    with pytest.raises(RuntimeError, match=MISMATCH):
        loss_of(rig, scatter(model, in_turns(rig, model, 2)))
    same(outcome(rig, placed(rig, model, 2, ahead=2))[:2], outcome(rig, copy.deepcopy(model).to(rig.a))[:2])


@pytest.mark.parametrize(
    ("turn", "ahead", "want"),
    [
        (1, 0, "r5 g5 r4 g4 r3 g3 r2 g2 r1 g1 r0 g0"),
        (1, None, "r5 r4 g5 r3 g4 r2 g3 r1 g2 r0 g1 g0"),
        (3, None, "r5 g5 r4 g4 r3 r2 g3 g2 r1 g1 r0 g0"),  # a map that was written by hand goes one region ahead
        (3, 3, "r5 r4 r3 r2 g5 r1 g4 r0 g3 g2 g1 g0"),
        (3, 2, "r5 g5 r4 r3 r2 g4 r1 g3 g2 g1 r0 g0"),
    ],
)
def test_the_next_turn_is_queued_during_this_ones_backward(rig, turn, ahead, want):
    assert events_of_backward(rig, placed(rig, Net(), turn, ahead)) == want


def test_the_cards_work_at_once_and_never_race(sim):
    rig = SimulatedRig(sim)
    seconds = []
    for ahead in (0, 2):
        model = placed(rig, Net(12, dropout=0.2), 2, ahead)
        with sim.timeline(flops=1e6, link=1e12) as line:
            loss_of(rig, model).backward()
        assert line.races == []
        seconds.append(line.seconds)
    assert seconds[1] < 0.9 * seconds[0]


def test_a_recomputation_runs_on_the_stream_of_its_forward_pass(rig):
    model, streams = placed(rig, Net(4)), []
    side = rig.backend.Stream(rig.a)
    model.blocks[2].up.register_forward_hook(lambda *_: streams.append(rig.backend.current_stream(rig.a)))
    side.wait_stream(rig.backend.current_stream(rig.a))
    with rig.backend.stream(side):
        loss = loss_of(rig, model)
    rig.backend.current_stream(rig.a).wait_stream(side)
    loss.backward()
    assert streams == [side, side]


def twice(loss):
    loss.backward(retain_graph=True)
    loss.backward()


def second_order(loss):
    loss.backward(create_graph=True)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("turn", [1, 2])
@pytest.mark.parametrize(
    ("form", "finish"), [*((form, torch.Tensor.backward) for form in FORMS), ("plain", twice), ("plain", second_order)]
)
def test_gradients_and_dropout_masks_are_those_without_it(rig, form, finish, turn):
    model = Net(run=FORMS[form], dropout=0.3)
    late, early = (outcome(rig, placed(rig, model, turn, ahead), finish) for ahead in (0, turn))
    same(early, late, rtol=0, atol=0)


def test_several_forward_passes_share_one_backward(rig):
    def both(model):
        (loss_of(rig, model) + 2 * loss_of(rig, model)).backward()
        loss_of(rig, model).backward()
        return gradients(model)

    model = Net(dropout=0.3)
    same(both(placed(rig, model, 2, 2)), both(placed(rig, model, 2, 0)), rtol=1e-6, atol=1e-6)


def test_compiled_blocks_are_recomputed_early_too(rig):
    def compiled(ahead):
        twin = placed(rig, model, 1, ahead)
        for block in twin.blocks:
            block.compile(backend="aot_eager")
        return twin

    model, recall, early = Net(4, dropout=0.3), region_graph.Recall.recompute, []
    want = outcome(rig, compiled(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(region_graph.Recall, "recompute", lambda self: early.append(recall(self)))
        same(outcome(rig, compiled(1)), want, rtol=0, atol=0)
    assert len(early) == 4


def test_frozen_first_blocks_are_not_recomputed(rig):
    model = Net()
    for part in (model.stem, *model.blocks[:3]):
        part.requires_grad_(False)
    assert events_of_backward(rig, placed(rig, model)) == "r5 r4 g5 r3 g4 g3"


def test_a_partial_gradient_recomputes_only_what_it_reaches(rig):
    model = placed(rig, Net())
    events = events_of_backward(rig, model, lambda loss: torch.autograd.grad(loss, model.blocks[3].up.weight))
    assert events == "r5 r4 r3 g3"


def test_a_region_whose_result_is_only_asked_for_is_not_recomputed(rig):
    class Bare(Block):
        def forward(self, x):
            return self.up(x).tanh()  # the node of its result has saved a tensor

    results = []
    model = Net(between=lambda index, x: results.append(x) or x)
    model.blocks = nn.ModuleList(Bare(0) for _ in range(6))
    assert events_of_backward(rig, placed(rig, model), lambda loss: torch.autograd.grad(loss, results[3])) == "r5 r4"


class Marks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def hooked(x):
    x.register_hook(lambda gradient: None)
    return x


@pytest.mark.parametrize("mark", [hooked, lambda x: 2 * Marks.apply(x)], ids=["hook", "function"])
def test_no_recomputation_passes_the_users_code_in_backward(rig, mark):
    model = placed(rig, Net(4, between=lambda index, x: mark(x) if index == 1 else x))
    assert events_of_backward(rig, model) == "r3 r2 g3 g2 r1 r0 g1 g0"


def test_a_block_with_a_backward_hook_waits_for_it(rig):
    model = placed(rig, Net(4))
    model.blocks[1].register_full_backward_pre_hook(lambda *_: None)
    assert events_of_backward(rig, model) == "r3 r2 g3 g2 r1 g1 r0 g0"


def test_a_region_on_two_cards_keeps_its_time(rig):
    class Pairs(Net):
        def forward(self, x):
            x = self.stem(x)
            for first, second in zip(self.blocks[::2], self.blocks[1::2], strict=True):
                x = CHECKPOINT(lambda x, first=first, second=second: second(first(x)), x)
            return x

    cards = rig.accelerators(2)
    device_map = {"": cards[0], "blocks.1": cards[1], "blocks.2": cards[1], "blocks.3": cards[1]}
    assert events_of_backward(rig, autoplace.attach(Pairs(4), device_map)) == "r2 r3 g3 g2 r0 r1 g1 g0"


def test_a_model_that_streams_keeps_its_time(rig):
    model = Net(4)
    for block in model.blocks:
        block.down.requires_grad_(False)
    autoplace.attach(model, in_turns(rig, model, 1), stream=True)
    assert events_of_backward(rig, model) == "r3 g3 r2 g2 r1 g1 r0 g0"


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["gradient", "recomputation"])
def test_an_error_in_backward_leaves_nothing_behind(rig, error, where):
    def fail(*_):
        raise error

    model = placed(rig, Net(dropout=0.3), 2, 2)
    want, activations = copy.deepcopy(outcome(rig, model)), []
    loss = loss_of(rig, model)
    block = model.blocks[3]
    watching = block.down.register_forward_pre_hook(
        lambda _, args: activations.append(weakref.ref(args[0].untyped_storage()))
    )
    up = model.blocks[4].up if where == "gradient" else model.blocks[2].up
    failing = up.weight.register_hook(fail) if where == "gradient" else up.register_forward_hook(fail)
    states = [rig.backend.get_rng_state(device) for device in (rig.a, rig.b)]
    with pytest.raises(error):
        loss.backward()
    failing.remove(), watching.remove()
    same([rig.backend.get_rng_state(device) for device in (rig.a, rig.b)], states)
    same(outcome(rig, model), want, rtol=0, atol=0)
    gc.collect()
    assert len(activations) == 1 and activations[0]() is None  # although `loss` still holds the graph


@pytest.mark.parametrize("ending", ["backward", "no backward", "a dropped block"])
def test_the_graph_is_freed_without_the_collector(rig, ending):
    inputs = []

    def between(index, x):
        inputs.append(weakref.ref(x.untyped_storage()))
        return x.detach().clone().requires_grad_() if ending == "a dropped block" and index == 2 else x

    model = placed(rig, Net(between=between), 2, 2)
    loss_of(rig, model).backward()
    inputs.clear()
    gc.disable()
    try:
        loss = loss_of(rig, model)
        if ending == "backward":
            loss.backward()
        elif ending == "no backward":
            del loss
        freed = inputs[:3] if ending == "a dropped block" else inputs[:-1]
        assert freed and not any(each() is not None for each in freed)
    finally:
        gc.enable()


def test_one_region_ahead_takes_no_more_memory(sim):
    rig, peaks = SimulatedRig(sim), []
    for ahead in (0, 1):
        model = placed(rig, Net(), 3, ahead)
        gc.collect()
        before = [rig.used(device) for device in (rig.a, rig.b)]
        with rig.watch() as seen:
            model(torch.randn(256, 4).to(rig.a)).sum().backward()
        peaks.append([seen.peak_bytes[device] - used for device, used in zip((rig.a, rig.b), before, strict=True)])
    assert all(early <= late for late, early in zip(*peaks, strict=True))


def test_on_a_torch_that_has_changed_the_cards_take_turns(rig, monkeypatch):
    monkeypatch.setattr(proofs.EARLY_RECOMPUTATION, "proven", False)
    monkeypatch.setattr(proofs.EARLY_RECOMPUTATION, "_has_failed", False)
    monkeypatch.setattr(region_graph.Recall, "recompute", lambda self: None)
    with pytest.warns(UserWarning, match="Recomputing on one card .* does not work with torch"):
        assert events_of_backward(rig, placed(rig, Net(2))) == "r1 g1 r0 g0"
