"""Keeps transformers' `generate` from compiling a split model of its own accord."""

from __future__ import annotations

from typing import Any

from autoplace.devices import CPU
from autoplace.runtime.overrides.methods import Method

METHOD = "_valid_auto_compile_criteria"


class CompilesOnlyIfAsked(Method):
    """With a static cache it would, but a graph gets no operator repair and a CUDA graph cannot hold host work."""

    def __call__(self, /, model_kwargs: Any, generation_config: Any, *args: Any, **kwargs: Any) -> bool:
        devices = {weight.device for weight in self._module.parameters()}
        if len(devices) > 1 and (CPU in devices or generation_config.compile_config is None):
            return False
        return bool(self._original()(model_kwargs, generation_config, *args, **kwargs))
