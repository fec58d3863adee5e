"""Storages as C++ sees them, behind the answers that paging gives in Python."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from autoplace._torch.support import find

CAN_MIRROR = hasattr(UntypedStorage, "_swap_data_ptr_")

# Methods that reach a storage's bytes without an operator, by what they do to them.
READERS = ("_write_file", "__getitem__")
WRITERS = ("_set_from_file", "__setitem__", "fill_", "_byteswap")
TAKE_OVER = ("resize_", "_share_cuda_", "_swap_data_ptr_", "_resize_with_addr_")
OPENS_FOR_SAVE = "_open_zipfile_writer"  # in `torch.serialization`; it truncates the file from C++
_SAVING_METHODS = ("save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile")
_SAVING_FUNCTIONS = ("_save_jit_module", "_save_jit_module_to_bytes", "_save_parameters", "_pickle_save")
SERIALISERS = (  # they read sizes in C++
    *((owner, name) for owner in (torch._C.ScriptModule, torch._C.ScriptFunction) for name in _SAVING_METHODS),
    *((torch._C, name) for name in _SAVING_FUNCTIONS),
    (find("torch._C:ScriptModuleSerializer"), "serialize"),
)
EXPORTERS = ((torch._C, "_to_dlpack"), (torch._C, "_to_dlpack_versioned"))

key_of: Callable[[Tensor], int] = find("torch._C:_storage_address")  # the same for all views; raises if sparse
key_of_storage: Callable[[UntypedStorage], int] = operator.attrgetter("_cdata")
storage_of: Callable[[Tensor], UntypedStorage] = find("torch._C:TensorBase.untyped_storage")
address_of: Callable[[UntypedStorage], int] = find("torch._C:StorageBase.data_ptr")
size_of: Callable[[UntypedStorage], int] = find("torch._C:StorageBase.nbytes")
_FAKES = (find("torch._subclasses.fake_tensor:FakeTensor"), find("torch.nn.parameter:UninitializedTensorMixin"))
_has_storage = find("torch._C:_has_storage")
_is_transformed = find("torch._C:_functorch.is_functorch_wrapped_tensor")
_use_count = find("torch._C:_storage_Use_Count")
_over_address = find("torch._C:_construct_storage_from_data_pointer")
_swap = find("torch._C:StorageBase._swap_data_ptr_")
# Another tensor in the same storage, by sizes, strides and a step from this one's offset. Nothing checks the bounds.
with_geometry: Callable[[Tensor, Sequence[int], Sequence[int], Any], Tensor]
with_geometry = find("torch._C:_dynamo.guards._reinterpret_tensor")


def untyped(storage: Any) -> UntypedStorage:
    """The storage behind a `TypedStorage`, without the warning that its public method gives."""
    inner: UntypedStorage = getattr(storage, "_untyped_storage", storage)
    return inner


def tensors_on(storage: UntypedStorage) -> int:
    """How many tensors use the storage. Its Python object counts as one more user."""
    return int(_use_count(storage._cdata)) - 1


def has_memory(storage: UntypedStorage) -> bool:
    """A tensor that autograd knows to be all zeros has a size and none."""
    try:
        return bool(address_of(storage))
    except RuntimeError:
        return False


def start_of(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    """An empty tensor at the storage's first byte."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, (0,), (1,))


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its storage, type, sizes and strides say all about it."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return not is_special and _has_storage(tensor) and not tensor._is_zerotensor()


def swap_memory(storage: UntypedStorage, other: UntypedStorage) -> None:
    """Exchange the address and size of two storages, one of which is empty. Needs `CAN_MIRROR`."""
    _swap(storage, other)


def shell_at(address: int, device: torch.device, nbytes: int) -> UntypedStorage:
    """A storage that shows the memory at `address` as the device's, and does not own it."""
    shell: UntypedStorage = _over_address(address, device, nbytes)
    return shell


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold the bytes of a sparse or nested tensor, or of a wrapper such as torchao's."""
    if _is_transformed(tensor):
        return [torch._C._functorch.get_unwrapped(tensor)]
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for part in parts if isinstance(part, Tensor)]
    with torch._C._DisableTorchDispatch():
        if tensor.layout == torch.sparse_coo:
            return [tensor._indices(), tensor._values()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def is_initialised(tensor: Tensor) -> bool:
    """False for what the garbage collector lists as a tensor but has no values, such as a lazy module's weight."""
    try:
        return not tensor.is_meta and not tensor.is_cpu and not isinstance(tensor, _FAKES)
    except (RuntimeError, AttributeError):
        return False


def is_plain_on_device(tensor: Tensor) -> bool:
    """Whether its own storage is device memory, as a wrapper's, a sparse tensor's and a fake's are not."""
    return not tensor.is_cpu and has_own_memory(tensor)


def has_own_memory(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_nested or not _has_storage(tensor) or _is_transformed(tensor):
        return False
    return not has_own_dispatch(type(tensor))


def has_dense_values(tensor: Tensor) -> bool:
    """Whether its values are the elements of its own storage. It may be any tensor that the garbage collector lists."""
    try:
        return has_own_memory(tensor) and not (
            isinstance(tensor, _FAKES) or tensor.is_quantized or tensor._is_zerotensor()
        )
    except (RuntimeError, AttributeError):
        return False


def has_own_dispatch(kind: type[Tensor]) -> bool:
    """Whether a subclass handles its operators itself. `Parameter` does not."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def gradient_of(tensor: Tensor) -> list[Tensor]:
    return [tensor.grad] if tensor.is_leaf and tensor.grad is not None else []


def dense_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors themselves, or for those that have no storage of their own, the tensors inside them."""
    parts = []
    for tensor in tensors:
        is_wrapper = type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__")
        if is_wrapper or _is_transformed(tensor) or not _has_storage(tensor):
            parts += dense_parts(inner_tensors(tensor))
        else:
            parts.append(tensor)
    return parts


def stream_reader(device: torch.device) -> Callable[[int], object]:
    """A function from a device's index to something that names its current stream. Paging asks at every operator."""
    backend = torch.get_device_module(device.type)
    reader: Callable[[int], object] = find(f"torch._C:_{device.type}_getCurrentRawStream", backend.current_stream)
    return reader
