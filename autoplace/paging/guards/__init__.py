"""Guards on everything that reaches a device's memory without an operator.

A page that is out must never be read as empty, and no write to one may be lost. The mode sees to that for operators.
These files do it for the rest: `storages.py` and `tensors.py` for savers and raw pointers, `kernels.py` for Triton and
extensions, `compiled.py` for inductor, `threads.py` for other threads, `signals.py` for signal handlers, and
`exclusions.py` for what rules paging out. `saves.py` protects pages that rest in files. `optimizers.py` and
`replicas.py` cut large work into pieces, and `models.py` tells paging how large a model is as it moves.
"""

from autoplace.paging.guards import (
    compiled,
    exclusions,
    kernels,
    models,
    optimizers,
    replicas,
    saves,
    signals,
    storages,
    tensors,
    threads,
)
from autoplace.paging.guards.patches import Patches


def install(patches: Patches) -> None:
    for guards in (
        storages,
        tensors,
        kernels,
        compiled,
        exclusions,
        saves,
        models,
        optimizers,
        replicas,
        signals,
        threads,
    ):
        guards.install(patches)
