"""The weights that a run will hold, once the plan's assumptions are applied."""

import collections
import contextlib
import enum
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autoplace.errors import PlacementError
from autoplace.interop.quantisation_config import Scheme, config_of, is_abandoned, scheme_of
from autoplace.interop.quantised import (
    adapter_tensors,
    is_float8,
    is_packed,
    logical_shape,
    own_tensors,
    stored_bytes,
)
from autoplace.interop.streamable import streamable_weights
from autoplace.planning.settings import FOUR_BITS, Settings
from autoplace.planning.units import Unit
from autoplace.structure.components import join

ADAPTER_DTYPE = torch.float32  # as peft makes them
# What diffusers' layerwise casting leaves alone, and what it casts.
_NEVER_8BIT = ("pos_embed", "patch_embed", "norm", "^proj_in$", "^proj_out$")
_CASTABLE = (
    *(nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Four bytes of scales for every 64 values cover the usual defaults. bitsandbytes leaves banks of experts wide.
_FOUR_BITS = {name: Scheme(name, 0.5 + 4 / 64, takes_experts=name != "nf4") for name in FOUR_BITS}


class Form(enum.Enum):
    """Narrow weights are widened for each call. They differ in what backward keeps."""

    PLAIN = enum.auto()
    CAST = enum.auto()  # the wide copy: layerwise casting and torchao
    PACKED = enum.auto()  # nothing: bitsandbytes in 4 bits
    PACKED_WITH_INPUT = enum.auto()  # the layer's input: optimum-quanto
    PACKED_HOLDING_INPUT = enum.auto()  # the same, even under checkpointing: bitsandbytes in 8 bits


def _packed_form(tensor: Tensor) -> Form:
    library = type(tensor).__module__.partition(".")[0]
    if library == "bitsandbytes":
        return Form.PACKED_HOLDING_INPUT if hasattr(tensor, "SCB") else Form.PACKED
    return Form.PACKED_WITH_INPUT if library == "optimum" else Form.CAST


class Weight(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype  # the type that it computes in
    nbytes: int
    trainable: bool
    form: Form


class Resident(NamedTuple):
    """One unit's bytes, other than activations."""

    weights: int
    adapters: int  # part of `weights`
    gradients: int
    buckets: int
    optimizer: int
    workspace: int
    trainable: int  # a count of parameters
    frozen: int  # the part of `weights` that could stream, if the settings allow that
    mapped: int  # the part of `frozen` that would wait in its file
    is_cast: bool


class Inventory:
    def __init__(self, components: Mapping[str, nn.Module], settings: Settings) -> None:
        self.settings, self._components = settings, components
        self.weights: dict[int, Weight] = {}
        self.new_adapters: dict[nn.Module, tuple[int, int]] = {}
        self.recast_dtypes: dict[torch.dtype, torch.dtype] = {}  # inputs follow the weights to `assume_dtype`
        self.notes: list[str] = []
        self._unchanged: set[int] = set()  # the ids of the weights that the assumptions leave as they are stored
        self.present_adapters = set[int]().union(*map(adapter_tensors, components.values()))
        for name, model in components.items():
            self._add(name, model)
        if settings.lora_rank:
            self._add_adapters(components)

    def residents(self, units: list[Unit], mapped: Collection[int] = ()) -> list[Resident]:
        """Each unit's bytes. A tied weight counts in the first unit that holds it.

        `mapped` has the ids of the weights that are mapped from files. One that is assumed to be cast will be a copy.
        """
        seen: set[int] = set()
        blocks = [unit.path for unit in units if unit.is_block and self.settings.stream]
        found = streamable_weights(self._components, blocks, will_be_frozen=True) if blocks else {}
        streamable = {id(weight) for weights in found.values() for weight in weights}
        in_files = self._unchanged.intersection(mapped)
        return [self._resident(unit, seen, streamable, in_files) for unit in units]

    def _resident(self, unit: Unit, seen: set[int], streamable: set[int], in_files: set[int]) -> Resident:
        tensors = [key for key in map(id, unit.tensors) if key not in seen]
        layers = [layer for layer in unit.module.modules() if id(layer) not in seen] if unit.module is not None else []
        seen.update(tensors, map(id, layers))
        added = [weight for layer in layers for weight in self.adapter_weights(layer)]
        weights = [self.weights[key] for key in tensors] + added
        adapters = [self.weights[key] for key in tensors if key in self.present_adapters] + added
        trained = [weight for weight in weights if weight.trainable]
        state = [self.settings.optimizer_bytes(weight.shape.numel(), weight.dtype.itemsize) for weight in trained]
        frozen = {key: self.weights[key] for key in tensors if key in streamable and not self.weights[key].trainable}
        frozen_bytes = sum(weight.nbytes for weight in frozen.values())
        mapped = sum(weight.nbytes for key, weight in frozen.items() if key in in_files)
        gradients = sum(weight.shape.numel() * weight.dtype.itemsize for weight in trained)
        return Resident(
            frozen=frozen_bytes,
            mapped=mapped if 2 * mapped > frozen_bytes else 0,  # not the norms that stay wide beside narrowed matrices
            is_cast=any(weight.form is Form.CAST for weight in frozen.values()),
            weights=sum(weight.nbytes for weight in weights),
            adapters=sum(weight.nbytes for weight in adapters),
            gradients=gradients,
            buckets=gradients if self.settings.ddp else 0,
            optimizer=sum(kept for kept, _ in state),
            workspace=sum(passing for _, passing in state),
            trainable=sum(weight.shape.numel() for weight in trained),
        )

    def adapter_weights(self, layer: nn.Module) -> list[Weight]:
        if layer not in self.new_adapters:
            return []
        (inputs, outputs), rank = self.new_adapters[layer], self.settings.lora_rank or 0
        return [
            Weight(shape, ADAPTER_DTYPE, shape.numel() * ADAPTER_DTYPE.itemsize, self.settings.train, Form.PLAIN)
            for shape in (torch.Size((rank, inputs)), torch.Size((outputs, rank)))
        ]

    def _add(self, component: str, model: nn.Module) -> None:
        usual = _usual_dtype(model, self.present_adapters)
        kept_wide = tuple(getattr(model, "_keep_in_fp32_modules", None) or ())
        skipped = _NEVER_8BIT + kept_wide + tuple(getattr(model, "_skip_layerwise_casting_patterns", None) or ())
        declared = self._declared_scheme(component, model)
        scheme, head = declared or _FOUR_BITS.get(str(self.settings.assume_dtype)), _head_of(model)
        for path, module in model.named_modules():
            may_pack = scheme is not None and module is not head and not _is_named(path, kept_wide + scheme.skipped)
            layer_narrows = isinstance(module, _CASTABLE) or _features(module) is not None
            path_narrows = not any(re.search(pattern, path) for pattern in skipped)
            for name, tensor in own_tensors(module):
                weight = as_stored = self._as_stored(join(component, join(path, name)), module, tensor, usual)
                if isinstance(tensor, nn.Parameter) and id(tensor) not in self.present_adapters:
                    if scheme and may_pack and (declared or not weight.trainable):
                        weight = _as_packed(weight, module, scheme)
                    # Banks of experts are stacks of matrices, outside any layer.
                    weight = self._as_assumed(weight, path_narrows and (layer_narrows or tensor.dim() == 3))
                if self.weights.setdefault(id(tensor), weight) == as_stored:
                    self._unchanged.add(id(tensor))

    def _declared_scheme(self, component: str, model: nn.Module) -> Scheme | None:
        if (config := config_of(model)) is None:
            return None
        scheme, whose = scheme_of(config), f"The config of {component or 'the model'}"
        if scheme is not None and is_abandoned(config):
            self.notes.append(
                f"{whose} says that it is quantised with {scheme.method}, but on this machine the loader would widen "
                "the weights, for lack of the kernels or the GPU. They are counted at their full size."
            )
            return None
        self.notes.append(
            f"{whose} says that it is quantised with {scheme.method}, so those weights are counted frozen and at "
            f"{8 * scheme.bytes_per_value:.2f} bits each, with their scales."
            if scheme
            else f"{whose} says that it is quantised in a way that is not counted. Plan the loaded model."
        )
        return scheme

    def _as_stored(self, path: str, module: nn.Module, tensor: Tensor, usual: torch.dtype) -> Weight:
        is_parameter = isinstance(tensor, nn.Parameter)
        trainable = self.settings.train and not self.settings.lora_rank and is_parameter and tensor.requires_grad
        dtype, form = tensor.dtype, Form.PLAIN
        if is_packed(tensor):
            form = _packed_form(tensor)
            if form in (Form.PACKED, Form.PACKED_HOLDING_INPUT) or not dtype.is_floating_point:
                dtype, trainable = usual, False
        elif is_float8(dtype) and is_parameter:
            dtype, form = _casting_dtype(module) or usual, Form.CAST
            if trainable:
                raise PlacementError(
                    f"{path} is trainable but stored as {tensor.dtype}, which is too coarse to train. Freeze the "
                    "model, and add adapters before enabling layerwise casting: added after it, they come out in fp8."
                )
        return Weight(logical_shape(tensor), dtype, stored_bytes(tensor), trainable, form)

    def _as_assumed(self, weight: Weight, narrows: bool) -> Weight:
        dtype = self.settings.assume_dtype
        if (
            not isinstance(dtype, torch.dtype)
            or weight.trainable
            or weight.form is not Form.PLAIN
            or not weight.dtype.is_floating_point
        ):
            return weight
        if dtype.itemsize > 1:
            self.recast_dtypes[weight.dtype] = dtype
            return weight._replace(dtype=dtype, nbytes=weight.shape.numel() * dtype.itemsize)
        return weight._replace(nbytes=weight.shape.numel(), form=Form.CAST) if narrows else weight

    def _add_adapters(self, components: Mapping[str, nn.Module]) -> None:
        for name in _adapted_components(components):
            if adapter_tensors(components[name]):
                raise PlacementError(
                    f"lora_rank is for adapters yet to be added, but {name or 'the model'} has some. "
                    "Leave lora_rank out, and they are counted as they are."
                )
            self.new_adapters.update(_linear_layers(components[name]))
        if not self.new_adapters:
            raise PlacementError(
                "lora_rank adapts linear layers, and the model has none. Add the adapters, and plan without it."
            )


def _as_packed(weight: Weight, layer: nn.Module, scheme: Scheme) -> Weight:
    """Quantisers take the matrices of linear layers, and leave embeddings and convolutions alone."""
    is_matrix = len(weight.shape) == 2 and _features(layer) is not None
    is_bank = len(weight.shape) == 3 and scheme.takes_experts and "expert" in type(layer).__name__.lower()
    if weight.form is not Form.PLAIN or not (is_matrix or is_bank):
        return weight
    form = Form.PACKED if scheme.bytes_per_value < 1 else Form.CAST
    if scheme.method == "bitsandbytes" and form is Form.CAST:
        form = Form.PACKED_HOLDING_INPUT
    return weight._replace(nbytes=math.ceil(weight.shape.numel() * scheme.bytes_per_value), trainable=False, form=form)


def _is_named(path: str, names: tuple[str, ...]) -> bool:
    """Lists of skipped layers hold names, paths with `*`, and patterns marked `re:`."""
    for name in names:
        pattern = (
            name[3:] if name.startswith("re:") else rf"(.*\.)?{re.escape(name).replace(re.escape('*'), '.*')}(\.|$)"
        )
        with contextlib.suppress(re.error):
            if re.match(pattern, path):
                return True
    return False


def _head_of(model: nn.Module) -> object:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]


def denoisers(components: Mapping[str, object]) -> list[str]:
    """The components that a diffusers pipeline calls at every step, and that people train."""
    return [name for name in components if re.fullmatch(r"(transformer|unet)(_\d+)?", name)]


def _adapted_components(components: Mapping[str, nn.Module]) -> list[str]:
    unfrozen = [name for name, model in components.items() if any(p.requires_grad for p in model.parameters())]
    return unfrozen if 0 < len(unfrozen) < len(components) else denoisers(components) or list(components)


def _linear_layers(model: nn.Module) -> Iterator[tuple[nn.Module, tuple[int, int]]]:
    """peft's "all-linear": every linear layer but a language model's head."""
    head = _head_of(model)
    for module in model.modules():
        if module is not head and (features := _features(module)) is not None:
            yield module, features


def _features(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    fields = vars(module)  # transformers' Conv1D is a transposed linear layer
    return (fields["nx"], fields["nf"]) if "nx" in fields and "nf" in fields else None


def _casting_dtype(module: nn.Module) -> torch.dtype | None:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    return getattr(hooks.get("layerwise_casting"), "compute_dtype", None)


def _usual_dtype(model: nn.Module, adapters: set[int]) -> torch.dtype:
    """The type that quantised layers compute in: that of most of the other weights."""
    counts = collections.Counter[torch.dtype]()
    for weight in model.parameters():
        if weight.is_floating_point() and not is_float8(weight.dtype) and id(weight) not in adapters:
            counts[weight.dtype] += weight.numel()
    return counts.most_common(1)[0][0] if counts else torch.bfloat16
