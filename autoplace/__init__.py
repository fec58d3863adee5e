"""Run and train any PyTorch model on any mix of devices, without editing it."""

from autoplace.devices import local_device
from autoplace.errors import DoesNotFitError, PlacementError
from autoplace.planning import Plan, plan
from autoplace.runtime.attaching import attach, detach
from autoplace.runtime.repairing import repair
from autoplace.runtime.tracing import trace

__all__ = ["DoesNotFitError", "PlacementError", "Plan", "attach", "detach", "local_device", "plan", "repair", "trace"]
