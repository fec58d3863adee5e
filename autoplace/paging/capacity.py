"""How much of a device this process may fill, and holding torch's allocator to that.

The allocator's own limit is a share of the device's total memory, whatever other programs take. So the share is
worked out from what is free. It is set at once if the user gave a limit, and on Windows, whose driver would
otherwise spill into RAM and raise no error. Elsewhere it is set when paging starts, to leave cuBLAS and newly loaded
kernels a little memory of their own.
"""

import torch

from autoplace.hardware.devices import has_windows_driver

_MARGIN = 1 / 64  # of the device
_GPU, _MARGIN_OF_A_GPU = 4 << 30, 512 << 20  # the least on a device of that size or more


class Capacity:
    def __init__(self, device: torch.device, limit: int | None) -> None:
        self.device, self.limit = device, limit
        self.nbytes = 0
        self.flushes = 0  # how often the allocator has had to empty its cache, which waits for the device
        self._backend = torch.get_device_module(device.type)
        self._own_share: float | None = None  # the share that is set, if it was set here
        self._scripts_share = 1.0
        self._has_margin = True
        self.read()
        if limit is not None or has_windows_driver():
            self.enforce()

    def allocated(self) -> int:
        """It also reads `flushes`, which costs no more."""
        statistics = torch.accelerator.memory_stats(self.device.index)
        self.flushes = statistics.get("num_alloc_retries", 0)
        return int(statistics.get("allocated_bytes.all.current", 0))

    def read(self) -> None:
        """Ask the device again. Other programs come and go, and the script may set a share of its own."""
        free, self._total = torch.accelerator.get_memory_info(self.device.index)
        share = self._share()
        if share != self._own_share:
            self._scripts_share, self._own_share = share, None
        reachable = free + self.reserved()
        margin = max(_MARGIN * self._total, _MARGIN_OF_A_GPU * (self._total >= _GPU)) * self._has_margin
        limits = [reachable - margin, self._scripts_share * self._total, self.limit]
        self.nbytes = max(int(min(each for each in limits if each is not None)), 0)

    def enforce(self) -> None:
        self._set_share(min(self.nbytes / max(self._total, 1), 1.0))
        self._own_share = self._share()

    def give_up_margin(self) -> bool:
        """Offer all that plain torch would have had. False if that was done before."""
        had_margin, self._has_margin = self._has_margin, False
        self.read()
        self.enforce()
        return had_margin

    def empty_cache(self) -> None:
        torch.accelerator.empty_cache()

    def reserved(self) -> int:
        return int(torch.accelerator.memory_reserved(self.device.index))

    def close(self) -> None:
        if self._share() == self._own_share:
            self._set_share(self._scripts_share)

    def _share(self) -> float:
        try:
            return float(self._backend.get_per_process_memory_fraction(self.device.index))
        except (AttributeError, RuntimeError):  # not every backend or allocator has one
            return 1.0

    def _set_share(self, share: float) -> None:
        setter = getattr(self._backend, "set_per_process_memory_fraction", None)
        if setter is not None:
            setter(share, self.device.index)
