"""CUDA's rule that an operator's tensors share a device, with its exceptions and its wording."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from autoplace.testing import _torch_private as private
from autoplace.testing._machine import KIND, machine

_TAKE_HOST_INDICES = {"index", "_index_put_impl_"}
# The position of a 0-d value that may be on any device.
_FETCH_VALUE = {"fill_": 1, "masked_fill_": 2, "index_fill_": 3, "_index_put_impl_": 2}
# The host needs their result, or its size, before it can go on.
WAIT_FOR_DEVICE = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}


class DeviceRule:
    """What one operator asks of its arguments' devices."""

    def __init__(self, op: private.Operator) -> None:
        arguments = private.arguments(op)
        self.name = private.base_name(op)
        self.positional = [argument.name for argument in arguments if not argument.keyword_only]
        self.outs = [argument.name for argument in arguments if argument.is_out]
        self.checks_all = private.full_name(op) in private.operators_with_device_check()

    def count_syncs(self, args: Sequence[Any], index: int) -> None:
        if self.name in WAIT_FOR_DEVICE or (
            self.name == "index" and any(x.dtype == torch.bool and not x.is_cpu for x in _tensors(args[1]))
        ):
            machine.count_sync(index)

    def check_mixed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device:
        """Return the device on which arguments from several devices are combined, or raise as CUDA does."""
        outs = [(name, kwargs[name]) for name in self.outs]
        if self.checks_all:
            self._check_each([*outs, *zip(self.positional, args, strict=False)])
        fetched = self._fetched(args)
        exact = [*_tensors(self._written_or_masked(args)), *_tensors([value for _, value in outs])]
        others = [x for x in _tensors([*args, *kwargs.values()]) if not any(x is y for y in fetched)]
        devices = [x.device for x in exact] + [x.device for x in others if x.dim() or not x.is_cpu]
        found = sorted(dict.fromkeys(devices), key=lambda device: device.type == "cpu")
        if len(found) > 1:
            raise RuntimeError(
                "Expected all tensors to be on the same device, "
                f"but found at least two devices, {found[0]} and {found[1]}!"
            )
        device = found[0] if found else args[0].device
        for x in fetched:
            machine.count_copy(x.device, device, x.numel() * x.element_size())
        return device

    def _check_each(self, named: Sequence[tuple[str, Any]]) -> None:
        common = None
        for name, value in named:
            for tensor in _tensors([value]):
                common = common or tensor.device
                if tensor.device != common:
                    raise RuntimeError(
                        f"Expected all tensors to be on the same device, but got {name} is on {tensor.device}, "
                        f"different from other tensors on {common} "
                        f"(when checking argument in method wrapper_{KIND}_{self.name})"
                    )

    def _written_or_masked(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments that get no exception for being a 0-d host tensor."""
        if self.name == "masked_fill_":
            return args if args[0].is_cpu else args[:2]
        return args[:1] if self.name.endswith("_") else ()

    def _fetched(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """What the CUDA kernel itself brings to the device of its first argument."""
        fetched = []
        if self.name in _TAKE_HOST_INDICES:
            fetched = list(_tensors(args[1]))
            if any(not x.is_cpu and x.device != args[0].device for x in fetched):
                raise RuntimeError(
                    f"indices should be either on cpu or on the same device as the indexed tensor ({args[0].device})"
                )
        elif self.name == "bernoulli_" and not args[0].is_cpu:
            fetched = list(_tensors(args[1:]))
        if self.name in _FETCH_VALUE:
            value = args[_FETCH_VALUE[self.name]]
            if isinstance(value, torch.Tensor) and value.dim() == 0 and not value.is_cpu:
                fetched.append(value)
        return fetched


def _tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)
