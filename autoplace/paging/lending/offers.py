"""Whether a card may be borrowed. One that is not ours is left alone."""

from __future__ import annotations

import contextlib
import multiprocessing
import os

import torch

from autoplace._torch import operator_api
from autoplace.hardware import links
from autoplace.paging.ledger import Ledger
from autoplace.text.sizes import format_size

# torchrun and accelerate set the first. The others are Open MPI's, MPICH's and Slurm's.
_COUNTS_OF_RANKS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_TAKEN = 0.25  # of a card's memory; a desktop and our own context take less
_WORKING = 30  # percent of the time
_PROBE, _LARGEST_PROBE = 1 / 4096, 1 << 16  # of the capacity, and in numbers

OTHER_RANKS = "this process is one of several, and the card may be another's"


def has_other_ranks() -> bool:
    counts = [os.environ.get(name, "").strip() for name in _COUNTS_OF_RANKS]
    is_in_a_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return any(x.isdecimal() and int(x) > 1 for x in counts) or (
        is_in_a_group and torch.distributed.get_world_size() > 1
    )


def objection(ledger: Ledger, home: torch.device, device: torch.device) -> str | None:
    """Why the card cannot help, as the end of a sentence. The checks that open it come last."""
    named = ledger.named_cards()
    if named and device.index not in named:
        return "the memory limits do not name it"
    if has_other_ranks():
        return OTHER_RANKS
    if not named and multiprocessing.parent_process() is not None:
        return "another Python started this process, and may give the card to a sibling. To use it, name it in --memory"
    if device.index in ledger.cards and torch.accelerator.memory_allocated(device.index):
        return "the script uses it"
    try:
        with operator_api.unobserved():
            return (None if named else _other_program(device)) or _fault(ledger, home, device)
    except RuntimeError as error:
        return f"it cannot be used: {str(error).splitlines()[0].rstrip('.')}"


def _other_program(device: torch.device) -> str | None:
    with contextlib.suppress(Exception):  # only NVIDIA's and AMD's libraries know, and they may be missing
        if torch.get_device_module(device.type).utilization(device.index) > _WORKING:
            return "another program keeps it busy. To use it all the same, name it in --memory"
    free, total = torch.accelerator.get_memory_info(device.index)
    taken = total - free - torch.accelerator.memory_reserved(device.index)
    if taken > _TAKEN * total:
        return f"other programs have {format_size(taken)} of it. To use the rest, name it in --memory"
    return None


def _fault(ledger: Ledger, home: torch.device, device: torch.device) -> str | None:
    cards = [ledger.card(each) for each in (home, device)]
    if None in cards:
        return "it cannot page"
    count = int(min(_PROBE * min(card.capacity.nbytes for card in cards if card), _LARGEST_PROBE)) + 1
    ours = [home, *(card.device for card in (ledger.lender.borrowed.values() if ledger.lender else ()))]
    for other in ours:
        if not (links.delivers(other, device, count) and links.delivers(device, other, count)):
            return f"a copy between it and {other} arrived with other values. `autoplace check` says what to do"
    return None
