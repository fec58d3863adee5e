"""Recognises a layer that waits on the host and fetches its own weights for each call, as ComfyUI's do.

Its inputs must stay on the accelerator, since it sends its weights to wherever they are. A wrong guess costs only time:
the layer is watched, and an operator that meets a weight on the host runs there.
"""

import functools
import inspect
from types import FunctionType

from torch import nn

from autoplace._torch import module_api
from autoplace.interop.libraries import is_library_class

_DEPTH = 3  # of calls, from `forward`


def may_fetch_its_weights(module: nn.Module) -> bool:
    own = [weight for weight in module_api.own_weights(module) if weight is not None]
    kind: type = type(module)
    if not own or not all(weight.is_cpu for weight in own) or is_library_class(kind) or not _asks_for_a_device(kind):
        return False
    return not any(list(child.parameters()) for child in module.children())


@functools.lru_cache(maxsize=256)
def _asks_for_a_device(kind: type) -> bool:
    """Whether its `forward`, or a method or function that it names, reads `.device` and moves something."""
    functions = [vars(base).get("forward") for base in kind.__mro__ if not is_library_class(base)]
    names = set[str]()
    for _ in range(_DEPTH):
        own = [inspect.unwrap(function) for function in functions if isinstance(function, FunctionType)]
        own = [function for function in own if isinstance(function, FunctionType)]
        names.update(*(function.__code__.co_names for function in own))
        functions = [
            getattr(kind, name, None)
            if name not in vars(nn.Module) and hasattr(kind, name)
            else x.__globals__.get(name)
            for x in own
            for name in x.__code__.co_names
        ]
    moves = any(name in ("to", "copy_", "type_as") or "cast" in name for name in names)
    return "device" in names and moves
