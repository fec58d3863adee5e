"""Run and train any PyTorch model on any mix of devices, without editing it."""

import importlib
from typing import TYPE_CHECKING

from autoplace.devices import local_device
from autoplace.errors import DoesNotFitError, PlacementError
from autoplace.planning import Plan, plan

__all__ = ["DoesNotFitError", "PlacementError", "Plan", "attach", "detach", "local_device", "plan", "repair", "trace"]

if TYPE_CHECKING:
    from autoplace.runtime.attach import attach, detach
    from autoplace.runtime.diagnostics.tracing import trace
    from autoplace.runtime.repair.mode import repair
else:
    # The runtime is most of the import time, and planning does not need it.
    _RUNTIME = {"attach": "attach", "detach": "attach", "repair": "repair.mode", "trace": "diagnostics.tracing"}

    def __getattr__(name):
        if name not in _RUNTIME:
            raise AttributeError(f"module 'autoplace' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"autoplace.runtime.{_RUNTIME[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
