"""Which checkpointed regions `attach` recomputes early under a layout, and the memory that they then hold."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from autoplace.hardware.devices import CPU
from autoplace.planning.profile.regions import RegionRecord


class Turn(NamedTuple):
    """Consecutive regions on one card, in the order of the forward pass."""

    device: torch.device
    regions: list[RegionRecord]
    follows_previous: bool  # so the turn before it is recomputed during this one's backward

    @property
    def span(self) -> tuple[int, int]:
        """The first and the last time of its backward, on the run's clock."""
        return self.regions[-1].begins or 0, self.regions[0].ends


def turns_of(regions: list[RegionRecord], devices: Sequence[torch.device]) -> list[Turn]:
    turns: list[Turn] = []
    is_unbroken = False
    for region in regions:
        device, *others = {devices[unit] for unit in region.units}
        if others or device == CPU or region.begins is None:
            is_unbroken = False
            continue
        follows = is_unbroken and region.follows_previous
        if follows and turns[-1].device == device:
            turns[-1].regions.append(region)
        else:
            turns.append(Turn(device, [region], follows))
        is_unbroken = True
    return turns


def held_early(turns: list[Turn], ahead: int) -> list[tuple[int, int, int]]:
    """For each turn: its span, and the most bytes that it holds beyond one region's."""
    spans = []
    for turn in turns:
        saved = [region.saved_bytes for region in turn.regions]
        nbytes = sum(sorted(saved, reverse=True)[:ahead]) - min(saved) if ahead > 1 else 0
        spans.append((*turn.span, nbytes))
    return spans
