"""Replacing functions of torch and its libraries, and putting them back."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import importlib.machinery
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from autoplace._torch import dispatch_stack
from autoplace.paging.mode import MODE

Guard = Callable[..., Any]  # it is given the ledger, the original function, and that function's arguments
_ABSENT = object()


def guarded(original: Callable[..., Any], guard: Guard) -> Callable[..., Any]:
    """`original` behind a guard. Others may keep a reference to it, so it steps aside by itself while paging is off."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or MODE.ledger is None:
            return original(*args, **kwargs)
        return guard(MODE.ledger, original, *args, **kwargs)

    dispatch_stack.never_compile(call, with_callees=True)
    return call


class _Unbound:
    """Stands for a built-in function, which does not become a method when it is put into a class."""

    def __init__(self, call: Callable[..., Any], owner: ModuleType, name: str) -> None:
        functools.update_wrapper(self, getattr(owner, name))
        self._call, self._name = call, f"{owner.__name__}:{name}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


dispatch_stack.never_compile(_Unbound.__call__)


class Patches(contextlib.ExitStack):
    """Closing it undoes them all."""

    def replace(self, owner: Any, name: str, new: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, new)
        self.callback(_restore, owner, name, new, before)

    def guard(self, owner: Any, name: str, guard: Guard) -> None:
        """Guard a function or a method, if this version of its library has it."""
        if hasattr(owner, name):
            call = guarded(getattr(owner, name), guard)
            is_static = name == "__new__" or isinstance(inspect.getattr_static(owner, name), staticmethod)
            if isinstance(owner, ModuleType) and isinstance(getattr(owner, name), (BuiltinFunctionType, _Unbound)):
                call = _Unbound(call, owner, name)
            self.replace(owner, name, staticmethod(call) if is_static else call)

    def when_imported(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Call `patch` with a module, now or once the script imports it. Importing it here could take seconds."""
        if sys.modules.get(name) is not None:
            patch(sys.modules[name])
            return
        watcher = _Watcher(name, patch)
        sys.meta_path.insert(0, watcher)
        self.callback(watcher.stop)


def _restore(owner: Any, name: str, ours: Any, before: Any) -> None:
    """If someone has patched over ours, theirs stays."""
    if vars(owner).get(name) is ours:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        others = [finder for finder in sys.meta_path if not isinstance(finder, _Watcher)]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenPatch(spec.loader, self)  # type: ignore[assignment]
        return spec

    def on_import(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self._patch(module)


class _ThenPatch:
    """A loader that stands in for the real one until the module runs."""

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.on_import(module)
