"""Steps at real size on null cards, beside the alternatives: `python -m benchmarks.real_size [TABLE ...]`.

Each cell is one process of `one_job.py`, as a multiple of the same step on one card that holds everything. Times are
modelled, and are never a GPU's. Exits with 1 if a target is missed.
"""

import argparse
import functools
import json
import subprocess
import sys
from typing import NamedTuple

from tests.nullcuda.build import environment

LARGE_CARD, ANY_RAM = "192", 512
PATIENCE = 900  # seconds for one process
STEPS = {"launcher": 8}  # the later half are timed; paging needs a few to learn the step
ESTIMATE_WITHIN = 0.1


class Row(NamedTuple):
    job: str
    cards: str  # GiB
    target: float | None = None
    ram: int = ANY_RAM
    link: float = 24  # GB/s between the host and a card; a copy between cards has half of it
    tflops: str = "150"

    def machine(self):
        parts = [f"{self.cards.replace(',', ' + ')} GiB"]
        parts += [f"{self.ram} GiB of RAM"] * (self.ram != ANY_RAM) + [f"{self.link:g} GB/s"] * (self.link != 24)
        return ", ".join(parts + [f"{self.tflops.replace(',', ' + ')} TFLOPS"] * ("," in self.tflops))


PLANNED = [
    Row("flux2 --px 512", "48,48", 0.78),
    Row("flux2 --fp8", "24,24", 0.77),
    Row("flux2 --px 512", "48,48", 0.85, link=6),
    Row("flux2 --px 512", "48,48", link=0.5),
    Row("flux2 --fp8 --px 512", "32,16"),
    Row("flux2 --fp8 --px 512", "32,32", tflops="150,75"),
    Row("flux2 --fp8 --px 512", "16,16,16"),
    Row("llama-lora", "16,16"),
    Row("llama-full --tokens 4096", "48,48"),
    Row("wan --px 512", "24,24"),
    Row("llama-decode", "12,12"),
]
PAGED = [
    Row("flux2 --fp8", "24", 1.05, ram=64),
    Row("flux2 --fp8", "24", 1.10, ram=32),
    Row("flux2 --fp8", "12", 1.10, ram=64),
    Row("flux2 --fp8 --px 512", "24", 1.12, ram=64),
    Row("flux2 --fp8 --px 512,768,1024 --steps 12", "24", 1.15, ram=64),
    Row("flux2 --px 512", "24", 1.60, ram=128),
    Row("flux2 --px 512", "24", 2.0, ram=64),
    Row("llama-full --tokens 4096", "24", 1.85, ram=128),
    Row("flux2 --fp8", "24,24", 0.80, ram=32),
    Row("flux2 --fp8", "24,12", 0.90, ram=64),
    Row("flux2 --px 512", "48,48", 0.85, ram=128),
    Row("flux2 --px 512", "24,24", 1.00, ram=128),
    Row("llama-full --tokens 4096", "24,24", 1.40, ram=128),
    Row("flux2 --px 512", "96", ram=128),
    *(Row(f"flux2 --quantise {name}", cards, ram=64) for name in ("torchao", "quanto") for cards in ("24", "24,24")),
    *(Row("flux2 --quantise bitsandbytes", cards, ram=64) for cards in ("16", "16,16")),
    *(Row("flux2 --px 512 --compile", cards, ram=128) for cards in ("24", "24,24")),
    *(Row("flux2-sample --fp8", cards, ram=64) for cards in ("24", "24,24")),
    *(Row("llama-decode", cards, ram=64) for cards in ("12", "12,12")),
    Row("sdxl", "3", ram=32),
]


@functools.cache
def run(row, way):
    """The job's last line, or the reason why it has none."""
    command = [sys.executable, "-m", "benchmarks.one_job", "--steps", str(STEPS.get(way, 4)), *row.job.split()]
    machine = environment(cards=row.cards, ram=row.ram, link=row.link, tflops=row.tflops)
    try:
        done = subprocess.run([*command, "--way", way], env=machine, capture_output=True, text=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        return "too slow"
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        print(f"<!-- {row.job} on {row.machine()}, {way}: {reason[:200]} -->", file=sys.stderr)
        return "does not fit" if "OutOfMemory" in done.stderr or "DoesNotFit" in done.stderr else "fails"
    result = json.loads(done.stdout.splitlines()[-1])
    return "out of RAM" if result["host_gib"] > row.ram else result


def reference(row):
    return run(Row(row.job, LARGE_CARD), "whole")["seconds"]


def multiple(row, way):
    result = run(row._replace(target=None), way)
    return result if isinstance(result, str) else f"{result['seconds'] / reference(row):.2f}"


def planned_row(row, with_peers):
    """Its cells, and what it has missed."""
    ours, one_cut = (run(row._replace(target=None), way) for way in ("plan", "one-cut"))
    cells = [multiple(row, "plan"), multiple(row, "one-cut"), multiple(row, "accelerate") if with_peers else ""]
    if isinstance(ours, str) or isinstance(one_cut, str):
        return [*cells, "", ""], ["it did not run"]
    estimate = (ours["planned_seconds"] or 0) / ours["seconds"]
    peaks = [planned / peak for planned, peak in zip(ours["planned_gib"], ours["peak_gib"], strict=True)]
    missed = over_target(row, ours)
    if ours["planned_seconds"]:
        missed += ["slower than one cut"] * (float(cells[0]) > float(cells[1]))
        missed += [f"an estimate of {estimate:.2f}"] * (abs(estimate - 1) > ESTIMATE_WITHIN)
        missed += [f"a planned peak of {min(peaks):.2f}"] * (min(peaks) <= 0.98)
    return [*cells, f"{estimate:.2f}" if estimate else "", ", ".join(f"{peak:.2f}" for peak in peaks)], missed


def over_target(row, result):
    found = result["seconds"] / reference(row)
    return [f"{found:.3f}, with a target of {row.target}"] if row.target and found > row.target else []


def paged_row(row, with_peers):
    ours = run(row._replace(target=None), "launcher")
    cells = [multiple(row, "launcher")]
    if isinstance(ours, str):
        return [*cells, *[""] * 7], ["it did not run"]
    alone = run(Row(row.job, LARGE_CARD), "whole")["python_seconds"]
    cells += [f"{ours['python_seconds']:.2f} / {alone:.2f}", f"{ours['up_gb']:.0f}", f"{ours['flushes']:.1f}"]
    cells.append(f"{ours['host_gib']:.0f}")
    missed = over_target(row, ours) + ["a steady step flushes"] * bool(ours["flushes"])
    if not with_peers:
        return [*cells, "", "", ""], missed
    # These do not look at the RAM, so one run serves every amount of it.
    for way in ("stream", "accelerate", "groups"):
        result = run(row._replace(target=None, ram=ANY_RAM), way)
        is_too_large = not isinstance(result, str) and result["host_gib"] > row.ram
        cells.append("out of RAM" if is_too_large else multiple(row._replace(ram=ANY_RAM), way))
    return cells, missed


COSTS = ["Python, s: paged / alone", "Uploaded, GB", "Flushes", "RAM, GiB"]
TABLES = {
    "planned": (PLANNED, planned_row, ["Plan", "One cut", "accelerate", "Estimated time", "Planned peaks"]),
    "paged": (PAGED, paged_row, ["Launcher", *COSTS, "`stream=`", "accelerate", "diffusers' groups"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)} (default: both)")
    parser.add_argument("--row", type=int, action="append", help="only this row, counted from 1; repeatable")
    parser.add_argument("--peers", type=int, action="append", help="run the alternatives only in this row; repeatable")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"unknown tables: {', '.join(sorted(unknown))}")
    missed = []
    for name in options.tables or TABLES:
        rows, cells_of, titles = TABLES[name]
        print(f"\n| Job | One large card | Machine | {' | '.join(titles)} |\n{'|---' * (len(titles) + 3)}|")
        for number, row in enumerate(rows, 1):
            if not options.row or number in options.row:
                cells, misses = cells_of(row, not options.peers or number in options.peers)
                print(f"| `{row.job}` | {reference(row):.2f} s | {row.machine()} | {' | '.join(cells)} |", flush=True)
                missed += [f"{name} {number}: {miss}" for miss in misses]
    print("\n" + "\n".join(f"MISSED {each}" for each in missed) if missed else "\nAll targets met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
