"""The sentences and lists that a plan's views and messages share."""

import itertools
from collections.abc import Iterable, Mapping

from autoplace.planning.result.details import Details, Mapped, Place, StepTime
from autoplace.text.sizes import format_size


def title(details: Details) -> str:
    names = ", ".join(name or kind for name, kind in details.components.items())
    return f"Plan for {names}"


def subtitle(details: Details) -> str:
    return f"{details.purpose}; {details.trainable:,} trainable parameters" if details.trainable else details.purpose


def notes(details: Details) -> list[str]:
    lines = [
        f"{name or 'The model'} on the CPU: about {_rounded(seconds)} s per call. "
        f"This is an estimate, from its {_rounded(flops / 1e9)} GFLOP and the speed measured where the plan was made."
        for name, (flops, seconds) in details.cpu_estimates.items()
    ]
    lines += _about_the_step(details.step_time) if details.step_time else []
    if streaming := details.streaming:
        estimate = "For an estimate of the slowdown, give example inputs, and speeds if the devices are not here."
        if streaming.slowdown is not None:
            estimate = f"A step takes an estimated {streaming.slowdown:.2f} times as long, at {streaming.basis}."
        mapped = streaming.mapped
        need = f"They need {format_size(streaming.host_bytes)} of host memory"
        if mapped:
            rest = streaming.host_bytes - mapped.nbytes
            need = f"{format_size(mapped.nbytes)} of them are mapped from files, and take no host memory of their own"
            need += f"; the others need {format_size(rest)}" * (rest > 0)
        lines += [
            f"Streamed: {', '.join(_ranges(streaming.modules))}.",
            f"{need}, and a step uploads {format_size(streaming.uploaded_bytes)}."
            + f" {estimate}" * bool(streaming.uploaded_bytes),
        ]
        lines += [about_the_disk(mapped)] if mapped else []
    return lines + details.notes


def _about_the_step(step: StepTime) -> list[str]:
    lines = [f"A training step takes an estimated {step.seconds:.3g} s, at {step.basis}."]
    if step.one_cut:
        lines.append(
            "Blocks alternate between the cards, so that one recomputes while another runs backward. With one cut, a "
            f"step would take {step.one_cut.seconds:.3g} s. Pass attach the plan, and not plan.device_map."
        )
    return lines


def about_the_disk(mapped: Mapped) -> str:
    """Whether the mapped weights stay cached in RAM, and what reading them costs if they do not."""
    size, speed = format_size(mapped.nbytes), f"at {mapped.disk_speed / 1e9:.3g} GB/s"
    whole = f"about {_rounded(mapped.nbytes / mapped.disk_speed)} s {speed}"
    if mapped.room is None:
        return (
            f"With less than {size} of RAM to spare, the disk sets the speed: reading the mapped weights takes "
            f"{whole}. Give the host a budget for an estimate."
        )
    if not mapped.outgrows_ram:
        return f"RAM has room to cache the mapped weights, so they are read from disk once: {whole}."
    cost = f"The components that do not run at every step are read again when they do, and reading all takes {whole}."
    if mapped.read_bytes:
        seconds = _rounded(mapped.read_bytes / mapped.disk_speed)
        cost = f"A step reads {format_size(mapped.read_bytes)} from it, which takes about {seconds} s {speed}."
    return (
        f"RAM has room for {format_size(mapped.room)} of the {size} of mapped weights, so the disk sets the speed. "
        f"{cost} Narrower weights, more RAM or a faster disk would help."
    )


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"


def modules_on(device_map: Mapping[str, Place], place: Place) -> list[str]:
    """The keys for one device. The members of a list are written as in `layers.0-7` or `layers.{0-1, 4}`."""
    return _ranges(key for key, value in device_map.items() if value == place)


def _ranges(paths: Iterable[str]) -> list[str]:
    def run(item: tuple[int, str]) -> tuple[str, int | None]:
        parent, _, last = item[1].rpartition(".")
        return (parent, int(last) - item[0]) if last.isdecimal() and len(last) < 10 else (item[1], None)

    runs: list[tuple[str, str | None]] = []  # each with its parent and its numbers, or its whole name and None
    for (name, offset), members in itertools.groupby(enumerate(paths), run):
        first, *rest = (path.rpartition(".")[2] for _, path in members)
        runs.append((name, None if offset is None else f"{first}-{rest[-1]}" if rest else first))
    names = []
    for name, group in itertools.groupby(runs, lambda each: each[0]):
        numbers = [each for _, each in group if each is not None]
        written = f"{{{', '.join(numbers)}}}" if len(numbers) > 1 else "".join(numbers)
        names.append(".".join(filter(None, (name, written))) or "(everything)")
    return names
