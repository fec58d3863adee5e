"""Compiled code. Inductor has no backend for simulated devices, so a stand-in makes its regions there."""

import types

import pytest
import torch
from torch._inductor.output_code import CompiledFxGraph
from torch.nn.attention.flex_attention import flex_attention

import autoplace
from autoplace._torch import dispatch_stack, inductor_api
from autoplace.paging.mode import MODE
from tests import nullcuda
from tests.auto.support import Net, batch, train
from tests.paging.guards.test_storages import WANT, frozen
from tests.paging.support import SPEEDS, assert_cured, exactly, is_out, paged_out, paging, values

pytestmark = pytest.mark.usefixtures("no_mirror")


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


@pytest.fixture
def regions(monkeypatch):
    """Inductor's own class of region, around the captured graph. Returns the runs that ended."""
    runs = []

    def call(region, inputs):
        assert not dispatch_stack.is_on_stack(MODE)
        arguments = list(inputs)
        inputs.clear()
        with torch.no_grad():
            results = region.current_callable(*arguments)
        runs.append(region)
        return results

    def compile_graph(backend, graph, inputs, **_):
        region = region_of(graph.forward)
        return lambda *inputs: region(list(inputs))

    monkeypatch.setattr(CompiledFxGraph, "__call__", call)
    monkeypatch.setattr(inductor_api.BACKEND, "__call__", compile_graph)
    return runs


def region_of(function, written=()):
    region = object.__new__(CompiledFxGraph)
    vars(region).update(current_callable=function, mutated_input_idxs=written, fx_kwargs={"is_inference": True})
    region.compiled_fn_runner = None
    return region


def test_blocks_stay_compiled_while_they_are_paged(regions, capsys):
    def script():
        model = Net().requires_grad_(False).to(0)
        for block in model.blocks:
            block.compile(fullgraph=True)
        regions.clear()
        return model(batch())

    assert_cured(script, 0.4)
    assert len(regions) == 12 and "uncompiled" not in capsys.readouterr().err


def test_a_model_that_cannot_fit_in_one_piece_runs_eagerly_and_says_so_once(regions, capsys):
    def script():
        torch.compiler.reset()
        model = torch.compile(Net(6).requires_grad_(False).to(0), fullgraph=True)
        return [model(batch()) for _ in range(2)]

    assert_cured(script, 0.5)
    assert capsys.readouterr().err.count("runs uncompiled") == 1


@pytest.mark.usefixtures("regions")
def test_a_regions_write_lasts_and_happens_once():
    def function(weight):
        weight.add_(1)
        return [torch.empty(160 << 10, dtype=torch.uint8, device=0)]

    paging(512 << 10)
    weight, full = frozen(), [values() for _ in range(28)]
    region_of(function, written=[0])([weight])
    exactly([paged_out(weight), full[0]], [WANT + 1, WANT])


@pytest.mark.usefixtures("regions")
def test_a_regions_constants_are_brought_back():
    paging()
    function = types.FunctionType((lambda: [constant + 1]).__code__, {"constant": paged_out(values())})  # noqa: F821
    exactly(region_of(function)([]), [WANT + 1])


def test_a_whole_graph_trains_under_another_backend():
    def script():
        torch.compiler.reset()
        return train(torch.compile(Net(3).to(0), fullgraph=True, backend="aot_eager"))

    assert_cured(script, 0.5)


@pytest.mark.slow
def test_the_real_inductor_finds_its_inputs_on_the_card(rig, monkeypatch):
    """Its kernels are launched past the dispatcher, so each launch is checked for a page that is out."""
    if rig.kind != "cuda":
        pytest.skip("inductor has no backend for simulated devices")
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def launch(kernel, *args, **kwargs):
        found.extend(is_out(each) for each in args if isinstance(each, torch.Tensor))
        return original(kernel, *args, **kwargs)

    found, original = [], CachingAutotuner.run
    monkeypatch.setattr(CachingAutotuner, "run", launch)
    autoplace.enable(speeds=SPEEDS)
    weight, x = (torch.rand(1024, 1024, device=0, requires_grad=True) for _ in range(2))
    compiled = torch.compile(lambda x, weight: (x * weight).sin(), fullgraph=True)
    for _ in range(2):
        result = compiled(x, paged_out(weight))
        paged_out(weight)
        result.backward(torch.ones_like(result))
    assert found and not any(found)
    if not nullcuda.is_on():  # null cards launch a Triton kernel, but give it no values
        torch.testing.assert_close(result, (x * weight).sin())


def test_flex_attention_and_cond_bring_their_operands_back(rig, monkeypatch):
    if rig.kind == "sim":  # flex attention goes by the name of the device
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)

    def script(prepare):
        attended = flex_attention(prepare(x), x, x, lambda score, *_: 2 * score)
        return attended, torch.cond(torch.tensor(True), torch.sin, torch.cos, [prepare(x)])

    x = torch.rand(1, 32, 128, 64).to(0)
    want = script(lambda x: x)
    autoplace.enable(speeds=SPEEDS)
    exactly(script(paged_out), want)
