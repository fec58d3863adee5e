"""One view of a module, a dict of modules and a diffusers pipeline."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping

from torch import nn

from autoplace._torch import module_api
from autoplace.errors import PlacementError


def is_pipeline(model: object) -> bool:
    # Only a process that has imported the class can hold an instance of it.
    pipelines = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return pipelines is not None and isinstance(model, pipelines.DiffusionPipeline)


def components_of(model: object) -> dict[str, nn.Module]:
    """The modules in `model` by name. A lone module has the name ""."""
    if isinstance(model, nn.Module):
        return {"": model}
    members = model.components if is_pipeline(model) else model  # type: ignore[attr-defined]
    if not isinstance(members, Mapping):
        raise PlacementError(
            f"Expected a torch.nn.Module, a dict of modules or a diffusers pipeline, but got {type(model).__name__}. "
            "Pass several modules as a dict, such as {'encoder': encoder, 'decoder': decoder}."
        )
    # Tokenizers and schedulers stand beside the modules in `pipe.components`.
    found = {name: member for name, member in members.items() if isinstance(member, nn.Module)}
    if not found:
        raise PlacementError(f"This {type(model).__name__} holds no torch.nn.Module. Pass the model itself.")
    for name in found:
        if not isinstance(name, str) or not name or "." in name:
            raise PlacementError(f"{name!r} cannot name a component. Use a non-empty string without dots.")
    return found


def own_modules(top: nn.Module) -> list[nn.Module]:
    """`top.modules()`, read directly. The ordinary method would settle a streamed block, which overrides it."""
    found, pending = {}, [top]
    while pending:
        module = pending.pop()
        if id(module) not in found:
            found[id(module)] = module
            pending += [child for _, child in reversed(module_api.children(module))]
    return list(found.values())


def join(prefix: str, name: str) -> str:
    """A dotted path, either part of which may be empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name


def ancestors(path: str) -> Iterator[str]:
    """`path`, its parent and so on, down to ""."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def relative(path: str, parent: str) -> str | None:
    """`path` as seen from `parent`, or None if it lies elsewhere."""
    if not parent or path == parent or path.startswith(f"{parent}."):
        return path[len(parent) :].removeprefix(".")
    return None


class _Suspension(threading.local):
    active = False


suspension = _Suspension()


@contextlib.contextmanager
def placement_suspended() -> Iterator[None]:
    """Let attached models run as bare ones on this thread, as the planner's run on fake tensors needs."""
    before, suspension.active = suspension.active, True
    try:
        yield
    finally:
        suspension.active = before
