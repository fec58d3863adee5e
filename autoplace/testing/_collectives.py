"""Sends torch.distributed's operators through the process group's CPU backend, so that gloo joins simulated ranks."""

from __future__ import annotations

import warnings

import torch

from autoplace.testing import _torch_private as private
from autoplace.testing._host_kernel import HostKernel


def register(library: torch.library.Library) -> None:
    with warnings.catch_warnings():
        # torch's own kernels look for a backend of this device type, and there is none.
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op in private.collectives():
            library.impl(op, private.unobserved(HostKernel(op)), private.BACKEND_KEY)
