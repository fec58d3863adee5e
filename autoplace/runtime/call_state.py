"""The state of the call that is running on this thread."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

import torch

from autoplace.devices import DeviceSwitch

if TYPE_CHECKING:
    from autoplace.runtime.arguments.copy_cache import Crossing
    from autoplace.runtime.checkpointing.recompute import Region
    from autoplace.runtime.modules.state import Site


class Scope:
    """The conditions under which one module's own code runs."""

    __slots__ = ("home", "sealed", "settled", "site", "watched")

    def __init__(self, site: Site | None, home: torch.device | None, watched: bool, sealed: bool) -> None:
        self.site = site
        self.home = home
        self.watched = watched
        # Library code on one device, which may go unwatched and so must get its children's results at home.
        self.sealed = sealed
        # The device of children that can be called with nothing to set up.
        self.settled = None if watched else home


OUTSIDE = Scope(None, None, watched=False, sealed=False)


class Call:
    """An outermost call, a recomputation or a `repair()` block."""

    def __init__(self, scope: Scope, replaying: Region | None = None) -> None:
        self.scope = scope
        self.replaying = replaying
        self.latest_home: torch.device | None = None

        # In code that spans devices, the current device follows the tensors: see repairing.py.
        self.at_operands = DeviceSwitch()

        self.mark: object = None
        self.regions: list[Region] = []

        self.crossings: dict[tuple[int, torch.device], Crossing] = {}
        # The devices of crossed tensors that have no version counter.
        self.unversioned: set[torch.device] = set()
        self.transfers = 0
        self.computed_on_host = False
        # While tracing: where the latest tensor went from one device to another.
        self.departures: dict[tuple[torch.device, torch.device], str] = {}


class _Thread(threading.local):
    call: Call | None = None


thread = _Thread()
