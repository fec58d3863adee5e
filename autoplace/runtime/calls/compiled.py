"""Placement inside a graph: the rules of an eager call, in code that `torch.compile` can trace.

A graph has no thread state, no cache of copies and no operator repair. So each module reads its home from its weights
and moves its own inputs. What a graph would get silently wrong is refused.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from autoplace.errors import PlacementError
from autoplace.runtime.arguments.moving import MovedKeywords, write_back
from autoplace.runtime.modules.scan import compute_devices
from autoplace.runtime.modules.state import ModuleState
from autoplace.structure.placement_rule import choose_home

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_STREAMED = "A graph cannot stream weights. Compile each block instead, with block.compile()."


def move_inputs(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The forward pre-hook in a graph. It gives the inputs on the module's home, or None to leave them."""
    state: ModuleState | None = getattr(module, "_autoplace", None)
    if state is None or state.root is not None:  # `run_entry` must see where the caller's inputs are
        return None
    return _at_home(state, module, "forward", args, kwargs)


def run_entry(
    state: ModuleState, module: nn.Module, method: str, function: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """Run an entry method of the model in a graph, and send its result where the `outputs` option says."""
    from autoplace.runtime.arguments.moving_in_graph import GraphMover, caller_device, names_of

    if state.scan.block_orders and state.scan.fetched_to is None:
        _refuse(_STREAMED)
    destination: Any = state.options.outputs
    if destination == "caller":
        destination = caller_device(names_of(module, method)[1], args, kwargs) or "stay"
    args, kwargs = _at_home(state, module, method, args, kwargs)
    result = function(*args, **kwargs)
    write_back(module, args, kwargs, result)
    return result if isinstance(destination, str) else GraphMover(state, destination, results=True).move(result, "")


def _refuse(reason: str) -> None:
    """Raise `PlacementError`. The graph is left first, or the compiler would trace the error and hide its text."""
    from autoplace._torch import compiler_api

    compiler_api.leave_graph(msg=reason)
    raise PlacementError(reason)


def _at_home(state: ModuleState, module: nn.Module, method: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments, moved to the module's home. The keywords carry the mover, for `write_back` to find."""
    from autoplace.runtime.arguments.moving_in_graph import GraphMover, names_of

    if (block := state.scan.block) is not None and not block.bound and not block.parked:
        _refuse(_STREAMED)
    # Read from the weights, so that the graph is guarded on them.
    fetched_to = state.scan.fetched_to
    devices = {device: None for each in module.modules() for device in compute_devices(each, fetched_to)}
    if (home := choose_home(compute_devices(module, fetched_to), list(devices))) is None:
        return args, kwargs
    mover = GraphMover(state, home, results=False)
    args, kwargs = mover.move_all(names_of(module, method)[0], args, kwargs)
    if mover.copies:
        kwargs = MovedKeywords(kwargs)
        kwargs.mover = mover
    return args, kwargs
