"""Chooses a layout for a call: one device if that fits, else a split, else a split that streams."""

import gc
import math

from autoplace.auto import optimizers, room, sharing
from autoplace.auto.need import Need, Request
from autoplace.auto.placement import Placement
from autoplace.auto.rehearsal import Layout, Rehearsal
from autoplace.auto.room import Amounts
from autoplace.errors import DoesNotFitError

_CUT_WASTE = 0.9  # a split seldom fills its devices further, since blocks stay whole
_LEAST_GROWTH, _MOST_GROWTH = 1.05, 16.0


def provide(me: Placement, request: Request | None, need: Need, may_move: bool) -> str | None:
    """Make sure that the call has room. Returns what kept the planner from following it, if anything did."""
    weights, first = me.weights(), me.devices[0]
    found = optimizers.holding(weights) if need.trains else []
    me.optimizers.update(found)
    me.trained |= need.trains and any(weight.requires_grad for weight in weights)
    assumed = "adamw" if me.model.training else "sgd"
    optimizer = optimizers.as_planned(found[0], weights) if found else assumed
    settings = {"train": need.trains, "accumulation": need.accumulates, "ddp": need.trains and me.replicated}
    rehearsal = Rehearsal(me.model, request, first, optimizer=optimizer, **settings)
    extra = max(rehearsal.peak - room.size_of(weights), 1)
    if not may_move:
        _beside_a_graph(me, need, extra)
    elif not _suffices(me, need, extra):
        try:
            layout = _choose(me, rehearsal, need, extra)
        except DoesNotFitError as error:
            if found or optimizer == "sgd" or not need.trains:
                raise _refusal(me, error) from None
            rehearsal = Rehearsal(me.model, request, first, optimizer="sgd", **settings)  # there may never be one
            try:
                layout = _choose(me, rehearsal, need, extra)
            except DoesNotFitError as second:
                raise _refusal(me, second) from None
        if layout[:2] == me.layout[:2] and not layout.streamed and not me.parked:
            me.layout = layout
            me.place_companions()
        else:
            me.apply(layout)
        me.could_improve = False
    me.needs.append(need.grown(_growth(me, need, extra)))
    return rehearsal.obstacle


def _refusal(me: Placement, error: DoesNotFitError) -> DoesNotFitError:
    return DoesNotFitError(f"{me.label} does not fit: {error}")


def _spare(me: Placement, need: Need) -> Amounts:
    """What the present layout leaves for a call, on each device that it uses."""
    rooms, resident = sharing.rooms(me, need.trains), me.held(with_training=False)
    in_flight = me.in_flight()
    return {x: rooms[x] - resident[x] - in_flight[x] for x in set(me.layout.device_map.values())}


def _suffices(me: Placement, need: Need, extra: int) -> bool:
    if not me.needs or (need.trains and not any(each.trains for each in me.needs)):
        return False
    if min(_spare(me, need).values()) < extra:
        return False
    _claim(me, extra)
    return True


def _claim(me: Placement, extra: int) -> None:
    resident, in_flight, peak = me.held(with_training=False), me.in_flight(), me.layout.peak
    me.layout = me.layout._replace(peak={x: max(peak[x], resident[x] + in_flight[x] + extra) for x in peak})


def _beside_a_graph(me: Placement, need: Need, extra: int) -> None:
    """Its weights are in use, so only others can make room. The next plan leaves enough for both calls."""
    share = extra // len(me.layout.peak or [None])
    if not sharing.make_room(me, lambda: min(_spare(me, need).values()) >= share):
        me.layout = me.layout._replace(peak={device: peak + share for device, peak in me.layout.peak.items()})
        me.needs.clear()


def _growth(me: Placement, need: Need, extra: int) -> float:
    """By how much the inputs may grow without a new plan. Attention may grow with their square."""
    return min(max(math.sqrt(max(min(_spare(me, need).values()), 0) / extra), _LEAST_GROWTH), _MOST_GROWTH)


def _choose(me: Placement, rehearsal: Rehearsal, need: Need, extra: int) -> Layout:
    in_flight, collected = me.in_flight(), False
    earlier = {x: 0 if me.parked else max(nbytes - in_flight[x], 0) for x, nbytes in me.headroom().items()}
    while True:
        rooms, claims = sharing.rooms(me, need.trains), sharing.reserved(me, sharing.others(me))
        claims = {device: max(claims[device], earlier[device]) for device in me.devices}
        # The devices that it is on come first, and other models' calls use the same free memory as this one.
        for device in sorted(me.devices, key=lambda each: bool(me.layout.peak) and each not in me.layout.peak):
            if (peak := rehearsal.peak + max(claims[device] - extra, 0)) <= rooms[device]:
                own_peak = min(peak, rehearsal.peak + max(earlier[device] - extra, 0))
                return Layout({"": device}, [], {device: own_peak})
        if not collected:
            collected = True
            gc.collect()  # a script's own cycles may hold a model that it has deleted
            continue
        kept = {device: max(claims[device] - extra // len(rooms), 0) for device in rooms}
        budgets = {device: rooms[device] - kept[device] for device in rooms}
        is_tight = len(budgets) == 1 or rehearsal.peak > _CUT_WASTE * sum(budgets.values())
        if is_tight and sharing.evict_one(sharing.outranked(me)):
            continue
        try:
            layout = _lay_out(me, rehearsal, need, rooms, budgets, earlier)
        except DoesNotFitError:
            if sharing.evict_one(sharing.others(me)) or sharing.evict_one(sharing.others(me), everything=True):
                continue
            raise
        if not (layout.streamed and sharing.evict_one(sharing.outranked(me))):
            return layout


def _lay_out(
    me: Placement, rehearsal: Rehearsal, need: Need, rooms: Amounts, budgets: Amounts, earlier: Amounts
) -> Layout:
    """Within `budgets`, which respect what earlier calls need, or else in all of the room."""
    try:
        layout = rehearsal.layout(budgets)
        peak = {x: peak + min(rooms[x] - budgets[x], earlier[x]) for x, peak in layout.peak.items()}
        layout = layout._replace(peak=peak)
    except DoesNotFitError:
        if budgets == rooms:
            raise
        layout = rehearsal.layout(rooms)
        me.needs.clear()
        if not need.trains:  # it borrows the room for its call, and keeps next to nothing
            layout = me.all_streamed(layout)
    if me.replicated:
        movable = me.streamable()
        layout = layout._replace(streamed=[path for path in layout.streamed if path in movable])
    return layout
