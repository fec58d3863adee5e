"""Finds the tensors in a storage that the program still holds, wherever it keeps them.

torch counts the tensors on a storage, but not who has them: a graph holds some, and Python's objects the rest. Those
are looked for in the likely places first, and among all objects only while the count is one that has not been
explained before. So a program that repeats pays for one full search.
"""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, UntypedStorage, nn
from torch.autograd.function import FunctionCtx

from autoplace._torch import module_api, storage_api, tensor_api
from autoplace.structure.containers import tensors_in

_Reference = Callable[[], Tensor | None]
_Index = dict[int, list[_Reference]]  # by the storage's key


class Search:
    """It lists each place once, so it serves one moment of the program."""

    def __init__(self, model: nn.Module, looks_everywhere: bool) -> None:
        self._places: list[Callable[[], Iterable[object]]] = [lambda: tensors_in(module_api.attributes_in(model))]
        if looks_everywhere:
            self._places += [lambda: gc.get_objects(0), lambda: gc.get_objects(1), gc.get_objects]
        self.looks_everywhere = looks_everywhere
        self._indices: list[_Index] = []

    def holders(self, storage: UntypedStorage, likely: Iterable[_Reference], explained: set[int]) -> list[Tensor]:
        """`explained` has the numbers of tensors that earlier searches for such a storage did not find. It grows."""
        held: dict[int, Tensor] = {}
        rest = 0
        for candidates in self._candidates(storage, likely):
            for reference in candidates:
                if tensor_api.is_held(reference) and (tensor := reference()) is not None:
                    held[id(tensor)] = tensor
            with tensor_api.ignoring_subclasses():
                found = {*held, *(id(tensor_api.view_base(tensor)) for tensor in held.values())}
            rest = storage_api.tensors_on(storage) - len(found)
            if rest <= 0 or rest in explained:
                return list(held.values())
        explained.add(rest)
        return list(held.values())

    def _candidates(self, storage: UntypedStorage, likely: Iterable[_Reference]) -> Iterator[Iterable[_Reference]]:
        yield likely
        for number, place in enumerate(self._places):
            if number == len(self._indices):
                self._indices.append(_index(list(place())))
            yield self._indices[number].get(storage_api.key_of_storage(storage), ())


def _index(values: list[object]) -> _Index:
    """What an autograd function keeps on its context is the graph's."""
    kinds = {kind for kind in set(map(type, values)) if issubclass(kind, (Tensor, FunctionCtx))}
    found = [value for value in values if type(value) in kinds]
    contexts = [vars(each) for each in found if isinstance(each, FunctionCtx)]
    the_graphs = set(map(id, tensors_in(contexts)))
    tensors = [each for each in found if isinstance(each, Tensor) and id(each) not in the_graphs]
    index: _Index = {}
    with tensor_api.ignoring_subclasses():
        for tensor in filter(storage_api.has_dense_values, tensors):
            index.setdefault(storage_api.key_of(tensor), []).append(weakref.ref(tensor))
    return index
