"""Walks a model, and fills in a `ModuleScan` for each module."""

import dataclasses
import functools
import inspect
import weakref
from typing import NamedTuple

import torch
from torch import nn

from autoplace._torch import module_api
from autoplace.hardware.devices import CPU
from autoplace.interop.hooks import execution_device
from autoplace.interop.libraries import declared_skip_keys, is_library_class
from autoplace.interop.quantised import adapters_of, hides_weight
from autoplace.runtime.modules.fetching import may_fetch_its_weights
from autoplace.runtime.modules.scan import ModuleScan, compute_devices
from autoplace.runtime.modules.state import ModuleState, state_of
from autoplace.runtime.options import Options
from autoplace.streaming import Block
from autoplace.structure.components import join
from autoplace.structure.placement_rule import choose_home, may_travel

# These leave their fused path under any function mode, and that changes what they give for padded positions.
_FUSED_FORWARDS = (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward, nn.MultiheadAttention.forward)


class Scanned(NamedTuple):
    module: nn.Module
    parent: nn.Module | None
    path: str
    options: Options
    scan: ModuleScan
    fetched_to: torch.device | None  # what its descendants inherit


def scan_tree(state: ModuleState) -> list[Scanned]:
    """A module and its descendants, parents first."""
    module = state.module()
    assert module is not None
    top = _begin(
        module, None, state.path, state.options, state.scan.skip_keys | state.options.skip_keys, None, state.scan.block
    )
    found, pending = {id(module): top}, [(top, iter(module_api.children(module)))]
    while pending:
        parent, children = pending[-1]
        for name, child in children:
            if id(child) not in found:
                own, path = state_of(child), join(parent.path, name)
                options = own.options if own and own.root else parent.options  # attached in its own right
                skip_keys = parent.scan.skip_keys if options is parent.options else options.skip_keys
                found[id(child)] = _begin(
                    child, parent.module, path, options, skip_keys, parent.fetched_to, parent.scan.block
                )
                pending.append((found[id(child)], iter(module_api.children(child))))
                break
        else:
            pending.pop()
            _finish(parent, [found[id(child)].scan for _, child in module_api.children(parent.module)])
    return list(found.values())


def take_snapshot(tree: list[Scanned]) -> None:
    modules = [each.module for each in tree]
    tree[0].scan.snapshot = list(map(weakref.ref, modules)), module_api.layout(modules)


def _begin(
    module: nn.Module,
    parent: nn.Module | None,
    path: str,
    options: Options,
    skip_keys: frozenset[str],
    fetched_to: torch.device | None,
    block: Block | None,
) -> Scanned:
    if (block := block or _block_at(module)) and not block.parked:
        fetched_to = block.device
        if options.repair == "never":  # only operator repair sees a write through `.data`
            options = dataclasses.replace(options, repair="auto")
    scan = ModuleScan(skip_keys, fetched_to, block, holds_user_code=not is_library_class(type(module)))
    scan.holds_reader_of_lengths = scan.holds_user_code and _takes_several_arguments(type(module))
    if block and not block.parked:
        scan.block_orders, scan.hides_weight = frozenset([block.order]), hides_weight(module)
    if declared := declared_skip_keys(module):
        scan.skip_keys |= declared
    if offloaded := execution_device(module):
        scan.fetched_to = offloaded[0]
        fetched_to = scan.fetched_to if offloaded[1] else fetched_to
    return Scanned(module, parent, path, options, scan, fetched_to)


def _block_at(module: nn.Module) -> Block | None:
    """A streamed layer that peft has wrapped takes its adapter with it."""
    inner = dict(module_api.children(module)).get("base_layer") if adapters_of(module) else None
    for each in (module, inner):
        if (state := state_of(each)) and (block := state.scan.block) and block.module() is each:
            block.module = weakref.ref(module)
            return block
    return None


def _finish(scanned: Scanned, children: list[ModuleScan]) -> None:
    module, scan = scanned.module, scanned.scan
    own = compute_devices(module, scan.fetched_to)
    scan.devices = frozenset(own).union(*(child.devices for child in children))
    scan.block_orders = scan.block_orders.union(*(child.block_orders for child in children))
    if (block := scan.block) and block.module() is not module:
        # A part without streamed weights needs no upload, and may be shared with other blocks.
        scan.block = block if block.is_needed_by(module) or any(child.block for child in children) else None
    scan.holds_user_code |= any(child.holds_user_code for child in children)
    scan.holds_reader_of_lengths |= any(child.holds_reader_of_lengths for child in children)
    is_fused = len(scan.devices) <= 1 and getattr(type(module), "forward", None) in _FUSED_FORWARDS
    scan.is_encoder_layer = isinstance(module, nn.TransformerEncoderLayer)
    scan.unwatchable = is_fused or module_api.is_compiled(module)
    is_torchs = type(module).__module__.startswith("torch.nn.") and not module_api.other_forward_hooks(module)
    scan.is_simple = is_torchs and not scan.unwatchable and all(child.is_simple for child in children)
    own_values, below = _count_own_values(module), sum(child.weight_values for child in children)
    scan.weight_values = own_values + below
    is_repaired = scanned.options.repair != "never" and not scan.unwatchable
    scan.home = _one_object(choose_home(own, scan.devices, is_repaired and may_travel(own_values, below)))
    is_free = is_repaired and scanned.options.device_map is None and scan.fetched_to is None
    scan.fetches = is_free and (any(child.fetches for child in children) or may_fetch_its_weights(module))
    if scan.fetches and scan.home == CPU:
        scan.home = None
    if scan.home is None or scan.fetched_to or scanned.options.hooks != "all":
        return
    for index, store in enumerate(module_api.stores(module)):
        for key, weight in store.items():
            if weight is not None and not weight.is_meta:
                scan.sample_weight = weakref.ref(module), index, key
                scan.own_store, scan.own_key = store if isinstance(store, dict) else None, key  # TorchScript's is none
                return
    scan.sample_weight = next((child.sample_weight for child in children if child.sample_weight), None)


@functools.cache
def _one_object(device: torch.device | None) -> torch.device | None:
    """The same object for equal devices, so that each module call can compare two homes with `is`."""
    return device


def _count_own_values(module: nn.Module) -> int:
    weights = (weight for weight in module_api.own_weights(module) if weight is not None)
    return sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight))


def _takes_several_arguments(kind: type) -> bool:
    """A layer of one argument, such as a quantised linear layer, is never handed lengths beside its input."""
    code = getattr(getattr(kind, "forward", None), "__code__", None)
    takes_any = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return code is None or code.co_argcount + code.co_kwonlyargcount > 2 or bool(code.co_flags & takes_any)
