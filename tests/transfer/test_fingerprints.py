"""A fingerprint shows what kernels do to a tensor."""

import pytest
import torch

from autoplace.transfer.fingerprints import fingerprint, has_changed

CHANGES = {
    "signs": lambda x: x.neg_(),
    "order": lambda x: x.copy_(x.flip(0)),
    "rolled": lambda x: x.copy_(x.roll(1)),
    "the first sign": lambda x: x[0].neg_(),
    "the last value": lambda x: x[-1].add_(1),
    "doubled": lambda x: x.mul_(2),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_it_changes_with_the_values(change, dtype):
    generator = torch.Generator().manual_seed(0)
    for size in (2, 3, 16, 64, 255, 1024, 4099):
        for start in (0, 1):
            whole = (torch.rand(size + 16, generator=generator) + torch.arange(size + 16) % 7).to(dtype)
            tensor = whole[start : start + size]
            before = fingerprint(tensor)
            whole[start + size :] = 0
            assert not has_changed(tensor, before)
            CHANGES[change](tensor)
            assert has_changed(tensor, before), (size, start)


def test_a_tensor_without_values():
    assert not has_changed(torch.empty(0, 3), fingerprint(torch.empty(0, 3)))
