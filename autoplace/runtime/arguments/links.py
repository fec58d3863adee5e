"""Keeps a copy and its source alike after the call that made the copy, for as long as both live.

On one device they would be one tensor. A module may keep an argument and write to it in a later call, so links are
brought up to date around each call that crosses devices. A link whose copy is `Linked` updates itself when that is
used, so calls pass over it, and cost no more for all the copies that a program has collected.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from autoplace._torch import checkpoint_api, storage_api, tensor_api
from autoplace.runtime.arguments.link import Link
from autoplace.runtime.arguments.whereabouts import are_dense

lock = threading.RLock()
_links: dict[int, Link] = {}  # each goes when its copy's memory does
_due: dict[int, None] = {}  # the keys of those that the next call updates
_resting: dict[int, None] = {}  # and of the others, in the order in which they are asked whether their sources live
_of_weights: dict[tuple[int, torch.device], int] = {}  # those others whose source is a parameter, by its id
_parents: list[object] = []  # a forked worker must neither use nor free them
_ASKED_AT_A_TIME = 4


def _key_of(copy: Tensor) -> int:
    return storage_api.key_of(copy) if storage_api.has_dense_values(copy) else id(copy)


def add(source: Tensor, copy: Tensor, label: str) -> Link | None:
    """The two are alike now."""
    if tensor_api.is_in_a_transform():
        return None
    with lock, checkpoint_api.unseen_by_selective_checkpoints(), tensor_api.ignoring_subclasses():
        is_dense, key = are_dense(source, copy), _key_of(copy)
        if not is_dense and key != id(copy):
            return None
        link = Link(source, copy, label, is_dense, key)
        # A callback in Python would swallow a Ctrl-C. This one gets the reference as the default of `pop`.
        link.on_death = weakref.ref(link.copy.memory(), functools.partial(_links.pop, key))
        _links[key], _due[key] = link, None
    return link


def of(tensor: Tensor) -> Link | None:
    """For a copy, or a view of one."""
    with tensor_api.ignoring_subclasses():
        return _links.get(_key_of(tensor))


def suspend(copy: Tensor) -> None:
    """A running module has been given the copy, and its writes come back when it returns."""
    if _links and (link := of(copy)) is not None:
        _drop(link)


def rest(link: Link) -> None:
    """Its copy is about to be `Linked`."""
    link.start_updating_itself()
    source, copy = link.source.tensor(), link.copy.tensor()
    if isinstance(source, nn.Parameter) and copy is not None:
        _of_weights[id(source), copy.device] = link.key
    _follow_the_process()


def of_weight(weight: Tensor, device: torch.device) -> Link | None:
    link = _links.get(_of_weights.get((id(weight), device), 0))
    return link if link is not None and link.source.tensor() is weight else None


def update(link: Link, looks_at_source: bool = True) -> None:
    with lock, tensor_api.ignoring_subclasses():
        pair = link.part_from_tensors()
        link.update(looks_at_source)
        if pair is not None and (successor := add(*pair, link.label)) is not None and link.updates_itself:
            rest(successor)
        if _has_lost_its_source(link):
            _drop(link)
        else:
            _due[link.key] = None  # a raw kernel may be about to write the copy


def update_all() -> None:
    if not (_due or _resting):
        return
    with lock:
        for key in list(_due):
            if (link := _links.get(key)) is not None:
                update(link)
            if link is None or (link.updates_itself and not link.is_exposed):
                _due.pop(key, None)
            if link is not None and link.updates_itself:
                _resting[key] = None
        _release_lost_sources()


def _release_lost_sources() -> None:
    for _ in range(min(_ASKED_AT_A_TIME, len(_resting))):
        del _resting[key := next(iter(_resting))]
        if (link := _links.get(key)) is not None:
            if _has_lost_its_source(link):
                update(link)
            else:
                _resting[key] = None


def _has_lost_its_source(link: Link) -> bool:
    """Two copies of one source stay alike through its memory, even when no tensor shows that."""
    memory = link.source.memory()
    if link.source.tensor() is not None or (memory is not None and not link.holds_source_alone()):
        return False
    return memory is None or not any(x.source.memory() is memory for x in list(_links.values()) if x is not link)


def _drop(link: Link) -> None:
    link.on_death = None
    if _links.get(link.key) is link:
        _links.pop(link.key, None)


@functools.cache
def _follow_the_process() -> None:
    register_optimizer_step_post_hook(_after_a_step)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_child=_in_a_worker)


def _after_a_step(*_: object) -> None:
    """For readers that torch does not show to a subclass, such as `torch.tensor`."""
    if torch.compiler.is_compiling():
        return
    for name, key in list(_of_weights.items()):
        if (link := _links.get(key)) is None:
            _of_weights.pop(name, None)
        else:
            update(link)


def _before_fork() -> None:
    for link in list(_links.values()):
        if link.updates_itself and link.source.was_written():
            update(link)


def _in_a_worker() -> None:
    """It cannot use its parent's devices, and would not share its writes on one device either."""
    global lock
    lock = threading.RLock()
    _parents.extend(_links.values())
    _links.clear()
