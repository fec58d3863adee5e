"""Triton's launches and C++ extensions' functions, run as operators that use and may write all of their tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torch import Tensor

from autoplace.interop import extensions
from autoplace.paging import attempts, holds
from autoplace.paging.guards.patches import Patches, guarded
from autoplace.paging.ledger import Ledger
from autoplace.paging.operators import Operator, argument_tensors

_TRITON = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}

_operator = functools.cache(Operator)


def install(patches: Patches) -> None:
    for name, kind in _TRITON.items():
        patches.when_imported(name, functools.partial(_guard_launches, patches, kind))
    patches.when_imported("triton.compiler.compiler", functools.partial(_guard_compiled_kernels, patches))

    def load(ledger: Ledger, original: Callable[..., None], loader: Any, module: ModuleType) -> None:
        original(loader, module)
        _guard_extension(patches, module)

    patches.guard(extensions.LOADER, "exec_module", load)
    for module in extensions.loaded():
        _guard_extension(patches, module)


def run_raw(name: str, ledger: Ledger, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Triton wraps a tensor to give it another type or a descriptor, and calls the tensor `base`.
    given = [*args, *kwargs.values()]
    tensors = argument_tensors([x if isinstance(x, (Tensor, int, float)) else getattr(x, "base", x) for x in given])
    if not tensors:
        return original(*args, **kwargs)
    with ledger.holds.holding(holds.keys_of(tensors), holds.Made()):
        return attempts.run(ledger, _operator(name), lambda *_: original(*args, **kwargs), tensors, {})


def _guard_launches(patches: Patches, kind: str, module: ModuleType) -> None:
    def launch(ledger: Ledger, original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(getattr(kernel, "fn", None), "__name__", "a Triton kernel")
        return run_raw(name, ledger, functools.partial(original, kernel), *args, **kwargs)

    patches.guard(getattr(module, kind, None), "run", launch)


def _guard_compiled_kernels(patches: Patches, module: ModuleType) -> None:
    def with_grid(ledger: Ledger, original: Callable[..., Any], kernel: Any, grid: Any) -> Any:
        return guarded(original(kernel, grid), functools.partial(run_raw, "a Triton kernel"))

    patches.guard(getattr(module, "CompiledKernel", None), "__getitem__", with_grid)


def _guard_extension(patches: Patches, module: ModuleType) -> None:
    for owner, name in extensions.functions_in(module):
        if isinstance(getattr(owner, name), BuiltinFunctionType):  # or it has its guard already
            patches.guard(owner, name, functools.partial(run_raw, f"{owner.__name__}.{name}"))
