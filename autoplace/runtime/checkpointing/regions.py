"""What a checkpointed region saves during its forward pass: random states, and copies of tensors."""

import contextlib
import functools

import torch
from torch import nn

from autoplace._torch import tensor_api
from autoplace.hardware.devices import current_index, is_accelerator, parse_device, random_state, set_random_state
from autoplace.runtime.arguments.aliases import Reuse
from autoplace.runtime.arguments.cached_copy import CachedCopy
from autoplace.runtime.undo import Undo


class Region:
    def __init__(self, random_states: dict[torch.device, torch.Tensor] | None, recomputes: bool = True) -> None:
        self._random_states = random_states  # None if the user turned replaying off
        self.recomputes = recomputes
        self._kept: dict[object, CachedCopy] = {}

    def note_module_call(self) -> None:
        """A custom function that calls a module is taken for a checkpoint."""
        self.recomputes = True

    def must_rewind(self) -> bool:
        saved = (self._random_states or {}).items() if self.recomputes else ()
        return any(not torch.equal(state, random_state(device)) for device, state in saved)

    def rewind_generators(self, undo: Undo) -> None:
        for device, state in (self._random_states or {}).items() if self.recomputes else ():
            undo.append(functools.partial(set_random_state, device, random_state(device)))
            set_random_state(device, state)

    def will_use(self, device: torch.device) -> None:
        if self._random_states is not None and device not in self._random_states and is_accelerator(device):
            self._random_states[device] = random_state(device)

    def keep(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Hold a copy for the recomputation, for as long as its source lives."""
        self.will_use(copy.device)
        if self.recomputes and (view := _view(source)) is not None and tensor_api.has_memory(copy):
            kept, key = self._kept, (view, copy.device)
            kept[key] = CachedCopy(source, copy.detach(), lambda _: kept.pop(key, None))

    def reuse(self, source: torch.Tensor, device: torch.device, tracked: bool) -> torch.Tensor | None:
        """Looks a source up by its memory, because a reentrant recomputation gets detached arguments."""
        view = _view(source)
        cached = self._kept.get((view, device))
        original = None if cached is None else cached.source()
        if cached is None or original is None or _view(original) != view or not cached.is_intact(source):
            return None
        with torch.enable_grad() if tracked and not torch.is_grad_enabled() else contextlib.nullcontext():
            return Reuse.apply(source, cached.copy.detach)  # type: ignore[no-any-return]

    def __del__(self) -> None:
        vars(self).get("_kept", {}).clear()  # its entries refer back to it; Ctrl-C may have cut `__init__` short


class OpenRegions:
    """The regions that a call is inside, and the one that it recomputes."""

    def __init__(self, replaying: Region | None) -> None:
        self.replaying = replaying
        self.open: list[Region] = []
        self.has_had_any = False
        self.mark: object = None  # `region_mark()` when they were found

    def update(self, mark: object, regions: list[Region]) -> None:
        self.mark, self.open = mark, regions
        self.has_had_any |= bool(regions)

    def will_use(self, device: object) -> None:
        """Code that may draw random numbers is about to run there."""
        if isinstance(device, (str, int)) or (isinstance(device, torch.device) and device.index is None):
            named = parse_device(device)
            is_whole = named.index is not None or not is_accelerator(named)
            device = named if is_whole else torch.device(named.type, current_index(named.type))
        for region in self.open if isinstance(device, torch.device) else ():
            region.will_use(device)  # type: ignore[arg-type]


def _view(tensor: torch.Tensor) -> object:
    """What identifies the values of an ordinary tensor while it lives."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or not tensor_api.has_memory(tensor):
        return None
    flags = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), flags
