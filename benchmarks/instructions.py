"""Counts the instructions of each step with Valgrind, for differences that are smaller than timing noise."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_COUNTING = "AUTOPLACE_BENCHMARK_COUNTING"


def under_valgrind():
    return _COUNTING in os.environ


def count_in_new_process(arguments):
    """Run Python with these arguments under Callgrind, and return what `dump_each` counted there."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={folder}/out"]
        environment = os.environ | {_COUNTING: "1", "PYTHONHASHSEED": "0"}
        subprocess.run([*command, sys.executable, *arguments], env=environment, check=True)
        dumps = [path.read_text() for path in Path(folder).glob("out.*")]
    return {
        re.search(r"^desc: Trigger: dump (.*)$", dump, re.M)[1]: int(re.search(r"^totals: (\d+)", dump, re.M)[1])
        for dump in dumps
    }


def dump_each(steps):
    def control(option):
        subprocess.run(["callgrind_control", option, str(os.getpid())], check=True, capture_output=True)

    for step in [*steps.values()] * 3:
        step()
    control("--instr=on")
    for name, step in ({"nothing": lambda: None} | steps).items():
        control("--zero")
        step()
        control(f"--dump={name}")
