"""Code that passes the mode by: C++ savers, custom operators that hide a write, constructors, threads and loaders."""

import _thread
import builtins
import ctypes
import gc
import io
import pickle
import queue
import sys

import pytest
import torch
from torch import nn

import autoplace
from autoplace._torch import storage_api
from autoplace.hardware import devices, host_memory
from autoplace.paging import attempts
from autoplace.paging.files import finder
from autoplace.paging.mode import MODE
from tests import tiny
from tests.auto.support import Net, batch
from tests.paging.guards.test_storages import WANT, frozen
from tests.paging.support import (
    KIB,
    SPEEDS,
    assert_cured,
    exactly,
    is_out,
    page_everything_out,
    page_of,
    paged_out,
    paging,
    seeded,
    small_devices,
    values,
)
from tests.rig import needs_torchscript

pytestmark = pytest.mark.usefixtures("no_mirror")

LIBRARY = torch.library.Library("outsiders", "DEF")
LIBRARY.define("clear(Tensor weight) -> ()")
LIBRARY.define("total(Tensor weight, bool clears) -> Tensor")
LIBRARY.define("fill_later(Tensor like) -> Tensor")


def clear(weight):
    ctypes.memset(weight.data_ptr(), 0, weight.nbytes)


def total(weight, clears):
    result = weight.sum()
    if clears:
        clear(weight)
    return result


def fill_later(like):
    """As flash-attn does, it takes its result's address and allocates again before the launch."""
    result = torch.empty_like(like)
    address = storage_api.address_of(result.untyped_storage())
    page_everything_out()
    assert storage_api.address_of(result.untyped_storage()) == address
    return result.fill_(1)


for function in (clear, total, fill_later):
    LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")


def with_a_copy():
    weight = frozen()
    paged_out(weight).sum()
    assert page_of(weight).copy is not None
    return weight


def test_a_custom_operator_that_only_reads_leaves_the_weight_its_copy_and_one_that_writes_does_not():
    paging()
    read, cleared, summed = with_a_copy(), with_a_copy(), with_a_copy()
    torch.ops.outsiders.total(read, False)
    assert page_of(read).copy is not None
    torch.ops.outsiders.clear(cleared)
    torch.ops.outsiders.total(summed, False)
    torch.ops.outsiders.total(summed, True)
    page_everything_out()
    exactly([read, cleared, summed], [WANT, 0 * WANT, 0 * WANT])


def test_what_a_custom_operator_allocates_stays_until_it_returns():
    paging()
    exactly(paged_out(torch.ops.outsiders.fill_later(paged_out(values()))), torch.ones(4096))


def test_live_tensors_never_have_equal_addresses_although_they_take_the_same_memory():
    class Caches(nn.Module):
        def forward(self, weight):
            return cache.setdefault((weight.data_ptr(), weight.shape), weight.sum().item())

    paging()
    cache, weights = {}, [values(start=index) for index in range(24)]
    assert [Caches()(weight) for weight in weights] == [(WANT + index).sum() for index in range(24)]
    first = weights[-1]
    assert first.data_ptr() == first.view(-1).data_ptr() == first[1:].data_ptr() - 4 == int(first.data_ptr())
    assert len({weight[1:].data_ptr() - 4 for weight in weights if weight.sum()}) == len(weights)
    assert type(pickle.loads(pickle.dumps(first.data_ptr()))) is int
    twins = [type(first.data_ptr())(8) for _ in range(2)]
    twins[0].owner, twins[1].owner = object(), object()
    assert twins[0] < twins[0] + 4 and not (twins[0] < twins[1] + 4 and twins[1] <= twins[0] + 4)
    assert not (twins[0] + 4 > twins[1] and twins[1] + 4 >= twins[0])
    assert len(set(twins)) == 2 and twins[0] != twins[1] and twins[0] + 4 != twins[1] + 4


def by_torchscript(model, file):
    torch.jit.save(torch.jit.trace(model, batch(), check_trace=False), file)
    return torch.jit.load(io.BytesIO(file.getvalue()), "cpu").state_dict()


def by_export(model, file):
    torch.export.save(torch.export.export(model, (batch(),)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).state_dict


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("save", "count"), [(by_torchscript, 1), (by_torchscript, 2), (by_export, 2)])
def test_savers_that_read_sizes_in_cpp(save, count, monkeypatch):
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this torch refuses the save")
    monkeypatch.setattr(storage_api, "CAN_MIRROR", True)
    monkeypatch.setattr("autoplace.paging.mirror.works", lambda device: False)

    def script():
        model = Net(4).requires_grad_(False).to(0)
        return model(batch()), save(model, io.BytesIO()), model(batch())

    assert_cured(script, 0.4, count)


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_an_older_torch_refuses_to_save_torchscript_that_does_not_fit():
    paging()
    with pytest.raises(autoplace.DoesNotFitError, match="saving TorchScript"):
        by_torchscript(Net(4).requires_grad_(False).to(0), io.BytesIO())


def test_ctrl_c_while_a_tensor_dies_is_raised_and_the_death_is_noted():
    def interrupt(frame, *_):
        if frame.f_code.co_name.endswith("on_death"):
            raise KeyboardInterrupt

    paging()
    tensors = [paged_out(values()) for _ in range(3)]
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(interrupt)
        try:
            tensors.clear()
            len(tensors)
        finally:
            sys.settrace(None)
    assert not MODE.ledger.pages


def test_a_subclass_wraps_a_tensor():
    class Packed(torch.Tensor):
        pass

    paging()
    packed = Packed(paged_out(values()))
    assert type(packed) is Packed
    exactly(packed.as_subclass(torch.Tensor), WANT)


def test_a_low_level_thread_is_paged():
    paging()
    tensor, results = paged_out(values()), queue.Queue()
    _thread.start_new_thread(lambda: results.put(tensor.sum().item()), ())
    assert results.get(timeout=10) == WANT.sum()


def test_repair_covers_other_threads():
    small_devices(1 << 30)
    autoplace.enable(repair=True)
    results = queue.Queue()
    _thread.start_new_thread(lambda: results.put(values() + WANT), ())
    exactly(results.get(timeout=10), 2 * WANT)


def test_a_card_that_is_full_of_small_tensors():
    paging(8 << 20)
    ballast = values(1 << 20), values(3 << 18)
    for tensor in ballast:
        tensor.__dlpack__()
    small = [torch.full((240,), float(index), device=0) for index in range(1500)]
    assert any(map(is_out, small)) and small[0].sum() == 0


def test_tensors_from_before_a_freeze_of_the_collector():
    small_devices(256 * KIB)
    old = [values() for _ in range(14)]
    gc.freeze()
    autoplace.enable(speeds=SPEEDS)
    values(16384).sum()
    gc.freeze()
    assert any(map(is_out, old))


@pytest.mark.slow
def test_a_compiled_optimizer_makes_its_state():
    def script():
        model = Net(1).to(0)
        optimizer = torch.optim.Adam(model.blocks.parameters())
        model(batch()).sum().backward()
        torch.compiler.reset()
        torch.compile(optimizer.step, backend="eager")()
        return model.state_dict()

    small_devices(1 << 30)
    want = seeded(script)
    small_devices(448 * KIB)
    with pytest.raises(RuntimeError, match="out of memory"):
        seeded(script)
    paging(448 * KIB)
    exactly(seeded(script), want)


def test_a_guarded_built_in_is_no_method():
    paging()
    MODE.ledger.resting.files.on_first_file()

    class Reader:
        opener = builtins.open

    with Reader().opener(__file__) as file:
        assert hasattr(builtins.open, "__wrapped__") and file.read(3) == '"""'
    assert pickle.loads(pickle.dumps(builtins.open)) is builtins.open


def test_files_are_found_on_windows_without_listing_any(tmp_path, monkeypatch):
    import safetensors
    from safetensors.torch import save_file

    save_file({"weight": torch.randn(4096)}, tmp_path / "model.safetensors")
    paging()
    monkeypatch.setattr(finder.sys, "platform", "win32")
    for name in ("open_files", "whole_mappings"):
        monkeypatch.delattr(host_memory, name)
    assert MODE.ledger.resting.files.locate(torch.from_numpy(WANT.numpy())) is None
    with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
        assert isinstance(file, safetensors.safe_open)
        read = torch.from_numpy(file.get_tensor("weight"))
    assert MODE.ledger.resting.files.locate(read).path == str(tmp_path / "model.safetensors")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit")
def test_open_files_leave_most_descriptors_to_the_script(monkeypatch):
    monkeypatch.setattr(finder.resource, "getrlimit", lambda _: (64, 64))
    assert finder._most_open_files() == 16


def test_a_device_map_that_would_offload_trains(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    reference, ids = tiny.llama(layers=6, width=64), torch.arange(8)[None]
    reference.save_pretrained(tmp_path)
    reference(ids, labels=ids).loss.backward()
    nbytes = sum(weight.nbytes for weight in reference.parameters()) // 2
    paging(nbytes)
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_, **__: None)
    monkeypatch.setattr(
        "transformers.integrations.accelerate.get_balanced_memory", lambda *_, max_memory, **__: max_memory
    )
    monkeypatch.setattr("transformers.integrations.accelerate.get_max_memory", lambda given: given)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", max_memory={0: nbytes, "cpu": 1 << 30})
    model(ids.to(0), labels=ids.to(0)).loss.backward()
    torch.testing.assert_close(model.lm_head.weight.grad.cpu(), reference.lm_head.weight.grad)


@pytest.mark.parametrize("send", [lambda x: x.to(1), lambda x: torch._foreach_copy_([WANT.to(1)], [x])])
def test_the_scripts_own_copy_over_a_faulty_link_is_refused(send, monkeypatch):
    monkeypatch.setattr("autoplace.hardware.links._checked", set())
    small_devices(1 << 30, 2)
    autoplace.enable()
    monkeypatch.setattr("autoplace.hardware.links.delivers", lambda source, target: source.index == 1)
    exactly(WANT.to(1).to(0), WANT)
    with pytest.raises(autoplace.PlacementError, match="copy from sim:0 to sim:1 arrived with other values"):
        send(values())


def test_an_integrated_gpu_is_not_paged(monkeypatch):
    paging()
    monkeypatch.setattr(torch.sim, "get_device_properties", lambda _: type("", (), {"is_integrated": 1}), raising=False)
    monkeypatch.setattr("autoplace.paging.ledger.has_own_memory", devices.has_own_memory.__wrapped__)
    exactly(values() + 1, WANT + 1)
    assert not MODE.ledger.cards


@pytest.mark.parametrize(
    "words",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "CUDA driver error: out of memory",
        "NCCL error. Last error: Cuda failure 2 'out of memory'",
    ],
)
def test_libraries_own_words_for_a_full_card(words):
    assert attempts.is_out_of_memory(RuntimeError(words))


@needs_torchscript
def test_torchscript_fuses_nothing_on_a_paged_gpu(rig):
    if not torch._C._jit_can_fuse_on_gpu():
        pytest.skip("this build of torch fuses nothing there")
    with autoplace.enable():
        assert not torch._C._jit_can_fuse_on_gpu()
    assert torch._C._jit_can_fuse_on_gpu()


@pytest.mark.gpu
def test_zeros_that_have_no_memory_are_no_pages():
    with autoplace.enable({0: 256 << 20}):
        x = torch.ones(1024, 1024, device=0, requires_grad=True)
        MODE.ledger.wake()
        (gradient,) = torch.autograd.grad(x.abs().sum(), x, create_graph=True)
        exactly(torch.autograd.grad(gradient.sum() + x.sum(), x)[0], torch.ones(1024, 1024))
