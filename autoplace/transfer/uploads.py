"""Uploads that overlap with compute, for streamed weights and for pages.

Memory is allocated on a compute stream and filled on a side stream. So the side stream first waits for compute, whose
earlier jobs may still use that memory, and compute must wait for an upload before it reads or frees it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from autoplace.transfer import pinned
from autoplace.transfer.staging import Staging


class Uploader:
    """The side stream of one device, and the pinned buffers through which other host memory goes."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device.type)
        self.overlaps = hasattr(self._backend, "Stream")
        self.stream: Any = self._backend.Stream(device) if self.overlaps else None
        self._staging = Staging(self.stream, self._backend)

    def compute_stream(self) -> Any:
        return self._backend.current_stream(self._device) if self.overlaps else None

    def start(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], after: Iterable[Any]) -> Any:
        """Fill `targets`, behind all that the streams in `after` have been given. Returns the event that ends this.

        If it fails, those streams wait for what was queued, so the targets may be freed.
        """
        if self.stream is None:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
            return None
        streams, nbytes = list(after), sum(source.nbytes for source in sources)
        pinned.note_reader(self.stream)
        for stream in streams:
            self.stream.wait_stream(stream)
        try:
            # The stream's context returns to the device that was current, and would create a context on it.
            with self._backend.device(self._device.index), self._backend.stream(self.stream):
                for target, source in zip(targets, sources, strict=True):
                    if source.is_pinned() or not self._staging.upload(target, source, nbytes):
                        target.copy_(source, non_blocking=True)
            return self.stream.record_event()
        except BaseException:
            for stream in streams:
                stream.wait_stream(self.stream)
            raise

    def finish(self) -> None:
        """Wait on the host, which is about to write to what may still be uploading."""
        if self.stream is not None:
            self.stream.synchronize()
