"""Guards on everything that reaches a device's memory without an operator.

A page that is out must never be read as empty, and no write to one may be lost. The mode sees to that for operators.
These files do it for the rest:

- `storages.py`, `tensors.py` and `serialisers.py`: savers and raw pointers.
- `kernels.py` and `compiled.py`: Triton, extensions and the compiler.
- `threads.py`, `signals.py` and `interrupts.py`: other threads, signal handlers and Ctrl-C.
- `exclusions.py`: what rules paging out.
- `loaders.py` and `saves.py`: the files in which pages may rest.
- `optimizers.py` and `replicas.py` cut large work into pieces, and `models.py` tells how large a model is as it moves.
- `waits.py` is installed once a card has been borrowed.
"""

from autoplace.paging.guards import (
    compiled,
    exclusions,
    interrupts,
    kernels,
    loaders,
    models,
    optimizers,
    replicas,
    saves,
    serialisers,
    signals,
    storages,
    tensors,
    threads,
)
from autoplace.paging.guards.patches import Patches


def install(patches: Patches) -> None:
    memory, process = (storages, tensors, serialisers, kernels, compiled, exclusions), (signals, interrupts, threads)
    for guards in (*memory, loaders, saves, models, optimizers, replicas, *process):
        guards.install(patches)
