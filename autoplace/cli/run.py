"""`autoplace run`."""

import argparse
import atexit
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from autoplace.auto.session import Session, enable
from autoplace.cli import script
from autoplace.cli.arguments import _speeds
from autoplace.errors import PlacementError
from autoplace.hardware.devices import rank_variable
from autoplace.text.console import say

SUMMARY = "run a script that was written for one large GPU on the devices that are here"
_TAKE_A_VALUE = ("--memory", "--speeds", "--report")


def parser() -> argparse.ArgumentParser:
    run = argparse.ArgumentParser(
        prog="autoplace run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        description=f"{SUMMARY[0].upper()}{SUMMARY[1:]}. All that follows the script or the module is passed to it.",
        allow_abbrev=False,
    )
    add = run.add_argument
    add(
        "--memory",
        metavar="SIZES",
        help="limits, as 16GiB for each card, 16GiB,24GiB or 0=24GB,2=90%%,cpu=64GiB (default: what is free)",
    )
    add("--repair", action="store_true", help="move tensors to the device on which they are needed")
    add("--report", type=Path, metavar="FILE", help="save a picture of what fills the devices, as HTML")
    add("--speeds", type=_speeds, metavar="GB,TFLOPS", help="of the link and the device, as 24,150 (default: measured)")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("target", metavar="SCRIPT", help="a Python file, or with -m a module")
    return run


def main(argv: Sequence[str]) -> int:
    ours = _own_arguments(argv)
    options = parser().parse_args(argv[:ours])
    if not options.is_module and not os.path.exists(options.target):
        parser().error(f"there is no file {options.target!r}. To run a module, write -m before its name.")
    if options.is_module and not _is_importable(options.target.partition(".")[0]):
        parser().error(f"there is no module {options.target!r}. To run a file, leave -m out.")
    report = options.report and _report_path(options.report)
    try:
        session = enable(options.memory, options.speeds, options.repair)
    except PlacementError as error:
        parser().error(str(error))
    # Exit handlers run last to first, and after the script's threads, so all of those are still paged.
    atexit.register(_finish, session, report, os.getpid())
    try:
        script.run(options.target, options.is_module, argv[ours:])
    except BaseException as error:
        session._observer.note_end(error)
        script.hide_launcher_from_traceback()
        raise
    return 0


def _finish(session: Session, report: Path | None, process: int) -> None:
    if os.getpid() != process:
        return
    session._observer.finish()
    if report is not None:
        try:
            report.write_text(session._observer.page(), encoding="utf-8")
            say(f"The report is in {report}.")
        except OSError as error:
            say(f"The report could not be written to {report}: {error.strerror}.")


def _report_path(path: Path) -> Path:
    """It is checked now and not after hours of training. The script may change the working folder."""
    path = path.expanduser().absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        parser().error(f"the report cannot be written to {path}. Name a file in a folder that exists.")
    rank = rank_variable("RANK", default=0)
    own = path.with_stem(f"{path.stem}.{rank}") if rank else path
    if path.suffix == ".py" or (own.exists() and own.suffix.lower() not in (".html", ".htm")):
        parser().error(f"the report would replace {own}. Name a page for it, as in --report run.html train.py.")
    return own


def _own_arguments(argv: Sequence[str]) -> int:
    """How many there are, up to the script. argparse would also read the script's own flags and its `--`."""
    for index, word in enumerate(argv):
        if not word.startswith("-") and (index == 0 or argv[index - 1] not in _TAKE_A_VALUE):
            return index + 1
    return len(argv)


def _is_importable(name: str) -> bool:
    found_here = os.path.isdir(name) or os.path.isfile(f"{name}.py")  # the folder is not on the path yet
    return name.isidentifier() and (found_here or name in sys.modules or importlib.util.find_spec(name) is not None)
