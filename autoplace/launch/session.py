"""Everything that the launcher changes in a process, put in place and taken away together."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from autoplace._torch import module_api
from autoplace.auto import model as auto_model
from autoplace.auto import report, room, sharing
from autoplace.errors import DoesNotFitError
from autoplace.launch import adoption, loading, replicas
from autoplace.launch.copies import Sampler
from autoplace.runtime.repair import everywhere

_PATCHES: tuple[tuple[Any, str, Callable[[Any], Any]], ...] = (
    (nn.Module, module_api.APPLY, adoption.on_move),
    (nn.Module, "load_state_dict", adoption.after_loading),
    (nn.Module, "train", adoption.after_loading),
    (torch.Tensor, "to", loading.on_tensor_to),
    (torch.Tensor, "cuda", loading.on_tensor_cuda),
    (torch.serialization, "default_restore_location", loading.on_restore),
    (nn.parallel.DistributedDataParallel, "__init__", replicas.on_distribute),
    (torch.cuda, "device_count", replicas.on_device_count),
)


@contextlib.contextmanager
def launched(limits: Mapping[int | None, int]) -> Iterator[None]:
    sampler = Sampler()

    def observe(model: auto_model.AutoModel, has_moved: bool) -> None:
        # Not before it is needed: any function mode turns off torch's fused Transformer layers.
        if not has_moved and not model.is_bare and everywhere.can_start():
            everywhere.start(sampler)
        sampler.note(model, has_moved)

    with contextlib.ExitStack() as undo:
        for owner, name, patch in _PATCHES:
            undo.enter_context(_patched(owner, name, patch))
        undo.enter_context(register_module_parameter_registration_hook(loading.on_new_parameter))
        room.limits.update(limits)
        undo.callback(room.limits.clear)
        auto_model.observers.append(observe)
        undo.callback(auto_model.observers.remove, observe)
        undo.callback(everywhere.stop, sampler)
        undo.callback(loading.finish)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise DoesNotFitError(_after_running_out()) from error
        finally:
            if summary := sampler.summary():
                report.say(summary)


@contextlib.contextmanager
def _patched(owner: Any, name: str, patch: Callable[[Any], Any]) -> Iterator[None]:
    is_own, original = name in vars(owner), getattr(owner, name)
    setattr(owner, name, patch(original))
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def _after_running_out() -> str:
    return "\n".join(
        [
            "A device ran out of memory in work that no plan had counted, such as the script's own tensors.",
            *(f"  {report.describe(each)}" for each in sharing.others(None)),
            "Give --memory less than the devices have, so that the plans leave more free. Or use smaller batches, "
            "gradient checkpointing or 8-bit weights.",
        ]
    )
