import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autoplace import PlacementError
from autoplace.testing import simulate
from tests import tiny
from tests.rig import CPU, same


def test_the_devices_are_torchs_accelerator(sim):
    assert simulate(3).devices == tuple(torch.device("sim", index) for index in range(3))
    assert (torch.accelerator.current_accelerator().type, torch.accelerator.device_count()) == ("sim", 3)
    assert torch.ones(1).to(2).device == torch.device("sim:2")


def test_a_with_block_brings_back_the_earlier_machine(sim):
    simulate(3, memory=1000)
    with simulate(1, memory=2000):
        assert torch.sim.device_count() == 1
    assert (torch.sim.device_count(), torch.sim.mem_get_info(0)[1]) == (3, 1000)


def test_copies_are_listed_in_order_until_a_reset(sim):
    first, second = sim.devices[:2]
    x = torch.ones(4).to(first).to(first).half().to(second)
    torch.empty(4, dtype=torch.half).copy_(x, non_blocking=True)
    assert sim.copies == [(CPU, first, 16), (first, second, 8), (second, CPU, 8)]
    assert (sim.syncs, sim.async_to_host) == (0, 1)
    assert "3 copies, 0 syncs" in repr(sim)
    sim.reset()
    assert (sim.copies, sim.async_to_host, sim.peak_bytes) == ([], 0, sim.used_bytes)


WAITS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x.any()),
    "nonzero": torch.nonzero,
    "mask": lambda x: x[x > 0],
    "unique": torch.unique,
    "synchronize": lambda x: torch.accelerator.synchronize() if not x.is_cpu else None,
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_for_a_device_counts_once(sim, name):
    WAITS[name](torch.ones(4))
    assert sim.syncs == 0
    WAITS[name](torch.ones(4, device=sim.devices[1]))
    assert sim.syncs == 1


def test_a_name_without_an_index_means_the_threads_current_device(sim):
    def chosen():
        return {torch.ones(1, device="sim").device.index, torch.ones(1).to("sim").device.index}

    with torch.accelerator.device_index(1), ThreadPoolExecutor(1) as other_thread:
        assert (chosen(), other_thread.submit(chosen).result()) == ({1}, {0})
    assert chosen() == {0}


@pytest.mark.parametrize(
    ("memory", "nbytes"), [(1000, 1000), (2e9, 2 * 10**9), ("24GiB", 24 << 30), ("1.5 gb", 15 * 10**8), ("64", 64)]
)
def test_amounts_of_memory(sim, memory, nbytes):
    simulate(1, memory)
    assert torch.sim.mem_get_info(0)[1] == nbytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"devices": count}, "is not a count") for count in (0, -1, 128, 2.0, "2", True, None)),
        *(({"memory": size}, "is not an amount of memory") for size in (-1, 0.5, "lots", "90%", "", True, None)),
        ({"devices": 3, "memory": [1, 2]}, "lists 2 limits for 3 devices"),
    ],
)
def test_bad_input_changes_nothing(sim, arguments, message):
    with pytest.raises(PlacementError, match=message):
        simulate(**arguments)
    assert torch.sim.device_count() == len(sim.devices)


def test_transformers_loads_straight_onto_a_device(sim, tmp_path, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS")
    simulate(2)
    model = tiny.llama(layers=1)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, device_map={"": 1})
    assert loaded.device == torch.device("sim:1")
    same(loaded.state_dict(), model.state_dict())


def test_another_backend_in_torchs_one_slot_is_named():
    program = "import torch, autoplace.testing as t; torch.utils.rename_privateuse1_backend('npu'); t.simulate()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "PlacementError: torch has room for one out-of-tree backend, and 'npu' has taken it" in result.stderr


def test_a_custom_function_under_vmap_while_another_device_is_current(sim):
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda *_: None)

    with torch.sim.device(1):
        assert torch.vmap(Double.apply)(torch.ones(2, device=1)).tolist() == [2, 2]
