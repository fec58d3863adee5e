"""The methods through which callers enter a model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from autoplace.errors import PlacementError
from autoplace.hardware.devices import CPU
from autoplace.runtime.calls import compiled, hooks
from autoplace.runtime.calls.module_call import GeneratorStep
from autoplace.runtime.modules.state import state_of
from autoplace.runtime.overrides.method import Method

_AUTO_COMPILE = "_valid_auto_compile_criteria"
_ENTRY_PREFIXES = ("generate", "encode", "decode")


class Entry(Method):
    """A method through which callers enter the model, such as `generate`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, function = self._module, self._original()
        state = state_of(module) if is_compiling() else hooks.own_state(module)
        if state is None:  # detached while another library held on to this
            return function(*args, **kwargs)
        if is_compiling():
            return compiled.run_entry(state, module, self._name, function, args, kwargs)
        if self._name != "forward" and state.options.repair != "never" and inspect.isgeneratorfunction(function):
            result = function(*args, **kwargs)  # copies would part from the caller's objects between the steps
        else:
            result = hooks.enter(state, module, self._name, function, args, kwargs)
        if not inspect.isgenerator(result):
            return result
        return _in_steps(result, lambda step: hooks.enter(state, module, self._name, step, args, kwargs))


def _in_steps(steps: Generator[Any, Any, Any], run: Callable[[GeneratorStep], Any]) -> Generator[Any, Any, Any]:
    """A generator's body runs after its call has returned, so each step is a call of its own."""
    step = GeneratorStep(steps.send, None)
    try:
        while True:
            try:
                value = run(step)
            except StopIteration as stop:
                return stop.value
            try:
                step = GeneratorStep(steps.send, (yield value))
            except GeneratorExit:
                raise
            except BaseException as error:  # the caller has thrown it, and the body may catch it
                step = GeneratorStep(steps.throw, error)
    finally:
        steps.close()


def install(module: nn.Module, descendants: list[nn.Module], extra: list[str]) -> None:
    candidates = {*dir(type(module)), *vars(module)}
    usual = [name for name in sorted(candidates) if name == "forward" or name.startswith(_ENTRY_PREFIXES)]
    for name in dict.fromkeys([*usual, *extra]):
        if _is_method(module, name):
            Entry.install(module, name)
    for each in descendants:
        if hasattr(type(each), _AUTO_COMPILE):
            CompilesOnlyIfAsked.install(each, _AUTO_COMPILE)


def check_methods(modules: list[nn.Module], names: list[str]) -> None:
    for name in names:
        if not any(_is_method(module, name) for module in modules):
            kinds = " or ".join(type(module).__name__ for module in modules)
            raise PlacementError(f"methods names {name!r}, but {kinds} has no such method. Check the spelling.")


def _is_method(module: nn.Module, name: str) -> bool:
    found = inspect.getattr_static(module, name, None)
    if name in vars(module):
        return inspect.isroutine(found) or isinstance(found, (functools.partial, Method))
    return inspect.isfunction(found)


class CompilesOnlyIfAsked(Method):
    """`generate` would compile for a static cache, but a graph gets no repair and a CUDA graph holds no host work."""

    def __call__(self, /, model_kwargs: Any, generation_config: Any, *args: Any, **kwargs: Any) -> bool:
        devices = {weight.device for weight in self._module.parameters()}
        if len(devices) > 1 and (CPU in devices or generation_config.compile_config is None):
            return False
        return bool(self._original()(model_kwargs, generation_config, *args, **kwargs))
