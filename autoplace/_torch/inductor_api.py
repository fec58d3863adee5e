"""The regions that inductor compiles, and other compilers' habits. They are slow to import, so nothing here does."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from autoplace._torch.support import find

REGIONS = "torch._inductor.output_code"
BACKEND = find("torch:_TorchCompileInductorWrapper", None)  # called with each graph that `torch.compile` captures
OPTIMIZER_TRACING = "torch._dynamo.variables.optimizer"
MAKES_STATE = "_init_group"  # the compiler calls this method of an optimizer for real, with all modes off
_CONSTANTS = "_autoplace_constants"


def region_class(module: ModuleType) -> type:
    """Its objects are called with one list of inputs, which they empty."""
    kind: type = module.CompiledFxGraph
    return kind


def written_inputs(region: Any) -> list[int]:
    return list(region.mutated_input_idxs)


def is_backward(region: Any) -> bool:
    return bool(region.fx_kwargs.get("is_backward"))


def has_backward(region: Any) -> bool:
    return not is_backward(region) and not region.fx_kwargs.get("is_inference")


def constants_of(region: Any) -> list[torch.Tensor]:
    """The tensors that its generated file holds, such as frozen weights."""
    if not hasattr(region, _CONSTANTS):
        names = getattr(region.current_callable, "__globals__", {})
        setattr(region, _CONSTANTS, [value for value in names.values() if isinstance(value, torch.Tensor)])
    constants: list[torch.Tensor] = getattr(region, _CONSTANTS)
    return constants


def forgo_cuda_graphs(backend: Any) -> None:
    if backend.config.get("triton.cudagraphs"):
        backend.config = {**backend.config, "triton.cudagraphs": False}


def forgo_padding(backend: Any) -> None:
    """To decide on padding, inductor times products on real copies of their operands."""
    backend.config = {"shape_padding": False, **backend.config}


def eager_copy(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """The captured graph as it is now. Inductor's passes rewrite it."""
    return torch.fx.GraphModule(graph, copy.deepcopy(graph.graph)).forward


@contextlib.contextmanager
def without_script_fusion() -> Iterator[None]:
    """TorchScript then runs each operator by itself on a GPU."""
    before = torch._C._jit_can_fuse_on_gpu()
    torch._C._jit_override_can_fuse_on_gpu(False)
    try:
        yield
    finally:
        torch._C._jit_override_can_fuse_on_gpu(before)
