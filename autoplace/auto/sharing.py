"""How the `"auto"` models of a process share its devices."""

import gc
from collections.abc import Callable, Iterable

import torch

from autoplace.auto import room
from autoplace.auto.placement import Placement
from autoplace.auto.rehearsal import Layout
from autoplace.auto.room import Amounts

_ROOMY = 0.8  # a model that fills no more of its room than this is moved there before its first call
_SMALL = 0.02  # of a device; evicting less is not worth streaming it

placements: list[Placement] = []


def others(me: Placement | None) -> list[Placement]:
    return [each for each in list(placements) if each is not me and each.reference() is not None]


def leave(me: Placement) -> None:
    if me in placements:
        placements.remove(me)
    note_vacancy(me)


def note_vacancy(me: Placement) -> None:
    Placement.moves += 1
    if me.reference() is None:
        for each in others(me):
            each.could_improve = True


def rooms(me: Placement, with_training: bool) -> Amounts:
    """What it would have on each device, if it began there afresh."""
    return {device: room.free(device) + held for device, held in me.held(with_training).items()}


def reserved(me: Placement, holders: Iterable[Placement]) -> Amounts:
    """What must stay free for the calls of these models. They take turns, so the largest will do."""
    claims = [each.headroom() for each in holders if not each.parked]
    return {device: max((claim.get(device, 0) for claim in claims), default=0) for device in me.devices}


def outranked(me: Placement) -> list[Placement]:
    """Being trained comes first, and then being called far more often. That cannot flip from step to step."""
    return [x for x in others(me) if not x.trained and (me.trained or me.calls > 2 * x.calls + 1)]


def could_evict(candidates: Iterable[Placement], everything: bool = False) -> dict[Placement, int]:
    """Those that are worth it, with the bytes that each would free."""
    sizes = {each: each.evictable_bytes(everything) for each in candidates if everything or not each.evicted}
    return {each: size for each, size in sizes.items() if size > _SMALL * room.capacity(each.devices[0])}


def evict_one(candidates: Iterable[Placement], everything: bool = False) -> bool:
    """The one that frees most. False if none would help."""
    sizes = could_evict(candidates, everything)
    for each in sorted(sizes, key=lambda each: (each.trained, -sizes[each])):
        each.evict(everything)
        if each.evictable_bytes(everything) < sizes[each]:
            return True
    return False


def make_room(me: Placement | None, enough: Callable[[], bool]) -> bool:
    """Evict whatever is idle until there is enough."""
    if not enough():
        gc.collect()  # a script's own cycles may hold a model that it has deleted
    while not enough():
        if not evict_one(others(me)) and not evict_one(others(me), everything=True):
            return False
    return True


def arrive(me: Placement, dtype: torch.dtype | None = None, cast: Callable[[], None] = lambda: None) -> None:
    """Until its first call, a model is on the first device if it has plenty of room, or else its blocks wait.

    `cast` gives it `dtype`, at the moment when that takes least device memory.
    """
    first, tensors = me.devices[0], me.weights()
    size, before = room.size_of(tensors, dtype), room.size_of(tensors)

    def space() -> int:
        return rooms(me, with_training=False)[first]

    def staying(everything: bool) -> float:
        return size * (1 - sum(me.streamable(everything).values()) / max(before, 1))

    layout = Layout({"": first}, [], {})
    if size > _ROOMY * (space() - reserved(me, others(me))[first]):
        everything = staying(False) > space() / 2
        make_room(me, lambda: staying(everything) <= space())
        layout = me.all_streamed(layout, everything)
    me.needs.clear()
    if size <= before or all(tensor.is_cpu for tensor in tensors):
        cast()
        me.apply(layout)
    else:
        me.apply(layout)
        cast()
