"""Puts autoplace on modules, and keeps it there as they change.

Each module gets forward hooks and a wrapper around its call. A hook alone cannot clean up after Ctrl-C, and
takes torch off its fast path; a wrapper alone is not seen by `torch.compile`.
"""

import functools
import sys
import threading
from collections.abc import Callable
from sys import getrefcount
from typing import Any

from torch import Tensor, fx, nn
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting
from torch.jit import ScriptModule

from autoplace import stored, streaming
from autoplace._torch import autograd_api, dispatch_api, module_api
from autoplace._torch.autograd_api import outside_custom_function
from autoplace._torch.checkpoint_api import region_mark, saved_tensor_hooks
from autoplace._torch.module_api import has_other_hooks
from autoplace.errors import PlacementError
from autoplace.runtime import overflow
from autoplace.runtime.arguments.inputs import Inputs
from autoplace.runtime.arguments.moving import all_at, write_back
from autoplace.runtime.call_state import Call, thread
from autoplace.runtime.calls import compiled, module_call
from autoplace.runtime.calls.module_call import Args, Kwargs
from autoplace.runtime.checkpointing import in_graph
from autoplace.runtime.modules import scanner
from autoplace.runtime.modules.state import ATTRIBUTE, ModuleState, restore_state, state_of
from autoplace.runtime.options import Options
from autoplace.runtime.overrides import streamed
from autoplace.runtime.overrides.method import Method, restore_method
from autoplace.runtime.repair.mode import MODE
from autoplace.structure.components import suspension

_NOTHING: dict[str, Any] = {}
_REPLICATE = module_api.REPLICATE
_ONE_HOLDER = getrefcount((_holder := {0: object()}).get(0))
_refreshing = threading.RLock()


@stored.function("pre-hook")
def move_inputs(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """Move a module's inputs to its home. This is the forward pre-hook.

    In a compiled graph it does all the moving. In eager mode the wrapper has already run, so only what earlier hooks
    put in is left to move.
    """
    if is_compiling():
        return compiled.move_inputs(module, args, kwargs)
    call, state = thread.call, state_of(module)
    if state is None or state.scan.home is None or suspension.active:
        return None
    if call is None or call.scope.state is not state:  # the wrapper was compiled, and a graph break left this out
        return compiled.move_inputs(module, args, kwargs)
    if call.scope.watched or (all_at(state.scan.home, args) and all_at(state.scan.home, kwargs.values())):
        return None
    names = state.parameter_names("forward")[0]
    return Inputs(call, state, state.scan.home, defer_metadata=False).move_all(names, args, kwargs)


_HOOKS = stored.partial(move_inputs), stored.partial(write_back)


@stored.function("call")
def call_module(state: ModuleState, /, *args: Any, **kwargs: Any) -> Any:
    """Call a hooked module. This is the wrapper, which stands in for torch's own call.

    Most calls are of a trusted module on the caller's device, and go straight to `forward`. The long condition checks
    that nothing has changed since the module earned that trust: its device, its `forward`, its mode, the checkpointed
    region around it, and whatever its own code relies on. Every other call goes to `enter`.
    """
    module = state.module()
    if is_dynamo_compiling():
        return module_api.call_with_hooks(module, *args, **kwargs)  # type: ignore[arg-type]
    attributes: Any = _NOTHING if module is None else module.__dict__
    # A module that was given this one's `__dict__` shares this wrapper, and would run the original. An extra reference
    # to our replicate function reveals such a copy.
    if getrefcount(attributes.get(_REPLICATE)) != _ONE_HOLDER or module is None:
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not module and state_of(caller) is state:
            return call_module(own_state(caller), *args, **kwargs)  # type: ignore[arg-type]
        if module is None:
            raise PlacementError("This is a copy of an attached module that is gone. Call autoplace.attach on it.")
    call, trust = thread.call, state.trust
    # `torch.jit.trace` records a scope for each module, in the code that runs the hooks.
    other_hooks = has_other_hooks(attributes) or (module_api.jit_trace() if call is None else call.is_traced)
    # Written out in full: on a small model, each further function call here adds a percent to a step.
    if call is not None and trust.is_settled and not other_hooks and (home := (scope := call.scope).home) is not None:
        store = trust.own_store
        if (
            (
                trust.home is home or trust.home is None
                if store is None
                else getattr(store.get(trust.own_key), "device", None) == home
            )
            and attributes.get("forward") is trust.forward
            and attributes.get("training") is trust.training
            and (saved_tensor_hooks(True) if outside_custom_function() else region_mark()) == call.regions.mark
            and (trust.conditions is None or trust.conditions(module, args, kwargs))
        ):
            if scope.watched:
                if scope.is_plain and not (scope.on_host or call.copies.unversioned or state.root):
                    return _call_at_home(call, state, module, args, kwargs)
            elif not trust.trusted:
                pass
            elif not kwargs and len(args) == 1 and type(args[0]) is Tensor:
                if args[0].device == home:
                    return module.forward(args[0])
            elif all_at(home, (*args, *kwargs.values()) if kwargs else args):
                return module.forward(*args, **kwargs)
    if is_exporting():
        return module_api.call_with_hooks(module, *args, **kwargs)
    function = functools.partial(module_api.call_with_hooks, module) if other_hooks else module.forward
    return enter(state, module, "forward", function, args, kwargs)


def _call_at_home(call: Call, state: ModuleState, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """Call a child from watched code on the same device, with repair off for the call if the child is trusted.

    This is a short form of `module_call.run`, for the common case in which nothing has to move.
    """
    outer, trust, lifted = call.scope, state.trust, dispatch_api.lift_mode(MODE)
    try:
        home: Any = outer.home
        if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
            is_ready = args[0].device == home
        else:
            is_ready = all_at(home, (*args, *kwargs.values()))
        if (
            not is_ready
            or len(state.scan.devices) > 1
            or not (trust.trusted or (lifted and not outer.wants_results_home))
        ):
            return enter(state, module, "forward", module.forward, args, kwargs)
        call.scope = outer.for_child(state, not trust.trusted, trust.is_library)
        if not trust.trusted:
            dispatch_api.push_mode(MODE)
        return module.forward(*args, **kwargs)
    finally:
        is_on, call.scope = call.scope is not outer and call.scope.watched, outer
        if lifted and not is_on:
            dispatch_api.push_mode(MODE)
        elif is_on and not lifted:
            dispatch_api.lift_mode(MODE)


@stored.function("compiled call")
def call_compiled(state: ModuleState, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a module that has had `module.compile()`, and keep its placement outside of the graph."""
    if is_compiling():
        return function(*args, **kwargs)
    return enter(state, state.module(), "forward", function, args, kwargs)  # type: ignore[arg-type]


def enter(
    state: ModuleState, module: nn.Module, method: str, function: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """Run a call the long way: wait for this thread's turn, catch up with changes to the model, then run it.

    Repair is off meanwhile, so that it does not take autoplace's own copies for the model's operators.
    """
    if suspension.active:
        return function(*args, **kwargs)
    call = thread.call
    outermost = call is None or call.scope.state is None
    takes_turns = outermost and state.scan.block_orders and autograd_api.backward_pass() == -1
    queued_for = state.scan.block_orders if takes_turns else ()
    lifted = dispatch_api.lift_mode(MODE)
    try:
        if queued_for:
            streaming.await_turn(queued_for)
        follows_changes = state.options.hooks == "all"
        enters_model = call is None or outermost or (state.root and call.scope.state is not state)
        look = state.scan.has_changed if enters_model else state.scan.has_left_home
        if not state.scanned or (follows_changes and look()):
            refresh(state)
        if call is None or outermost:
            return module_call.run_outermost(state, module, method, function, args, kwargs)
        was_watched = call.scope.watched
        result = module_call.run(call, state, module, method, function, args, kwargs)
        lifted |= call.scope.watched and not was_watched
        return result
    finally:
        if lifted:
            dispatch_api.push_mode(MODE)
        if queued_for:
            streaming.end_turn(queued_for)


def refresh(state: ModuleState) -> None:
    """Scan a module and its descendants, and hook those that are new."""
    state.options.require_support()  # an unpickled model has not been through `attach` in this process
    if state.root:
        overflow.GUARD.add_user(state.options)
        in_graph.install()
        _follow_shallow_copies()
    with _refreshing:
        tree = scanner.scan_tree(state)
        fused: set[int] = set()
        boundaries = _boundaries(tree) if any(each.options.hooks != "all" for each in tree) else set()
        for each in tree:
            module, one_device = each.module, len(each.scan.devices) <= 1
            # This layer leaves its fused kernel if it finds a hook anywhere inside itself.
            if id(each.parent) in fused or (one_device and isinstance(module, nn.TransformerEncoderLayer)):
                fused.add(id(module))
            if block := each.scan.block:
                if block.module() is module:
                    block.settle()
                streamed.install(module, block)
            if each.options.hooks == "all" or block or state_of(module) or id(module) in boundaries:
                _update(each, takes_hooks=id(module) not in fused and not isinstance(module, ScriptModule))
        if state.options.hooks == "all":
            scanner.take_snapshot(tree)


def _boundaries(tree: list[scanner.Scanned]) -> set[int]:
    """The ids of the modules that `hooks="boundaries"` hooks.

    They are the children of a module that spans devices. So are those of one that holds the user's code, which could
    otherwise only be watched as a whole, at a higher cost. A simple child costs less to watch than to hook.
    """
    chosen, spanning, holding_user_code = set[int](), {id(None)}, set[int]()
    for module, parent, _, _, scan, _ in tree:
        is_at_cut = id(parent) in spanning and bool(scan.devices)
        if is_at_cut or scan.holds_user_code or (id(parent) in holding_user_code and not scan.is_simple):
            chosen.add(id(module))
        is_container = getattr(type(module), "forward", None) is nn.Module.forward  # its members are called instead
        if len(scan.devices) > 1 or (is_container and id(parent) in spanning):
            spanning.add(id(module))
        if scan.holds_user_code or (is_container and id(parent) in holding_user_code):
            holding_user_code.add(id(module))
    return chosen


def _update(scanned: scanner.Scanned, takes_hooks: bool) -> None:
    """Bring one module's state and hooks in line with its latest scan."""
    module, attributes = scanned.module, vars(scanned.module)
    state = state_of(module)
    if state is None or state.module() is not module:
        state = install(ModuleState(module, scanned.options, scanned.path))
    module_api.set_hooks(module, _HOOKS if takes_hooks else None)
    compiled_call = attributes.get(module_api.COMPILED_CALL)
    if compiled_call is not None and not _wraps_compiled_call(compiled_call):
        attributes[module_api.COMPILED_CALL] = stored.partial(call_compiled, state, compiled_call)
    state.adopt(scanned.scan, scanned.options, scanned.path)


def _wraps_compiled_call(function: object) -> bool:
    return isinstance(function, functools.partial) and function.func is call_compiled


def install(state: ModuleState) -> ModuleState:
    """Give a module its state and its wrapper. Both go on the instance, so its class stays as it is."""
    attributes = vars(state.module())
    attributes[ATTRIBUTE] = state
    attributes[module_api.CALL] = stored.partial(call_module, state)
    attributes[module_api.REPLICATE] = stored.partial(replicate, state)
    if isinstance(state.module(), fx.GraphModule):
        attributes["__reduce_ex__"] = stored.partial(_reduce_graph_module, state)
    return state


def uninstall(module: nn.Module) -> None:
    """Take off all that `install` and `_update` put on a module."""
    attributes = vars(module)
    for name in (ATTRIBUTE, module_api.CALL, module_api.REPLICATE, "__reduce_ex__"):
        attributes.pop(name, None)
    if _wraps_compiled_call(attributes.get(module_api.COMPILED_CALL)):
        attributes[module_api.COMPILED_CALL] = attributes[module_api.COMPILED_CALL].args[1]
    module_api.set_hooks(module, None)


def own_state(module: nn.Module) -> ModuleState | None:
    """The module's state, made anew if the module is a shallow copy.

    Such a copy begins with the original's state and methods, which would run the original.
    """
    state = state_of(module)
    if state is None or state.module() is module:
        return state
    Method.rebind_all(module)
    return install(ModuleState(module, state.options, state.path, state.root))


@functools.cache
def _follow_shallow_copies() -> None:
    """`copy.copy` fills a module in through `__setstate__`. A copy's entry methods could not tell that they are its."""
    original = nn.Module.__setstate__

    @functools.wraps(original)
    def set_state(module: nn.Module, attributes: dict[str, Any]) -> None:
        original(module, attributes)
        own_state(module)

    nn.Module.__setstate__ = set_state  # type: ignore[method-assign]


@stored.function("replicate")
def replicate(state: ModuleState) -> nn.Module:
    """Make one of DataParallel's replicas. It is a shallow copy, so it needs a state of its own."""
    module = state.module()
    replica: nn.Module = getattr(type(module), module_api.REPLICATE)(module)
    own_state(replica)
    return replica


@stored.function("reduce graph")
def _reduce_graph_module(state: ModuleState, protocol: int) -> tuple[Any, ...]:
    """Say how to pickle an `fx.GraphModule`, with autoplace's attributes set apart.

    torch rebuilds such a module from its attributes, so none of them may refer to the module itself.
    """
    module: Any = state.module()
    rebuild, (attributes, *rest) = module.__reduce__()
    methods = {name: type(value).__name__ for name, value in attributes.items() if isinstance(value, Method)}
    ours = {ATTRIBUTE, module_api.CALL, module_api.REPLICATE, "__reduce_ex__", *methods}
    plain = {name: value for name, value in attributes.items() if name not in ours}
    is_root = state.root is not None
    return stored.as_call("graph module", rebuild, (plain, *rest), methods, state.options, state.path, is_root)


@stored.builds("graph module")
def restore_graph_module(
    rebuild: Any, parts: Args, methods: dict[str, str], options: Options, path: str, is_root: bool
) -> nn.Module:
    """Rebuild a pickled `fx.GraphModule`, and attach it as it was."""
    module: nn.Module = rebuild(*parts)
    install(restore_state(module, options, path, is_root, frozenset(), None))
    for name, kind in methods.items():
        vars(module)[name] = restore_method(kind, module, name, vars(module).get(name))
    return module
