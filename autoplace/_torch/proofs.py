"""Small runs on the CPU which show that torch's private APIs still do what autoplace needs of them."""

from __future__ import annotations

import collections
import functools
import inspect
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils.checkpoint import checkpoint

from autoplace._torch import (
    autograd_api,
    checkpoint_api,
    dispatch_api,
    dispatch_stack,
    fake_api,
    module_api,
    region_graph,
    storage_api,
    tensor_api,
)
from autoplace._torch.support import Feature


def _ones(requires_grad: bool = False) -> Tensor:
    return torch.ones(2, dtype=torch.float32, device="cpu", requires_grad=requires_grad)


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


class _Probe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.buffer = nn.Parameter(_ones()), nn.Buffer(_ones())

    def forward(self, value: int) -> int:
        return value


def _trees_can_be_read() -> bool:
    child = _Probe()
    parent = nn.Sequential(child, child)
    stored = [list(store) for store in module_api.stores(child)]
    return stored == [["weight"], ["buffer"]] and module_api.children(parent) == [("0", child), ("1", child)]


def _calls_can_be_wrapped() -> bool:
    module = _Probe()
    vars(module)[module_api.CALL] = lambda value: 10 * module_api.call_with_hooks(module, value)
    before = module_api.layout([module]), module_api.behaviour(module)
    module_api.set_hooks(module, (lambda _, args, kwargs: ((args[0] + 1,), kwargs), lambda *given: given[3] + 1))
    hooked = module(1)
    module.register_forward_hook(lambda *_: None)
    module.register_buffer("buffer", _ones().to("meta"))
    noticed = module_api.layout([module]) != before[0] and module_api.behaviour(module) != before[1]
    return hooked == 30 and noticed and module_api.has_other_hooks(vars(module)) and _trees_can_be_read()


def _writes_are_seen() -> bool:
    tensor = _ones()
    before, view = tensor_api.version(tensor), tensor[1:]
    view.add_(1)
    other = _ones()
    shared = tensor_api.memory_of(view) == tensor_api.memory_of(tensor) != tensor_api.memory_of(other)
    return shared and tensor_api.view_base(view) is tensor and tensor_api.known_version(tensor) != before


def _hooks_can_be_collected() -> bool:
    tensor, hooks, ran = _ones(requires_grad=True).sin(), collections.OrderedDict[int, Any](), list[Tensor]()
    tensor_api.collect_hooks(tensor, hooks)
    tensor.register_hook(ran.append)
    tensor.sum().backward()
    return len(hooks) == 1 and not ran


def _moves_can_be_taken_over() -> bool:
    parent, asked = nn.Sequential(_Probe()), list[Callable[[Tensor], Tensor]]()
    vars(parent[0])[module_api.APPLY] = asked.append
    parent.double()
    module_api.apply_to_own(parent[0], asked[0])
    return all(weight.dtype == torch.float64 for weight in (*parent.parameters(), *parent.buffers()))


def _operators_can_be_watched() -> bool:
    mode, tensor = TorchFunctionMode(), _ones()
    dispatch_api.push_mode(mode)
    on = has_torch_function((tensor,)) and dispatch_api.mode_count() == 1
    off = dispatch_api.lift_mode(mode) and not has_torch_function((tensor,))
    in_place = [("self", True, True), ("other", True, False), ("alpha", False, False)]
    described = in_place in dispatch_api.schemas(torch.ops.aten.add_, "") and dispatch_api.schemas(torch.add, "add")
    return on and off and bool(described) and dispatch_api.is_custom_operator(torch.ops.prims.add)


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: int, tensor: Tensor) -> Tensor:
        def backward(gradient: Tensor) -> tuple[None, Tensor]:
            placed = autograd_api.gradient_devices(ctx) == [None, tensor.device]
            return None, factor * placed * autograd_api.own_backward(ctx, gradient)[1]

        autograd_api.replace_backward(autograd_api.running_custom_functions(_stack())[0], backward)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _backward_can_be_replaced() -> bool:
    tensor = _ones(requires_grad=True)
    _Replaced.apply(5, tensor).sum().backward()
    return tensor.grad is not None and tensor.grad.tolist() == [5, 5]


def _recomputation_can_be_wrapped(reentrant: bool, preserve: bool) -> bool:
    marks, passes, replays = [checkpoint_api.region_mark()], [], []

    def region(tensor: Tensor) -> Tensor:
        if len(marks) < 3:
            marks.append(checkpoint_api.region_mark())
            (found,) = checkpoint_api.running_checkpoints(_stack())
            replays.append(found.has_begun and found.take_random_states() is not None)
            if not found.reentrant:
                found.check_once_per_pass(threading.RLock())
            found.recompute = functools.partial(recompute, found.recompute)
        return tensor.sin()

    def recompute(original: Callable[..., Any], *args: Any) -> Any:
        passes.append(autograd_api.backward_pass())
        return original(*args)

    tensor = _ones(requires_grad=True)
    for _ in range(2):
        tensor = checkpoint(region, tensor, use_reentrant=reentrant, preserve_rng_state=preserve)
    tensor.sum().backward()
    noticed = marks[0] is None and None not in marks[1:] and marks[1] != marks[2]
    return noticed and replays == [preserve] * 2 and len(passes) == 2 and -1 not in passes


def _checkpoints_can_be_wrapped() -> bool:
    return all(_recomputation_can_be_wrapped(form, preserve) for form in (False, True) for preserve in (False, True))


def _regions_can_be_recomputed_early() -> bool:
    spans: list[region_graph.Span] = []
    events: list[object] = []

    def region(tensor: Tensor) -> Tensor:
        events.append("run")
        if spans:
            return tensor.sin()
        spans.extend(map(region_graph.Span, checkpoint_api.running_checkpoints([])))
        result = tensor.sin()
        spans[0].extend_to([result])
        return result

    def recompute_if_reached(gradient: Tensor) -> None:
        assert spans[0].witness is not None
        if region_graph.will_run(spans[0].witness):
            spans[0].recall.recompute()
        events.append("hook")

    tensor = _ones(requires_grad=True)
    middle = checkpoint(region, tensor, use_reentrant=False)
    result = middle.sum()
    is_linked = spans[0].leads_to([result])
    result.register_hook(recompute_if_reached)
    torch.autograd.grad(result, middle, retain_graph=True)
    (gradient,) = torch.autograd.grad(result, tensor)
    spans.clear()
    return is_linked and events == ["run", "hook", "run", "hook"] and torch.equal(gradient, tensor.cos())


def _backward_can_be_followed() -> bool:
    tensor, seen = _ones(requires_grad=True), list[object]()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
        hooked = checkpoint_api.saved_tensor_hooks(True) is not None
    result = tensor.sum()
    result.register_hook(lambda _: autograd_api.at_end_of_backward(lambda: seen.append(tensor.grad is not None)))
    result.register_hook(lambda _: seen.append(autograd_api.backward_pass() != -1))
    result.backward()
    return seen == [True, True] and hooked and checkpoint_api.may_add_hooks()


def _steps_can_run_on_fakes() -> bool:
    nodes: dict[object, int | None] = {}

    class Watcher(fake_api.TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with fake_api.without_function_modes():
                nodes[op] = fake_api.running_node_number()
                return op(*args, **(kwargs or {}))

    fake = fake_api.fake_on_host(fake_api.new_fake_mode(), torch.empty((), device="meta"))
    with fake_api.outside_autocast(), fake_api.quiet_fake_errors(), Watcher():
        result = fake.requires_grad_().sin()
        made = fake_api.newest_node_number()
        fake_api.run_backward(result)
    add = torch.ops.aten.add
    writes = fake_api.writes_any_argument(add.out) and not fake_api.writes_first_argument(add.out)
    return writes and nodes[torch.ops.aten.cos.default] == made and fake_api.tree_map_only(int, str, [1]) == ["1"]


def _storages_can_be_followed() -> bool:
    """A mode outside any block sees operators, views share a key, and a storage's Python object lives as long as it."""
    seen = []

    class Watcher(dispatch_stack.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(op)
            return op(*args, **(kwargs or {}))

    watcher, tensor = Watcher(), _ones()
    # torch wraps the method in a guard that would import the compiler.
    Watcher.__torch_dispatch__ = inspect.unwrap(Watcher.__torch_dispatch__)  # type: ignore[method-assign]
    dispatch_stack.insert_beneath(watcher)
    try:
        view = tensor.detach()
    finally:
        dispatch_stack.remove(watcher)
    storage = weakref.ref(storage_api.storage_of(tensor))
    is_shared = storage_api.key_of(view) == storage_api.key_of_storage(storage_api.storage_of(tensor))
    is_unchecked = storage_api.with_geometry(tensor, (9,), (2,), 1).storage_offset() == 1
    del tensor
    outlives_tensor = storage() is not None
    del view
    return bool(seen) and is_shared and is_unchecked and outlives_tensor and storage() is None


ATTACHING = Feature("attach", lambda: _calls_can_be_wrapped() and _writes_are_seen() and _hooks_can_be_collected())
MAPS = Feature("attach with a device map", _moves_can_be_taken_over, "Or move the weights, and attach without a map.")
REPAIR = Feature("Operator repair", _operators_can_be_watched, "Or attach with repair='never'.")
CUSTOM_FUNCTIONS = Feature(
    "Repairing an autograd.Function", _backward_can_be_replaced, "Or move its inputs to one device with .to()."
)
CHECKPOINTING = Feature(
    "Gradient checkpointing of an attached model", _checkpoints_can_be_wrapped, "Or turn checkpointing off."
)
EARLY_RECOMPUTATION = Feature(
    "Recomputing on one card while another runs backward",
    _regions_can_be_recomputed_early,
    "Until then the results are the same, and the cards take turns.",
)
STREAMING = Feature("Streaming", _backward_can_be_followed, "Or attach without stream.")
PLANNING = Feature("plan", _trees_can_be_read)
EXAMPLES = Feature("plan with an example", _steps_can_run_on_fakes, "Or plan without example.")
PAGING = Feature("Paging", _storages_can_be_followed)

FEATURES = (
    *(ATTACHING, MAPS, REPAIR, CUSTOM_FUNCTIONS, CHECKPOINTING, EARLY_RECOMPUTATION),
    *(STREAMING, PLANNING, EXAMPLES, PAGING),
)
