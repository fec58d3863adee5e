"""The run on fake tensors copes with real code, and leaves no trace."""

import collections
import contextlib
import copy
import ctypes
import dataclasses
import functools
import gc
import os
import random
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import autoplace
from autoplace.planning.profile import undo
from tests import tiny
from tests.planning.support import ROOMY, labelled_tokens, mlp, nbytes, total
from tests.rig import needs_torchscript, on, same


@pytest.fixture(params=[False, True], ids=["alone", "among threads"])
def company(request, monkeypatch):
    """Among other threads, the planner puts back the modules, and whatever else holds a fake tensor."""
    monkeypatch.setattr(undo, "others_may_write", lambda: request.param)
    return request.param


@pytest.fixture
def nothing_frozen(fresh_start):
    """The planner finds a stranger's dict through the collector, from which `fresh_start` hides it."""
    gc.unfreeze()


class Stateful(nn.Module):
    def __init__(self, fail=None):
        super().__init__()
        self.layer, self.norm, self.fail = nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=None), fail
        self.calls, self.history, self.table = 0, {"outputs": []}, torch.zeros(8)
        self.hidden = [torch.ones(8, requires_grad=True), torch.zeros(8)]

    def forward(self, x, generator=None):
        self.calls += 1
        self.table += 1
        self.hidden[1].add_(1)
        x.mul_(random.random() + np.random.rand())
        self.last = self.norm(self.layer(x + torch.randn(8) + torch.randn(8, generator=generator))) * self.hidden[0]
        self.history["outputs"].append(self.last)
        if self.fail:
            raise self.fail
        return self.last


def state_of(model, *others):
    tensors = [*model.state_dict().values(), model.table, *model.hidden, model.layer.weight.grad, *others]
    return (
        [x.tolist() for x in (*tensors, torch.get_rng_state())],
        [id(x) for x in (*model.parameters(), *model.buffers(), model.layer.weight.grad)],
        [(sorted(vars(x)), x.training, len(x._forward_hooks), len(x._forward_pre_hooks)) for x in model.modules()],
        [x.requires_grad for x in model.parameters()],
        (model.calls, copy.deepcopy(model.history), model.hidden[0].grad),
        (random.getstate(), np.random.get_state()[2], torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "assume_dtype": torch.float8_e4m3fn}])
@pytest.mark.parametrize(
    ("fail", "raised"),
    [(None, None), (ValueError("no"), autoplace.PlacementError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_the_model_its_inputs_and_random_state_stay_as_they_were(company, options, fail, raised):
    model, x, generator = Stateful(fail).eval(), torch.ones(4, 8), torch.Generator()
    model.layer.weight.grad = torch.ones(8, 8)
    before = state_of(model, x, generator.get_state())
    with pytest.raises(raised) if raised else contextlib.nullcontext():
        autoplace.plan(model, ROOMY, example=(x, generator), train=True, **options)
    assert state_of(model, x, generator.get_state()) == before
    assert type(torch.ones(2**21) + 1) is torch.Tensor


def test_a_cache_in_the_example_is_counted_but_not_written():
    model, ids = tiny.llama(), torch.randint(64, (1, 200))
    with torch.no_grad():
        cache = model(ids).past_key_values
    plan = autoplace.plan(model, ROOMY, example={"input_ids": ids[:, :1], "past_key_values": cache})
    assert cache.get_seq_length() == 200
    assert total(plan, "activations") > 4 * 2 * cache.layers[0].keys.nbytes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_modes_do_not_change_the_plan(mode):
    model, inputs = tiny.llama(), labelled_tokens()
    want = autoplace.plan(model, ROOMY, example=inputs, train=True)
    with mode():
        assert autoplace.plan(model, ROOMY, example=inputs, train=True) == want


def test_a_meta_model_gets_the_same_plan_as_a_real_one():
    inputs = tiny.flux2_inputs()
    with torch.device("meta"):
        empty = tiny.flux2()
    want = autoplace.plan(tiny.flux2(), ROOMY, example=inputs, train=True)
    assert autoplace.plan(empty, ROOMY, example=on("meta", inputs), train=True) == want


def test_nothing_of_the_models_size_is_allocated():
    with torch.device("meta"):
        model, inputs = mlp(4, 2**20), torch.empty(2**18, 2**20)
    plan = autoplace.plan(model, dict.fromkeys(range(2), 2**50), example=inputs, train=True)
    assert total(plan, "weights") == 2**44


def test_an_attached_model_can_be_planned_again(rig):
    model, inputs = tiny.llama(), labelled_tokens()
    want, result = autoplace.plan(model, ROOMY, example=inputs, train=True), model(**inputs).logits
    autoplace.attach(model, {"": rig.a, "lm_head": rig.b})
    before = rig.used(rig.b)
    with rig.watch() as seen:
        assert autoplace.plan(model, ROOMY, example=inputs, train=True) == want
    assert seen.peak_bytes[rig.b] <= before
    same(model(**on(rig.a, inputs)).logits, result)


def test_a_compiled_model_is_planned_without_compiling():
    def refuse(graph, inputs):
        raise AssertionError("compiled")

    plan = autoplace.plan(torch.compile(mlp(), backend=refuse), ROOMY, example=torch.ones(2, 32))
    assert total(plan, "activations") > 0


class Selects(nn.Linear):
    def forward(self, x, lengths):
        x = super().forward(x[:, : int(lengths.max())])
        return x[lengths > 1]


def test_masks_and_lengths_keep_their_values():
    def activations(*lengths):
        example = torch.ones(2, 100, 8), torch.tensor(lengths)
        return total(autoplace.plan(Selects(8, 800), {0: "1GiB"}, example=example), "activations")

    assert activations(1, 10) < activations(10, 10) < activations(10, 100)


class Remembers(nn.Linear):
    shared = None

    def __init__(self, remember):
        super().__init__(8, 8)
        self.remember, self.helper, self.slotted = remember, types.SimpleNamespace(mean=0.0, calls=0), Slotted()

    def forward(self, x):
        h = super().forward(x)
        return h + self.remember(self, h.detach())


@dataclasses.dataclass(slots=True)
class Slotted:
    last: object = None


MEMORY, LAST = {}, None


def in_a_helper(model, h):
    model.helper.mean, model.helper.calls = 0.9 * model.helper.mean + h.mean(0), model.helper.calls + 1
    return model.helper.mean * model.helper.calls


def in_a_slot(model, h):
    model.slotted.last = h if model.slotted.last is None else model.slotted.last
    return model.slotted.last


def in_the_class(model, h):
    Remembers.shared = h if Remembers.shared is None else Remembers.shared
    return Remembers.shared


def in_a_global(model, h):
    global LAST
    LAST = h if LAST is None else LAST
    return LAST


@functools.lru_cache(maxsize=2)
def large_table():
    return torch.ones(2048, 2048), "with a label"


@pytest.mark.parametrize(
    "remember",
    [
        *(in_a_helper, in_a_slot, in_the_class, in_a_global),
        lambda model, h: vars(model).setdefault("cache", types.SimpleNamespace(keys=[h])).keys[0],
        lambda model, h: MEMORY.setdefault("first", h),
        lambda model, h: vars(sys.modules["json"]).setdefault("_kept_by_a_test", h),
        lambda model, h: large_table()[0][:4, :8],
    ],
)
@pytest.mark.usefixtures("nothing_frozen")
def test_no_fake_tensor_stays_behind(company, remember):
    def forget():
        global LAST
        LAST = Remembers.shared = None
        MEMORY.clear()
        large_table.cache_clear()
        vars(sys.modules["json"]).pop("_kept_by_a_test", None)

    model, x = Remembers(remember), torch.randn(4, 8)
    want = copy.deepcopy(model)(x)
    forget()
    autoplace.plan(model, ROOMY, example=x)
    if company:  # a plain counter stays raised
        model.helper.calls = 0
    got = model(x)
    forget()
    assert type(got) is torch.Tensor
    same(got, want)


@needs_torchscript
def test_a_scripted_layer_is_planned_and_keeps_its_weights():
    model, x = nn.Sequential(torch.jit.script(nn.Linear(8, 8)), nn.Linear(8, 8)), torch.randn(2, 8)
    want = model(x)
    assert total(autoplace.plan(model, ROOMY, example=x, train=True), "activations") > 0
    same(model(x), want)


def test_a_wrong_example_gets_the_models_own_error():
    with pytest.raises(autoplace.PlacementError, match=r"could not run the example: TypeError.*'picture'"):
        autoplace.plan(mlp(), ROOMY, example={"picture": torch.ones(2, 32)})


class Logs(nn.Linear):
    """Its call and another thread write to the same containers, in turn."""

    def __init__(self):
        super().__init__(8, 8)
        self.log, self.counts, self.tags, self.calls, self.flag = ["first"], {"ours": 0}, set(), 0, False
        self.stats = types.SimpleNamespace(ours=0, theirs=0, recent=collections.deque(), table={"rows": []})

    def write(self, who, value):
        self.log.append(value)
        self.counts[who] = self.counts.get(who, 0) + 1
        self.tags.add(who)
        setattr(self.stats, who, getattr(self.stats, who) + 1)
        self.stats.recent.append(who)
        self.stats.table["rows"].extend(
            [who],
        )

    def forward(self, x, let_them_write):
        results = []
        for _ in range(2):
            self.calls += 1
            self.write("ours", x.shape)
            results.append(let_them_write() or super().forward(x))
            self.write("ours", results[-1])
        return results


def test_what_another_thread_writes_meanwhile_is_kept():
    def write():
        model.write("theirs", 0)
        model.flag = model.added = True

    model = Logs()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        autoplace.plan(model, ROOMY, example=(torch.ones(8), lambda: pool.submit(write).result()), train=True)
    assert model.log == ["first", *[torch.Size([8]), 0] * 2] and (model.flag, model.added) == (True, True)
    assert (model.counts["theirs"], model.stats.theirs, model.stats.table["rows"].count("theirs")) == (2, 2, 2)
    assert not model._forward_pre_hooks and "_apply" not in vars(model) and type(model.weight) is nn.Parameter
    assert model.calls == 0
    assert model.counts["ours"] == 4  # the stated cost: nothing says which thread wrote to a dict


class Lazy(nn.Linear):
    """Its first call fills caches, sets the flags which say so, and changes its child."""

    def __init__(self):
        super().__init__(8, 8)
        self.child, self.is_ready = nn.Dropout(0.0), False
        self.cache, self.table = types.SimpleNamespace(length=0, norm=None), {"length": 0}

    def forward(self, x):
        if not self.is_ready:
            norm, self.is_ready = self.weight.detach().norm(dim=1), True
            self.norm = lambda: norm
            self.child.eval().register_forward_hook(lambda module, args, output: output * 2)
        if not self.cache.length:
            self.cache.length, self.cache.norm = 8, self.norm() + 1
        if not self.table["length"]:
            self.table.update(length=8, norm=self.norm() + 2)
        return self.child(super().forward(x) * self.norm() * self.cache.norm * self.table["norm"])


def test_a_cache_goes_with_the_flag_that_guards_it(company):
    model, x = Lazy(), torch.ones(8)
    twin = copy.deepcopy(model)
    autoplace.plan(model, ROOMY, example=x)
    assert model.child.training and nn.Module.__setattr__.__name__ == "__setattr__"
    assert torch.equal(model(x), twin(x))


def test_without_other_threads_plain_values_are_put_back_too():
    model = Logs()
    autoplace.plan(model, ROOMY, example=(torch.ones(8), lambda: None), train=True)
    assert (model.log, model.counts, model.tags, model.calls) == (["first"], {"ours": 0}, set(), 0)


def test_other_threads_change_no_figure(monkeypatch):
    model, plans = tiny.llama(2), []
    for has_company in (False, True):
        monkeypatch.setattr(undo, "others_may_write", lambda answer=has_company: answer)
        plans.append(autoplace.plan(model, ROOMY, example=labelled_tokens(), train=True))
    assert plans[0] == plans[1]


def test_a_cache_is_cleared_although_the_collector_is_frozen():
    large_table.cache_clear()
    model, x = Remembers(lambda model, h: large_table()[0][:4, :8]), torch.randn(4, 8)
    assert gc.get_freeze_count(), "`quick_collections` has frozen it"
    autoplace.plan(model, ROOMY, example=x)
    assert type(model(x)) is torch.Tensor


def test_a_hooks_variables_are_put_back():
    calls, shapes = 0, []

    def count(module, args, output):
        nonlocal calls
        calls += 1
        shapes.append(output.shape)

    (model := mlp())[1].register_forward_hook(count)
    autoplace.plan(model, ROOMY, example=torch.ones(32))
    assert (calls, shapes) == (0, [])


def test_a_library_model_is_left_as_it_was(company):
    def state():
        return [{k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(x).items()} for x in model.modules()]

    model = tiny.llama(1).eval()
    model(**labelled_tokens())
    before = state()
    with pytest.raises(autoplace.DoesNotFitError):  # the remedies turn checkpointing on, and imitate narrow weights
        autoplace.plan(model, {0: nbytes(model)}, example=labelled_tokens(1, 512), train=True, lora_rank=2)
    assert state() == before


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + x.data_ptr(),
        lambda x: ctypes.c_void_p(x.data_ptr()),
        lambda x: x.data_ptr() % 16 == 0 and int(x.data_ptr()),
        lambda x: x.data_ptr() == x.clone().data_ptr(),
        lambda x: x.untyped_storage().data_ptr(),
    ],
)
def test_a_raw_kernel_never_gets_a_null_address(use):
    (model := mlp())[1].register_forward_hook(lambda module, args, output: (use(output), output)[1])
    with pytest.raises(autoplace.PlacementError, match=r"runs only on a GPU.*raw kernel"):
        autoplace.plan(model, ROOMY, example=torch.ones(32))


def test_a_layer_may_check_that_a_tensor_is_aligned():
    def require_alignment(module, args, output):
        assert output.data_ptr() % 16 == 0

    (model := mlp())[1].register_forward_hook(require_alignment)
    assert autoplace.plan(model, ROOMY, example=torch.ones(32)).device_map
    model[1].register_forward_hook(lambda *args: 1 / 0)
    with pytest.raises(autoplace.PlacementError, match="could not run the example: ZeroDivisionError"):
        autoplace.plan(model, ROOMY, example=torch.ones(32))


PLAN_ON_THREADS = """
import threading, torch, autoplace
def plan():
    autoplace.plan(torch.nn.Linear(4, 4), {0: "1GiB"}, example=torch.ones(4), train=True)
for _ in range(2):
    thread = threading.Thread(target=plan)
    thread.start()
    thread.join()
plan()
"""


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="only a CUDA build has the stand-in that was freed")
def test_planning_on_threads_that_end_without_a_gpu():
    subprocess.run([sys.executable, "-c", PLAN_ON_THREADS], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
