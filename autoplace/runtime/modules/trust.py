"""Decides which modules run under operator repair, which costs about a microsecond per operator."""

from typing import Any

from torch import nn

from autoplace._torch import module_api
from autoplace.interop.libraries import is_library_class, is_library_function
from autoplace.runtime.modules.closed_code import Closed, closed_forward
from autoplace.runtime.modules.scan import ModuleScan
from autoplace.runtime.options import Options


class Trust:
    """What one module's calls have shown since it was scanned. A trusted module runs unwatched."""

    __slots__ = (
        *("_behaviour", "_may_be_closed", "_options", "_scan"),
        *("always_watched", "closed", "forward", "is_library", "needed_repair", "training", "trusted"),
    )

    def __init__(self, scan: ModuleScan, options: Options) -> None:
        self._scan, self._options = scan, options
        self._behaviour: object = None
        self.forward: object = None
        self.training: object = None
        self.closed: Closed | None = None  # why the user's own code is trusted
        self.is_library = self.trusted = self.needed_repair = self._may_be_closed = self.always_watched = False

    def should_watch(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        behaviour = module_api.behaviour(module)
        if behaviour != self._behaviour:
            self._behaviour, self.forward, self.training = behaviour, vars(module).get("forward"), module.training
            self.is_library = self._runs_library_code(module)
            self.trusted, self.needed_repair, self.closed = self._is_exempt(), False, None
            self.always_watched = False
            # A replaced `forward` is not the class's, unless it is our own wrapper around that.
            is_plain = self.forward is None or getattr(self.forward, "autoplace_replaces_nothing", False) is True
            has_hooks = module_api.other_forward_hooks(module)
            self._may_be_closed = is_plain and not has_hooks and self._options.hooks == "all"
        return not self.trusted or (self.closed is not None and not self.closed.holds(module, args, kwargs))

    def note_clean_run(self, module: nn.Module) -> None:
        # torch.jit.trace runs twice, and compares the source lines.
        if self.trusted or self.always_watched or len(self._scan.devices) > 1 or module_api.jit_trace():
            return
        if self.needed_repair or self._options.repair != "auto":
            self.always_watched = True
            return
        if not self.is_library and self._may_be_closed:
            self.closed, self._may_be_closed = closed_forward(module), False
        self.trusted = self.is_library or self.closed is not None
        self.always_watched = not self.trusted

    def revoke(self) -> None:
        self.trusted, self.needed_repair = self._is_exempt(), True

    def _is_exempt(self) -> bool:
        return self._options.repair == "never" or self._scan.unwatchable

    def _runs_library_code(self, module: nn.Module) -> bool:
        if self._options.hooks == "boundaries" and self._scan.holds_user_code:
            return False  # its descendants have no hooks with which to ask for watching
        forward = vars(module).get("forward") or getattr(type(module), "forward", None)
        functions = [getattr(forward, "autoplace_wrapped", forward), *module_api.other_forward_hooks(module)]
        return is_library_class(type(module)) and all(map(is_library_function, functions))
