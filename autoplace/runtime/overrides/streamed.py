"""Keeps a streamed model ordinary between its calls."""

from typing import Any

from torch import nn
from torch.compiler import is_compiling

from autoplace import transfer
from autoplace._torch import module_api
from autoplace.hardware.devices import CPU
from autoplace.interop.quantised import adapters_of
from autoplace.runtime.modules.state import state_of
from autoplace.runtime.overrides.method import Method
from autoplace.streaming import Block
from autoplace.structure.components import own_modules, suspension


def install(module: nn.Module, block: Block) -> None:
    wanted: dict[str, type[Method]] = {}
    if block.module() is module:
        wanted |= {"named_modules": SettlesFirst, "state_dict": SettlesFirst, module_api.LOAD: AwaitsUploads}
    if adapters_of(module):
        wanted |= {name: MergesOnHost for name in ("merge", "unmerge") if hasattr(type(module), name)}
    for name, kind in wanted.items():
        if not isinstance(vars(module).get(name), kind):
            kind.install(module, name)


def blocks_of(model: nn.Module) -> list[Block]:
    """The model's streamed blocks, each once."""
    states = filter(None, map(state_of, own_modules(model)))
    return list(dict.fromkeys(state.scan.block for state in states if state.scan.block))


def _block_of(module: nn.Module) -> Block | None:
    state = None if is_compiling() or suspension.active else state_of(module)
    return state.scan.block if state else None


class SettlesFirst(Method):
    """peft makes an adapter beside its host weight. Whoever looks for parameters next finds it on the device."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (block := _block_of(self._module)) and block.settle():
            for module in own_modules(self._module):
                install(module, block)
        return self._original()(*args, **kwargs)


class AwaitsUploads(Method):
    """Loading writes to the weights on the host, which the last call's uploads may still be reading."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if block := _block_of(self._module):
            block.await_uploads()
        return self._original()(*args, **kwargs)


class MergesOnHost(Method):
    """Merges with host twins in the adapter's place.

    Sending the adapter's own `.data` there and back would drop the autograd node that DistributedDataParallel hooked.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._module.get_base_layer().weight.is_cpu:  # type: ignore[operator]
            return self._original()(*args, **kwargs)
        if block := _block_of(self._module):
            block.will_be_written()
        stores = [module_api.stores(module)[0] for module in self._module.modules()]
        away = [(store, key, x) for store in stores for key, x in store.items() if x is not None and not x.is_cpu]
        try:
            for store, key, weight in away:
                store[key] = nn.Parameter(transfer.send(weight.detach(), CPU), weight.requires_grad)
            return self._original()(*args, **kwargs)
        finally:
            for store, key, weight in away:
                store[key] = weight
