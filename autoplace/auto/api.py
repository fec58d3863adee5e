"""`attach` and `detach`."""

from collections.abc import Iterable, Mapping
from typing import Literal, TypeVar

from autoplace.auto import models
from autoplace.errors import PlacementError
from autoplace.hardware.devices import CPU, DeviceLike, accelerators
from autoplace.runtime import adapters
from autoplace.runtime import attach as runtime
from autoplace.runtime.options import read_names, read_options
from autoplace.structure.components import components_of
from autoplace.structure.device_map import MapSource
from autoplace.transfer.pinned import USUAL_SHARE

Model = TypeVar("Model")


def attach(
    model: Model,
    device_map: Mapping[str, DeviceLike] | DeviceLike | MapSource | None = None,
    *,
    outputs: DeviceLike = "caller",
    skip_keys: Iterable[str] = (),
    methods: Iterable[str] = (),
    repair: Literal["auto", "always", "never", "everywhere"] = "auto",
    hooks: Literal["all", "boundaries"] = "all",
    stream: bool | Iterable[str] = False,
    pin: float = USUAL_SHARE,
) -> Model:
    """Make tensors follow the weights of `model`, and return it. A second call replaces the first.

    Args:
        model: A module, a dict of modules or a diffusers pipeline.
        device_map: Where to put the weights first: a dict in which the longest dotted key wins, one device, a
            `Plan`, or `"auto"`, which turns on paging as `enable()` does. Without it they stay where they are,
            except that adapters in a network of their own go beside the layers of an attached model.
        outputs: Where results go: `"caller"` for the device of the inputs, `"stay"`, or a device.
        skip_keys: Names of arguments and keys that are never moved.
        methods: Methods that count as calls of the model, besides `forward`, `generate*`, `encode*` and `decode*`.
        repair: When to repair operators whose tensors are on different devices. `"auto"` stops watching library
            modules on one device once they have run clean. `"everywhere"` also repairs the code around the model, on
            this thread, until `detach`.
        hooks: `"boundaries"` hooks only where the device changes now, so it needs a new `attach` after a move.
        stream: `True` keeps the frozen weights of every block on the host, and uploads them for each call. A list
            names the modules. A `Plan` brings its own list.
        pin: The share of the host's RAM that streaming may fill with pinned memory, with what paging has pinned.

    Raises:
        PlacementError: The model, the map or an option cannot be used. Nothing has changed.
    """
    components = components_of(model)
    options, extra_methods = read_options(outputs, skip_keys, repair, hooks, pin), read_names("methods", methods)
    runtime.check_options(components, options, extra_methods)
    if isinstance(device_map, str) and device_map == "auto":
        if stream is not False:
            raise PlacementError(
                "stream= cannot go with 'auto', which uses paging instead. Leave stream out, or give a map with it."
            )
        device_map = None if accelerators() else CPU
        if device_map is None:
            models.arrive(components)
    runtime.attach_components(components, device_map, options, extra_methods, stream)
    for module in components.values() if device_map is not None else ():
        models.release(module)  # a map of its own ends the paging that "auto" began for it
    return model


def detach(model: Model) -> Model:
    """Remove every trace of `attach` and return `model`. The weights stay where they are."""
    for module in components_of(model).values():
        adapters.let_go(module)
        runtime.detach(module)
        models.release(module)
    return model
