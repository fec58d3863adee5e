"""A step whose gradients overflow on two devices is skipped, as on one."""

import copy
import pickle

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks

import autoplace
from autoplace.runtime import overflow
from autoplace.runtime.step_hooks import StepHook
from tests.bodies import Pair, placed, rows
from tests.rig import same, scatter

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "Adam": torch.optim.Adam,
    "SGD": lambda weights, **options: torch.optim.SGD(weights, lr=0.1, **options),
}


@pytest.fixture(autouse=True)
def no_guard_from_other_tests(monkeypatch):
    monkeypatch.setattr(overflow.GUARD, "_users", type(overflow.GUARD._users)())


def by_hand(model, x):
    return model.b(model.a(x).to(model.b.weight.device)).to(x.device)


def trained(rig, model, name="AdamW", factors=(1, float("inf"), 1)):
    optimizer, scaler = OPTIMIZERS[name](model.parameters(), fused=True), torch.amp.GradScaler(rig.kind)
    torch.manual_seed(1)
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(factor * model(rows().to(rig.devices[0])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters()), scaler.get_scale()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_step_is_skipped(rig, name):
    model, device_map = Pair(by_hand), dict(zip("ab", rig.accelerators(2), strict=True))
    weights, _ = trained(rig, scatter(model, device_map), name)
    if all(weight.isfinite().all() for weight in weights):
        pytest.skip("this torch skips the step by itself")
    same(trained(rig, placed(model, device_map), name), trained(rig, copy.deepcopy(model).to(rig.a), name))


def test_a_model_that_was_saved_and_loaded_is_guarded_too(rig):
    model = placed(Pair(), dict(zip("ab", rig.accelerators(2), strict=True)))
    loaded = pickle.loads(pickle.dumps(model))
    autoplace.detach(model)
    assert all(weight.isfinite().all() for weight in trained(rig, loaded)[0])


def test_the_hook_goes_with_its_last_user():
    hook, users, before = StepHook(print), [Pair(), Pair()], len(_global_optimizer_pre_hooks)
    for user in users:
        hook.add_user(user)
    hook.remove_user(users[0])
    assert len(_global_optimizer_pre_hooks) == before + 1
    hook.remove_user(users[1])
    assert len(_global_optimizer_pre_hooks) == before
