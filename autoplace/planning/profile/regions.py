"""The checkpointed regions of a run, as `attach` will find them when it recomputes early."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autoplace._torch import checkpoint_api, proofs
from autoplace._torch.region_graph import Span
from autoplace.planning.profile.work import Effort


@dataclasses.dataclass
class RegionRecord:
    """One outermost, non-reentrant region."""

    follows_previous: bool  # backward goes straight from here to the region before
    units: dict[int, None] = dataclasses.field(default_factory=dict)
    recomputation: Effort = dataclasses.field(default_factory=Effort)
    backward: Effort = dataclasses.field(default_factory=Effort)
    saved_bytes: int = 0  # what its recomputation leaves for backward
    begins: int | None = None  # the clock at its recomputation; None if backward never reached it
    ends: int = 0  # and at the last operator of its backward
    stops_the_host: bool = False  # it reads a value, so nothing can be queued beside it


class RegionLog:
    def __init__(self, now: Callable[[], tuple[int, int]]) -> None:
        """`now` gives the run's clock and its live bytes."""
        self.records: list[RegionRecord] = []
        self._now = now
        self._first_nodes: list[int] = []
        self._span: Span | None = None  # of the last record
        self._depth = 0  # of calls inside that region
        self._recomputing: RegionRecord | None = None

    def enter(self, unit: int, inputs: list[Tensor]) -> bool:
        """A layer of a unit is called in the forward pass. True if `leave` must be given its results."""
        checkpoints = list(checkpoint_api.running_checkpoints([]))
        if not checkpoints or not proofs.EARLY_RECOMPUTATION.works():
            return False
        outermost = checkpoints[-1]
        if self._span is None or not self._span.recall.is_for(outermost.unpack):
            self.records.append(RegionRecord(self._span is not None and self._span.leads_to(inputs)))
            self._first_nodes.append(checkpoint_api.nodes_made())
            self._span, self._depth = Span(outermost), 0
            outermost.recompute = self._recorded(self.records[-1], outermost.recompute)
        self.records[-1].units.setdefault(unit)
        self._depth += 1
        return True

    def leave(self, results: list[Tensor]) -> None:
        self._depth -= 1
        if self._span is not None and not self._depth:
            self._span.extend_to(results)

    def end_forward(self) -> None:
        self._span = None  # it would keep a part of the graph alive

    def count(self, node: int, place: int, effort: Effort, stops_the_host: bool) -> None:
        """An operator has run at `place` during backward, for the node with this number."""
        if self._recomputing is not None:
            self._recomputing.recomputation.add(effort)
            self._recomputing.stops_the_host |= stops_the_host
            return
        index = bisect.bisect_right(self._first_nodes, node) - 1
        if index >= 0 and place in self.records[index].units:
            self.records[index].backward.add(effort)
            self.records[index].ends = self._now()[0]

    def _recorded(self, record: RegionRecord, recompute: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            record.begins, before = self._now()
            outer, self._recomputing = self._recomputing, record
            try:
                return recompute(*args)
            finally:
                self._recomputing = outer
                record.ends, after = self._now()
                record.saved_bytes = max(after - before, 0)

        return run
