"""Starts paging in a process whose environment asks for it, and speaks at its end.

This runs while torch is being imported. So it starts no thread and no driver, and a process that uses no device stays
quiet.
"""

from __future__ import annotations

import argparse
import atexit
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch

from autoplace._torch import proofs
from autoplace.auto import limits, session
from autoplace.errors import PlacementError
from autoplace.hardware.devices import rank_variable
from autoplace.launch import receipt, settings
from autoplace.text.console import say


def start_if_asked() -> None:
    try:
        options = settings.from_environment()
        if options is not None:
            start(options)
    except (ValueError, PlacementError) as error:
        receipt.confirm()
        say(f"Nothing is paged in this process. {error}")


def complaint_about(options: argparse.Namespace) -> str | None:
    """What is wrong with the limits, if the devices are known already."""
    try:
        if torch.accelerator.current_accelerator() is not None and torch.get_device_module().is_initialized():
            limits.read(options.memory)
    except PlacementError as error:
        return str(error)
    return None


def start(options: argparse.Namespace) -> None:
    for feature in (proofs.PAGING, proofs.REPAIR) if options.repair else (proofs.PAGING,):
        feature.require(on_this_thread=True)
    started = session.enable(None, options.speeds and settings.read_speeds(options.speeds), options.repair)

    def before_first_device() -> limits.Limits:
        receipt.confirm()
        return limits.read(options.memory)

    started._pager.defer_limits(before_first_device)
    if torch.accelerator.current_accelerator() is None:  # this build of torch could not use a GPU anyway
        receipt.confirm()
    # Exit handlers run after the script's threads, and paging stays on for those that run later.
    atexit.unregister(_finish)  # if a launcher has been started by another
    atexit.register(_finish, started, options.report, os.getpid(), time.time())


def _finish(started: session.Session, report: Path | None, process: int, began: float) -> None:
    if os.getpid() != process:
        return
    if (error := getattr(sys, "last_value", None)) is not None:
        started._observer.note_end(error)
    started._observer.finish()
    if report is not None:
        rank = rank_variable("RANK", default=0)
        _write_report(started, report.with_stem(f"{report.stem}.{rank}") if rank else report, began)


def _write_report(started: session.Session, path: Path, began: float) -> None:
    """Several processes may have been given the path. One that paged nothing leaves another's page as it is."""
    is_a_helper = not started._pager.readings() and multiprocessing.parent_process() is not None
    is_anothers = not started._pager.is_busy and path.exists() and path.stat().st_mtime >= began
    if is_a_helper or is_anothers:
        return
    if not settings.may_replace(path):
        say(f"The report has not been written, since it would replace {path}.")
        return
    try:
        path.write_text(started._observer.page(), encoding="utf-8")
        say(f"The report is in {path}.")
    except OSError as error:
        say(f"The report could not be written to {path}: {error.strerror}.")
