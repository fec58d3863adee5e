"""Every copy that the runtime makes between devices."""

import contextlib
from collections.abc import Iterator

import torch

from autoplace._torch import checkpoint_api, tensor_api


@contextlib.contextmanager
def outside_the_model() -> Iterator[None]:
    """For work on weights, which autograd, inference mode, transforms and checkpoints must not take for the model's."""
    with torch.inference_mode(False), torch.no_grad(), tensor_api.outside_transforms():  # noqa: SIM117
        with checkpoint_api.unseen_by_selective_checkpoints():
            yield


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device)


def send_versioned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy whose version counter shows writes, even in inference mode."""
    if not torch.is_inference_mode_enabled():
        return tensor.to(device)
    with torch.inference_mode(False), torch.no_grad():
        return tensor.to(device)


def overwrite(target: torch.Tensor, copy: torch.Tensor) -> None:
    """Give `target` the values and the shape of its copy."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not (target.is_leaf and target.requires_grad)):
        if copy.shape == target.shape:
            target.copy_(copy)
        elif copy.numel() == target.numel() and target.is_contiguous():  # such as `unsqueeze_`
            target.as_strided_(copy.shape, target.view(copy.shape).stride()).copy_(copy)
        else:
            target.set_(copy.to(target.device))  # type: ignore[call-overload]
