"""The public names, which `autoplace` takes over."""

from autoplace.auto.api import attach, detach
from autoplace.auto.from_environment import start_if_asked as start_if_asked
from autoplace.auto.session import disable, enable
from autoplace.auto.session import load_ipython_extension as load_ipython_extension
from autoplace.auto.session import unload_ipython_extension as unload_ipython_extension
from autoplace.diagnostics.trace import trace
from autoplace.errors import DoesNotFitError, PlacementError
from autoplace.hardware.devices import local_device
from autoplace.planning import Plan, plan
from autoplace.runtime import old_pickles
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
FOR_IPYTHON = ("load_ipython_extension", "unload_ipython_extension")

old_pickles.provide_names()
