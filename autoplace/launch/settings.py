"""The launcher's flags, which are also what the variable `AUTOPLACE` holds."""

import argparse
import os
import re
import shlex
from pathlib import Path
from typing import NoReturn

from autoplace.text.sizes import NUMBER, parse_size

VARIABLE = "AUTOPLACE"
TAKE_A_VALUE = ("--memory", "--speeds", "--report")
_ON, _OFF = ("1", "true", "on", "yes"), ("", "0", "false", "off", "no")
_MOST_GIBIBYTES, _MOST_MEBIBYTES = 1024, 200_000  # a smaller number without a unit was surely not meant as bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--memory",
        type=_memory,
        metavar="SIZES",
        help="limits, as 16GiB for each card, 16GiB,24GiB or 0=24GB,2=90%%,cpu=64GiB (default: what is free)",
    )
    add("--repair", action="store_true", help="move tensors to the device on which they are needed")
    add("--report", type=_report, metavar="FILE", help="save a picture of what fills the devices, as HTML")
    add("--speeds", type=_speeds, metavar="GB,TFLOPS", help="of the link and the device, as 24,150 (default: measured)")


def to_environment(options: argparse.Namespace) -> None:
    given = {flag: getattr(options, flag.lstrip("-")) for flag in TAKE_A_VALUE}
    words = [f"{flag}={value}" for flag, value in given.items() if value is not None] + ["--repair"] * options.repair
    os.environ[VARIABLE] = shlex.join(words) or _ON[0]


def from_environment() -> argparse.Namespace | None:
    """None if the variable does not ask for paging.

    Raises:
        ValueError: It cannot be read.
    """
    text = os.environ.get(VARIABLE, "").strip()
    if re.fullmatch(r'"[^"]*"', text):  # in a batch file, `set NAME="..."` keeps the quotes
        text = text[1:-1].strip()
    if text.lower() in _OFF:
        return None
    words = shlex.shlex("" if text.lower() in _ON else text, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""  # a path may have backslashes
    parser = _Raising(add_help=False, allow_abbrev=False)
    add_flags(parser)
    try:
        return parser.parse_args(list(words))
    except ValueError as error:
        raise ValueError(
            f"{VARIABLE}={text} is not understood ({error}). Set it to 1, or to flags of `autoplace run`."
        ) from None


class _Raising(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def missing_unit(memory: str) -> str | None:
    """The complaint about a number that has none."""
    for amount in _amounts(memory):
        if amount.isdecimal() and 0 < int(amount) < _MOST_MEBIBYTES:
            return f"{amount} has no unit. Write {amount}{'GiB' if int(amount) < _MOST_GIBIBYTES else 'MiB'}."
    return None


def read_speeds(text: str) -> dict[str, float]:
    if not (match := re.fullmatch(r"(\d+\.?\d*), *(\d+\.?\d*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not the link's GB/s and the device's TFLOPS, such as 24,150")
    return {"link": float(match[1]) * 1e9, "flops": float(match[2]) * 1e12}


def _speeds(text: str) -> str:
    if not all(read_speeds(text).values()):
        raise argparse.ArgumentTypeError("a speed cannot be 0")
    return text


def _amounts(memory: str) -> list[str]:
    return [entry.rpartition("=")[2].strip() for entry in memory.split(",")]


def _memory(text: str) -> str:
    """The devices are checked at their first use, since to count them may fix which ones are visible."""
    if complaint := missing_unit(text):
        raise argparse.ArgumentTypeError(complaint)
    for amount in _amounts(text):
        share = re.fullmatch(NUMBER + "%", amount)
        size = float(share[1]) if share and float(share[1]) <= 100 else parse_size(amount)
        if size is None:
            raise argparse.ArgumentTypeError(f"{amount!r} is not an amount of memory. Write it as 16GiB or 90%.")
        if not size:
            raise argparse.ArgumentTypeError(
                "A limit of 0 leaves no memory. To leave a card out, name only the others."
            )
    return text


def _report(text: str) -> Path:
    """It is checked now and not after hours of training. The script may change the working folder."""
    path = Path(text).expanduser().absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(
            f"the report cannot be written to {path}. Name a file in a folder that exists."
        )
    if not may_replace(path):
        raise argparse.ArgumentTypeError(f"the report would replace {path}. Name a page for it, such as run.html.")
    return path


def may_replace(path: Path) -> bool:
    if path.suffix.lower() in (".html", ".htm"):
        return True
    return path.suffix != ".py" and not path.exists()
