"""Decides when each block's weights are uploaded to one device, and when they leave it.

A *pass* is one outermost call, or one backward. The order remembers which block followed which in the last pass, and
starts that block's upload while the one before it computes. A wrong guess costs only time: an upload is used only if
its host tensors are still the ones that are wanted, and unwritten.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from autoplace import stored, transfer
from autoplace._torch import autograd_api, tensor_api
from autoplace.diagnostics import trace
from autoplace.diagnostics.trace_table import Clues, Copy
from autoplace.hardware.devices import CPU
from autoplace.streaming.callers import Callers
from autoplace.structure.containers import tensors_in
from autoplace.transfer.uploads import Uploader

Sources = Callable[[], list[torch.Tensor]]
_BACKWARD = "(backward)"


def view_key(tensor: torch.Tensor) -> object:
    """What is equal for two tensors that show the same memory in the same way."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Position(NamedTuple):
    """One step in the order of a pass."""

    block: int | str  # a block's number, or the name of what began a pass
    backward: bool


class Visit:
    """One block's weights on the device."""

    def __init__(self, block: int, sources: list[torch.Tensor], device: torch.device) -> None:
        # These aliases keep their memory when a weight is given other data, and share its version counter.
        self.block, self.sources = block, [source.detach() for source in sources]
        self.copies = [torch.empty_like(source.data, device=device) for source in self.sources]
        self.stream: Any = None  # the compute stream that they were uploaded for, if the device has streams
        self._arrival: Any = None
        self._is_awaited = True
        self.positions = {view_key(source): index for index, source in enumerate(sources)}
        self._by_memory = {tensor_api.memory_of(copy): index for index, copy in enumerate(self.copies)}
        self.identity: object = None  # of the sources, once all their copies are under way
        self.lent: list[torch.UntypedStorage] = []  # held by a graph, but freed when the visit ends
        weakref.finalize(self, _free, self.lent).atexit = False

    def upload(self, uploader: Uploader) -> None:
        self.stream, self._uploader, self._is_awaited = uploader.compute_stream(), uploader, False
        self._arrival = uploader.start(self.copies, [source.data for source in self.sources], [self.stream])

    def await_arrival(self) -> None:
        """Compute waits, and the host goes on. Ctrl-C may have lost the event, and then it waits for all uploads."""
        if self._is_awaited or self.stream is None:
            return
        if self._arrival is None:
            self.stream.wait_stream(self._uploader.stream)
        else:
            self.stream.wait_event(self._arrival)
        self._is_awaited = True

    def copy_of(self, source: torch.Tensor) -> torch.Tensor:
        """The device's copy of one of the host tensors."""
        return self.copies[self.positions[view_key(source)]]

    def index_of(self, tensor: torch.Tensor) -> int | None:
        """The position of the copy that this tensor is a view of, if there is one."""
        return self._by_memory.get(tensor_api.memory_of(tensor)) if tensor_api.has_memory(tensor) else None


class _Token:
    """A callback whose end can be watched. It lives as long as the graph or the backward pass that holds it."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, *_: object) -> None:
        self._action()


@stored.builds("schedule")
class BlockOrder:
    """The order of one device's blocks, and their uploads.

    It holds at most two visits: the block in use, and the one that followed it last time. None outlasts its call and
    that call's backward, because a write through `.data` between calls cannot be seen.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.uploader = device, Uploader(device)
        self._blocks: dict[int, tuple[weakref.WeakMethod[Sources], str]] = {}
        self._after: dict[Position, Position | None] = {}
        self._latest: Position | None = None
        self._current: Visit | None = None
        self._ahead: Visit | None = None
        self._passes = 0
        self._in_backward = False
        self.callers = Callers()
        self.lock = threading.RLock()  # its blocks take it too, since it reads their weights

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.as_call("schedule", self.device)

    def __del__(self) -> None:
        self._drop_ahead()

    def enrol(self, number: int, sources: Sources, path: str) -> None:
        """Add a block. `sources` gives its host tensors, and is held weakly so that the model can be freed."""
        self._blocks[number] = weakref.WeakMethod(sources), path

    def begin_call(self, entry: str | None) -> None:
        """Start a pass. With the name of its entry method, the first block's upload starts at once."""
        with self.lock:
            self._end_pass()
            if entry is not None:
                self._advance(Position(entry, False))
                self._prefetch()

    def end_call(self, result: object) -> None:
        """End a pass. Its last block is the first of its backward, so that one stays while the graph lives."""
        with self.lock:
            nodes = [tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None]
            last = self._current if nodes else None
            self._advance(None)
            self._end_pass()
            self.uploader.finish()  # the script may write to the host's weights next
            if nodes:
                self._current, token = last, _Token(self._begin_backward)
                weakref.finalize(token, self._end_pass, self._passes).atexit = False
                for node in nodes:
                    node.register_prehook(token)

    def use(self, block: int, sources: list[torch.Tensor] | None = None) -> Visit:
        """The block's weights, which the compute stream may now read. Backward names those that its forward used."""
        with self.lock, transfer.outside_the_model():
            backward = autograd_api.backward_pass() != -1
            if backward:
                self._begin_backward(prefetch=False)
            self._advance(Position(block, backward))
            self.callers.progress += 1
            sources = self._sources(block) if sources is None else sources
            if not self._serves(self._current, block, sources):
                self._current = None
                if not self._serves(self._ahead, block, sources):
                    self._drop_ahead()
                    self._start(block, sources)
                assert self._ahead is not None
                self._ahead.await_arrival()
                self._current, self._ahead = self._ahead, None
            self._prefetch()
            assert self._current is not None
            return self._current

    def distrust(self, block: int) -> None:
        """Use none of the block's present uploads again, since the host's weights may come to differ from them."""
        with self.lock:
            for visit in (self._current, self._ahead):
                if visit is not None and visit.block == block:
                    visit.identity = None

    def _begin_backward(self, prefetch: bool = True) -> None:
        """Start a backward pass, unless one is running. It ends with the engine's run, even after an error."""
        with self.lock:
            if not self._in_backward:
                self._passes += 1
                token = _Token(self._end_backward)
                weakref.finalize(token, self._end_pass, self._passes).atexit = False
                autograd_api.at_end_of_backward(token)
                self._in_backward, self._latest = True, Position(_BACKWARD, True)
                if prefetch:
                    self._prefetch()

    def _end_backward(self) -> None:
        with self.lock:
            self._advance(None)
            self._end_pass()

    def _end_pass(self, only: int | None = None) -> None:
        """Free both visits. With `only`, do nothing if another pass has begun since that one."""
        with self.lock:
            if only in (None, self._passes):
                self._drop_ahead()
                if self._in_backward:
                    self.uploader.finish()
                self._current, self._latest, self._in_backward = None, None, False
                self._passes += 1

    def _advance(self, turn: Position | None) -> None:
        """Remember that `turn` followed the latest one. None stands for the end of the pass."""
        if self._latest is not None and turn != self._latest:
            self._after[self._latest] = turn
        self._latest = turn

    def _following(self, turn: Position) -> Position | None:
        """The turn that came after this one last time. Until a call has shown that, the model's lists say."""
        if turn in self._after:
            return self._after[turn]
        numbers = sorted(self._blocks, reverse=turn.backward)
        later = numbers[numbers.index(turn.block) + 1 :] if isinstance(turn.block, int) else numbers
        return Position(later[0], turn.backward) if later else None

    def _prefetch(self) -> None:
        """Start the upload of the block that is expected next, if none is under way and there is room."""
        turn = self._latest and self._following(self._latest)
        if turn and self._current and turn.block == self._current.block:
            turn = self._following(turn)
        if self._ahead or not turn or not isinstance(turn.block, int) or not self.uploader.overlaps:
            return
        with transfer.outside_the_model():
            try:
                self._start(turn.block, self._sources(turn.block))
            except torch.OutOfMemoryError:
                return  # there may be room once this block has left

    def _drop_ahead(self) -> None:
        """Give up the upload that was started early. Its memory may be freed only after it has arrived."""
        if self._ahead is not None:
            self._ahead.await_arrival()
            self._ahead = None

    def _sources(self, block: int) -> list[torch.Tensor]:
        sources = self._blocks[block][0]()
        return [] if sources is None else sources()

    def _serves(self, visit: Visit | None, block: int, sources: list[torch.Tensor]) -> bool:
        """Whether a visit holds these very tensors, unwritten, and was uploaded for the present stream."""
        if visit is None or visit.block != block:
            return False
        return visit.identity == _identity(sources) and visit.stream == self.uploader.compute_stream()

    def _start(self, block: int, sources: list[torch.Tensor]) -> None:
        """Begin to upload a block. It becomes the visit that is ahead."""
        self._ahead = Visit(block, sources, self.device)
        self._ahead.upload(self.uploader)
        self._ahead.identity = _identity(sources)
        if trace.active:
            nbytes = sum(source.nbytes for source in sources)
            trace.publish(Copy(self._blocks[block][1], "upload", "weights", None, CPU, self.device, nbytes, 1), Clues())


def _identity(sources: list[torch.Tensor]) -> object:
    """What changes when a host tensor is replaced or written."""
    return [(view_key(source), tensor_api.version(source)) for source in sources]


def _free(storages: list[torch.UntypedStorage]) -> None:
    for storage in storages:
        storage.resize_(0)
