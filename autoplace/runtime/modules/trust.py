"""Decides which modules run under operator repair, which costs about a microsecond per operator."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from autoplace._torch import module_api
from autoplace.interop.libraries import is_library_class, is_library_function
from autoplace.runtime.modules.closed_code import Closed, closed_forward
from autoplace.runtime.modules.scan import ModuleScan
from autoplace.runtime.options import Options
from autoplace.streaming import Block
from autoplace.transfer.fingerprints import Suspicion

_Conditions = Callable[..., bool]


class Trust:
    """What one module's calls have shown since it was scanned. A trusted module runs unwatched."""

    __slots__ = (
        *("_behaviour", "_closed", "_may_be_closed", "_options", "_scan", "conditions", "forward", "home"),
        *("is_library", "is_settled", "needed_repair", "own_key", "own_store", "training", "trusted"),
        *("may_hide_writes", "may_keep", "unheld_tensors"),
    )

    def __init__(self, scan: ModuleScan, options: Options) -> None:
        self._scan, self._options = scan, options
        self._behaviour: object = None
        self._closed: Closed | None = None  # why the user's own code is trusted
        self.is_library = self.trusted = self.needed_repair = self._may_be_closed = False
        # All that the quickest way through a call reads. A settled module is trusted, or watched for good.
        self.is_settled = False
        self.forward: object = None
        self.training: object = None
        self.home, self.own_store, self.own_key = scan.home, scan.own_store, scan.own_key
        self.conditions: _Conditions | None = None
        self.may_hide_writes, self.may_keep = Suspicion(), Suspicion()  # both concern its moved arguments
        # For each argument and kind of call: how many tensors in its memory have turned out to be only a graph's.
        self.unheld_tensors: dict[object, set[int]] = {}

    def should_watch(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        behaviour = module_api.behaviour(module)
        if behaviour != self._behaviour:
            self._behaviour, self.forward, self.training = behaviour, vars(module).get("forward"), module.training
            self.is_library = self._runs_library_code(module)
            self.trusted, self.needed_repair, self._closed = self._is_exempt(), False, None
            self._settle(self.trusted)
            # A replaced `forward` is not the class's, unless it is our own wrapper around that.
            is_plain = self.forward is None or getattr(self.forward, "autoplace_replaces_nothing", False) is True
            has_hooks = module_api.other_forward_hooks(module)
            self._may_be_closed = is_plain and not has_hooks
        return not self.trusted or (self._closed is not None and not self._closed.holds(module, args, kwargs))

    def note_clean_run(self, module: nn.Module) -> None:
        # torch.jit.trace runs twice, and compares the source lines.
        if self.is_settled or len(self._scan.devices) > 1 or self._scan.fetches or module_api.jit_trace():
            return
        if not self.needed_repair and self._options.repair == "auto":
            if not self.is_library and self._may_be_closed:
                self._closed, self._may_be_closed = closed_forward(module), False
            self.trusted = self.is_library or self._closed is not None
        self._settle(True)

    def revoke(self) -> None:
        self.trusted, self.needed_repair = self._is_exempt(), True

    def _settle(self, is_settled: bool) -> None:
        scan, closed = self._scan, self._closed
        needs_result = scan.hides_weight or (scan.is_encoder_layer and not self.training)
        self.is_settled = is_settled and not needs_result and (scan.home is not None or not scan.devices)
        self.conditions = None if closed is None else closed.holds
        if scan.block is not None:
            self.conditions = functools.partial(_while_on_device, scan.block, self.conditions)

    def _is_exempt(self) -> bool:
        return self._options.repair == "never" or self._scan.unwatchable

    def _runs_library_code(self, module: nn.Module) -> bool:
        forward = vars(module).get("forward") or getattr(type(module), "forward", None)
        functions = [getattr(forward, "autoplace_wrapped", forward), *module_api.other_forward_hooks(module)]
        return is_library_class(type(module)) and all(map(is_library_function, functions))


def _while_on_device(block: Block, others: _Conditions | None, *call: Any) -> bool:
    return block.runs_on_this_thread() and (others is None or others(*call))
