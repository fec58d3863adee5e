"""One step on fake tensors: the order of the units, the life of every activation, and the FLOPs."""

import collections
import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autoplace._torch import fake_api, proofs
from autoplace.errors import PlacementError
from autoplace.hardware.attention_rule import kernels_here
from autoplace.hardware.devices import CPU, accelerator_type, refuses_the_host
from autoplace.interop import checkpoint_switch
from autoplace.planning.inventory import Inventory, denoisers
from autoplace.planning.profile import fake_weights
from autoplace.planning.profile.accelerator_kernels import AcceleratorKernels
from autoplace.planning.profile.device_requests import DeviceRequests
from autoplace.planning.profile.fake_ops import ShapesOnly
from autoplace.planning.profile.guesses import Guesses, Site
from autoplace.planning.profile.memory_recorder import Recorder
from autoplace.planning.profile.places import Places
from autoplace.planning.profile.regions import RegionRecord
from autoplace.planning.profile.timeline import HOST, Timeline
from autoplace.planning.profile.undo import undone_afterwards
from autoplace.planning.profile.work import Effort, Work
from autoplace.planning.units import Unit
from autoplace.structure.components import placement_suspended
from autoplace.structure.containers import Kind, kind_of, leaves, tensors_in
from autoplace.transfer.speeds import Product

_MOST_GUESSES = 12  # each costs a run


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class RunRecord(NamedTuple):
    places: Places
    timeline: Timeline
    left: dict[int, int]  # each place's bytes when the optimizer steps
    efforts: dict[int, Effort]  # by place
    regions: list[RegionRecord]

    def efforts_by_unit(self, devices: Sequence[torch.device]) -> Iterator[tuple[Effort, int]]:
        """Each with a unit on whose device it is made, when the units are on these."""
        unit_of = self.places.units_of(devices).tolist()
        return ((effort, unit_of[place]) for place, effort in self.efforts.items() if unit_of[place] != HOST)


class Profile(NamedTuple):
    recordings: list[RunRecord]  # more than one if values had to be guessed
    order: list[int]  # the units that ran
    learnt: set[int]  # those that got a gradient
    work: list[Work]
    forward_flops: list[int]
    recomputed_together: list[set[int]]  # units, under any kind of checkpointing
    guessed_at: list[str]
    untried: int  # how many of those had only one answer tried
    unfused: list[str]  # why attention takes the math kernel

    @property
    def regions(self) -> list[RegionRecord]:
        return self.recordings[0].regions

    def main_product(self) -> Product | None:
        """The one that has most of the FLOPs."""
        total: Work = sum(self.work, collections.Counter())
        return max(total, key=total.__getitem__, default=None)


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
    """Runs once, unless the model needs values. Then it also runs with the other answer to each guess."""
    fake_api.keep_cuda_stand_in()  # here, it needs no thread of its own
    proofs.EXAMPLES.require()
    run = functools.partial(_run_once, components, examples, units, inventory, trained)
    shapes = ShapesOnly()
    try:
        return run(shapes)
    except PlacementError:
        if not shapes.needed_values:
            raise
    first, guesses = _first_that_runs(run, len(units))
    runs, tried, waiting = [first], set(guesses.flipped), dict.fromkeys(guesses.asked, guesses.flipped)
    while (site := next((site for site in waiting if site not in tried), None)) and len(tried) < _MOST_GUESSES:
        tried.add(site)
        guesses = Guesses(waiting[site] | {site}, len(units))
        with contextlib.suppress(PlacementError):  # the model itself rules this answer out
            runs.append(run(ShapesOnly(guesses)))
            waiting |= {new: guesses.flipped for new in guesses.asked if new not in waiting}
    return first._replace(
        recordings=[each.recordings[0] for each in runs],
        order=list(dict.fromkeys(unit for each in runs for unit in each.order)),
        learnt=set[int]().union(*(each.learnt for each in runs)),
        guessed_at=list(dict.fromkeys(map(str, waiting))),
        untried=len(waiting.keys() - tried),
    )


def _first_that_runs(run: Callable[[ShapesOnly], Profile], unit_count: int) -> tuple[Profile, Guesses]:
    """A check that raises was most likely failed by the latest guess, so that one is changed."""
    errors: list[PlacementError] = []
    pending = [frozenset[Site]()]
    seen = set(pending)
    while pending and len(errors) < _MOST_GUESSES:
        guesses = Guesses(pending.pop(), unit_count)
        try:
            return run(ShapesOnly(guesses)), guesses
        except PlacementError as error:
            errors.append(error)
            pending += [more for site in guesses.asked if (more := guesses.flipped | {site}) not in seen]
            seen.update(pending)
    raise errors[0]


def _run_once(
    components: Mapping[str, nn.Module],
    examples: Mapping[str, Example],
    units: list[Unit],
    inventory: Inventory,
    trained: set[str],
    shapes: ShapesOnly,
) -> Profile:
    """Components run one after another, each trained one with its backward."""
    recorder, kernels = Recorder(len(units), shapes), AcceleratorKernels(shapes, kernels_here())
    autocast = _autocast_dtype()

    def prepare(modules: list[nn.Module]) -> None:
        fake_weights.install(modules, units, inventory, recorder)
        for name in trained.intersection(examples):
            _start_training(components[name], inventory.settings.checkpointing)

    undone = undone_afterwards(components.values(), prepare, shapes.made, recorder.holds_fakes)
    with _isolated(recorder), undone as modules:
        kept = []
        for name, example in examples.items():
            model = components[name]
            own = [index for index, unit in enumerate(units) if unit.component == name]
            if not own:
                continue
            try:
                with _FakeCopies(inventory, shapes) as fakes:
                    inputs = copy.deepcopy(example, {id(module): module for module in modules})
                recorder.hold_inputs(fakes.made, caller := recorder.places.new_caller(own[0]))
                with recorder, DeviceRequests(recorder), kernels, torch.set_grad_enabled(name in trained):
                    kept.append(_step(model, inputs, caller, recorder, autocast))
                # The caller is taken to be where the layout starts. Idle units before the first that runs lead it.
                if own[0] in recorder.order:
                    recorder.places.move_caller(caller, next(x for x in recorder.order if own[0] <= x <= own[-1]))
                del fakes, inputs
            except Exception as error:
                raise PlacementError(_explain(name or type(model).__name__, error, kernels)) from error
            finally:
                recorder.regions.end_forward()
        left = dict(recorder.live_bytes)
        recording = RunRecord(recorder.places, recorder.timeline(), left, recorder.efforts, recorder.regions.records)
        del kept
    work: list[Work] = [collections.Counter() for _ in units]
    forward_flops = [0] * len(units)
    unit_of = recorder.places.units_of(range(len(units))).tolist()
    for place, done in recorder.work.items():
        if (unit := unit_of[place]) != HOST:
            work[unit].update(done)
            forward_flops[unit] += recorder.forward_flops[place]
    regions = list(recorder.recomputed.values())
    return Profile(
        [recording], list(recorder.order), recorder.learnt, work, forward_flops, regions, [], 0, list(kernels.unfused)
    )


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
        dtype = self.inventory.recast_dtypes.get(tensor.dtype)
        self.made.append(self.shapes.like(tensor, dtype).requires_grad_(tensor.requires_grad))
        return self.made[-1]


def _step(model: nn.Module, inputs: Example, caller: int, recorder: Recorder, autocast: torch.dtype | None) -> object:
    """Returns what a training loop still holds when the optimizer steps."""
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        outputs = _results_in(model(*inputs.args, **inputs.kwargs))
    recorder.receive(caller, outputs)
    if not torch.is_grad_enabled():
        return None
    with recorder.handing_over(caller):
        outputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in outputs]
    loss, held = _loss(outputs)
    recorder.run_backward(loss)
    return inputs, outputs, held


def _results_in(result: object) -> list[object]:
    """An object such as a distribution is opened, as it is when results go to the caller. A cache is not."""
    found = list(leaves(result))
    inner = [x for leaf in found if kind_of(type(leaf)) is Kind.OBJECT for x in tensors_in(vars(leaf))]
    shared = {id(leaf): leaf for leaf in (*found, *inner) if kind_of(type(leaf)) is not Kind.OBJECT}
    return list(shared.values())


def _loss(outputs: list[object]) -> tuple[Tensor, Tensor | None]:
    """The model's own loss if it returns one, else a squared error in float32 on its first output.

    With it comes what the loss holds: `mse_loss` leaves its mean in the memory of the errors.
    """
    results = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
    if not results:
        raise PlacementError("none of its outputs depends on a trainable parameter")
    if scalars := [tensor for tensor in results if tensor.dim() == 0]:
        return sum(scalars[1:], scalars[0]), None
    prediction = results[0].real.float()
    error = functional.mse_loss(prediction, prediction.detach() + 1)
    return sum((tensor.real.sum() for tensor in results[1:]), error), torch.empty_like(prediction)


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


def _explain(name: str, error: Exception, kernels: AcceleratorKernels) -> str:
    without = "plan without example, which leaves activations uncounted"
    needs_address = kernels.wanted_an_address or fake_api.asks_for_address(error)
    if refuses_the_host(error) or needs_address:
        reason = "it hands a tensor's address to a raw kernel" if needs_address else error
        return (
            f"{name} has a layer that runs only on a GPU ({reason}), and the planner's run is on the CPU. "
            f"Plan before that layer is patched in, or with its plain implementation, or {without}."
        )
    cause = str(error) if isinstance(error, PlacementError) else f"{type(error).__name__}: {error}"
    return f"{name} could not run the example: {cause}\nGive the inputs that a real call takes, or {without}."
