"""torch's samples of its operators, with operands paged out or on another device.

`python -m tests.paging.operator_samples [DEVICES]` runs all.
"""

import contextlib
import gc
import io
import itertools
import sys
import warnings

import torch
from torch.utils import _pytree as pytree

import autoplace
from autoplace._torch import storage_api
from autoplace.paging import card, room
from autoplace.paging.mode import MODE
from autoplace.testing import simulate
from tests.paging.support import SPEEDS, borrow, on_host, seated_on, send_away

DTYPES = (torch.float32, torch.complex64, torch.int64)
SAMPLES = 4


def pairs():
    from torch.testing._internal.common_methods_invocations import op_db

    # The values of `empty` and its kind are whatever the memory held.
    defined = [
        info for info in op_db if not getattr(info, "has_nondeterministic_output", False) and "empty" not in info.name
    ]
    return [(info, dtype) for info in defined for dtype in DTYPES if info.supports_dtype(dtype, "cpu")]


def evict_everything(tensors):
    """With a borrowed device, they first go there."""
    ledger = MODE.ledger
    if ledger is not None:
        if ledger.lender is not None:
            send_away(*tensors)
        with ledger.lock:
            ledger.wake()
            ledger.settle()
            for each in ledger.cards.values():
                room.force(each, 1 << 60, ledger.holds.keys())


def run(info, sample):
    """Outputs, operands afterwards, and gradients."""

    def to_device(x):
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
            return "sim:0" if isinstance(x, str) and x == "cpu" else x
        whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(0)  # with its gaps, for `as_strided`
        return whole.as_strided(x.shape, x.stride(), x.storage_offset()).requires_grad_(x.requires_grad)

    torch.manual_seed(0)
    first, args, kwargs = operands = pytree.tree_map(to_device, (sample.input, sample.args, sample.kwargs))
    tensors = [x for x in pytree.tree_leaves(operands) if isinstance(x, torch.Tensor)]
    evict_everything(tensors)
    outputs = [x for x in pytree.tree_leaves(info.op(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]
    losses = [x.abs().sum() for x in outputs if x.requires_grad]
    evict_everything(tensors + outputs)
    gradients = losses and torch.autograd.grad(sum(losses), [x for x in tensors if x.requires_grad], allow_unused=True)
    evict_everything(tensors + outputs)
    return on_host([outputs, tensors, list(gradients)])


def check(info, dtype, is_lent=False):
    """Returns how many samples were compared. Those that plain torch refuses on a simulated device are left out."""
    torch.manual_seed(0)
    has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu") and dtype != torch.int64
    wanted = []
    for sample in itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=has_gradients), SAMPLES):
        with contextlib.suppress(Exception):
            wanted.append((sample, run(info, sample)))
    with contextlib.redirect_stderr(io.StringIO()), autoplace.enable(speeds=SPEEDS):
        if is_lent:
            borrow(1)
        for number, (sample, want) in enumerate(wanted):
            with seated_on(1) if is_lent and number % 2 else contextlib.nullcontext():
                got = run(info, sample)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True)
    return len(wanted)


@contextlib.contextmanager
def every_storage_a_page():
    """Without a mirror, so that an operand which was not brought back fails."""
    before = card._ALWAYS_A_PAGE, storage_api.CAN_MIRROR
    card._ALWAYS_A_PAGE, storage_api.CAN_MIRROR = 1, False
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        card._ALWAYS_A_PAGE, storage_api.CAN_MIRROR = before


def main(devices=1):
    chosen = pairs()
    simulate(devices, "64MiB")
    torch.set_num_threads(1)
    compared = different = 0
    for info, dtype in chosen:
        gc.freeze()
        try:
            with every_storage_a_page():
                compared += check(info, dtype, devices > 1)
        except Exception as error:
            different += 1
            print(f"{info.full_name} {dtype}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
    print(f"{len(chosen)} pairs of operator and type, {compared} samples compared, {different} pairs different")
    return bool(different)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
