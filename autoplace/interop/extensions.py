"""C++ extensions whose functions take tensors. They reach memory with no operator, and without asking in Python."""

import functools
import importlib.machinery
import re
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, ModuleType

LOADER = importlib.machinery.ExtensionFileLoader
_TAKES_TENSORS = re.compile(r"torch\.Tensor|at::Tensor")  # in the signature that pybind11 writes


def loaded() -> list[ModuleType]:
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [module for module in modules if isinstance(vars(module).get("__loader__"), LOADER)]


def functions_in(module: ModuleType) -> Iterator[tuple[ModuleType, str]]:
    """The owner and name of each. torch's own functions go through the dispatcher."""
    if module.__name__.partition(".")[0] in ("torch", "functorch", "triton"):
        return
    for name, value in list(vars(module).items()):
        function = getattr(value, "__wrapped__", value) if callable(value) else value  # paging guards them
        if isinstance(function, BuiltinFunctionType) and _TAKES_TENSORS.search(function.__doc__ or ""):
            yield module, name
        elif type(value) is ModuleType and value.__name__.startswith(f"{module.__name__}."):
            yield from functions_in(value)


def may_be_in_use() -> bool:
    return _any_among(len(sys.modules), list(sys.modules)[-1])


@functools.lru_cache(maxsize=1)
def _any_among(count_of_modules: int, latest: str) -> bool:
    """The arguments change with each import."""
    return any(any(functions_in(module)) for module in loaded())
