import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests import nullcuda
from tests.rig import CPU, same

DRAWS = {
    "randn": lambda device: torch.randn(64, device=device),
    "randint": lambda device: torch.randint(1000, (64,), device=device),
    "randperm": lambda device: torch.randperm(64, device=device),
    "dropout": lambda device: F.dropout(torch.ones(64, device=device)),
    "multinomial": lambda device: torch.ones(1000, device=device).multinomial(64),
    "poisson": lambda device: torch.poisson(torch.full((64,), 9.0, device=device)),
    "attention": lambda device: F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 8, 8, device=device), None, 0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_device_draws_from_its_own_stream(rig, name):
    if name == "attention" and nullcuda.is_on():
        pytest.skip("null cards leave out the dropout of fused attention")
    draw = DRAWS[name]
    torch.manual_seed(1)
    alone = draw(rig.b)
    assert not torch.equal(draw(rig.b), alone)
    torch.manual_seed(1)
    draw(rig.a), draw(CPU)
    host_state = torch.get_rng_state()
    same(draw(rig.b), alone)
    assert torch.equal(torch.get_rng_state(), host_state)


def test_one_seed_gives_all_devices_the_same_numbers_and_the_host_others(rig):
    first, second, host = (torch.rand(8, device=device).cpu() for device in (*rig.accelerators(2), CPU))
    assert torch.equal(first, second)
    assert not torch.equal(first, host)


def test_a_stream_can_be_rewound(rig):
    state = rig.backend.get_rng_state(rig.b)
    first = torch.rand(8, device=rig.b)
    rig.backend.set_rng_state(state, rig.b)
    same(torch.rand(8, device=rig.b), first)


def test_a_host_generator_is_refused_on_a_device(rig):
    with pytest.raises(RuntimeError, match="device type for generator but found 'cpu'"):
        torch.rand(2, device=rig.b, generator=torch.Generator())


def test_a_device_generator_is_a_stream_of_its_own(rig):
    generator = torch.Generator(rig.b).manual_seed(3)
    assert (generator.device, generator.initial_seed()) == (rig.b, 3)
    state = rig.backend.get_rng_state(rig.b)
    first = torch.rand(8, device=rig.b, generator=generator)
    assert not torch.equal(torch.rand(8, device=rig.b, generator=generator), first)
    same(torch.rand(8, device=rig.b, generator=generator.manual_seed(3)), first)
    assert torch.equal(rig.backend.get_rng_state(rig.b), state)


def test_a_copied_generator_goes_on_from_the_same_point(sim):
    generator = torch.Generator(device="sim:1").manual_seed(3)
    twin = copy.deepcopy(generator)
    same(torch.rand(8, device="sim:1", generator=twin), torch.rand(8, device="sim:1", generator=generator))


def test_generators_of_every_kind_are_instances_of_torchs_class(sim):
    for generator in (torch.default_generator, torch.Generator(), torch.Generator("sim")):
        assert isinstance(generator, torch.Generator)
    assert not isinstance(0, torch.Generator)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_a_dropout_mask(rig, reentrant):
    def gradient(call):
        torch.manual_seed(1)
        x = torch.linspace(1, 2, 64, device=rig.b, requires_grad=True)
        call(lambda x: F.dropout(x).square(), x).sum().backward()
        return x.grad

    same(gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), gradient(lambda f, x: f(x)))
