"""A picklable replacement for one method of one module."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


class Method:
    """Passes for the bound method that it replaces, since libraries read its signature and rebind its function."""

    def __init__(self, module: nn.Module, name: str, previous: Callable[..., Any] | None) -> None:
        self._module, self._name, self._previous = module, name, previous
        self.__doc__ = getattr(type(module), name, previous).__doc__

    @classmethod
    def install(cls, module: nn.Module, name: str) -> None:
        vars(module)[name] = cls(module, name, vars(module).get(name))

    @staticmethod
    def uninstall_all(module: nn.Module) -> None:
        attributes = vars(module)
        for name, value in list(attributes.items()):
            if isinstance(value, Method) and value._name == name:
                if value._previous is None:
                    del attributes[name]
                else:
                    attributes[name] = value._previous

    @property
    def autoplace_wrapped(self) -> Callable[..., Any]:
        if self._previous is not None:
            return self._previous
        return getattr(type(self._module), self._name).__get__(self._module)  # type: ignore[no-any-return]

    __wrapped__ = autoplace_wrapped

    @property
    def __func__(self) -> Callable[..., Any]:
        kind, name, previous = type(self), self._name, self._previous

        @functools.wraps(self.autoplace_wrapped.__func__)  # type: ignore[attr-defined]
        def function(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return kind(module, name, previous)(*args, **kwargs)

        return function

    def _original(self) -> Callable[..., Any]:
        # Not a bound method: after a graph break, the compiler would fetch that from the instance and get this object.
        return self._previous or functools.partial(getattr(type(self._module), self._name), self._module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.autoplace_wrapped, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module, self._name, self._previous)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
