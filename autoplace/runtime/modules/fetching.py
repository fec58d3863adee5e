"""Recognises a layer that waits on the host and fetches its own weights for each call, as ComfyUI's do.

Its inputs must stay on the accelerator, since it sends its weights to wherever they are. A wrong guess costs only time:
the layer is watched, and an operator that meets a weight on the host runs there.
"""

import functools
from types import FunctionType

from torch import nn

from autoplace.interop.libraries import is_library_class

_DEPTH = 3  # of calls, from `forward`


def may_fetch_its_weights(module: nn.Module) -> bool:
    weights = list(module.parameters(recurse=False))
    is_a_layer_on_the_host = bool(weights) and all(x.is_cpu for x in weights) and next(module.children(), None) is None
    kind: type = type(module)
    return is_a_layer_on_the_host and not is_library_class(kind) and _asks_for_a_device(kind)


@functools.lru_cache(maxsize=256)
def _asks_for_a_device(kind: type) -> bool:
    """Whether its `forward`, or a method or function that it names, reads `.device` and moves something."""
    functions, names = [getattr(kind, "forward", None)], set[str]()
    for _ in range(_DEPTH):
        own = [function for function in functions if isinstance(function, FunctionType)]
        names.update(*(function.__code__.co_names for function in own))
        functions = [
            getattr(kind, name, None)
            if name not in vars(nn.Module) and hasattr(kind, name)
            else x.__globals__.get(name)
            for x in own
            for name in x.__code__.co_names
        ]
    return "device" in names and any(name in ("to", "copy_") or "cast" in name for name in names)
