"""`autoplace run`."""

import argparse
import atexit
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Sequence

from autoplace.launch import command, receipt, script, settings

SUMMARY = "run a script or a command that was written for one large GPU on the devices that are here"


def parser() -> argparse.ArgumentParser:
    run = argparse.ArgumentParser(
        prog="autoplace run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]",
        description=f"{SUMMARY[0].upper()}{SUMMARY[1:]}. All that follows its name is passed to it.",
        allow_abbrev=False,
    )
    settings.add_flags(run)
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    run.add_argument("target", metavar="SCRIPT", help="a Python file, any other command, or with -m a module")
    return run


def main(argv: Sequence[str]) -> int:
    ours = _own_arguments(argv)
    try:
        inherited = settings.from_environment()
    except ValueError as error:
        parser().error(str(error))
    options = parser().parse_args(argv[:ours], inherited)
    if options.is_module and not _is_importable(options.target.partition(".")[0]):
        parser().error(f"there is no module {options.target!r}. To run a file or a command, leave -m out.")
    if options.is_module or command.is_python(options.target):
        return _run_here(options, argv[ours:])
    words = command.find(options.target)
    if words is None:
        parser().error(
            f"there is no file {options.target!r}, and no such command. To run a module, write -m before it."
        )
    if command.has_windows_line_ends(words):
        parser().error(f"{options.target} has Windows' line ends, which a shell cannot read. Save it with LF.")
    settings.to_environment(options)
    waiting = receipt.expect()
    try:
        return command.run([*words, *argv[ours:]], waiting)
    except OSError as error:
        receipt.confirm()
        parser().error(f"{options.target} cannot be started: {error.strerror}.")


def _run_here(options: argparse.Namespace, arguments: Sequence[str]) -> int:
    starts_now = "torch" in sys.modules or not _is_started_by_torch()
    if starts_now:
        os.environ.pop(settings.VARIABLE, None)
        importlib.import_module("autoplace")._load()
        from_environment = importlib.import_module("autoplace.auto.from_environment")
        if complaint := from_environment.complaint_about(options):
            parser().error(complaint)
    settings.to_environment(options)
    atexit.register(_finish, receipt.expect(), os.getpid())
    if starts_now:
        from_environment.start(options)
    try:
        script.run(options.target, options.is_module, arguments)
    except BaseException:
        script.hide_launcher_from_traceback()
        raise
    return 0


def _finish(waiting: str, process: int) -> None:
    if os.getpid() == process:
        receipt.complain_if_missing(waiting)


def _is_started_by_torch() -> bool:
    """Not if this is a copy that has not been installed."""
    is_allowed = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1"
    return is_allowed and bool(importlib.metadata.entry_points(group="torch.backends", name="autoplace"))


def _own_arguments(argv: Sequence[str]) -> int:
    """How many there are, up to the script. argparse would also read the script's own flags and its `--`."""
    for index, word in enumerate(argv):
        if not word.startswith("-") and (index == 0 or argv[index - 1] not in settings.TAKE_A_VALUE):
            return index + 1
    return len(argv)


def _is_importable(name: str) -> bool:
    found_here = os.path.isdir(name) or os.path.isfile(f"{name}.py")  # the folder is not on the path yet
    return name.isidentifier() and (found_here or name in sys.modules or importlib.util.find_spec(name) is not None)
