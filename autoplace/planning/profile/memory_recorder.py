"""Watches a run and notes at which place each block of memory is made and read."""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import fake_api
from autoplace.hardware.devices import CPU
from autoplace.planning.profile.fake_ops import ShapesOnly, operands
from autoplace.planning.profile.places import Places
from autoplace.planning.profile.regions import RegionLog
from autoplace.planning.profile.timeline import HOST, Allocation, Timeline
from autoplace.planning.profile.work import Effort, Flops, Work, effort_of, work_of
from autoplace.structure.containers import tensors_in
from autoplace.structure.placement_rule import claim_of

aten = torch.ops.aten
_ASK_DEVICE = torch.ops.prim.device.default  # only fake tensors are asked this way
_META = torch.device("meta")
_READING_VALUES: tuple[Any, ...] = (
    fake_api.READ_NUMBER,
    aten.nonzero.default,
    aten.equal.default,
    aten.masked_select.default,
)
_READING_VALUES += (fake_api.GROUPED_PRODUCT,)  # consumer cards read its offsets on the host
_INDEXING = (aten.index.Tensor, aten.index_put.default)


@dataclasses.dataclass(slots=True)
class _Storage:
    allocation: Allocation
    watcher: weakref.ref[Any]
    is_weight: bool = False
    is_foreign: bool = False  # it was there before the run, which must not write to it
    in_backward: bool = False
    copies: dict[int, tuple[weakref.ref[Tensor], Allocation]] = dataclasses.field(default_factory=dict)
    copied_to: set[int] = dataclasses.field(default_factory=set)
    source: object = None  # on one device, a tensor that was sent is its source, and so keeps that alive


class Recorder(fake_api.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, unit_count: int, shapes: ShapesOnly) -> None:
        super().__init__()
        self.shapes, self.places = shapes, Places(unit_count)
        self.order: dict[int, None] = {}  # units, as they first ran
        self.learnt: set[int] = set()  # units that got a gradient
        self.work = collections.defaultdict[int, Work](collections.Counter)
        self.forward_flops = collections.Counter[int]()
        self.efforts = collections.defaultdict[int, Effort](Effort)
        self.regions = RegionLog(lambda: (self._clock, self._total))
        self.recomputed = collections.defaultdict[int, set[int]](set)  # the units in each checkpointed region
        self.live_bytes = collections.Counter[int]()
        self.stack: list[int] = []  # of the units that are running
        self._in_region: list[bool] = []  # for each of those calls
        self.parents: list[int] = []
        self.requested: int | None = None  # the place whose device the running function was given
        self._outside_gradients: dict[Tensor, Tensor | None] = {}  # of leaves that no module holds
        self._allocations: list[Allocation] = []
        self._live: dict[int, _Storage] = {}
        self._place_of_node: dict[int, int] = {}
        self._labels: dict[int, torch.device] = {}
        self._labelled: dict[int, int] = {}
        self._clock = self._total = self._working = 0
        self._latest = HOST
        self._moments: dict[int, int] = {}
        self._highs = [(-1, 0), (-1, 0)]  # of all bytes and of the working place's, each with its time
        self._paused = self._in_backward = False

    def timeline(self) -> Timeline:
        self._end_turn()
        return Timeline(self._allocations, sorted(self._moments.items()))

    def hold(self, tensor: Tensor, place: int, weight_bytes: int | None = None) -> Tensor:
        """Count `tensor` from now on. A weight is counted at its stored size."""
        if tensor.layout != torch.strided:
            return tensor
        if (key := _key(tensor)) not in self._live:
            nbytes = tensor.untyped_storage().nbytes() if weight_bytes is None else weight_bytes
            self._watch(tensor, Allocation(nbytes, place, self._clock)).is_weight = weight_bytes is not None
        fake_api.set_device_object(tensor, self.label_of(self._live[key].allocation.owner))
        return tensor

    def hold_inputs(self, tensors: list[Tensor], caller: int) -> None:
        self._clock += 1
        for tensor in tensors:
            self.hold(tensor, caller)

    def holds_fakes(self) -> bool:
        """Whether anything still refers to a tensor without data."""
        memories = [storage.watcher() for storage in list(self._live.values())]
        return any(isinstance(memory, torch.UntypedStorage) and memory.device.type == "meta" for memory in memories)

    def place_of(self, tensor: Tensor) -> int:
        storage = self._live.get(_key(tensor))
        return HOST if storage is None else storage.allocation.owner

    def label_of(self, place: int) -> torch.device:
        """What `.device` gives at this place: the CPU, as an object that `place_labelled` knows again."""
        if place not in self._labels:
            self._labels[place] = torch.device("cpu")
            self._labelled[id(self._labels[place])] = place
        return self._labels[place]

    def place_labelled(self, device: object) -> int | None:
        return self._labelled.get(id(device))

    def note_sent(self, source: Tensor, sent: Tensor) -> None:
        """`sent` is `source` itself wherever the two are on one device."""
        if (storage := self._live.get(_key(sent))) and sent.layout == torch.strided:
            storage.allocation.copy_of, storage.source = self.place_of(source), _memory_of(source)

    def restore_outside_gradients(self) -> None:
        for tensor, gradient in self._outside_gradients.items():
            tensor.grad = gradient

    def enter_unit(self, unit: int, inputs: object) -> None:
        if self.stack[-1:] != [unit]:
            self.order.setdefault(unit)
            self._latest = unit
            self.receive(unit, inputs)
        self.stack.append(unit)
        self._in_region.append(not self._in_backward and self.regions.enter(unit, tensors_in(inputs)))

    def leave_unit(self, result: object) -> None:
        self.stack.pop()
        if self._in_region.pop():
            self.regions.leave(tensors_in(result))

    def enter_parent(self, parent: int, inputs: object) -> None:
        self.parents.append(parent)
        for tensor in () if self.stack else tensors_in(inputs):
            self._copy(tensor, self.places.following(parent, self.place_of(tensor)))

    def receive_gradient(self, unit: int, weight: Tensor) -> None:
        self.learnt.add(unit)
        self.receive(unit, weight.grad)

    def receive(self, place: int, values: object) -> None:
        """`values` are sent to the place's device, whether or not it reads them."""
        self._clock += 1
        for tensor in tensors_in(values):
            self._copy(tensor, place)
        self._note_moment(place)

    def run_backward(self, loss: Tensor) -> None:
        self.regions.end_forward()
        self._in_backward = True
        with torch.no_grad():
            fake_api.run_backward(loss)
        self._in_backward = False

    @contextlib.contextmanager
    def handing_over(self, place: int) -> Iterator[None]:
        """Copies made here belong to `place` and replace their sources, so no peak counts both."""
        self._paused, self.requested = True, place
        try:
            yield
        finally:
            self._paused, self.requested = False, None

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op is _ASK_DEVICE:
            return CPU
        with fake_api.without_function_modes():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = operands([*args, *kwargs.values()])
        is_fresh = op is aten.lift_fresh.default
        storages = [] if is_fresh else [self._storage_of(tensor) for tensor in inputs]
        result = self.shapes.run(op, args, kwargs, inputs, may_write=not any(x.is_foreign for x in storages))

        self._clock += 1
        node, writes = fake_api.running_node_number(), fake_api.writes_first_argument(op)
        follows_first = writes or op.is_view or op in _INDEXING
        place = self._place_for([] if is_fresh else inputs, node, follows_first)
        self._place_of_node.setdefault(fake_api.newest_node_number(), place)
        is_backward = node is not None and not self.stack and not torch.is_grad_enabled()
        reads = not op.is_view and self.requested is None
        for tensor, storage in zip(inputs, storages, strict=False):
            if storage.is_weight and not self.stack:
                self.order.setdefault(storage.allocation.owner)
            # A unit reads views of the copy that it was given, and backward reads the copies that forward made.
            is_there = place in storage.copied_to and (self.stack or node is not None)
            if reads and not is_there and (storage.in_backward or not is_backward):
                self._copy(tensor, place)
        for tensor in () if writes else operands([result]):
            self.hold(tensor, place)
        self._note_work(op, work_of(op, args, kwargs, result), inputs, operands([result]), place, node)
        self._note_moment(place)
        return result

    def _note_work(
        self,
        op: Any,
        work: Flops,
        inputs: list[Tensor],
        results: list[Tensor],
        place: int,
        node: int | None,
    ) -> None:
        effort = effort_of(op, work, inputs, results)
        self.work[place].update(work)
        self.efforts[place].add(effort)
        if node is None:
            self.forward_flops[place] += sum(work.values())
            return
        self.regions.count(node, place, effort, stops_the_host=op in _READING_VALUES)
        if self.stack:
            self.recomputed[node].add(place)

    def _place_for(self, inputs: list[Tensor], node: int | None, follows_first: bool) -> int:
        if self.stack:
            return self.stack[-1]
        parent = self.parents[-1] if self.parents else None
        if self.requested is not None:
            return self.places.following(parent, self.requested)
        if node in self._place_of_node and not torch.is_grad_enabled():
            return self._place_of_node[node]
        if follows_first and inputs and (first := self.place_of(inputs[0])) != HOST:
            return self.places.following(parent, first)
        return self.places.meeting(parent, [(self.place_of(x), claim_of(x)) for x in inputs], self._latest)

    def _storage_of(self, tensor: Tensor) -> _Storage:
        if (storage := self._live.get(_key(tensor))) is None:
            storage = self._watch(tensor, Allocation(0, HOST, self._clock))
            storage.is_foreign = True
        if storage.is_foreign and tensor.requires_grad and tensor.is_leaf:
            self._outside_gradients.setdefault(tensor, tensor.grad)
        return storage

    def _watch(self, tensor: Tensor, allocation: Allocation) -> _Storage:
        key, memory = _key(tensor), _memory_of(tensor)
        storage = self._live[key] = _Storage(allocation, weakref.ref(memory, lambda _: self._release(key)))
        storage.in_backward = self._in_backward and not torch.is_grad_enabled()
        self._allocations.append(allocation)
        self._count(allocation.owner, allocation.nbytes)
        return storage

    def _copy(self, tensor: Tensor, place: int) -> None:
        """As in a real call, each tensor is copied once to a device, at its own size and not its storage's."""
        storage = self._storage_of(tensor)
        source = storage.allocation
        if place in (source.owner, HOST) or tensor.layout != torch.strided:
            return
        storage.copied_to.add(place)
        if (known := storage.copies.get(id(tensor))) and known[0]() is tensor:
            known[1].readers.add(place)
            return
        # A gradient is sent on as soon as it is made.
        nbytes, born = (tensor.nbytes, source.born) if storage.in_backward else (_copied_bytes(tensor), self._clock)
        copy = Allocation(nbytes, place, born, copy_of=source.owner)
        self._allocations.append(copy)
        may_be_saved = torch.is_grad_enabled() or fake_api.running_node_number() is not None
        watcher = weakref.ref(tensor, None if may_be_saved else lambda _: self._end(copy))
        storage.copies[id(copy) if known else id(tensor)] = watcher, copy

    def _release(self, key: int) -> None:
        storage = self._live.pop(key)
        for allocation in (storage.allocation, *(copy for _, copy in storage.copies.values())):
            self._end(allocation)
        self._count(storage.allocation.owner, -storage.allocation.nbytes)

    def _end(self, allocation: Allocation) -> None:
        allocation.died = min(allocation.died, self._clock + 1)

    def _count(self, place: int, change: int) -> None:
        self.live_bytes[place] += change
        self._total += change

    def _note_moment(self, place: int) -> None:
        """Of each turn that a place takes, keep the fullest moments."""
        if self._paused or place == HOST:
            return
        if place != self._working:
            self._end_turn()
            self._working = place
        for index, level in enumerate((self._total, self.live_bytes[place])):
            if level > self._highs[index][0]:
                self._highs[index] = (level, self._clock)

    def _end_turn(self) -> None:
        self._moments.update({time: self._working for level, time in self._highs if level >= 0})
        self._highs = [(-1, 0), (-1, 0)]


def _copied_bytes(tensor: Tensor) -> int:
    """The runtime's copy of a slice keeps gaps, and an expanded view stays one unless it needs a gradient."""
    with fake_api.without_dispatch_modes(), fake_api.without_function_modes():
        if tensor.is_contiguous():
            return tensor.nbytes
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)
        with torch.no_grad():
            return transfer.stand_in(twin.requires_grad_(tensor.requires_grad), _META, False).untyped_storage().nbytes()


def _key(tensor: Tensor) -> int:
    return id(_memory_of(tensor))


def _memory_of(tensor: Tensor) -> Any:
    """torch keeps a storage's Python object for as long as the storage lives."""
    try:
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor
    except NotImplementedError:  # a wrapper inside `vmap`
        return tensor
