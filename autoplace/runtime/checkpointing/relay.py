"""Recomputes a checkpointed region on one card while another card runs backward.

A recomputation needs no gradient, but autograd starts it only when the gradient has arrived. A copy between cards makes
each wait for the other, so the recomputation can overlap only if it is queued before that copy.

A *turn* is a run of consecutive regions on one card. While backward works through the last regions of a turn, the
regions of the next turn are queued on their card, a few at a time: a driver holds only so many launches, and would
otherwise stop the host from feeding the first card.

These rules keep all but the time as it was:

- Regions are recomputed once each and in torch's own order, and only if the running pass includes them. A pass that
  fails may have recomputed some that it did not get to.
- A recomputation runs on the stream of its forward pass.
- A card never holds the activations of more than `ahead` regions. One region costs it nothing extra.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.autograd.graph import Node

from autoplace._torch import autograd_api, region_graph
from autoplace._torch.checkpoint_api import Checkpoint
from autoplace._torch.region_graph import Recall, Span
from autoplace.hardware.devices import is_accelerator
from autoplace.structure.containers import tensors_in


class Relay:
    """Links the outermost regions of one forward pass, each to the one before it."""

    def __init__(self, ahead: int) -> None:
        self._ahead = ahead
        self._span: Span | None = None  # of the region that is open
        self._leg: Leg | None = None  # made at the region's first call of a module with weights
        self._finished: tuple[Span, Leg] | None = None
        self._is_inside_module = False

    def follow(self, outermost: Checkpoint | None) -> None:
        """The regions that are open may have changed."""
        unpack = None if outermost is None else outermost.unpack
        if self._span is not None and self._span.recall.is_for(unpack):
            return
        if self._span is not None and self._leg is not None:
            self._finished = self._span, self._leg
        self._span = None if outermost is None or unpack is None else Span(outermost)
        self._leg, self._is_inside_module = None, False

    def enter(self, home: torch.device, arguments: object) -> bool:
        """A module is about to run at `home`. True if `leave` must be given its result."""
        if self._span is None:
            return False
        if self._leg is None:
            self._leg = Leg(self._span.recall, home, self._earlier(arguments), self._ahead)
        elif self._leg.device != home:
            self._leg.device = None
        is_outermost, self._is_inside_module = not self._is_inside_module, True
        return is_outermost

    def leave(self, result: object) -> None:
        self._is_inside_module = False
        if self._span is None or self._leg is None:
            return
        had_witness = self._span.witness is not None
        self._span.extend_to(tensors_in(result))
        if self._span.witness is not None and not had_witness and self._leg.is_near_a_change():
            self._span.witness.register_prehook(self._leg.before_backward)

    def _earlier(self, arguments: object) -> Earlier | None:
        if self._finished is None:
            return None
        (span, leg), self._finished = self._finished, None
        if leg.device is None or span.witness is None or not span.leads_to(tensors_in(arguments)):
            return None
        return Earlier(leg, span.witness)


class Earlier(NamedTuple):
    """A region as a later one knows it. Its own `Leg` must not hold the witness, which holds that."""

    leg: Leg
    witness: Node


class Leg:
    """One region's place in the relay."""

    def __init__(self, recall: Recall, home: torch.device, earlier: Earlier | None, ahead: int) -> None:
        self.device = home if is_accelerator(home) else None  # also None once the region has used two devices
        self.earlier = earlier
        self.place = 1  # in its turn, so backward has this many regions of the turn left when it gets here
        self.next_turn = earlier  # in backward's order
        if earlier is not None and earlier.leg.device == home:
            self.place, self.next_turn = earlier.leg.place + 1, earlier.leg.next_turn
        self._recall, self._ahead = recall, ahead
        self._recomputed_in: int | None = None
        self._backend = torch.get_device_module(home.type)
        has_streams = self.device is not None and hasattr(self._backend, "current_stream")
        self._stream = self._backend.current_stream(home) if has_streams else None

    def is_near_a_change(self) -> bool:
        """Whether backward goes on to another card within as many regions as a card may hold."""
        return self.next_turn is not None and self.place <= self._ahead

    def before_backward(self, gradients: object) -> None:
        """Recompute the rest of this turn, and then this region's share of the next."""
        if self.device is None or torch.compiler.is_compiling():
            return
        rest = list(_turn_from(self.earlier, self.place - 1))
        coming = [each for each in _turn_from(self.next_turn, self._ahead) if not each.leg.is_recomputed()]
        self.recompute()
        for leg, witness in rest + coming[: math.ceil(len(coming) / self.place)]:
            if not region_graph.will_run(witness):
                return
            leg.recompute()

    def is_recomputed(self) -> bool:
        return self._recomputed_in == autograd_api.backward_pass()

    def recompute(self) -> None:
        if self.is_recomputed() or self.device is None or self._stream is None:
            return
        self._recomputed_in = autograd_api.backward_pass()
        # The stream's context returns to the device that was current, and would create a context on it.
        with self._backend.device(self.device.index), self._backend.stream(self._stream):
            self._recall.recompute()


def _turn_from(start: Earlier | None, count: int) -> Iterator[Earlier]:
    """Up to `count` regions of one turn, in backward's order."""
    while start is not None and count > 0:
        yield start
        count = min(count, start.leg.place) - 1
        start = start.leg.earlier
