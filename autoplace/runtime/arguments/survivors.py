"""Finds out, when an outermost call has ended, which of its copies the program holds together with their sources."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autoplace._torch import storage_api, tensor_api
from autoplace.runtime.arguments import linked, links
from autoplace.runtime.arguments.link import End, Link
from autoplace.runtime.arguments.whereabouts import are_dense
from autoplace.runtime.modules.state import ModuleState
from autoplace.structure.containers import tensors_in
from autoplace.structure.holders import Search

_Entry = tuple[weakref.ref[Link], ModuleState, str]  # with the module and the tensor's name


class Survivors:
    def __init__(self) -> None:
        self._arguments: list[_Entry] = []
        self._results: list[_Entry] = []

    def add_argument(self, source: Tensor, copy: Tensor, state: ModuleState, name: str) -> None:
        if (link := links.add(source, copy, state.label)) is not None:
            self._arguments.append((weakref.ref(link), state, name))

    def add_result(self, source: Tensor, copy: Tensor, state: ModuleState, name: str) -> None:
        if (link := links.add(source, copy, state.label)) is not None:
            self._results.append((weakref.ref(link), state, name))

    def link(self, model: nn.Module, result: object, has_checkpointed: bool) -> None:
        """After a checkpoint only the model is searched, since that holds its arguments as the program would."""
        if not self._arguments and not self._results:
            return
        holders = functools.partial(_holders, Search(model, looks_everywhere=not has_checkpointed))
        with links.lock, tensor_api.ignoring_subclasses():
            returned: dict[Link | None, list[Tensor]] = {}
            for tensor in tensors_in(result):
                returned.setdefault(links.of(tensor), []).append(tensor)
            for link, state, name in _with_sources(self._results):
                held = returned.get(link) or _itself_if_held(link.copy)
                # Only a source with a history may be alive for the graph's sake.
                may_be_the_graphs = any(x.requires_grad for x in held) and not _is_a_leafs(link.source)
                _hand_over(link, [] if may_be_the_graphs and not holders(state, name, link.source) else held)
            for link, state, name in _with_sources(self._arguments):
                _hand_over(link, holders(state, name, link.copy) if state.runs_own_code else [])


def link_if_kept(source: Tensor, copy: Tensor, state: ModuleState, name: str, has_failed: bool) -> None:
    """For an argument inside a checkpointed region, which holds the copy too. So only the module is searched."""
    kind = name, state.trust.training
    module: Any = state.module()
    if not (state.trust.may_keep.applies_to(kind) and state.runs_own_code and are_dense(source, copy)):
        return
    with tensor_api.ignoring_subclasses():
        kept = Search(module, looks_everywhere=False).holders(storage_api.storage_of(copy), [], set())
        state.trust.may_keep.note(kind, bool(kept), has_failed)
        if kept and (link := links.add(source, copy, state.label)) is not None:
            _hand_over(link, kept)


def _with_sources(entries: list[_Entry]) -> Iterator[tuple[Link, ModuleState, str]]:
    for reference, state, name in entries:
        if (link := reference()) is not None and link.source.memory() is not None:
            yield link, state, name


def _hand_over(link: Link, held: list[Tensor]) -> None:
    if held:
        links.rest(link)
    elif isinstance(link.source.tensor(), nn.Parameter):
        link.source.forget_tensor()  # torch refuses to swap a weight that has a weak reference
    for tensor in held:
        linked.mark(tensor)


def _is_a_leafs(end: End) -> bool:
    tensor = end.tensor()
    return tensor is not None and tensor_api.view_base(tensor).grad_fn is None


def _itself_if_held(end: End) -> list[Tensor]:
    tensor = end.tensor() if tensor_api.is_held(end.tensor) else None
    return [] if tensor is None else [tensor]


def _holders(search: Search, state: ModuleState, name: str, end: End) -> list[Tensor]:
    storage = None if end.place is None else end.place.storage()
    if storage is None:
        return _itself_if_held(end)
    kind = name, torch.is_grad_enabled(), search.looks_everywhere
    explained = state.trust.unheld_tensors.setdefault(kind, set())
    if search.looks_everywhere:
        return search.holders(storage, [end.tensor], explained)
    # No count tells whether the model holds the tensor itself as well as a checkpoint.
    return search.holders(storage, [], set() if tensor_api.is_held(end.tensor) else explained)
