"""Runs torch's real CUDA build at real size with no GPU, on a driver whose kernels only take time.

`python -m tests.nullcuda ARGUMENTS` is `python ARGUMENTS` on such null cards. docs/null-cards.md lists the settings,
and what the stand-in lacks.
"""

import os


def is_on():
    return "NULLCUDA_BUILD" in os.environ
