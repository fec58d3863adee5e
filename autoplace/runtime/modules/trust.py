"""Decides which modules run under operator repair, which costs about a microsecond per operator."""

from torch import nn

from autoplace._torch import module_api
from autoplace.interop.libraries import is_library_class, is_library_function
from autoplace.runtime.modules.scan import ModuleScan
from autoplace.runtime.options import Options


class Trust:
    """What one module's calls have shown since it was scanned. A trusted module runs unwatched."""

    __slots__ = ("_behaviour", "_options", "_scan", "forward", "is_library", "needed_repair", "training", "trusted")

    def __init__(self, scan: ModuleScan, options: Options) -> None:
        self._scan, self._options = scan, options
        self._behaviour: object = None
        self.forward: object = None
        self.training: object = None
        self.is_library = self.trusted = self.needed_repair = False

    def should_watch(self, module: nn.Module) -> bool:
        behaviour = module_api.behaviour(module)
        if behaviour != self._behaviour:
            self._behaviour, self.forward, self.training = behaviour, vars(module).get("forward"), module.training
            self.is_library = self._runs_library_code(module)
            self.trusted, self.needed_repair = self._is_exempt(), False
        return not self.trusted

    def note_clean_run(self) -> None:
        if self.is_library and len(self._scan.devices) <= 1 and not self.needed_repair:
            # torch.jit.trace runs twice, and compares the source lines.
            self.trusted |= self._options.repair == "auto" and not module_api.jit_trace()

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
