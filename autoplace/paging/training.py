"""Tells trained weights from frozen ones by how the program uses them."""

import torch
from torch import Tensor, nn

from autoplace._torch import operator_api, storage_api
from autoplace.paging.page import Page


class Training:
    def __init__(self) -> None:
        self.latest_backward = -1  # the number that torch gave that pass
        self.graphs_built = 0  # rises whenever a weight is used with gradients on
        self.is_after_backward = False  # and no model has been called since
        self.batch: int | None = None  # the first size of the latest model's first input

    def is_in_backward(self) -> bool:
        """Whether this thread runs a backward pass, which is then noted as the latest."""
        number = operator_api.backward_pass_id()
        if number >= 0:
            self.latest_backward, self.is_after_backward = number, True
        return number >= 0

    def note_call(self, inputs: list[Tensor]) -> None:
        """The script is calling a model."""
        self.is_after_backward = False
        self.batch = next((tensor.size(0) for tensor in inputs if tensor.dim() > 1), self.batch)

    def note_use(self, page: Page, tensor: Tensor) -> None:
        """An operator has been given `tensor`, which lies in the page."""
        if not isinstance(tensor, nn.Parameter):
            return
        if tensor.requires_grad and torch.is_grad_enabled():
            self.graphs_built += 1
            page.note_training()
        else:
            page.note_reading(may_be_trained=tensor.requires_grad or bool(storage_api.gradient_of(tensor)))
