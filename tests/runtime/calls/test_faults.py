"""Faults leave nothing behind, and calls do not disturb each other."""

import gc
import inspect
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.bodies import Layer, Pair, mode_is_on, placed, rows, split
from tests.rig import same


def residual(m, x, *rest):
    return x + m.b(m.a(x), *rest)


@pytest.mark.parametrize("fault", [ValueError, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("entry", ["__call__", "forward", "b"])
def test_after_an_exception_the_next_call_is_right(rig, fault, entry):
    copies = []

    def fail(m, h, error=None):
        copies.append(weakref.ref(h))
        if error:
            raise error
        return m.project(h)

    model, x = Pair(residual, b=Layer(fail)), rows()
    attached, given, current = placed(model, split(rig)), x.to(rig.a), rig.current()
    with pytest.raises(fault) as caught:
        getattr(attached, entry)(given, fault)
    assert not hasattr(caught.value, "__notes__")
    del caught
    gc.collect()
    assert (mode_is_on(), rig.current(), copies[0]()) == (False, current, None)
    got = attached(given)
    same(got, model(x))
    assert got.device == rig.a


def test_running_out_of_memory_in_a_copy(rig):
    model, x = Pair(residual), torch.randn(1 << 21, 4)
    attached, used = placed(model, split(rig)), rig.used(rig.b)
    with rig.limit_memory(rig.b, used + (24 << 20)), pytest.raises(torch.OutOfMemoryError):
        attached(x)
    assert (mode_is_on(), rig.used(rig.b)) == (False, used)
    same(attached(x[:3]), model(x[:3]))


@pytest.mark.parametrize("second", ["accelerator", "cpu"])
def test_ctrl_c_at_any_function_call(rig, second):
    """Python delivers a signal as a function starts. Here, one comes at each start in turn."""
    model, x = Pair(residual), rows()
    attached = placed(model, {"a": rig.b, "b": rig.a if second == "accelerator" else "cpu"})
    attached(x)
    current, interrupted = rig.current(), 0

    def interrupt(frame, event, _):
        nonlocal remaining
        if (
            frame.f_globals["__name__"].startswith(
                ("autoplace.runtime", "autoplace.streaming", "autoplace.diagnostics", "autoplace.transfer")
            )
            and frame.f_code.co_name[0] != "<"
        ):
            remaining -= 1
            if remaining == 0 and not frame.f_code.co_flags & inspect.CO_GENERATOR:  # a generator may be closing
                raise KeyboardInterrupt

    for count in range(1, 2000):
        remaining = count
        with torch.autocast(rig.kind, torch.bfloat16):
            sys.settrace(interrupt)
            try:
                attached(x)
            except KeyboardInterrupt:
                interrupted += 1
            finally:
                sys.settrace(None)
            assert (mode_is_on(), rig.current(), torch.is_autocast_enabled("cpu")) == (False, current, False)
        if remaining > 0:
            break
    assert interrupted > 50
    same(attached(x), model(x))


def test_a_parent_that_catches_its_childs_error_goes_on_being_repaired(rig):
    def body(m, x):
        with pytest.raises(RuntimeError, match="shapes"):
            m.b(x[:, :3])
        return residual(m, x)

    model, x = Pair(body), rows()
    same(placed(model, split(rig))(x), model(x))


def test_calls_from_several_threads(rig):
    inside = threading.Barrier(4)

    def meet(m, h):
        if threading.current_thread() is not threading.main_thread():
            inside.wait(10)
        return m.project(h)

    model = Pair(residual, b=Layer(meet))
    attached, inputs = placed(model, split(rig)), [rows() for _ in range(12)]
    devices = [torch.device("cpu"), rig.a, rig.b] * 4
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x, device: attached(x.to(device)), inputs, devices))
    same(got, [model(x) for x in inputs])
    assert [result.device for result in got] == devices


def test_ten_thousand_calls_do_not_grow_memory(rig):
    attached, x = placed(Layer(lambda m, x: x), rig.b, outputs="stay"), rows()

    def held_after(calls):
        for _ in range(calls):
            attached(x)
        ours = [
            each
            for each in gc.get_objects()
            if str(type(each).__module__).startswith(
                ("autoplace.runtime", "autoplace.streaming", "autoplace.diagnostics", "autoplace.transfer")
            )
        ]
        return len(ours), sum(type(each) is torch.Tensor for each in gc.get_objects()), rig.used(rig.b)

    gc.collect()
    gc.disable()  # cycles would count as growth
    try:
        assert held_after(1) == held_after(10_000)
    finally:
        gc.enable()
