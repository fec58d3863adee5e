"""Run and train any PyTorch model on any mix of devices, without editing it."""

from autoplace.devices import local_device
from autoplace.errors import DoesNotFitError, PlacementError

__all__ = ["DoesNotFitError", "PlacementError", "local_device"]
