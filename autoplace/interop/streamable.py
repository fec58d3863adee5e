"""The one rule for which weights may wait on the host. `attach` follows it, and `plan` counts by it."""

import collections
from collections.abc import Collection, Mapping

from torch import nn

from autoplace.interop.quantised import adapter_tensors
from autoplace.structure.components import ancestors, join

Modules = Mapping[str, tuple[str, nn.Module]]  # by path, each with its component's name


def modules_of(components: Mapping[str, nn.Module]) -> Modules:
    return {join(name, path): (name, x) for name, model in components.items() for path, x in model.named_modules()}


def streamable_weights(
    components: Mapping[str, nn.Module], paths: Collection[str], will_be_frozen: bool
) -> dict[str, list[nn.Parameter]]:
    """The weights that stream if these modules do. A module with nothing frozen is left out.

    They are its frozen parameters. With `will_be_frozen`, a module that has none yet gives all of them, since peft
    freezes a model after it is loaded. These always stay on the device: adapters, weights that another part of the
    model shares, and each component's first parameter, from which libraries learn the device.
    """
    modules = modules_of(components)
    paths = [path for path in paths if path in modules]
    adapters = set[int]().union(*map(adapter_tensors, components.values()))
    staying = _shared_weights(modules, paths) | {id(next(model.parameters(), None)) for model in components.values()}
    found = {}
    for path in paths:
        own = [weight for weight in modules[path][1].parameters() if id(weight) not in adapters]
        frozen = [weight for weight in own if not weight.requires_grad] or (own if will_be_frozen else [])
        if frozen:
            found[path] = [weight for weight in frozen if id(weight) not in staying]
    return found


def _shared_weights(modules: Modules, paths: list[str]) -> set[int]:
    users, blocks, tops = collections.defaultdict(set), set(paths), {id(modules[path][1]) for path in paths}
    for path, (_, module) in modules.items():
        top = next((key for key in ancestors(path) if key in blocks), None)
        for weight in module.parameters(recurse=False):
            users[id(weight)].add(top)
        for name, child in module.named_children():
            if join(path, name) not in modules and id(child) not in tops:
                for weight in child.parameters():  # a shared module is listed under its first name alone
                    users[id(weight)].add(top)
    return {key for key, holders in users.items() if len(holders) > 1}
