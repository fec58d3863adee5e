"""Runs one operator whose tensors may be on different devices."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from autoplace import transfer
from autoplace.hardware.devices import CPU
from autoplace.runtime.arguments import autograd_state
from autoplace.runtime.arguments.cached_copy import CachedCopy
from autoplace.runtime.call_state import Call, Scope
from autoplace.runtime.checkpointing import turns
from autoplace.runtime.diagnostics import messages
from autoplace.runtime.diagnostics.tracing import Reason
from autoplace.runtime.host_autocast import call_on_host
from autoplace.runtime.repair import target as operands
from autoplace.runtime.repair.rules import Rule
from autoplace.runtime.repair.target import Arguments, Operand
from autoplace.streaming import note_write


def computes_on_host(scope: Scope) -> bool:
    """Whether host tensors there stand for the accelerator's, and not for what the model keeps on the host anyway."""
    return scope.home == CPU or (scope.state is not None and CPU in scope.state.scan.devices)


class Repair:
    def __init__(
        self, call: Call, function: Callable[..., Any], rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.call, self.function, self.rule = call, function, rule
        self.arguments: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        self.reason = Reason("operand", call.scope.state, rule.name)
        self.moved: list[tuple[torch.Tensor, CachedCopy]] = []
        self.repaired = False

    def run(self) -> Any:
        call, rule = self.call, self.rule
        written = operands.written_by(rule, self.arguments)
        statistics = operands.updated_statistics(rule, self.arguments)
        if rule.starts_backward:
            with turns.given_up():
                return self._invoke()
        if rule.asks_the_source and 0 in self.arguments:
            return self._invoke_on_source()
        if rule.reaches_data:
            call.copies.note_bypass(self.arguments[0])
            if rule.name == "__set__":
                call.copies.note_write(self.arguments[0])
            alias = self._invoke()
            if alias is not None:
                self._tell_streaming(self.arguments[0], alias)
            return alias
        for _, tensor in operands.operands_in(self.arguments) if rule.reaches_memory else ():
            call.copies.note_address(tensor)
        if rule.pairs_lists:
            self._pair_lists()
        result = self._invoke() if rule.mixes else self._invoke_together(written)
        for tensor in written if call.copies.unversioned or call.copies.bypassed else ():
            call.copies.note_write(tensor)
        if self.moved and rule.name in ("numpy", "__array__") and result.base is not None:
            result.flags.writeable = False  # it shows a copy, so a write would not reach the tensor
        for tensor in statistics:
            call.copies.note_write(tensor, unseen=True)
            if call.copies.lent_as(tensor) is not None:
                self._note_repair()  # so that this code stays watched
            self._tell_streaming(tensor, None)
        for source, cached in self.moved:
            cached.written_unseen |= any(source is tensor for tensor in statistics)
            if cached.was_written():
                call.copies.write_back(source, cached, self.reason)
        return result

    def _invoke_on_source(self) -> Any:
        tensor, *others = (value for slot, value in self.arguments.items() if isinstance(slot, int))
        cached = self.call.copies.lent_as(tensor)
        source = None if cached is None else cached.source()
        if cached is None or source is None:
            gradient = others[0] if self.rule.name == "__set__" else None
            if isinstance(gradient, torch.Tensor) and gradient.device != tensor.device:
                self._note_repair()
                self.arguments[1] = transfer.send(gradient, tensor.device)
            return self._invoke()
        self._note_repair()  # so that this code stays watched
        keywords = {slot: value for slot, value in self.arguments.items() if isinstance(slot, str)}
        return autograd_state.ask_the_source(cached, source, self._on_any_copy, *others, **keywords)

    def _on_any_copy(self, *args: Any, **kwargs: Any) -> Any:
        """Run the operator again, since the source may itself be a copy that an outer module got."""
        return Repair(self.call, self.function, self.rule, args, kwargs).run()

    def _tell_streaming(self, tensor: torch.Tensor, alias: torch.Tensor | None) -> None:
        """Code that gets past the version counter of a streamed weight stays watched, or its writes would be lost."""
        state = self.call.scope.state
        if state is not None and note_write(tensor, alias) and not state.scan.hides_weight:
            state.trust.revoke()

    def _invoke_together(self, written: list[torch.Tensor]) -> Any:
        rule = self.rule
        bound = operands.bound_operands(rule, self.arguments)
        if any(tensor.is_meta for _, tensor in bound):
            return self._invoke()
        self._send([each for each in operands.operands_in(self.arguments) if operands.is_host_only(rule, each)], CPU)
        target = operands.choose_target(rule, bound, written, self.call.latest_home) if bound else None
        generator = self.arguments.get("generator")
        if isinstance(generator, torch.Generator):
            wanted = self._requested_device() or target or torch.get_default_device()
            if wanted.type not in (generator.device.type, "meta"):
                return self._draw_elsewhere(bound, generator.device, wanted)
        if target is None:
            return self._invoke()
        self.call.regions.will_use(target)
        if target == CPU:  # a kernel on the host fetches nothing
            bound += [each for each in operands.operands_in(self.arguments) if each.slot in rule.anywhere]
        self._send([each for each in bound if not operands.may_stay(rule, each)], target)
        if target == CPU and (self.moved or computes_on_host(self.call.scope)):
            self.function = functools.partial(call_on_host, self.function, rule.name, self.call.scope.mirrors_autocast)
        try:
            return self._invoke()
        except (RuntimeError, ValueError, AssertionError) as error:
            # Only by refusing them does a custom operator say that it wants its lengths on the device.
            lengths = [each for each in operands.operands_in(self.arguments) if operands.is_lengths(rule, each.tensor)]
            if not lengths or target == CPU or isinstance(error, torch.OutOfMemoryError):
                raise
        self._send(lengths, target)
        return self._invoke()

    def _pair_lists(self) -> None:
        """Each position of the lists is an operation of its own, on the device that the first list has there."""
        (_, leaders), *others = [item for item in self.arguments.items() if isinstance(item[1], (tuple, list))]
        for slot, value in self.arguments.items():
            if isinstance(value, torch.Tensor) and leaders:  # one factor for all
                spread = len({leader.device for leader in leaders}) > 1 and value.dim() == 0
                self.arguments[slot] = transfer.send(value, CPU) if spread else self._beside(leaders[0], value)
        for slot, items in others:
            if len(items) == len(leaders):
                self.arguments[slot] = [self._beside(leader, item) for leader, item in zip(leaders, items, strict=True)]

    def _beside(self, leader: torch.Tensor, item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or item.device == leader.device or (item.is_cpu and item.dim() == 0):
            return item
        self._note_repair()
        return self.call.copies.fetch(item, leader.device, self.reason).copy

    def _requested_device(self) -> torch.device | None:
        requested = self.arguments.get("device")
        return None if requested is None else torch.empty(0, device=requested).device

    def _draw_elsewhere(self, bound: list[Operand], drawn_on: torch.device, wanted: torch.device) -> Any:
        """Draw on the generator's device, so that a seed gives the same values wherever the model is."""
        drawn_on = torch.empty(0, device=drawn_on).device
        self._note_repair()
        self._send(bound, drawn_on)
        if not bound or self.arguments.get("device") is not None:
            self.arguments["device"] = drawn_on
        result = self._invoke()
        for source, cached in self.moved:
            if result is cached.copy:
                return source
        reason = self.reason._replace(kind="draw")
        leaf = self.arguments.get("requires_grad") is True
        with torch.set_grad_enabled(torch.is_grad_enabled() and not leaf):
            result = operands.replaced(result, lambda drawn: self.call.copies.fetch(drawn, wanted, reason).copy)
        return result.requires_grad_() if leaf else result

    def _send(self, chosen: list[Operand], device: torch.device) -> None:
        copies: dict[int, torch.Tensor] = {}
        away = [operand for operand in chosen if operand.tensor.device != device]
        for _, tensor in away:
            if id(tensor) not in copies:
                cached = self.call.copies.fetch(tensor, device, self.reason)
                self.moved.append((tensor, cached))
                copies[id(tensor)] = cached.copy
        for slot in {slot for slot, _ in away}:
            self.arguments[slot] = operands.replaced(self.arguments[slot], lambda each: copies.get(id(each), each))
        if away:
            self._note_repair()

    def _note_repair(self) -> None:
        self.repaired = True
        state = self.call.scope.state
        if state is not None and not state.trust.needed_repair:
            state.trust.revoke()
            messages.warn_of_hidden_layers(state)

    def _invoke(self) -> Any:
        args = [value for slot, value in self.arguments.items() if isinstance(slot, int)]
        return self.function(*args, **{slot: value for slot, value in self.arguments.items() if isinstance(slot, str)})
