"""Explains why DataParallel refuses a split model."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from autoplace.runtime.diagnostics import messages
from autoplace.runtime.modules.state import site_of
from autoplace.runtime.overrides.methods import Method

METHOD = "buffers"


class ExplainsRefusal(Method):
    """DataParallel raises before it calls the model. Asking for its buffers is the last that the model sees of it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            caller = sys._getframe(1)
            if caller.f_code is nn.DataParallel.forward.__code__ and caller.f_back.f_code is not _CODE:  # type: ignore[union-attr]
                wrapper, site = caller.f_locals["self"], site_of(self._module)
                if site and any(weight.device != wrapper.src_device_obj for weight in self._module.parameters()):
                    try:
                        nn.DataParallel.forward(wrapper)  # to get torch's own error
                    except RuntimeError as error:
                        messages.explain(error, site)
                        raise
        return self._original()(*args, **kwargs)


_CODE = ExplainsRefusal.__call__.__code__
