"""`autoplace run`."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence

from autoplace.cli.arguments import _memory
from autoplace.launch import script, session

SUMMARY = "run a script that was written for one large GPU on the devices that are here"


def parser() -> argparse.ArgumentParser:
    run = argparse.ArgumentParser(
        prog="autoplace run",
        usage="%(prog)s [--memory SIZES] (SCRIPT | -m MODULE) [ARGS ...]",
        description=f"{SUMMARY[0].upper()}{SUMMARY[1:]}. All that follows the script or the module is passed to it.",
        allow_abbrev=False,
    )
    run.add_argument(
        "--memory",
        type=_memory,
        default={},
        metavar="SIZES",
        help="each device's limit, as 16GiB,16GiB or 0=24GB,2=90%%,cpu=64GiB (default: its free memory, less a margin)",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    run.add_argument("target", metavar="SCRIPT", help="a Python file, or with -m a module")
    return run


def main(argv: Sequence[str]) -> int:
    ours = _own_arguments(argv)
    options = parser().parse_args(argv[:ours])
    if not options.is_module and not os.path.exists(options.target):
        parser().error(f"there is no file {options.target!r}. To run a module, write -m before its name.")
    if options.is_module and not _is_importable(options.target.partition(".")[0]):
        parser().error(f"there is no module {options.target!r}. To run a file, leave -m out.")
    try:
        with session.launched({device.index: nbytes for device, nbytes in options.memory.items()}):
            script.run(options.target, options.is_module, argv[ours:])
    except BaseException:
        script.hide_launcher_from_traceback()
        raise
    return 0


def _own_arguments(argv: Sequence[str]) -> int:
    """How many there are, up to the script. argparse would also read the script's own flags and its `--`."""
    for index, word in enumerate(argv):
        if not word.startswith("-") and (index == 0 or argv[index - 1] != "--memory"):
            return index + 1
    return len(argv)


def _is_importable(name: str) -> bool:
    found_here = os.path.isdir(name) or os.path.isfile(f"{name}.py")  # the folder is not on the path yet
    return name.isidentifier() and (found_here or name in sys.modules or importlib.util.find_spec(name) is not None)
