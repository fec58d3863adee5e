"""Each private torch API that the runtime relies on still behaves as it expects."""

import threading
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from autoplace._torch import (
    autograd_api,
    checkpoint_api,
    compiler_api,
    dispatch_api,
    graph_random_api,
    module_api,
    tensor_api,
)
from autoplace.diagnostics import frames
from tests.rig import needs_torchscript


def test_instance_attributes_take_the_place_of_methods():
    child = nn.Linear(1, 1)
    calls = []
    vars(child)[module_api.CALL] = lambda x: "wrapped"
    vars(child)[module_api.APPLY] = calls.append
    assert child(None) == "wrapped"
    nn.Sequential(child).double()
    assert calls[0](torch.ones(1)).dtype == torch.float64
    child.compile(backend="eager")
    assert callable(vars(child)[module_api.COMPILED_CALL])
    vars(child)[module_api.COMPILED_CALL] = lambda x: "compiled"
    assert child(None) == "compiled"
    assert vars(getattr(child, module_api.REPLICATE)())[module_api.CALL] is vars(child)[module_api.CALL]
    assert {module_api.REPLICATE, "_former_parameters"} <= set(nn.parallel.replicate.__code__.co_names)


def test_stores_children_and_layout():
    model = nn.Sequential(nn.BatchNorm1d(1))
    assert [list(store)[:1] for store in module_api.stores(model[0])] == [["weight"], ["running_mean"]]
    assert module_api.children(model) == [("0", model[0])]
    modules = list(model.modules())
    for change in (lambda: model.to("meta"), lambda: model.append(nn.ReLU()), lambda: model.compile(backend="eager")):
        before = module_api.layout(modules)
        assert module_api.layout(modules) == before
        change()
        assert module_api.layout(modules) != before


@pytest.mark.parametrize("kind", ["forward_pre_hook", "forward_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_every_kind_of_hook_is_noticed(kind, everywhere):
    module = nn.ReLU()
    assert not module_api.has_other_hooks(vars(module))
    register = (
        getattr(nn.modules.module, f"register_module_{kind}") if everywhere else getattr(module, f"register_{kind}")
    )
    with register(lambda *_: None):
        assert module_api.has_other_hooks(vars(module))


def test_hooks_are_listed_called_and_removed():
    def negate(module, args, kwargs):
        return (-args[0],), kwargs

    module = nn.Identity()
    before = module_api.behaviour(module)
    module_api.set_hooks(module, (negate, lambda *_: None))
    assert module_api.behaviour(module) != before and not module_api.has_other_hooks(vars(module))
    with module.register_forward_pre_hook(print):
        assert module_api.other_forward_hooks(module) == [print]
    assert module_api.call_with_hooks(module, 1) == -1
    module_api.set_hooks(module, None)
    assert module(1) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_torchscript
def test_a_jit_trace_is_noticed():
    during = []
    torch.jit.trace(lambda x: (during.append(module_api.jit_trace()), x + 1)[1], torch.ones(1), check_trace=False)
    assert all(during) and not module_api.jit_trace()


def test_compiled_wrapper():
    assert module_api.is_compiled(torch.compile(nn.Linear(1, 1), backend="eager"))
    assert not module_api.is_compiled(nn.Linear(1, 1))


def test_leaving_the_graph():
    with pytest.raises(RuntimeError, match="the reason"):
        torch.compile(lambda x: (compiler_api.leave_graph(msg="the reason"), x + 1), fullgraph=True)(torch.ones(1))


def test_apply_to_own_leaves_the_children():
    model = nn.MultiheadAttention(2, 1)
    module_api.apply_to_own(model, torch.Tensor.double)
    assert (model.in_proj_weight.dtype, model.out_proj.weight.dtype) == (torch.float64, torch.float32)


def test_versions_and_views():
    tensor = torch.ones(2)
    before = tensor_api.version(tensor)
    tensor[1:].add_(1)
    assert (
        tensor_api.version(tensor) == tensor_api.known_version(tensor) > before
        and tensor_api.view_base(tensor[1:]) is tensor
    )
    with torch.inference_mode():
        tensor = torch.ones(2)
        assert tensor_api.version(tensor) is None
        assert tensor_api.memory_of(tensor[1:]) == tensor_api.memory_of(tensor) != tensor_api.memory_of(tensor + 1)


def test_schemas():
    in_place = [("self", True, True), ("other", True, False), ("alpha", False, False)]
    assert in_place in dispatch_api.schemas(torch.Tensor.add_, "add_")
    assert in_place in dispatch_api.schemas(torch.ops.aten.add_, "")
    assert dispatch_api.schemas(torch.ops.aten.add_.Tensor, "") == [in_place]
    assert dispatch_api.is_custom_operator(torch.ops.prims.add)
    assert dispatch_api.is_custom_operator(torch.ops.prims.add.default)
    aten = (torch.add, torch.ops.aten.add, torch.ops.aten.add.Tensor)
    assert not any(map(dispatch_api.is_custom_operator, aten))


def test_the_mode_stack():
    mode = TorchFunctionMode()
    dispatch_api.push_mode(mode)
    try:
        assert dispatch_api.mode_count() == 1 and not dispatch_api.lift_mode(TorchFunctionMode())
    finally:
        assert dispatch_api.lift_mode(mode)
    assert dispatch_api.mode_count() == 0


def test_a_custom_functions_backward_can_be_replaced():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert autograd_api.running_custom_functions(frames.stack()) == [ctx]
            assert autograd_api.gradient_devices(ctx) == [x.device]
            autograd_api.replace_backward(ctx, lambda gradient: 5 * autograd_api.own_backward(ctx, gradient))
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(Double.apply(x), x) == (10,)
    assert autograd_api.running_custom_functions(frames.stack()) == []


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("preserve", [False, True])
def test_a_running_checkpoint_can_be_found_and_wrapped(reentrant, preserve):
    marks, passes = [checkpoint_api.region_mark()], []

    def region(x):
        if autograd_api.backward_pass() == -1:
            marks.append(checkpoint_api.region_mark())
            (found,) = checkpoint_api.running_checkpoints(frames.stack())
            assert found.has_begun and found.reentrant == reentrant
            states = found.take_random_states()
            assert (states is not None, bool(states)) == (preserve, preserve and reentrant)
            if not reentrant:
                found.check_once_per_pass(threading.RLock())
            original = found.recompute
            found.recompute = lambda *args: (passes.append(autograd_api.backward_pass()), original(*args))[1]
            assert checkpoint_api.region_mark() == marks[-1]
        return x.sin()

    x = torch.ones(2, requires_grad=True)
    sum(checkpoint(region, x, use_reentrant=reentrant, preserve_rng_state=preserve) for _ in range(2)).sum().backward()
    assert marks[0] is None and marks[1] != marks[2] and None not in marks[1:]
    assert len(passes) == 2 and -1 not in passes


def test_a_graph_saves_and_replays_random_state_through_two_kernels(monkeypatch):
    for operator in graph_random_api._OPERATORS:
        monkeypatch.setattr(operator, "py_kernels", dict(operator.py_kernels))
        monkeypatch.setattr(operator, "_dispatch_cache", {})
    seen, (save, replay) = [], graph_random_api._OPERATORS
    graph_random_api.wrap_kernels(lambda kernel: lambda *args: seen.append(len(args)) or kernel(*args))
    state, drawn = save(torch.ops.aten.rand_like.default, torch.ones(4))
    assert torch.equal(replay(state, torch.ops.aten.rand_like.default, torch.ones(4)), drawn) and seen == [2, 3]


def test_a_tensor_that_only_a_graph_keeps_alive_is_not_held():
    tensor = torch.ones(2)
    reference = weakref.ref(tensor)
    assert tensor_api.is_held(reference)
    result = tensor * torch.ones(2, requires_grad=True)
    assert tensor_api.is_held(reference)
    del tensor
    assert not tensor_api.is_held(reference)
    assert reference() is not None
    del result
    assert reference() is None
