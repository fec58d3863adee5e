import copy
import io
import pickle

import pytest
import torch
from torch import nn

from autoplace.testing import simulate
from tests.rig import same


def block(nbytes, device):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def test_bytes_are_charged_until_the_last_view_dies(sim):
    device = sim.devices[1]
    before = sim.used_bytes
    view = block(1000, device)[:1]
    assert sim.used_bytes == before | {device: before[device] + 1000}
    del view
    assert sim.used_bytes == before
    assert sim.peak_bytes[device] == before[device] + 1000


def test_a_full_device_raises_and_recovers(sim):
    first, second = sim.devices[:2]
    used = sim.used_bytes[second]
    with simulate(2, memory=["1GiB", used + 1000]):
        held = block(1000, second)
        with pytest.raises(torch.OutOfMemoryError, match=r"sim:1 is out of memory\. Tried to allocate 1 bytes"):
            block(1, first).to(second)
        assert block(2000, first).device == first
        del held
        assert block(1000, second).device == second
    assert sim.used_bytes[second] == used


def test_backward_can_run_out_of_memory(sim):
    loss = torch.ones(1000, device="sim:0", requires_grad=True).sin().sum()
    with simulate(1, sim.used_bytes[loss.device] + 100), pytest.raises(torch.OutOfMemoryError):
        loss.backward()


def test_more_than_the_host_has_is_out_of_memory_too(sim):
    with pytest.raises(torch.OutOfMemoryError):
        block(1 << 60, sim.devices[0])


def test_a_resize_is_charged_and_keeps_the_values(sim):
    device = sim.devices[0]
    before = sim.used_bytes[device]
    x = torch.arange(4, dtype=torch.uint8, device=device).resize_(100)
    assert x[:4].tolist() == [0, 1, 2, 3]
    assert sim.used_bytes[device] == before + 100
    with simulate(1, memory=before + 150), pytest.raises(torch.OutOfMemoryError):
        x.resize_(200)
    assert (x.untyped_storage().nbytes(), sim.used_bytes[device]) == (100, before + 100)


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.Mish()])
def test_an_activations_backward_makes_no_temporaries(sim, activation):
    x = torch.ones(1024, device="sim:1", requires_grad=True)
    output = activation(x)
    sim.reset()
    before = sim.used_bytes[x.device]
    torch.autograd.grad(output, x, x)
    assert sim.peak_bytes[x.device] == before + x.nbytes


def test_torch_accelerator_reports_the_memory(sim):
    simulate(2, memory=["1GiB", "2GiB"])
    held = block(1000, "sim:1")
    used = sim.used_bytes[held.device]
    assert torch.accelerator.memory_allocated(1) == used >= 1000
    assert torch.accelerator.get_memory_info(1) == ((2 << 30) - used, 2 << 30)


def test_a_write_reaches_every_view_and_no_copy(rig):
    x = torch.zeros(2, 2, device=rig.b)
    row, elsewhere = x[0], x.to(rig.a)
    x.T.add_(1)
    same([row, elsewhere], [torch.ones(2), torch.zeros(2, 2)])


def test_moving_a_module_keeps_its_parameters_and_ties(rig):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    model.to(rig.b)
    assert model[0].weight is model[1].weight is weight
    assert weight.device == rig.b


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("duplicate", [saved_and_loaded, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_has_the_same_devices_and_its_own_bytes(rig, duplicate):
    tensors = [torch.arange(4.0, device=rig.a), torch.arange(4, device=rig.b)[1:]]
    duplicates = duplicate(tensors)
    for tensor in tensors:
        tensor.zero_()
    same(duplicates, [torch.arange(4.0), torch.arange(1, 4)])
    assert [tensor.device for tensor in duplicates] == [rig.a, rig.b]


def test_loading_follows_map_location(rig):
    loaded = saved_and_loaded(torch.arange(4.0, device=rig.a), map_location=rig.b)
    same(loaded, torch.arange(4.0))
    assert loaded.device == rig.b


def test_pinning(rig):
    x = torch.arange(4.0)
    pinned = x.pin_memory()
    same(pinned.to(rig.b, non_blocking=True), x)
    assert [tensor.is_pinned() for tensor in (x, pinned, pinned[1:], pinned.clone())] == [False, True, True, False]


def test_a_data_loader_pins_its_batches(sim):
    assert next(iter(torch.utils.data.DataLoader(torch.ones(4, 2), pin_memory=True))).is_pinned()


def test_sparse_tensors_are_refused(sim):
    with pytest.raises(NotImplementedError, match=r"(?i)sparse"):
        torch.eye(2, device=sim.devices[0]).to_sparse()
