"""One step on fake tensors: the order of the units, the life of every activation, and the FLOPs."""

import contextlib
import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autoplace._torch import fake_api, proofs
from autoplace.components import placement_suspended
from autoplace.containers import leaves, tensors_in
from autoplace.devices import CPU, accelerator_type, refuses_the_host
from autoplace.errors import PlacementError
from autoplace.interop import checkpoint_switch
from autoplace.planning.inventory import Inventory, denoisers
from autoplace.planning.profile import fake_weights
from autoplace.planning.profile.accelerator_kernels import AcceleratorKernels
from autoplace.planning.profile.cpu_speed import Work
from autoplace.planning.profile.fake_ops import ShapesOnly
from autoplace.planning.profile.memory_recorder import Recorder
from autoplace.planning.profile.timeline import Timeline
from autoplace.planning.units import Unit


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Profile(NamedTuple):
    timeline: Timeline
    order: list[int]  # the units that ran
    left: list[int]  # each unit's bytes when the optimizer steps
    work: list[Work]
    forward_flops: list[int]
    regions: list[set[int]]  # the units that are recomputed together


def examples_by_component(example: object, components: Mapping[str, nn.Module]) -> dict[str, Example]:
    if example is None:
        return {}
    if "" not in components and isinstance(example, Mapping) and example and set(example) <= set(components):
        return {name: _example(example[name]) for name in components if name in example}
    if names := list(components) if len(components) == 1 else denoisers(components):
        return dict.fromkeys(names, _example(example))
    raise PlacementError(
        f"There are several components, so example must say whose inputs it holds: a dict with some of the keys "
        f"{', '.join(map(repr, components))}, each with that component's inputs."
    )


def _example(inputs: object) -> Example:
    if isinstance(inputs, Mapping):
        return Example((), dict(inputs))
    if isinstance(inputs, (tuple, list, Tensor)):
        return Example((inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {})
    raise PlacementError(
        f"example is a {type(inputs).__name__}. Give a tuple of positional inputs or a dict of keyword inputs."
    )


def profile(
    components: Mapping[str, nn.Module],
    examples: Mapping[str, Example],
    units: list[Unit],
    inventory: Inventory,
    trained: set[str],
) -> Profile:
    """Components run one after another, each trained one with its backward."""
    proofs.EXAMPLES.require()
    recorder = Recorder(len(units))
    autocast = _autocast_dtype()
    with _isolated(recorder), fake_weights.restored_afterwards(components.values()) as modules:
        fake_weights.install(modules, units, inventory, recorder)
        kept = []
        for name, example in examples.items():
            model = components[name]
            own = [index for index, unit in enumerate(units) if unit.component == name]
            if not own:
                continue
            if name in trained:
                _start_training(model, inventory.settings.checkpointing)
            try:
                with _FakeCopies(inventory, recorder.shapes) as fakes:
                    inputs = copy.deepcopy(example, {id(module): module for module in modules})
                recorder.hold_inputs(fakes.made, own[0])
                kept.append(_step(model, inputs, own, recorder, autocast, train=name in trained))
                del fakes, inputs
            except Exception as error:
                raise PlacementError(_explain(name or type(model).__name__, error)) from error
        order, left, regions = list(recorder.order), list(recorder.live_bytes), list(recorder.recomputed.values())
        return Profile(recorder.timeline(), order, left, recorder.work, recorder.forward_flops, regions)


class _FakeCopies(TorchFunctionMode):
    """Makes `deepcopy` put fakes in place of tensors, in any kind of container. A run may write to a cache."""

    def __init__(self, inventory: Inventory, shapes: ShapesOnly) -> None:
        super().__init__()
        self.inventory, self.shapes = inventory, shapes
        self.made: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        dtype = self.inventory.settings.assume_dtype if tensor.dtype in self.inventory.recast_dtypes else None
        self.made.append(self.shapes.like(tensor, dtype).requires_grad_(tensor.requires_grad))
        return self.made[-1]


def _step(
    model: nn.Module, inputs: Example, own: list[int], recorder: Recorder, autocast: torch.dtype | None, train: bool
) -> object:
    """Returns what a training loop still holds when the optimizer steps."""
    with recorder, AcceleratorKernels(), torch.set_grad_enabled(train):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            outputs = list(leaves(model(*inputs.args, **inputs.kwargs)))
        # The caller is taken to be where the model starts. That is known only once it has run.
        caller = next((unit for unit in recorder.order if own[0] <= unit <= own[-1]), own[0])
        recorder.move_inputs(caller)
        recorder.receive(caller, outputs)
        if not train:
            return None
        with recorder.handing_over(caller):
            outputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in outputs]
        fake_api.run_backward(_loss(outputs))
    return inputs, outputs


def _loss(outputs: list[object]) -> Tensor:
    """The model's own loss if it returns one, else a squared error in float32 on its first output."""
    results = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
    if not results:
        raise PlacementError("none of its outputs depends on a trainable parameter")
    if scalars := [tensor for tensor in results if tensor.dim() == 0]:
        return sum(scalars[1:], scalars[0])
    prediction = results[0].real.float()
    return sum((tensor.real.sum() for tensor in results[1:]), functional.mse_loss(prediction, prediction.detach() + 1))


def _start_training(model: nn.Module, checkpointed: bool) -> None:
    for module in model.modules():  # not `train()`, whose overrides may merge or unmerge weights
        module.training = True
    if checkpointed:
        checkpoint_switch.turn_on(model)


def _autocast_dtype() -> torch.dtype | None:
    kinds = [kind for kind in (accelerator_type(), "cuda", "cpu") if kind and torch.amp.is_autocast_available(kind)]
    return next((torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)), None)


@contextlib.contextmanager
def _isolated(recorder: Recorder) -> Iterator[None]:
    """Shield the run from the caller's modes, and the caller's random state from the run."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(recorder.restore_outside_gradients)
        torch.default_generator.manual_seed(0)
        stack.enter_context(placement_suspended())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(fake_api.outside_autocast())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(fake_api.quiet_fake_errors())
        if torch.get_default_device() != CPU:
            stack.enter_context(CPU)
        yield


def _explain(name: str, error: Exception) -> str:
    without = "plan without example, which leaves activations uncounted"
    if isinstance(error, fake_api.NEEDS_VALUES):
        return (
            f"{name} needs the values of a tensor that comes from its weights ({error.func}), and the planner's run "
            f"has only shapes. Use an implementation with fixed shapes, or {without}."
        )
    if refuses_the_host(error):
        return (
            f"{name} has a layer that runs only on a GPU ({error}), and the planner's run is on the CPU. "
            f"Plan before that layer is patched in, or with its plain implementation, or {without}."
        )
    cause = str(error) if isinstance(error, PlacementError) else f"{type(error).__name__}: {error}"
    return f"{name} could not run the example: {cause}\nGive the inputs that a real call takes, or {without}."
