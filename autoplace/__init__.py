"""Run and train any PyTorch model on any mix of devices, without editing it."""

from autoplace.auto.api import attach, detach
from autoplace.auto.session import disable, enable
from autoplace.auto.session import load_ipython_extension as load_ipython_extension
from autoplace.auto.session import unload_ipython_extension as unload_ipython_extension
from autoplace.diagnostics.trace import trace
from autoplace.errors import DoesNotFitError, PlacementError
from autoplace.hardware.devices import local_device
from autoplace.planning import Plan, plan
from autoplace.runtime import old_pickles as _old_pickles
from autoplace.runtime.repair.mode import repair

__all__ = [
    "DoesNotFitError",
    "PlacementError",
    "Plan",
    "attach",
    "detach",
    "disable",
    "enable",
    "local_device",
    "plan",
    "repair",
    "trace",
]

_old_pickles.provide_names()
