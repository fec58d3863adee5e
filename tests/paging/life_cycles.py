"""Random life cycles of a training script. `python -m tests.paging.life_cycles 2000` runs that many, from seed 0."""

import contextlib
import copy
import gc
import io
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoplace
from autoplace._torch import storage_api
from autoplace.paging import nursery
from autoplace.paging.mode import MODE
from autoplace.testing import simulate
from tests.paging.support import SLOW, SPEEDS, exactly, on_host, small_devices

WIDTH = 32
OPTIMIZERS = [
    lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-3, foreach=True),
    lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-3, fused=True, amsgrad=True),
    lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, foreach=False),
    lambda weights: torch.optim.RMSprop(weights, 1e-3, eps=1e-3, foreach=True),
]


class Block(nn.Module):
    def __init__(self, draw, dropout):
        super().__init__()
        self.norm = draw.choice([nn.LayerNorm, nn.BatchNorm1d])(WIDTH)
        self.base, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)
        self.down, self.up = nn.Parameter(torch.randn(WIDTH, 4) / 8), nn.Parameter(torch.randn(4, WIDTH) / 8)
        self.mean = nn.Parameter(torch.zeros(8, WIDTH), requires_grad=False)

    def forward(self, x):
        hidden = self.norm(x)
        self.mean.data.mul_(0.9).add_(hidden.detach().mean(0), alpha=0.1)  # a write to a frozen weight
        return x + self.dropout(torch.tanh(self.base(hidden) + hidden @ self.down @ self.up))


class Model(nn.Module):
    def __init__(self, draw, dropout):
        super().__init__()
        self.reentrant = draw.choice([None, None, True, False])
        self.blocks = nn.ModuleList(Block(draw, dropout) for _ in range(draw.randint(3, 5)))
        if draw.random() < 0.3:
            self.blocks[-1].base.weight = self.blocks[0].base.weight
        if draw.random() < 0.5:
            for block in self.blocks:
                block.base.requires_grad_(False)

    def forward(self, x):
        for block in self.blocks:
            is_plain = self.reentrant is None or not torch.is_grad_enabled()
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


class Script:
    """Each public method is something that a trainer does. What they observe goes into `seen`."""

    def __init__(self, seed, dropout):
        torch.manual_seed(seed)
        self.draw, self.seen, self.kept = random.Random(seed), [], []
        self.model, self.teacher = (Model(self.draw, dropout).to(0) for _ in range(2))
        self.teacher.requires_grad_(False).eval()
        self.make_optimizer = self.draw.choice(OPTIMIZERS)
        self.optimizer, self.average = self.make_optimizer(self._trained()), None

    def _trained(self):
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def _batch(self):
        return torch.randn(self.draw.choice([2, 8, 24]), WIDTH).to(0)

    def _loss(self):
        x = self._batch().requires_grad_()
        return (self.model.train()(x) - self.teacher(x.detach())).square().mean()

    def _step(self):
        self.seen.append(nn.utils.clip_grad_norm_(self._trained(), 1.0).cpu())
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self.draw.random() < 0.7)

    def train(self):
        self._loss().backward()
        self._step()

    def accumulate(self):
        first, second = self._loss(), self._loss()
        second.backward()
        first.backward()
        self._step()

    def sample(self):
        with self.draw.choice([torch.no_grad, torch.inference_mode])():
            self.kept.append(self.model.eval()(self._batch()))

    def take_the_average(self):
        self.average = self.average or copy.deepcopy(self.model).requires_grad_(False)
        with torch.no_grad():
            for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
                mean.lerp_(weight, 0.5)

    def hold_a_state_dict(self):
        self.kept.append(self.model.state_dict())

    def save_and_resume(self):
        state, is_zip = (self.model.state_dict(), self.optimizer.state_dict()), self.draw.random() < 0.7
        torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        del state
        weights, moments = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self.model.load_state_dict(weights)
        self.optimizer = self.make_optimizer(self._trained())
        self.optimizer.load_state_dict(moments)

    def merge(self):
        for block in self.model.blocks:
            block.base.weight.data += (block.down @ block.up).detach().T / 4

    def park_the_teacher(self):
        self.teacher.to("cpu").to(0)

    def serve(self):
        """On frozen copies, since a block writes its mean."""
        jobs = [(copy.deepcopy(self.teacher), self._batch()) for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            self.seen += pool.map(lambda job: job[0](job[1]).cpu(), jobs)


ACTIONS = [name for name in vars(Script) if not name.startswith("_")] + ["train"] * 3


def play(seed, dropout):
    script = Script(seed, dropout)
    for _ in range(6):
        getattr(script, script.draw.choice(ACTIONS))()
    average = script.average and script.average.state_dict()
    return on_host([script.seen, script.kept, script.model.state_dict(), script.teacher.state_dict(), average])


def check(seed, devices=1):
    """Returns the bytes that left the first device, and whether another device computed."""
    draw = random.Random(-seed)
    dropout = 0.2
    simulation = small_devices(1 << 30)
    want, peak = play(seed, dropout), simulation.peak_bytes[simulation.devices[0]]
    simulation = small_devices(max(draw.uniform(0.2, 0.6) * peak, 64 << 10), devices)
    can_mirror, storage_api.CAN_MIRROR = storage_api.CAN_MIRROR, storage_api.CAN_MIRROR and draw.random() < 0.5
    speeds = draw.choice([SPEEDS, SLOW]) if devices > 1 else SPEEDS
    largest, nursery._LARGEST = nursery._LARGEST, draw.choice([nursery._LARGEST, 1 / 16])  # so that some are young
    try:
        with autoplace.enable(speeds=speeds), simulation.timeline(**SPEEDS) as timeline:
            got = play(seed, dropout)
            paged = sum(card.copier.downloaded for card in MODE.ledger.cards.values() if card.is_started)
            gc.collect()
    finally:
        storage_api.CAN_MIRROR, nursery._LARGEST = can_mirror, largest
    assert not timeline.races, timeline.races[0]
    exactly(got, want)
    return paged, len(timeline.busy) > 1


def main(count, devices=1, first=0):
    simulate(devices)
    torch.set_num_threads(1)
    check(0)
    gc.collect()
    gc.freeze()
    different = paged = lent = 0
    for seed in range(first, first + count):
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                moved, was_lent = check(seed, devices)
            paged, lent = paged + bool(moved), lent + was_lent
        except Exception as error:
            different += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
        gc.collect()
        autoplace.disable()
    print(f"{count} life cycles on {devices} devices: {paged} paged, {lent} on several, {different} different")
    return bool(different)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
