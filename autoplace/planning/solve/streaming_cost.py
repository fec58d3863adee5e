"""What a plan's streaming uploads and reads from disk at each step, and how much that slows the step."""

import contextlib

import torch

from autoplace.hardware.devices import CPU, accelerators
from autoplace.planning.profile.work import Work
from autoplace.planning.result.details import Mapped, Streaming, place_of
from autoplace.planning.settings import Settings
from autoplace.planning.solve.demand import Demand
from autoplace.planning.solve.layout import Layout
from autoplace.transfer.speeds import Speeds, bytes_per_second, flops_per_second

Bytes = dict[int, int]  # by unit, in the order of one pass


def describe(demand: Demand, layout: Layout, settings: Settings) -> Streaming:
    """The traffic of one step: a forward pass and, in training, a backward pass that keeps the last block."""
    busy, streamed = demand.busy_components(), set(layout.streamed)
    step = [unit for unit in demand.order if demand.units[unit].component in busy]
    uploads = {unit: demand.residents[unit].frozen for unit in step if unit in streamed}
    trains = any(each.trainable for each in demand.residents)
    last = {layout.devices[unit]: unit for unit in uploads}.values()
    again = {unit: nbytes for unit, nbytes in reversed(uploads.items()) if trains and unit not in last}
    room = _room_for_mapped(demand, layout)
    reads = _disk_reads([{unit: demand.residents[unit].mapped for unit in each} for each in (uploads, again)], room)
    slowdown, profile, speeds = None, demand.profile, settings.speeds
    if profile and uploads and (flops := sum(profile.work[unit].total() for unit in step)):
        speeds = speeds or _measure(layout.devices[next(iter(uploads))], profile.work[next(iter(uploads))])
        if speeds:
            forward = [(unit, profile.forward_flops[unit]) for unit in step]
            backward = [(unit, profile.work[unit].total() - done) for unit, done in reversed(forward)]
            seconds = 0.0
            for work, sent, read in zip((forward, backward), (uploads, again), reads, strict=True):
                # A block is read and uploaded in pieces, so the slower of the two sets its time.
                delays = {unit: max(sent[unit] / speeds.link, read.get(unit, 0) / settings.disk) for unit in sent}
                seconds += _seconds(work, delays, layout, speeds.flops)
            slowdown = seconds / (flops / speeds.flops)
    mapped_bytes = sum(demand.residents[unit].mapped for unit in streamed)
    read_bytes = sum(sum(each.values()) for each in reads)
    return Streaming(
        modules={demand.units[x].path: place_of(layout.devices[x]) for x in demand.order if x in streamed},
        host_bytes=sum(demand.residents[unit].frozen for unit in streamed),
        uploaded_bytes=sum(uploads.values()) + sum(again.values()),
        slowdown=slowdown,
        basis=f"{'given' if settings.speeds else 'measured'} speeds: {speeds.link / 1e9:.3g} GB/s over the link, "
        f"{speeds.flops / 1e12:.3g} TFLOPS"
        if slowdown and speeds
        else "",
        mapped=Mapped(mapped_bytes, room, read_bytes, settings.disk) if mapped_bytes else None,
    )


def _room_for_mapped(demand: Demand, layout: Layout) -> int | None:
    """The RAM that is left for the system to cache files in. None if the host's size is not known."""
    free = next(load.free for load in layout.loads if load.device == CPU)
    if free is None:
        return None
    largest = dict.fromkeys(layout.devices, 0)
    for unit in layout.streamed:
        largest[layout.devices[unit]] = max(largest[layout.devices[unit]], demand.residents[unit].mapped)
    return max(free - 2 * sum(largest.values()), 0)  # each device's uploads go through buffers of two blocks


def _disk_reads(passes: list[Bytes], room: int | None) -> list[Bytes]:
    """What each pass of a steady step reads from disk, if the system caches the blocks that were used last.

    So passes in one direction read everything again once it does not all fit. A backward pass finds the last blocks.
    """
    cached: Bytes = {}
    for _ in range(2):  # the first step fills the cache
        reads: list[Bytes] = []
        for blocks in passes:
            reads.append({})
            for unit, nbytes in blocks.items():
                if cached.pop(unit, None) is None:
                    reads[-1][unit] = nbytes
                cached[unit] = nbytes
                while room is not None and sum(cached.values()) > room:
                    del cached[next(iter(cached))]
    return reads


def _seconds(work: list[tuple[int, int]], delays: dict[int, float], layout: Layout, flops_a_second: float) -> float:
    """One pass, in which each device begins an upload when it begins the streamed block before that one."""
    now, began = 0.0, dict[torch.device, float]()
    for unit, flops in work:
        if unit in delays:
            device = layout.devices[unit]
            now = began[device] = max(now, began.get(device, 0.0) + delays[unit])
        now += flops / flops_a_second
    return now


def _measure(device: torch.device, work: Work) -> Speeds | None:
    """On the block's main matrix product. None if the device is not here, or is too full."""
    if device not in accelerators() or not work:
        return None
    with contextlib.suppress(torch.OutOfMemoryError):
        return Speeds(bytes_per_second(CPU, device), flops_per_second(device, max(work, key=work.__getitem__)))
    return None
