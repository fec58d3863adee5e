"""Trainers from PyPI under the launcher, beside one large device: `python -m benchmarks.trainers [NAME ...]`.

It needs `pip install trl lightning`. Each trainer runs a script of `trainer_scripts.py` in four processes, on
simulated devices. Exits with 1 unless each runs out of memory alone, and saves the same adapter under the launcher.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from autoplace.text.sizes import format_size
from benchmarks import trainer_scripts

LAUNCHER = ("-m", "autoplace", "run")
ONE_DEVICE, TWO_DEVICES = 0.4, 0.7  # of the peak, on each


def train(name, folder, count, nbytes, launcher=()):
    words = [sys.executable, *launcher, trainer_scripts.__file__, name, folder, str(count), str(int(nbytes))]
    return subprocess.run(words, capture_output=True, text=True)


def verdict(process, folder, want):
    if process.returncode:
        return "out of memory" if "OutOfMemoryError" in process.stderr else process.stderr.splitlines()[-1]
    got = load_file(folder / trainer_scripts.ADAPTER)
    is_equal = got.keys() == want.keys() and all(torch.equal(got[key], want[key]) for key in want)
    return f"{'on both, ' if 'still sees only' in process.stderr else ''}{'equal' if is_equal else 'DIFFERENT'}"


def row(name, scratch):
    """Prints it, and returns whether all is as it should be."""
    large = train(name, scratch / "large", 1, 1 << 40)
    if large.returncode:
        sys.exit(large.stderr)
    peak, want = int(large.stdout.split()[-1]), load_file(scratch / "large" / trainer_scripts.ADAPTER)
    runs = {"alone": (2, TWO_DEVICES * peak), "one": (1, ONE_DEVICE * peak, LAUNCHER)}
    runs["two"] = (2, TWO_DEVICES * peak, LAUNCHER)
    cells = [verdict(train(name, scratch / run, *how), scratch / run, want) for run, how in runs.items()]
    print("|", " | ".join([name, format_size(peak), *cells]), "|", flush=True)
    return cells == ["out of memory", "equal", "on both, equal"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(trainer_scripts.SCRIPTS)}")
    print(f"| Trainer | Peak | Alone | One device, {ONE_DEVICE} of the peak | Two, {TWO_DEVICES} each |\n{'|---' * 5}|")
    met = []
    for name in parser.parse_args().names or trainer_scripts.SCRIPTS:
        with tempfile.TemporaryDirectory() as scratch:
            met.append(row(name, Path(scratch)))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
