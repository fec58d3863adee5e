"""Puts autoplace on modules, and keeps it there as they change.

Each module gets a forward-pre-hook and a wrapper around its call. A hook alone cannot clean up after Ctrl-C, and
takes torch off its fast path; a wrapper alone is not seen by `torch.compile`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.jit import ScriptModule

from autoplace._torch import checkpoint_api, dispatch_api, module_api
from autoplace.components import suspension
from autoplace.errors import PlacementError
from autoplace.runtime.arguments.moving import Inputs, all_at
from autoplace.runtime.call_state import thread
from autoplace.runtime.calls import compiled, module_call
from autoplace.runtime.calls.module_call import Args, Kwargs
from autoplace.runtime.modules import scan, trust
from autoplace.runtime.modules.scan import Finding
from autoplace.runtime.modules.state import ATTRIBUTE, Site, site_of
from autoplace.runtime.repair.mode import MODE

_refreshing = threading.RLock()


def move_inputs(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The forward-pre-hook. In eager mode the wrapper has run, so this moves only what earlier hooks put in."""
    if is_compiling():
        return compiled.move_inputs(module, args, kwargs)
    call, site = thread.call, site_of(module)
    if site is None or site.home is None or suspension.active:
        return None
    if call is None or call.scope.site is not site:  # the wrapper was compiled, and a graph break left this out
        return compiled.move_inputs(module, args, kwargs)
    if call.scope.watched or (all_at(site.home, args) and all_at(site.home, kwargs.values())):
        return None
    return Inputs(call, site, site.home, defer_metadata=False).move_all("forward", args, kwargs)


def call_module(site: Site, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper. Most calls come from unwatched code on the same device, and go straight to `forward`."""
    module = site.module()
    if module is None:
        raise PlacementError("This is a shallow copy of an attached module that is gone. Call autoplace.attach on it.")
    if is_dynamo_compiling():
        return module_api.call_with_hooks(module, *args, **kwargs)
    call = thread.call
    other_hooks = module_api.has_other_hooks(module)
    if call is not None and site.trusted and not other_hooks and (home := call.scope.settled) is not None:
        # Written out in full: on a small model, each further function call here adds a percent to a step.
        attributes, store = module.__dict__, site.own_store
        if (
            (site.home == home or not site.devices)
            and (store is None or getattr(store.get(site.own_key), "device", None) == home)
            and attributes.get("forward") is site.forward
            and attributes.get("training") is site.training
            and checkpoint_api.region_mark() == call.mark
        ):
            if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
                if args[0].device == home:
                    return module.forward(args[0])
            elif all_at(home, (*args, *kwargs.values())):
                return module.forward(*args, **kwargs)
    if is_compiling():  # an export, which is slower to ask about
        return module_api.call_with_hooks(module, *args, **kwargs)
    function = functools.partial(module_api.call_with_hooks, module) if other_hooks else module.forward
    return enter(site, module, "forward", function, args, kwargs)


def call_compiled(site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper for a module after `module.compile()`, which keeps placement outside of the graph."""
    if is_compiling():
        return function(*args, **kwargs)
    return enter(site, site.module(), "forward", function, args, kwargs)  # type: ignore[arg-type]


def enter(site: Site, module: nn.Module, method: str, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if suspension.active:
        return function(*args, **kwargs)
    call = thread.call
    lifted = dispatch_api.lift_mode(MODE)
    try:
        outermost = call is None or call.scope.site is None
        follows_changes = site.options.hooks == "all"
        enters_model = call is None or outermost or (site.is_root and call.scope.site is not site)
        look = scan.has_changed if enters_model else scan.has_left_home
        if not site.surveyed or (follows_changes and look(site)):
            refresh(site)
        if call is None or outermost:
            return module_call.run_outermost(site, module, method, function, args, kwargs)
        return module_call.run(call, site, module, method, function, args, kwargs)
    finally:
        if lifted:
            dispatch_api.push_mode(MODE)


def refresh(site: Site) -> None:
    """Survey a module and its descendants, and hook those that are new."""
    site.options.require_support()  # an unpickled model has not been through `attach` in this process
    with _refreshing:
        findings = scan.survey(site)
        fused: set[int] = set()
        open_parents: set[int] = set()
        for finding in findings:
            module, one_device = finding.module, len(finding.devices) <= 1
            # This layer leaves its fused kernel if it finds a hook anywhere inside itself.
            if id(finding.parent) in fused or (one_device and isinstance(module, nn.TransformerEncoderLayer)):
                fused.add(id(finding))
            at_boundary = finding.parent is None or id(finding.parent) in open_parents
            if not one_device or (at_boundary and trust.class_forward(module) is nn.Module.forward):
                open_parents.add(id(finding))
            if finding.options.hooks == "all" or site_of(module) or (at_boundary and finding.devices):
                _update(finding, wants_pre_hook=id(finding) not in fused)
        if site.options.hooks == "all":
            scan.take_snapshot(site, findings)


def _update(finding: Finding, wants_pre_hook: bool) -> None:
    module, attributes = finding.module, vars(finding.module)
    site = site_of(module)
    if site is None or site.module() is not module:
        site = install(Site(module, finding.options, finding.path))
    is_script = isinstance(module, ScriptModule)
    module_api.set_pre_hook(module, move_inputs if wants_pre_hook and not is_script else None)  # TorchScript takes none
    compiled_call = attributes.get(module_api.COMPILED_CALL)
    if compiled_call is not None and not _wraps_compiled_call(compiled_call):
        attributes[module_api.COMPILED_CALL] = functools.partial(call_compiled, site, compiled_call)
    is_compiled = is_script or compiled_call is not None or module_api.is_compiled_wrapper(module)
    site.unwatchable = is_compiled or (len(finding.devices) <= 1 and trust.has_fused_path(module))
    site.options, site.path, site.skip_keys = finding.options, finding.path, finding.skip_keys
    site.home, site.devices, site.holds_user_code = finding.home, finding.devices, finding.holds_user_code
    site.holds_reader_of_lengths = finding.holds_reader_of_lengths
    site.witness = finding.witness if finding.options.hooks == "all" else None
    site.own_store, site.own_key = None, ""
    if site.witness is not None and site.witness[0]() is module and not is_script:
        site.own_store, site.own_key = module_api.stores(module)[site.witness[1]], site.witness[2]
    site.behaviour, site.trusted, site.needed_repair, site.surveyed = None, False, False, True


def _wraps_compiled_call(function: object) -> bool:
    return isinstance(function, functools.partial) and function.func is call_compiled


def install(site: Site) -> Site:
    attributes = vars(site.module())
    attributes[ATTRIBUTE] = site
    attributes[module_api.CALL] = functools.partial(call_module, site)
    attributes[module_api.REPLICATE] = functools.partial(replicate, site)
    return site


def uninstall(module: nn.Module) -> None:
    attributes = vars(module)
    for name in (ATTRIBUTE, module_api.CALL, module_api.REPLICATE):
        attributes.pop(name, None)
    if _wraps_compiled_call(attributes.get(module_api.COMPILED_CALL)):
        attributes[module_api.COMPILED_CALL] = attributes[module_api.COMPILED_CALL].args[1]
    module_api.set_pre_hook(module, None)


def replicate(site: Site) -> nn.Module:
    """DataParallel copies a module's attributes, and ours would make the replica run the original."""
    module = site.module()
    replica: nn.Module = getattr(type(module), module_api.REPLICATE)(module)
    attributes = vars(replica)
    for name in [name for name, value in attributes.items() if hasattr(type(value), "autoplace_wrapped")]:
        del attributes[name]
    install(Site(replica, site.options, site.path, site.is_root))
    return replica
