"""Follows code that names a device, as `x.to(y.device)` does, although the whole run is on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autoplace.planning.profile.memory_recorder import Recorder
from autoplace.planning.profile.timeline import HOST

_GET_DEVICE = Tensor.device.__get__
_SENDING = (Tensor.to, Tensor.type_as, torch.as_tensor)


class DeviceRequests(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        if func == _GET_DEVICE and args[0].is_cpu:  # a fake tensor answers for itself
            return recorder.label_of(recorder.place_of(args[0]))
        sends = func in _SENDING
        place = self._place_named(kwargs.get("device", args[1] if sends and len(args) > 1 else None))
        if place is None or recorder.requested is not None:
            return func(*args, **kwargs)
        try:
            recorder.requested = place
            result = func(*args, **kwargs)
            if sends and result is args[0] and self._may_cross(result, place):
                result = result.clone()
                recorder.note_sent(args[0], result)
            return result
        finally:
            recorder.requested = None

    def _place_named(self, target: object) -> int | None:
        if isinstance(target, Tensor):
            return self.recorder.place_of(target)
        if isinstance(target, (torch.device, str)) and torch.device(target).type not in ("cpu", "meta"):
            return next(reversed(self.recorder.order), 0)
        return self.recorder.place_labelled(target)

    def _may_cross(self, tensor: Tensor, place: int) -> bool:
        source = self.recorder.place_of(tensor)
        return source != place and (source == HOST or not self.recorder.stack)
