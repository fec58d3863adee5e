"""One streamed module: which of its weights wait on the host, and their twins on the device during its call.

Between calls the module holds its real Parameters, on the host, so savers and optimizers see an ordinary model. For a
call, twins on the device take their places in the module's dicts. Calls that overlap, whether nested or on other
threads, share one set of twins, and the last to end puts the real ones back.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autoplace import stored, transfer
from autoplace._torch import autograd_api, checkpoint_api, module_api, tensor_api
from autoplace.diagnostics import frames
from autoplace.interop.quantised import adapters_of, hides_weight, with_tensors
from autoplace.streaming import backward
from autoplace.streaming.order import BlockOrder, Visit, view_key
from autoplace.streaming.residents import Residents
from autoplace.streaming.twins import Twins, twin_of
from autoplace.structure.components import own_modules
from autoplace.transfer.fingerprints import Suspicion

_NOTHING: Any = contextlib.nullcontext()
_blocks = weakref.WeakSet["Block"]()
_with_residents = weakref.WeakSet["Block"]()


def streamed_to(tensor: Tensor) -> torch.device | None:
    """The device on which a host tensor computes, if it is a streamed weight or a view of one."""
    key = id(tensor_api.view_base(tensor))
    return next((block.device for block in list(_blocks) if key in block.streamed and not block.parked), None)


def note_write(tensor: Tensor, alias: Tensor | None = None) -> bool:
    """Note that a tensor was written with no rise in its version, or may be through `alias`, which is its `.data`.

    True if it belongs to a streamed weight.
    """
    return bool(_blocks) and any(block.note_bypass(tensor, alias) for block in list(_blocks))


@stored.builds("block")
class Block:
    """A module whose frozen weights stream. `number` is its place among the blocks of the model."""

    def __init__(self, module: nn.Module, order: BlockOrder, number: int, path: str, parked: bool = False) -> None:
        self.module: weakref.ref[Any] = weakref.ref(module)
        self.order, self.device, self.number, self.path = order, order.device, number, path
        self.parked = parked  # by `.to("cpu")`
        self.streamed: set[int] = set()  # the ids of the weights
        self.bound = 0  # the calls that are running
        self._threads: list[int] = []  # the thread of each
        self._slots: list[tuple[weakref.ref[Any], str]] = []
        self._twins: Twins | None = None
        self._layout: object = None
        self._warned = False
        self._residents = Residents(order.uploader, path or "The model")
        self._suspicion = Suspicion()  # that it writes its weights unseen
        self._kind_of_call: object = None  # of the one that made the twins
        order.enrol(number, self.sources, path)
        _blocks.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.as_call("block", self.module(), self.order, self.number, self.path, self.parked)

    def runs_on_this_thread(self) -> bool:
        return threading.get_ident() in self._threads

    def is_needed_by(self, part: nn.Module) -> bool:
        """Whether a part's own weights stream. While the block runs, they cannot be told from the others."""
        with self.order.lock:
            return bool(self.bound) or any(map(self._gets_a_twin, module_api.own_weights(part)))

    def _gets_a_twin(self, weight: Tensor | None) -> bool:
        """A resident does too, or a graph would hold the weight itself when that goes back to the host."""
        return weight is not None and (weight.is_cpu or weight in self._residents)

    def await_uploads(self) -> None:
        """The host runs ahead of the device, which may still be reading the weights for the last call."""
        self.order.uploader.finish()

    def bring_residents_in_line(self) -> None:
        """For a caller that may be about to move the weights."""
        with self.order.lock:
            if not self.bound:
                self._residents.bring_in_line()

    def settle(self) -> bool:
        """Find the weights that stream, and bring what else is on the host, such as a new adapter, to the device.

        False if nothing has changed.
        """
        with self.order.lock:
            self.bring_residents_in_line()
            top = self.module()
            modules = [] if top is None or self.bound or self.parked else own_modules(top)
            if not modules or self._layout == module_api.layout(modules):
                return False
            adapters = {key for module in modules for key in adapters_of(module)}
            slots, streamed = [], set()
            for module in modules:
                for key, weight in module_api.stores(module)[0].items():
                    is_frozen = weight is not None and not weight.requires_grad and id(weight) not in adapters
                    if (is_frozen or id(weight) in self.streamed) and self._gets_a_twin(weight):
                        slots.append((weakref.ref(module), key))
                        streamed.add(id(weight))
            self._slots, self.streamed = slots, streamed
            with transfer.outside_the_model():
                for module in modules:
                    if any(
                        x is not None and x.is_cpu and id(x) not in streamed for x in module_api.own_weights(module)
                    ):
                        module_api.apply_to_own(module, self._unless_streamed(module))
            self._layout = module_api.layout(modules)
            return True

    def _unless_streamed(self, module: nn.Module) -> Any:
        """A function for `Module._apply` that sends host tensors to the device, except the streamed ones."""
        gradients = {id(x.grad) for x in module_api.stores(module)[0].values() if id(x) in self.streamed}
        staying = self.streamed | gradients
        return lambda x: x if id(x) in staying or not x.is_cpu else transfer.send(x, self.device)

    def sources(self) -> list[Tensor]:
        """The plain host tensors that make up the streamed weights, each once."""
        return list({view_key(tensor): tensor for tensor in reversed(self.tensors())}.values())

    def tensors(self) -> list[Tensor]:
        """As `sources`, but with every tensor that shows the same memory as another."""
        with self.order.lock:
            slots = self._on_host() if self._twins is None else self._twins.swaps
            return [part for slot in slots for part in _parts_of(slot[2]) if part.is_cpu]

    def _on_host(self) -> Iterator[tuple[dict[str, Any], str, Any]]:
        """Each streamed weight, and each quantiser's state, after the dict and the key that hold it."""
        for reference, key in self._slots:
            if (module := reference()) is None:
                continue
            store = module_api.stores(module)[0]
            if self._gets_a_twin(store.get(key)):
                yield store, key, store[key]
                if key == "weight" and "state" in vars(module) and hides_weight(module):
                    yield vars(module), "state", module.state

    @contextlib.contextmanager
    def on_device(self, is_whole: bool = False) -> Iterator[None]:
        """Put the twins in the weights' places. `is_whole` says that the block itself is called, and not a part.

        A recomputation ends by an exception, so the host weights return however the block is left. Ctrl-C can come as
        any function begins, so no function is called until they have.
        """
        thread, entered, hooks = threading.get_ident(), False, _NOTHING
        twins: Twins | None
        try:
            with self.order.lock:
                if _with_residents:
                    self._tend_residents()
                is_first = thread not in self._threads
                entered, self.bound = True, self.bound + 1
                self._threads.append(thread)
                if self._twins is None:
                    self._twins = self._new_twins(is_whole)
                    for store, key, _, twin in self._twins.swaps:
                        store[key] = twin
                if _needs_hooks(is_whole and is_first):
                    hooks = backward.Saver(self._twins.visit, self._refetcher(), self._twins).hooks()
            with hooks:
                yield
        finally:
            with self.order.lock:
                if entered:
                    self.bound -= 1
                    self._threads.remove(thread)
                if not self.bound and self._twins is not None:
                    twins, self._twins = self._twins, None
                    for store, key, host, twin in twins.swaps:
                        if store.get(key) is twin:
                            store[key] = host
                    twins.is_running = False
                    is_hidden = twins.keep_writes(self.will_be_written)
                    self._suspicion.note(self._kind_of_call, is_hidden, has_failed=sys.exception() is not None)
                    weights = twins.plain_weights()
                    twins = twin = hooks = None  # so that whatever still shows a copy's memory is the program's
                    self._residents.after_call(self.module(), weights)
                    if self._residents:
                        _with_residents.add(self)

    def _new_twins(self, is_whole: bool) -> Twins:
        self._kind_of_call = is_whole, getattr(self.module(), "training", None)
        checks_bytes = self._suspicion.applies_to(self._kind_of_call)
        return Twins(self.order.use(self.number), self._on_host(), self._make_twin, checks_bytes)

    def _tend_residents(self) -> None:
        """This block is about to run. Any block's weights that are no longer held go back, to make room for it."""
        for block in [each for each in list(_with_residents) if each.order is self.order and not each.bound]:
            block._residents.send_back_unwanted(is_about_to_run=block is self)
            if not block._residents:
                _with_residents.discard(block)

    def _make_twin(self, host: Any, visit: Visit) -> Any:
        """The stand-in for one host weight during a call.

        A weight that was unfrozen gets a copy of its own, which autograd follows and the graph holds.
        """
        if not (isinstance(host, Tensor) and host.requires_grad and torch.is_grad_enabled()):
            return twin_of(host, visit)
        if not self._warned:
            self._warned = True
            frames.warn(
                f"{self.path or 'The model'} streams weights that require gradients. They train, but slowly, and save "
                "no memory. Freeze them, or attach again without streaming them."
            )
        return transfer.send(host, self.device)

    def will_be_written(self) -> None:
        """Get ready for a write to the host's weights that no version counter shows. Uploads may be reading them."""
        self.await_uploads()
        self.order.distrust(self.number)

    def note_bypass(self, tensor: Tensor, alias: Tensor | None) -> bool:
        """Note a write that no version counter shows. False if the tensor is not one of this block's weights."""
        if id(tensor_api.view_base(tensor)) in self.streamed and tensor.is_cpu and not self.parked:
            self.will_be_written()
            return True
        twins = self._twins
        return twins is not None and twins.note_bypass(tensor, alias)

    def _refetcher(self) -> backward.Refetch:
        """The function by which backward gets weights again. It holds the module, which a graph may outlive."""
        return functools.partial(self._refetch, self.module())

    def _refetch(self, module: nn.Module | None, sources: list[Tensor]) -> Visit:
        visit = self.order.use(self.number, sources)
        if autograd_api.backward_pass() == -1 and not self.bound:  # someone is inspecting the graph
            self.order.end_call(None)
        return visit

    def lend_to_graph(self, layer: nn.Module, result: object) -> None:
        """After the call of a layer that `hides_weight`, keep its backward from holding that weight on the device."""
        if not isinstance(result, Tensor) or result.grad_fn is None or self._twins is None:
            return
        visit, stores = self._twins.visit, (id(vars(layer)), id(module_api.stores(layer)[0]))
        own = [part for swap in self._twins.swaps if id(swap.store) in stores for part in _parts_of(swap.host)]
        positions = {visit.positions[key] for key in map(view_key, own) if key in visit.positions}
        backward.lend(visit, sorted(positions), result, self._refetcher())


def _needs_hooks(begins_block: bool) -> bool:
    """Whether saved-tensor hooks must keep the weights out of the graph that is being built.

    Hooks that are there already may be another library's checkpoint, which counts what is saved. So ours go on top of
    them only where a recomputation will do the same: at the start of the block.
    """
    if not torch.is_grad_enabled() or not checkpoint_api.may_add_hooks():
        return False
    if checkpoint_api.saved_tensor_hooks(True) is not None:
        return begins_block
    return autograd_api.backward_pass() == -1  # in a recomputation, the graph is about to use the weights


def _parts_of(value: Any) -> list[Tensor]:
    """The plain tensors that a weight, or a quantiser's state, is made of."""
    if type(value) is nn.Parameter and not vars(value):
        return [value]
    parts = []

    def collect(part: Tensor) -> Tensor:
        parts.append(part)
        return part.detach()

    with_tensors(value, collect)
    return parts
