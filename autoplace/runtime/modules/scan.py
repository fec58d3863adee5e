"""Finding each module's home, and noticing when it changes."""

from __future__ import annotations

import dataclasses
import inspect
import operator
import weakref
from typing import Any

import torch
from torch import nn

from autoplace._torch import module_api
from autoplace.components import join
from autoplace.interop.libraries import declared_skip_keys, is_library_class
from autoplace.interop.offloading import execution_device
from autoplace.runtime.modules.state import Site, site_of
from autoplace.runtime.options import Options


@dataclasses.dataclass(slots=True)
class Finding:
    module: nn.Module
    parent: Finding | None
    path: str
    options: Options
    skip_keys: frozenset[str]
    fetched_to: torch.device | None  # by an offloading hook, for the descendants too
    home: torch.device | None = None
    devices: frozenset[torch.device] = frozenset()
    # One weight that is at home: its owner, store and key.
    witness: tuple[weakref.ref[Any], int, str] | None = None
    holds_user_code: bool = False
    holds_reader_of_lengths: bool = False


def survey(site: Site) -> list[Finding]:
    """Findings for a module and its descendants, parents first."""
    root = site.module()
    assert root is not None
    findings = [Finding(root, None, site.path, site.options, site.skip_keys | site.options.skip_keys, None)]
    by_module = {id(root): findings[0]}
    finished: list[Finding] = []
    pending = [(findings[0], iter(_begin(findings[0])))]
    while pending:
        parent, children = pending[-1]
        for name, child in children:
            if id(child) not in by_module:
                finding = by_module[id(child)] = _under(parent, name, child)
                findings.append(finding)
                pending.append((finding, iter(_begin(finding))))
                break
        else:
            finished.append(pending.pop()[0])
    for finding in finished:
        _add_descendants(finding, [by_module[id(child)] for _, child in module_api.children(finding.module)])
    return findings


def _under(parent: Finding, name: str, child: nn.Module) -> Finding:
    site = site_of(child)
    if site is not None and site.is_root:  # attached in its own right
        return Finding(child, parent, join(parent.path, name), site.options, site.options.skip_keys, parent.fetched_to)
    return Finding(child, parent, join(parent.path, name), parent.options, parent.skip_keys, parent.fetched_to)


def _begin(finding: Finding) -> list[tuple[str, nn.Module]]:
    """Fill in what the module itself says, and return its children."""
    module = finding.module
    if declared := declared_skip_keys(module):
        finding.skip_keys |= declared
    finding.holds_user_code = not is_library_class(type(module))
    finding.holds_reader_of_lengths = finding.holds_user_code and _takes_several_arguments(type(module))
    runs_on = finding.fetched_to
    if offloaded := execution_device(module):
        runs_on = offloaded[0]
        finding.fetched_to = runs_on if offloaded[1] else finding.fetched_to
    for index, store in enumerate(module_api.stores(module)):
        for key, weight in store.items():
            if weight is None or (weight.is_meta and not runs_on):
                continue
            device = runs_on or weight.device
            if finding.home is None:
                finding.home = device
                finding.witness = None if runs_on else (weakref.ref(module), index, key)
            if device not in finding.devices:
                finding.devices |= {device}
    return module_api.children(module)


def _takes_several_arguments(kind: type) -> bool:
    """A layer of one argument, such as a quantised linear layer, is never handed lengths beside its input."""
    code = getattr(getattr(kind, "forward", None), "__code__", None)
    takes_any = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return code is None or code.co_argcount + code.co_kwonlyargcount > 2 or bool(code.co_flags & takes_any)


def _add_descendants(finding: Finding, children: list[Finding]) -> None:
    for child in children:
        if not child.devices <= finding.devices:
            finding.devices |= child.devices
        finding.holds_user_code |= child.holds_user_code
        finding.holds_reader_of_lengths |= child.holds_reader_of_lengths
    if finding.home is None and len(finding.devices) == 1:
        (finding.home,) = finding.devices
        finding.witness = next((child.witness for child in children if child.witness), None)


def has_left_home(site: Site) -> bool:
    """A quick look at one weight, which catches a block that is swapped in during a forward pass."""
    if site.witness is None:
        return False
    reference, index, key = site.witness
    owner = reference()
    weight = None if owner is None else module_api.weight_at(owner, index, key)
    return weight is None or bool(weight.device != site.home)


def take_snapshot(site: Site, findings: list[Finding]) -> None:
    modules = [finding.module for finding in findings]
    site.snapshot = [weakref.ref(module) for module in modules], module_api.layout(modules)


def has_changed(site: Site) -> bool:
    """A full look at every weight and child."""
    if site.snapshot is None:
        return True
    references, layout = site.snapshot
    modules = list(map(operator.call, references))
    return None in modules or module_api.layout(modules) != layout
