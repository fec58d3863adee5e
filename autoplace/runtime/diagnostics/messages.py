"""Warnings, and the note on a device error that was not repaired."""

import re
import traceback
from types import FrameType

import torch
from torch import nn

from autoplace.diagnostics import frames
from autoplace.hardware.devices import CPU, is_accelerator, refuses_the_host
from autoplace.interop.hooks import fetched_weights, offloaded_trainables
from autoplace.runtime.modules.state import ModuleState, state_of
from autoplace.structure.components import join
from autoplace.text.lists import abridge

_DEVICE_ERROR = re.compile(
    r"same device|device type for generator|should be a 1D CPU|to be on cpu|device type tensor to numpy"
    r"|must have its parameters and buffers on device|not at the same device|is not on the expected device"
    r"|[Ii]nput type \(\S*\b(cuda|xpu|sim|npu|MPS)\S*\) and \w+ type \(torch\.\w+Tensor\)"
    r"|[Ii]nput type \(torch\.\w+Tensor\) and \w+ type \(\S*\b(cuda|xpu|sim|npu|MPS)"
    r"|Unhandled FakeTensor Device Propagation|Placeholder storage has not been allocated|cpu tensor\?"
)
_HEADING = "autoplace: "


def warn_of_model_on_host(state: ModuleState, caller: torch.device) -> None:
    if CPU not in (state.options.device_map or {}).values() and state.options.first_time("on the host"):
        frames.warn(
            f"{state.label} is on the CPU but got inputs on {caller}, so it computes on the CPU, which is slow. "
            f"Move it with model.to('{caller}'), or say that this is intended with autoplace.attach(model, 'cpu')."
        )


def warn_of_weights_on_host(model: nn.Module) -> None:
    """For a model without a map. One that is all on the host is told when inputs come from a device."""
    fetched, parameters = fetched_weights(model), dict(model.named_parameters())
    for module in model.modules():
        if (state := state_of(module)) and state.options.device_map is not None:
            fetched.update(map(id, module.parameters()))
    on_host = [name for name, weight in parameters.items() if weight.is_cpu and id(weight) not in fetched]
    if on_host and any(is_accelerator(weight.device) for weight in parameters.values()):
        frames.warn(
            f"{type(model).__name__} has weights on the CPU, and their layers will compute there, which is slow: "
            f"{abridge(on_host)}. Use attach(model, 'auto') or stream= to compute on the accelerator, or give a map "
            "with 'cpu' to say that this is intended."
        )


def warn_of_offloaded_training(model: nn.Module) -> None:
    if names := offloaded_trainables(model):
        frames.warn(
            f"accelerate offloaded these weights, so they get no gradients: {abridge(names)}. To train them, use "
            "attach(model, 'auto'), which takes them over. If they are not to be trained, freeze them."
        )


def warn_of_kept_map(state: ModuleState, asked: torch.device) -> None:
    if state.options.first_time("kept map"):
        devices = ", ".join(sorted({str(device) for device in (state.options.device_map or {}).values()}))
        frames.warn(
            f"The device map of {state.label} overrode a move to {asked}: its weights belong on {devices}. "
            "To move it all the same, first call autoplace.attach(model) without a map."
        )


def warn_of_hidden_layers(state: ModuleState) -> None:
    advice = _hidden_layer_advice(state)
    if advice and state.options.first_time(advice):
        frames.warn(advice)


def _hidden_layer_advice(state: ModuleState) -> str | None:
    module = state.module()
    for name, value in vars(module).items():
        if isinstance(value, (list, tuple, dict)) and not (name.startswith("_") and hasattr(nn.Module(), name)):
            for item in value.values() if isinstance(value, dict) else value:
                if isinstance(item, nn.Module) and state_of(item) is None and next(item.parameters(), None) is not None:
                    if any(item is registered for registered in module.modules()):  # type: ignore[union-attr]
                        continue
                    holder = "nn.ModuleDict" if isinstance(value, dict) else "nn.ModuleList"
                    return (
                        f"{join(state.label, name)} keeps layers in a plain {type(value).__name__}, which no .to(), "
                        f"optimizer or state_dict sees. Use {holder}."
                    )
    return None


def explain(error: Exception, outermost: ModuleState) -> None:
    """Add a note to a device error. Any other error is left as it is."""
    is_mismatch = isinstance(error, (RuntimeError, TypeError, ValueError)) and _DEVICE_ERROR.search(str(error))
    if not is_mismatch and not (refuses_the_host(error) and not isinstance(error, torch.OutOfMemoryError)):
        return
    if any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ())):
        return
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    states = [outermost, *(state for frame in stack if (state := state_of(frame.f_locals.get("self"))))]
    state = states[-1]
    lines = [
        f"{_HEADING}this happened in {state.label}" + (f" ({type(state.module()).__name__})." if state.path else ".")
    ]
    if tensors := _tensors_in(stack):
        lines.append(f"  Tensors: {', '.join(tensors)}")
    lines.append(f"  Weights: {_weights_of(state)}")
    lines.append(f"  Likely fix: {_fix(error, states)}")
    error.add_note("\n".join(lines))
    for each in states:
        each.trust.revoke()


def _tensors_in(stack: list[FrameType]) -> list[str]:
    """Those of the innermost `forward` or user's function."""
    for frame in reversed(stack):
        if not frames.is_plumbing(frame) or frame.f_code.co_name == "forward":
            found = [f"{name} on {x.device}" for name, x in frame.f_locals.items() if isinstance(x, torch.Tensor)]
            if found:
                return found
    return []


def _weights_of(state: ModuleState) -> str:
    module = state.module()
    assert module is not None
    attributes = [(name, value) for name, value in vars(module).items() if isinstance(value, torch.Tensor)]
    names: dict[torch.device, list[str]] = {}
    for name, weight in (*module.named_parameters(), *module.named_buffers(), *attributes):
        names.setdefault(weight.device, []).append(name)
    return "; ".join(f"{abridge(group)} on {device}" for device, group in names.items()) or "none"


def _fix(error: Exception, states: list[ModuleState]) -> str:
    state = states[-1]
    if "parameters and buffers on device" in str(error):
        return (
            "DataParallel copies a model that is whole on its first device, and this one is not. "
            "Call the split model directly, or use DistributedDataParallel with device_ids=None."
        )
    if refuses_the_host(error) and next((each.scan.home for each in reversed(states) if each.scan.home), None) == CPU:
        return "this layer's kernel runs only on a GPU. Give the layer a GPU in the map, or use its plain version."
    if advice := next(filter(None, map(_hidden_layer_advice, reversed(states))), None):
        return advice
    if state.options.repair == "never":
        return (
            "repair='never' moves only the inputs of submodules. Attach with repair='auto', move the tensor with "
            ".to(), or name an argument that must stay on the host in skip_keys."
        )
    if any(each.scan.unwatchable for each in states):
        return (
            "operators in compiled or fused code are not repaired. Move the tensor with .to(), or cut between blocks."
        )
    if state.options.hooks == "boundaries":
        return "hooks='boundaries' does not follow moves. Call attach again, with repair='always' if this remains."
    if state.trust.trusted:
        return "this module had run clean and was no longer watched. It is now; repair='always' watches from the start."
    return "the tensors met where autoplace cannot see them, such as in a raw kernel. Move one with .to() before that."
