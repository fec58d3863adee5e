"""Watches a run and notes which unit made and read each block of memory."""

import collections
import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoplace._torch import fake_api
from autoplace.containers import tensors_in
from autoplace.devices import CPU
from autoplace.planning.profile.cpu_speed import Work, work_of
from autoplace.planning.profile.fake_ops import ShapesOnly, operands
from autoplace.planning.profile.timeline import Allocation, Timeline

_ASK_DEVICE = torch.ops.prim.device.default  # only fake tensors are asked this way


class Recorder(fake_api.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, unit_count: int) -> None:
        super().__init__()
        self.shapes = ShapesOnly()
        self.order: dict[int, None] = {}  # units, as they first ran
        self.work: list[Work] = [collections.Counter() for _ in range(unit_count)]
        self.forward_flops = [0] * unit_count
        self.recomputed = collections.defaultdict[int, set[int]](set)  # the units in each checkpointed region
        self.live_bytes = [0] * unit_count
        self._outside_gradients: dict[Tensor, Tensor | None] = {}  # of leaves that no module holds
        self.stack: list[int] = []
        self._allocations: list[Allocation] = []
        self._inputs: list[Allocation] = []
        self._live: dict[int, tuple[Allocation, weakref.ref[torch.UntypedStorage]]] = {}
        self._weights: set[int] = set()
        self._unit_of_node: dict[int, int] = {}
        self._clock = self._total = 0
        self._working = 0
        self._moments: dict[int, int] = {}
        self._highs = [(-1, 0), (-1, 0)]  # of all bytes and of the working unit's, each with its time
        self._paused = False

    def timeline(self) -> Timeline:
        self._end_turn()
        return Timeline(self._allocations, sorted(self._moments.items()))

    def hold(self, tensor: Tensor, unit: int, weight_bytes: int | None = None) -> Tensor:
        """Count `tensor` from now on. A weight is counted at its stored size."""
        if tensor.layout != torch.strided:
            return tensor
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._live:
            allocation = Allocation(storage.nbytes() if weight_bytes is None else weight_bytes, unit, self._clock)
            self._allocations.append(allocation)
            self._live[key] = allocation, weakref.ref(storage, lambda _: self._release(key))
            self._count(unit, allocation.nbytes)
            if weight_bytes is not None:
                self._weights.add(key)
        return tensor

    def hold_inputs(self, tensors: list[Tensor], unit: int) -> None:
        """Count a call's inputs on `unit`, until `move_inputs` says where the caller is."""
        self._clock += 1
        first = len(self._allocations)
        for tensor in tensors:
            self.hold(tensor, unit)
        self._inputs = self._allocations[first:]

    def move_inputs(self, unit: int) -> None:
        for allocation in self._inputs:
            self.live_bytes[allocation.owner] -= allocation.nbytes
            self.live_bytes[unit] += allocation.nbytes
            allocation.owner = unit

    def restore_outside_gradients(self) -> None:
        for tensor, gradient in self._outside_gradients.items():
            tensor.grad = gradient

    def receive(self, unit: int, values: object) -> None:
        """`values` are sent to the unit's device, whether or not it reads them."""
        self._clock += 1
        self._use(unit, [_key(tensor) for tensor in tensors_in(values)])
        self._note_moment(unit)

    @contextlib.contextmanager
    def handing_over(self, unit: int) -> Iterator[None]:
        """Copies made here belong to `unit` and replace their sources, so no peak counts both."""
        self._paused = True
        self.stack.append(unit)
        try:
            yield
        finally:
            self.stack.pop()
            self._paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op is _ASK_DEVICE:
            return CPU
        with fake_api.without_function_modes():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = operands([*args, *kwargs.values()])
        keys = [_key(tensor) for tensor in inputs]
        outside = [tensor for tensor, key in zip(inputs, keys, strict=True) if key not in self._live]
        for tensor in outside:
            if tensor.requires_grad and tensor.is_leaf:
                self._outside_gradients.setdefault(tensor, tensor.grad)
        result = self.shapes.run(op, args, kwargs, inputs, may_write=not outside)

        self._clock += 1
        writes = fake_api.writes_first_argument(op)
        unit = self._unit_for(keys, writes)
        self._unit_of_node.setdefault(fake_api.newest_node_number(), unit)
        self._use(unit, keys)
        if not writes and (not op.is_view or op is torch.ops.aten.lift_fresh.default):
            for tensor in operands([result]):
                self.hold(tensor, unit)
        self.work[unit].update(work := work_of(op, args, kwargs, result))
        if (node := fake_api.running_node_number()) is None:
            self.forward_flops[unit] += sum(work.values())
        elif self.stack:
            self.recomputed[node].add(unit)
        self._note_moment(unit)
        return result

    def _unit_for(self, keys: list[int], writes: bool) -> int:
        """The unit on whose device an operator runs. Between units, this is the rule of operator repair."""
        if self.stack:
            return self.stack[-1]
        if (node := fake_api.running_node_number()) in self._unit_of_node:
            return self._unit_of_node[node]
        known = [key for key in keys if key in self._live]
        if not known:
            return self._working
        if not (writes and known[0] == keys[0]):
            known.sort(key=lambda key: (key not in self._weights, -self._live[key][0].nbytes))
        return self._live[known[0]][0].owner

    def _use(self, unit: int, keys: list[int]) -> None:
        for key in keys:
            if key in self._live and (allocation := self._live[key][0]).owner != unit:
                allocation.readers.add(unit)

    def _release(self, key: int) -> None:
        allocation, _ = self._live.pop(key)
        self._weights.discard(key)
        allocation.died = self._clock + 1
        self._count(allocation.owner, -allocation.nbytes)

    def _count(self, unit: int, change: int) -> None:
        self.live_bytes[unit] += change
        self._total += change

    def _note_moment(self, unit: int) -> None:
        """Of each turn that a unit takes, keep the fullest moments."""
        if self._paused:
            return
        self.order.setdefault(unit)
        if unit != self._working:
            self._end_turn()
            self._working = unit
        for index, level in enumerate((self._total, self.live_bytes[unit])):
            if level > self._highs[index][0]:
                self._highs[index] = (level, self._clock)

    def _end_turn(self) -> None:
        self._moments.update({time: self._working for level, time in self._highs if level >= 0})
        self._highs = [(-1, 0), (-1, 0)]


def _key(tensor: Tensor) -> int:
    # torch keeps a storage's Python object for as long as the storage lives.
    return id(tensor.untyped_storage() if tensor.layout == torch.strided else tensor)
