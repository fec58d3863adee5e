"""Code that runs before each step of every optimizer, for as long as something needs it."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle


class StepHook:
    def __init__(self, before_step: Callable[[Optimizer], None]) -> None:
        self._before_step = before_step
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()
        self._handle: RemovableHandle | None = None

    def add_user(self, user: object) -> None:
        self._users.add(user)
        if self._handle is None:
            self._handle = register_optimizer_step_pre_hook(self._run)

    def remove_user(self, user: object) -> None:
        self._users.discard(user)
        if not self._users and self._handle is not None:
            self._handle.remove()
            self._handle = None

    def _run(self, optimizer: Optimizer, *_: object) -> None:
        if self._users:
            self._before_step(optimizer)
