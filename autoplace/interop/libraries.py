"""Conventions of torch.nn and the Hugging Face libraries."""

import functools

from torch import nn

# Their modules are known to work on any one device.
_PACKAGES = frozenset({"torch", "transformers", "diffusers", "peft", "accelerate", "kernels"})


def is_library_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _PACKAGES


def is_library_function(function: object) -> bool:
    """Judged by where the code was written: `functools.wraps` gives a patch the `__module__` of what it patches."""
    while isinstance(function, functools.partial):
        function = function.func
    written_in = getattr(function, "__globals__", None)
    if written_in is None:
        return is_library_class(type(function))
    return written_in.get("__name__", "").partition(".")[0] in _PACKAGES


def declared_skip_keys(module: nn.Module) -> frozenset[str]:
    """The arguments that a model asks accelerate not to move."""
    keys: set[str] = set()
    for name in ("_skip_keys_device_placement", "_skip_keys"):
        declared = vars(module).get(name) or getattr(type(module), name, None)
        if isinstance(declared, str):
            keys.add(declared)
        elif isinstance(declared, (list, tuple, set, frozenset)):
            keys.update(declared)
    return frozenset(keys)
