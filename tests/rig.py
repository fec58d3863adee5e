"""One interface to simulated and CUDA devices, and helpers that compare a placed model with a whole one."""

import contextlib
import copy
import dataclasses
import gc

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from autoplace.testing._device_rule import WAIT_FOR_DEVICE
from autoplace.testing._machine import Copy, machine

SIMULATED_DEVICES = 4
CPU = torch.device("cpu")
MISMATCH = r"same device|device type for generator|[Ii]nput type .* and weight type|not at the same device"

aten = torch.ops.aten
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def on(device, tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def same(got, want, rtol=1e-4, atol=1e-5):
    torch.testing.assert_close(got, want, check_device=False, rtol=rtol, atol=atol)


def write_unseen(tensor, write):
    """As a raw kernel does: no mode and no version counter shows it."""
    with torch._C.DisableTorchFunction():
        write(tensor.data)


def gradients(model):
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert found, "no gradient arrived"
    return found


def scatter(model, device_map):
    """A copy of `model` with its weights placed by hand. A tied weight goes where the map sends its first name."""
    model = copy.deepcopy(model)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        keys = [key for key in device_map if key in ("", name) or name.startswith(f"{key}.")]
        tensor.data = tensor.data.to(device_map[max(keys, key=len)])
    return model


class Rig:
    """`a` and `b` are two different devices. With one GPU, `a` is the CPU."""

    def __init__(self, kind):
        self.kind = kind
        self.backend = torch.get_device_module(kind)
        self.devices = [torch.device(kind, index) for index in range(self.backend.device_count())]
        self.a, self.b = self.devices[:2] if len(self.devices) > 1 else (CPU, self.devices[0])

    def split(self, layout):
        """One of `tiny`'s maps, on the pair of devices."""
        return {name: (self.a, self.b)[index] for name, index in layout.items()}

    def accelerators(self, count):
        if count > len(self.devices):
            pytest.skip(f"needs {count} accelerators")
        return self.devices[:count]

    def current(self):
        return torch.device(self.kind, self.backend.current_device())

    def used(self, device):
        return self.backend.memory_allocated(self._measurable(device))

    @contextlib.contextmanager
    def watch(self):
        """Yields the copies and syncs inside the block. Its `peak_bytes` count what was there before, too."""
        for device in self.devices:
            self.backend.reset_peak_memory_stats(device)
        with self._count() as counts:
            seen = Seen(counts, self._peaks)
            try:
                yield seen
            finally:
                seen.freeze()

    def _peaks(self):
        return {device: self.backend.max_memory_allocated(device) for device in self.devices}

    def _measurable(self, device):
        device = torch.device(device)
        if device == CPU:
            pytest.skip("the host's memory is neither measured nor limited")
        return device


@dataclasses.dataclass
class Counts:
    copies: list = dataclasses.field(default_factory=list)
    syncs: int = 0
    async_to_host: int = 0


class Seen:
    """Live inside a `watch` block, and fixed once it ends."""

    def __init__(self, counts, peaks):
        self._counts, self._peaks = counts, peaks

    def freeze(self):
        counts, peaks = self._counts(), self._peaks()
        self._counts, self._peaks = lambda: counts, lambda: peaks

    copies = property(lambda self: self._counts().copies)
    syncs = property(lambda self: self._counts().syncs)
    async_to_host = property(lambda self: self._counts().async_to_host)
    peak_bytes = property(lambda self: self._peaks())


class SimulatedRig(Rig):
    def __init__(self, simulation):
        super().__init__("sim")
        self.simulation = simulation

    @contextlib.contextmanager
    def _count(self):
        sim = self.simulation
        copies, syncs, async_to_host = len(sim.copies), sim.syncs, sim.async_to_host
        yield lambda: Counts(sim.copies[copies:], sim.syncs - syncs, sim.async_to_host - async_to_host)

    @contextlib.contextmanager
    def limit_memory(self, device, nbytes):
        card = machine.card(self._measurable(device))  # simulate() would also reset the counts
        before, card.capacity = card.capacity, nbytes
        try:
            yield
        finally:
            card.capacity = before


class CudaRig(Rig):
    def __init__(self):
        super().__init__("cuda")

    def used(self, device):
        """Without cuBLAS's workspaces, which torch allocates at each thread's first product and then keeps."""
        if torch.backends.cuda.is_built():
            torch._C._cuda_clearCublasWorkspaces()
        return super().used(device)

    @contextlib.contextmanager
    def _count(self):
        with CountTraffic() as mode:
            yield lambda: mode.counts

    @contextlib.contextmanager
    def limit_memory(self, device, nbytes):
        """Fills the device's allowance with the allocator's own limit. It hands out memory in blocks of 2 MiB."""
        device = self._measurable(device)
        if not torch.backends.cuda.is_built():
            pytest.skip("this build of torch has no CUDA allocator to limit")
        if nbytes - self.used(device) < 20 << 20:
            pytest.skip("CUDA's allocator cannot keep a limit this fine")
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(nbytes / torch.cuda.mem_get_info(device)[1], 1.0), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, device)


class CountTraffic(TorchDispatchMode):
    """Counts on real devices what the simulated ones count for themselves."""

    def __init__(self):
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Inference mode shows a mode `to` and `item` themselves, not the operators that they are made of.
        if op.overloadpacket in (aten.to, aten.item, aten.is_nonzero):
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name == "_to_copy":
            self._copied(args[0], result.device, kwargs.get("non_blocking", False))
        elif name == "copy_" and isinstance(args[1], torch.Tensor):
            self._copied(args[1], result.device, len(args) > 2 and args[2])
        elif name in ("index", "index_put", "index_put_", "_index_put_impl_"):
            indices = [index for index in args[1] if index is not None]
            for index in indices:
                self._copied(index, result.device, False)
            self.counts.syncs += name == "index" and any(x.dtype == torch.bool and x.is_cuda for x in indices)
        elif name in WAIT_FOR_DEVICE:
            self.counts.syncs += args[0].is_cuda
        return result

    def _copied(self, source, target, non_blocking):
        if source.device != target and target.type != "meta":
            self.counts.copies.append(Copy(source.device, target, source.numel() * source.element_size()))
            self.counts.async_to_host += bool(non_blocking) and target == CPU


class DeliversZeros(TorchDispatchMode):
    """A faulty link."""

    def __init__(self, source, target):
        super().__init__()
        self.link = source, target

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return (
            result.zero_() if op is aten._to_copy.default and (args[0].device, result.device) == self.link else result
        )
