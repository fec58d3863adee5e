"""The command's flags and exit codes."""

import argparse
import enum
import re

import torch

from autoplace.cli.check import version
from autoplace.errors import PlacementError
from autoplace.hardware.amounts import read_amounts
from autoplace.launch.settings import read_speeds
from autoplace.planning.budgets import own_devices
from autoplace.planning.settings import FOUR_BITS, OPTIMIZERS


class Exit(enum.IntEnum):
    DONE = 0
    UNEXPECTED = 1
    BAD_ARGUMENTS = 2
    DOES_NOT_FIT = 3
    UNREADABLE_MODEL = 4
    UNWRITABLE_OUTPUT = 5
    FAULTY_MACHINE = 6
    INTERRUPTED = 130


_WIDE: dict[str, torch.dtype | str] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_DTYPES = _WIDE | {"fp8": torch.float8_e4m3fn, "int8": torch.int8} | {name: name for name in FOUR_BITS}
_EPILOG = """\
examples:
  autoplace plan ./llama --memory 22GiB,22GiB --sequence-length 4096
  autoplace plan ./FLUX.2-dev --memory 29GiB,29GiB --train --lora-rank 16 --checkpointing \\
      --assume-dtype fp8 --cpu text_encoder -o plan.json

exit codes:
  0 planned, 1 unexpected error, 2 bad arguments, 3 does not fit,
  4 the model's configs cannot be used, 5 an output cannot be written, 130 interrupted
"""


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="autoplace", description="Place a PyTorch model on several devices.")
    top.add_argument("--version", action="version", version=f"autoplace {version('autoplace') or '(not installed)'}")
    commands = top.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "check",
        help="test this machine, and print what a bug report needs",
        description="Test this machine's devices, their links and a small training step. Exits with 6 on a fault.",
    )
    commands.add_parser("run", help="run a script that was written for one large GPU on this machine's devices")
    plan = commands.add_parser(
        "plan",
        help="choose a device map for inference or training",
        description="Choose a device map for inference or training. Reads configs only, and needs no GPU.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )

    add = plan.add_argument_group("model").add_argument
    add("model", metavar="MODEL", help="a folder or Hub id of a transformers or diffusers model, or of a pipeline")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--trust-remote-code", action="store_true", help="run the model's own Python files, if it has any")
    add("--dtype", type=_wide_dtype, metavar="TYPE", help="fp32, fp16 or bf16 (default: the config's, else bf16)")
    add("--assume-dtype", type=_dtype, metavar="TYPE", help=f"store frozen weights as {', '.join(_DTYPES)}")

    add = plan.add_argument_group("devices").add_argument
    add(
        "--memory",
        type=_memory,
        metavar="SIZES",
        help="budgets, as 22GiB for each card here, 32GiB,32GiB or 0=24GB,2=90%%,cpu=64GiB (default: the free memory)",
    )
    add("--cpu", action="append", default=[], metavar="NAME", help="compute this component on the CPU; repeatable")
    add("--stream", action="store_true", help="let frozen blocks wait on the host, as few as will do")
    add(
        "--speeds",
        type=read_speeds,
        metavar="GB,TFLOPS",
        help="of the link and the device, as 24,150 (default: measured)",
    )
    add(
        "--disk-speed",
        type=_disk_speed,
        metavar="GB",
        help="GB/s, for streamed weights that RAM cannot cache (default: 2)",
    )
    add("--no-split", action="append", metavar="CLASS", help="keep modules of this class whole; repeatable")

    add = plan.add_argument_group("training").add_argument
    add("--train", action="store_true", help="plan for training; in a pipeline, of the transformer or UNet")
    add("--lora-rank", type=_count, metavar="N", help="freeze the model and adapt its linear layers at this rank")
    add("--checkpointing", action="store_true", help="use gradient checkpointing")
    add("--accumulation", action="store_true", help="keep gradients from one call to the next")
    add("--no-alternate", dest="alternate", action="store_false", help="give each card one stretch of blocks")
    add("--ddp", action="store_true", help="count DistributedDataParallel's buckets")
    add(
        "--optimizer",
        type=_optimizer,
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)}, or bytes of state per parameter (default: adamw)",
    )

    add = plan.add_argument_group("example inputs").add_argument
    add("--batch-size", "--batch", type=_count, default=1, metavar="N", help="samples per call (default: 1)")
    add(
        "--sequence-length",
        type=_count,
        default=512,
        metavar="N",
        help="text tokens, or 20 ms frames of sound (default: 512)",
    )
    add("--resolution", type=_resolution, default=(512, 512), metavar="PX", help="as 1024 or 1024x768 (default: 512)")

    add = plan.add_argument_group("output").add_argument
    add("-o", "--output", metavar="FILE", help="save the plan as JSON")
    add("--html", metavar="FILE", help="save a picture of the plan")
    add("--json", action="store_true", help="print the plan, or the error, as JSON")
    add("--debug", action="store_true", help="keep tracebacks and the libraries' warnings")
    return top


def _memory(text: str) -> dict[torch.device, int]:
    try:
        return read_amounts(text, own_devices)
    except PlacementError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _disk_speed(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d{0,6})?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not the disk's GB/s, such as 0.5 or 3")
    return float(text) * 1e9


def _dtype(text: str, known: dict[str, torch.dtype | str] = _DTYPES) -> torch.dtype | str:
    name = text.lower().removeprefix("torch.")
    for short, dtype in known.items():
        if name in (short, str(dtype).removeprefix("torch.")):
            return dtype
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(known)}")


def _wide_dtype(text: str) -> torch.dtype | str:
    return _dtype(text, _WIDE)


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _resolution(text: str) -> tuple[int, int]:
    width, separator, height = text.lower().partition("x")
    return _count(width), _count(height if separator else width)


def _optimizer(text: str) -> str | float:
    return float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else text
