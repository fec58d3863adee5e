"""Every private torch API that the runtime and the planner use.

Importing these files never fails. A name that torch has dropped becomes a harmless fallback, and the proof in
`proofs.py` of the feature that needs it then fails at its first use.
"""

import re

OLDEST, NEWEST = "2.10", "2.16"


def require_version(version: str) -> None:
    """Installing autoplace never replaces a trainer's torch, so that may be too old."""
    if _numbers(version) < _numbers(OLDEST):
        raise ImportError(
            f"autoplace needs torch {OLDEST} or later, and this environment has {version}. If your trainer allows it, "
            "upgrade torch with the command that pytorch.org gives for your GPU. On Windows, a plain `pip install "
            "torch` has no GPU support."
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
