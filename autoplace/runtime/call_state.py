"""The state of the call that is running on this thread."""

from __future__ import annotations

import threading

import torch

from autoplace._torch import module_api
from autoplace.hardware.devices import CPU, DeviceSwitch
from autoplace.runtime.arguments.copy_cache import CopyCache
from autoplace.runtime.arguments.survivors import Survivors
from autoplace.runtime.checkpointing.regions import OpenRegions, Region
from autoplace.runtime.checkpointing.relay import Relay
from autoplace.runtime.modules.state import ModuleState
from autoplace.runtime.undo import Undo
from autoplace.streaming import Passes

_new = object.__new__
_accelerator = torch.accelerator.current_accelerator


class Scope:
    """The conditions under which one module's own code runs."""

    __slots__ = (
        "home",
        "is_plain",
        "mirrors_autocast",
        "on_host",
        "state",
        "unwatched_home",
        "wants_results_home",
        "watched",
    )

    def __init__(
        self,
        state: ModuleState | None,
        home: torch.device | None,
        watched: bool,
        wants_results_home: bool = False,
        mirrors_autocast: bool = False,
    ) -> None:
        self.state, self.home, self.watched = state, home, watched
        # Library code on one device may go unwatched, and so must get its children's results on that device.
        self.wants_results_home = wants_results_home
        self.mirrors_autocast = mirrors_autocast  # the host's is on because the accelerator's is
        # Children on this device can be called with nothing to set up.
        self.unwatched_home = None if watched else home
        # On a machine without an accelerator, there is no other autocast to follow.
        self.on_host = home == CPU and _accelerator() is not None
        # Its operators need no look but at their tensors' devices.
        self.is_plain = home is not None and state is not None and len(state.scan.devices) < 2 and not mirrors_autocast

    def for_child(self, state: ModuleState, watched: bool, wants_results_home: bool) -> Scope:
        """Under a plain scope, for a module on the same device. It is quicker than the constructor."""
        child = _new(Scope)
        child.state, child.watched, child.wants_results_home = state, watched, wants_results_home
        child.home, child.unwatched_home = self.home, None if watched else self.home
        child.is_plain, child.on_host, child.mirrors_autocast = True, self.on_host, False
        return child

    def but_watched(self) -> Scope:
        return Scope(self.state, self.home, True, self.wants_results_home, self.mirrors_autocast)


OUTSIDE = Scope(None, None, watched=False)


class Call:
    """An outermost call, a recomputation or a `repair()` block."""

    def __init__(self, scope: Scope, replaying: Region | None = None, latest_home: torch.device | None = None) -> None:
        self.scope, self.latest_home = scope, latest_home
        self.regions = OpenRegions(replaying)
        self.relay: Relay | None = None  # for a call that trains on several cards
        self.copies = CopyCache(self.regions)
        self.survivors = Survivors()
        self.at_operands = DeviceSwitch()  # in code that spans devices, the current device follows the tensors
        self.undo: Undo = []
        self.is_traced = module_api.jit_trace() is not None  # asked once, since that is slow
        self.streaming = Passes()

    def close(self, result: object = None) -> None:
        self.copies.clear()
        self.relay = None
        self.streaming.end(result)


class _Thread(threading.local):
    call: Call | None = None


thread = _Thread()
