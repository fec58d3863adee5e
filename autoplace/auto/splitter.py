"""Splits a model over the cards when its own card has to page, and another card is idle.

Paging makes a program run, and a split only makes it faster. A move gives a weight new memory, which a view, an earlier
`state_dict()` or a waiting graph would not follow. So whenever there is doubt the model stays, and is asked again at a
later call. A model is cut at most once.
"""

from __future__ import annotations

import dataclasses
import weakref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoplace._torch import hook_api, module_api, storage_api
from autoplace.auto import cut, followers, implicit
from autoplace.auto import limits as user_limits
from autoplace.auto.calls import Calls
from autoplace.errors import PlacementError
from autoplace.interop import hooks as library_hooks
from autoplace.paging.pager import Pager, Reading
from autoplace.runtime import adapters
from autoplace.runtime.modules.state import state_of
from autoplace.runtime.repair import everywhere
from autoplace.structure.device_map import DeviceMap, destinations, named_weights
from autoplace.text.console import say
from autoplace.text.lists import listed
from autoplace.text.sizes import format_size

_WORTH_SPLITTING = 1 / 50  # of the card, as a model's weights, gradients and state


@dataclasses.dataclass
class _CalledModel:
    """What is known of a module that has been called."""

    calls: int = 0
    position: int = -1  # of its card's schedule, at its previous call
    is_trained: bool = False
    is_settled: bool = False
    next_try: int = 0  # the call at which to look at it again


class Splitter:
    def __init__(self, pager: Pager, calls: Calls) -> None:
        self._pager, self._calls = pager, calls
        self._models: weakref.WeakKeyDictionary[nn.Module, _CalledModel] = weakref.WeakKeyDictionary()
        self.homes: dict[torch.device, torch.device] = {}  # for each card that was filled, the one the script asked for

    def before_call(self, module: nn.Module) -> None:
        if type(module).__hash__ is None:
            return
        model = self._models.get(module) or self._models.setdefault(module, _CalledModel())
        model.calls += 1
        model.is_trained |= torch.is_grad_enabled()
        if model.is_settled or not self._pager.is_busy or model.calls < model.next_try:
            return
        first = next(module.parameters(), None)
        card = None if first is None else self._pager.readings().get(first.get_device())
        if card is None:
            return
        # A page has left although it was used since this model's previous call, so the work in between does not fit.
        is_short = model.calls > 1 and card.latest_use_of_evicted > model.position
        model.position = card.position
        if model.calls == 1:
            certain = cut.WITH_GRADIENT if model.is_trained else 1
            is_short = cut.need_of(module.parameters(), certain) > card.budget
        if is_short:
            model.is_settled = self._try_to_split(module, model, card)
            model.next_try = model.calls + model.calls // 4

    def _try_to_split(self, module: nn.Module, model: _CalledModel, card: Reading) -> bool:
        """False if it should be tried again later."""
        trained, found = cut.WITH_STATE if model.is_trained else 1, adapters.find(module)
        weights = [*module.parameters(), *module.buffers(), *adapters.tensors(found)]
        need, others = cut.need_of(weights, trained), self._other_cards(card)
        if need < _WORTH_SPLITTING * card.budget or not others or not _is_ours_to_place(module, card.device):
            return True
        if self._is_in_use(module) or not everywhere.can_start():
            return False
        rooms = self._rooms(module, [card, *others])
        shares_its_card = card.budget - rooms[card.device] > need // 4
        try:
            device_map = cut.choose(module, rooms, trained, may_move_whole=shares_its_card)
        except PlacementError:  # it is lazy, and has no size yet
            return False
        places = destinations(module, device_map)
        leaving = [weight for name, weight in named_weights(module) if places[name] != card.device]
        if not leaving:
            return False
        leaving += adapters.tensors(found)
        if not all(map(self._may_move, leaving)):
            return False
        optimizers = followers.optimizers_of(leaving)
        with self._pager.unseen():  # looking for a weight's hooks would count as training it
            if _needs_one_device(module, leaving, optimizers):
                return True
        if not all(self._may_move(x) for weight in leaving for x in followers.state_of_weight(optimizers, weight)):
            return False
        with followers.following(module, leaving, optimizers):
            return self._apply(module, device_map, card.device)

    def _other_cards(self, own: Reading) -> list[Reading]:
        """None of them, if the script uses another card itself."""
        others = self._pager.readings().keys() - {own.device.index}
        if not self.homes and any(map(torch.accelerator.memory_allocated, others)):
            return []
        devices = [device for device in user_limits.own_accelerators(self._pager.limits) if device != own.device]
        try:
            return [card for device in devices if (card := self._pager.open(device)) is not None]
        except RuntimeError:  # another program fills it, or has it to itself
            return []

    def _rooms(self, module: nn.Module, cards: list[Reading]) -> dict[torch.device, int]:
        """What the other models that are being called leave of each card."""
        rooms, counted = {card.device: card.budget for card in cards}, set(map(id, module.parameters()))
        for other, model in list(self._models.items()):
            for weight in other.parameters():
                if id(weight) not in counted and weight.device in rooms:
                    counted.add(id(weight))
                    rooms[weight.device] -= cut.need_of([weight], cut.WITH_STATE if model.is_trained else 1)
        return rooms

    def _is_in_use(self, module: nn.Module) -> bool:
        own = set(map(id, module.parameters()))
        waiting = (weight for other in self._calls.awaiting_backward() for weight in other.parameters())
        return self._calls.are_others_running() or not own.isdisjoint(map(id, waiting))

    def _may_move(self, weight: Tensor) -> bool:
        """Whether nothing but the weight itself, and its gradient itself, uses their memory."""
        for tensor in storage_api.dense_parts([weight, *storage_api.gradient_of(weight)]):
            if storage_api.tensors_on(storage_api.storage_of(tensor)) > 1 or self._pager.is_needed_in_place(tensor):
                return False
        return True

    def _apply(self, module: nn.Module, device_map: DeviceMap, home: torch.device) -> bool:
        try:
            implicit.attach(module, device_map)
        except PlacementError as error:
            say(f"{type(module).__name__} stays on {home}, because it could not be split: {error}")
            return True
        adapters.keep_beside(module, adapters.find(module))
        torch.clear_autocast_cache()  # it holds casts of the weights, where they were
        self.homes.update(dict.fromkeys(set(device_map.values()) - {home}, home))
        devices = dict.fromkeys(device_map.values())
        sizes = {x: cut.need_of((each for each in module.parameters() if each.device == x), 1) for x in devices}
        parts = [f"{format_size(nbytes)} on {device}" for device, nbytes in sizes.items()]
        say(f"{type(module).__name__} {'is split, with' if len(parts) > 1 else 'now has'} {listed(parts)}.")
        return True


def _is_ours_to_place(module: nn.Module, device: torch.device) -> bool:
    """It is all on one device, as plain weights, and the script has not placed, offloaded or compiled it."""
    if module_api.is_compiled(module) or not all(isinstance(x, nn.Parameter) for x in module.parameters()):
        return False
    for part in module.modules():
        state = state_of(part)
        if (state is not None and state.options.device_map) or next(library_hooks.accelerate_hooks(part), None):
            return False
    return all(weight.device == device for weight in module.parameters())


def _needs_one_device(module: nn.Module, leaving: list[Tensor], optimizers: list[Optimizer]) -> bool:
    """Nothing is repaired in a backward hook, and a fused optimizer wants its learning rate beside every weight."""
    settings = [value for optimizer in optimizers for group in optimizer.param_groups for value in group.values()]
    return (
        any(map(hook_api.module_has_backward_hooks, module.modules()))
        or any(map(hook_api.weight_has_backward_hooks, [*module.parameters(), *leaving]))
        or any(isinstance(value, Tensor) and not value.is_cpu for value in settings)
    )
