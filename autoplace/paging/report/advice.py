"""The changes to a script's settings that would cut its paging most."""

from __future__ import annotations

from autoplace.paging.report.census import Census, Purpose
from autoplace.text.sizes import format_size

_SHOWN = 2
_WORTH_SAYING = 0.1  # of the shortfall
_NOTABLE = 0.1  # of a step's uploads, or of the devices
_SMALLER = "Half the tokens or pixels in each sample"
_STILL_WIDE = 0.7  # if 8 bits would leave more of the bytes, the script has quantised what it can
_LEAK = 0.01  # of the devices, as growth in one step


def advise(census: Census) -> list[str]:
    """Sentences, the most helpful first. Savings count only what a step uses, since the rest stays on the host."""
    lines, grows = [], census.is_step and census.has_graphs and census.growth > _LEAK * census.room
    if grows:
        where = f", mostly made at {census.growth_line}" if census.growth_line else ""
        lines.append(
            f"Each step keeps {format_size(census.growth)} more{where}. "
            "Keep a result as .item() or .detach().cpu(), or it stays on the device with its whole graph."
        )
    lines += _causes(census)
    shortfall = census.in_use.total() - census.room
    if shortfall > 0:
        savings = sorted(_savings(census), reverse=True)
        worthwhile = [(nbytes, change) for nbytes, change in savings if nbytes >= _WORTH_SAYING * shortfall]
        for nbytes, change in worthwhile[: max(_SHOWN - len(lines), 1)]:
            if nbytes <= shortfall:
                effect = f", of the {format_size(shortfall)} that does not fit"
            else:
                effect = "" if grows else ", which would end the paging"
            lines.append(f"{change} would free about {format_size(nbytes)}{effect}.")
    return lines


def _causes(census: Census) -> list[str]:
    timing, lines = census.timing, []
    if timing is not None and timing.read > _NOTABLE * timing.uploaded:
        lines.append(
            f"RAM is short, so each step reads {format_size(timing.read)} from files. More RAM would end that, and a "
            "faster disk would shorten it."
        )
    if timing is not None and timing.scripts_own > _NOTABLE * census.room:
        lines.append(
            f"The script itself sends {format_size(timing.scripts_own)} to the devices in each step. If that is its "
            "own offloading or block swapping, turn it off. If it swaps models to sample, sample less often."
        )
    return lines


def _savings(census: Census) -> list[tuple[int, str]]:
    used, narrow = census.in_use, census.in_eight_bits
    changes = {Purpose.FROZEN: "Frozen weights in 8 bits", Purpose.STATE: "An 8-bit optimizer"}
    found = [(used[kind] - narrow[kind], x) for kind, x in changes.items() if narrow[kind] < _STILL_WIDE * used[kind]]
    if used[Purpose.TRAINED] > used[Purpose.FROZEN]:
        found.append((used[Purpose.GRADIENT] + used[Purpose.STATE], "Training a LoRA in place of all weights"))
    if census.has_graphs and not census.has_backward:
        found.append((used[Purpose.ACTIVATION] * 3 // 4, "torch.no_grad() around calls that have no backward"))
    elif not census.has_backward:
        found.append((used[Purpose.ACTIVATION] // 2, _SMALLER if census.batch == 1 else "Half the batch"))
    else:
        change = _SMALLER if census.batch == 1 else "Half the batch, with twice the gradient accumulation,"
        halving = used[Purpose.ACTIVATION] // 2, change
        checkpointing = census.saved_for_backward * 3 // 4, "Gradient checkpointing"
        found.append(halving if census.is_checkpointed else max(halving, checkpointing))
    return found
