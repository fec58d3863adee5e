"""The twins that stand in for a block's weights while it runs, and the way back for what it writes to them.

Downloading every weight would double the traffic, so only written ones go back. There are four kinds of write:

- An ordinary one raises the copy's version counter.
- `weight.data = other` gives the twin other memory.
- `weight.data.mul_(2)` raises only the counter of the alias that `.data` made, and batch norm raises none. Operator
  repair sees both, and reports them to `note_bypass`.
- A raw kernel's shows only in the bytes. Comparing those makes the host wait, so not every call is checked.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import tensor_api
from autoplace._torch.tensor_api import PLAIN
from autoplace.interop.quantised import with_tensors
from autoplace.streaming.order import Visit, view_key
from autoplace.transfer.fingerprints import fingerprint, has_changed


class Swap(NamedTuple):
    """One entry of a module's dict, with what it holds between calls and during this one."""

    store: dict[str, Any]
    key: str
    host: Any
    twin: Any


class Lent(NamedTuple):
    """A plain frozen weight, with what stood for it on the device."""

    host: Tensor
    copy: Tensor
    twin: weakref.ref[Tensor]


def twin_of(host: Any, visit: Visit) -> Any:
    """A weight, or a quantiser's state, rebuilt around the visit's copies."""
    with transfer.outside_the_model():
        return with_tensors(host, lambda x: visit.copy_of(x).detach() if x.is_cpu else x)


class Twins:
    """The stand-ins for one block's weights during a call, and a record of what may have written to them."""

    def __init__(
        self,
        visit: Visit,
        slots: Iterable[tuple[dict[str, Any], str, Any]],
        make: Callable[..., Any],
        checks_bytes: bool,
    ) -> None:
        """`make` takes a host weight and the visit, and is called once for a weight that has several names."""
        self.visit, self.swaps, self.is_running = visit, list[Swap](), True
        made: dict[int, Any] = {}
        for store, key, host in slots:
            if id(host) not in made:
                made[id(host)] = make(host, visit)
            self.swaps.append(Swap(store, key, host, made[id(host)]))
        self.by_id = {id(swap.twin): swap for swap in self.swaps}
        self._views = {key: view_key(swap.twin) for key, swap in self.by_id.items() if type(swap.twin) in PLAIN}
        self._versions = list(map(tensor_api.known_version, visit.copies))
        self._aliases: list[tuple[int, Tensor | None]] = []
        self._fingerprints = list(map(fingerprint, visit.copies)) if checks_bytes else []

    def note_bypass(self, tensor: Tensor, alias: Tensor | None) -> bool:
        """Note a way past the tensor's version counter: an alias, or None for a write. False if it is not ours."""
        index = self.visit.index_of(tensor)
        if index is not None:
            self._aliases.append((index, alias))
        return index is not None

    def plain_weights(self) -> list[Lent]:
        frozen = (swap for key, swap in self.by_id.items() if key in self._views and not swap.twin.requires_grad)
        places = ((swap, self.visit.index_of(swap.twin)) for swap in frozen)
        return [Lent(x.host, self.visit.copies[index], weakref.ref(x.twin)) for x, index in places if index is not None]

    def writes_to(self, index: int) -> int:
        """How far this call has raised the version of one copy."""
        return tensor_api.known_version(self.visit.copies[index]) - self._versions[index]

    def keep_writes(self, get_ready: Callable[[], None]) -> bool:
        """Bring what the call has written to the host. True if only the bytes showed one of the writes.

        If there is anything to bring, `get_ready` is called first.
        """
        written = {index for index in range(len(self._versions)) if self.writes_to(index)}
        written |= {index for index, alias in self._aliases if alias is None or tensor_api.version(alias) != 0}
        unwritten = [(index, x) for index, x in enumerate(self._fingerprints) if index not in written]
        hidden = {index for index, earlier in unwritten if has_changed(self.visit.copies[index], earlier)}
        written |= hidden
        rebound = [self.by_id[key] for key, view in self._views.items() if view_key(self.by_id[key].twin) != view]
        if not written and not rebound:
            return False
        get_ready()
        with transfer.outside_the_model():
            for index in written:
                source = self.visit.sources[index]
                with torch.inference_mode(source.is_inference()):
                    transfer.overwrite(source.data, self.visit.copies[index])
                for _ in range(self.writes_to(index)):  # a graph that saved the weight must notice just these
                    torch.autograd.graph.increment_version(source)
            for swap in rebound:
                swap.host.data = transfer.send(swap.twin.detach(), swap.host.device)
        return bool(hidden)
