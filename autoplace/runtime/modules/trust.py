"""Decides which modules run under operator repair, which costs about a microsecond per operator."""

from __future__ import annotations

from torch import nn

from autoplace._torch import module_api
from autoplace.interop.libraries import is_library_class, is_library_function
from autoplace.runtime.modules.state import Site

# These leave their fused path under any function mode, and that changes what they give for padded positions.
_FUSED_FORWARDS = (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward, nn.MultiheadAttention.forward)


def class_forward(module: nn.Module) -> object:
    return getattr(type(module), "forward", None)  # TorchScript keeps it on the instance


def has_fused_path(module: nn.Module) -> bool:
    return class_forward(module) in _FUSED_FORWARDS


def should_watch(site: Site, module: nn.Module) -> bool:
    behaviour = module_api.behaviour(module)
    if behaviour != site.behaviour:
        site.behaviour, site.forward, site.training = behaviour, vars(module).get("forward"), module.training
        site.is_library = _runs_library_code(site, module)
        site.trusted, site.needed_repair = _is_exempt(site), False
    return not site.trusted


def note_clean_run(site: Site) -> None:
    if site.is_library and len(site.devices) <= 1 and not site.needed_repair and site.options.repair == "auto":
        site.trusted |= not module_api.jit_trace()  # torch.jit.trace runs twice, and compares the source lines


def revoke(site: Site) -> None:
    site.trusted, site.needed_repair = _is_exempt(site), True


def _is_exempt(site: Site) -> bool:
    return site.options.repair == "never" or site.unwatchable


def _runs_library_code(site: Site, module: nn.Module) -> bool:
    if site.options.hooks == "boundaries" and site.holds_user_code:
        return False  # its descendants have no hooks with which to ask for watching
    forward = vars(module).get("forward") or class_forward(module)
    functions = [getattr(forward, "autoplace_wrapped", forward), *module_api.other_forward_hooks(module)]
    return is_library_class(type(module)) and all(map(is_library_function, functions))
