"""The errors that autoplace raises."""


class PlacementError(RuntimeError):
    """A device, a device map or a plan cannot be used. The message names the cause and the fix."""


class DoesNotFitError(PlacementError):
    """The model needs more memory than the devices offer."""
