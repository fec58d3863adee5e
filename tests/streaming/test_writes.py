"""What a call writes to a streamed weight is kept, and backward reads the weights that the resident model's would."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autoplace
from tests.rig import gradients, same, write_unseen
from tests.streaming.support import WIDTH, Block, Stack, host_names, no_races, step, twins


@pytest.fixture
def gpu(rig):
    return rig.devices[-1]


class Writes(Block):
    def __init__(self, write):
        super().__init__(0.0)
        self.write = write
        self.mean, self.var = (nn.Parameter(torch.ones(WIDTH), requires_grad=False) for _ in range(2))

    def forward(self, x):
        self.write(self, x.detach())
        return super().forward(x * self.mean) + self.var


def writing(write, reentrant=None):
    model = Stack(3, reentrant)
    model.blocks = nn.ModuleList(Writes(write) for _ in range(3))
    return model


WRITES = {
    "in place": lambda m, x: m.mean.data.mul_(0.5).add_(x.mean(0)),
    "an item": lambda m, x: m.mean.data.__setitem__(3, x.sum()),
    "out": lambda m, x: torch.add(m.mean, x[0], out=m.mean.data),
    "a view": lambda m, x: m.up.weight.T[1].data.add_(x[0]),
    "data of data": lambda m, x: m.mean.data.data.add_(x[0]),
    "foreach": lambda m, x: torch._foreach_mul_([m.mean.data, m.var.data], 0.5),
    "new data": lambda m, x: setattr(m.mean, "data", F.normalize(m.up.weight.data @ m.mean.data, dim=0)),
    "new data, then in place": lambda m, x: (setattr(m.mean, "data", x[0] + 1), m.mean.data.mul_(2)),
    "exchanged data": lambda m, x: [
        setattr(weight, "data", data) for weight, data in [(m.mean, m.var.data.add_(1)), (m.var, m.mean.data)]
    ],
    "batch norm": lambda m, x: F.batch_norm(x, m.mean, m.var, training=True),
    "a raw kernel": lambda m, x: write_unseen(m.mean, lambda values: values.add_(x[0])),
    "a raw kernel that only reorders": lambda m, x: write_unseen(m.up.weight, lambda w: w.copy_(w.flip(0))),
}


@pytest.mark.parametrize("options", [{}, {"repair": "never"}, {"hooks": "boundaries"}], ids=str)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_raises_no_version_is_kept(rig, name, options):
    gpu = rig.devices[0]
    streamed, resident = twins(writing(WRITES[name]), gpu, **options)
    names, x = host_names(streamed), torch.randn(2, 4).to(gpu)
    with no_races(rig):
        same(step(streamed, gpu), step(resident, gpu))
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                same(streamed(x), resident(x))
    same(streamed.state_dict(), resident.state_dict())
    assert host_names(streamed) == names


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("name", ["in place", "new data"])
def test_two_calls_that_write_before_one_backward(rig, name, reentrant):
    results = []
    for model in twins(writing(WRITES[name], reentrant), rig.devices[0]):
        x = torch.arange(8.0, device=rig.devices[0]).view(2, 4) / 8
        (model(x) * model(-x)).mean().backward()
        results.append((gradients(model), model.state_dict()))
    same(*results)


def test_reading_data_downloads_nothing(sim):
    streamed, _ = twins(writing(lambda m, x: m.mean.data.sum()), sim.devices[0])
    with sim.timeline() as line, torch.no_grad():
        streamed(torch.ones(2, 4, device=0))
    assert not line.downloaded.get(sim.devices[0])


class ScalesAhead(Stack):
    def forward(self, x):
        x = self.blocks[0](self.stem(x))
        self.blocks[1].up.weight.data.mul_(2)  # its upload has begun
        return self.blocks[1](x)


def test_a_parent_writes_to_the_next_block(rig):
    streamed, resident = twins(ScalesAhead(2), rig.devices[0])
    for _ in range(3):
        with no_races(rig):
            same(step(streamed, rig.devices[0]), step(resident, rig.devices[0]))


def give_other_data(model):
    for weight in model.blocks.parameters():
        weight.data = weight.data * 2


SWAPS = {
    "assign": lambda model: model.load_state_dict({k: x * 2 for k, x in model.state_dict().items()}, assign=True),
    "data": give_other_data,
    "a new layer": lambda model: setattr(model.blocks[1], "up", nn.Identity()),
}


@pytest.mark.parametrize("name", SWAPS)
def test_weights_that_are_swapped_before_backward(rig, name):
    results, whole = [], Stack(3).requires_grad_(False)
    for model in twins(whole, rig.devices[0]):
        x = torch.ones(2, 4, device=rig.devices[0], requires_grad=True)
        loss = model(x).square().sum()
        SWAPS[name](model)
        results.append(torch.autograd.grad(loss, x))
    same(*results)


def test_a_functional_call_with_other_weights(rig):
    results = []
    for model in twins(Stack(3), rig.devices[0]):
        other = {name: x * 1.5 for name, x in model.named_parameters() if not x.requires_grad}
        torch.func.functional_call(model, other, torch.ones(2, 4, device=rig.devices[0])).square().sum().backward()
        results.append(gradients(model))
    same(*results)


def test_a_weight_that_is_overwritten_before_backward_raises(rig):
    for model in twins(Stack(3), rig.devices[0]):
        loss = model(torch.ones(2, 4, device=rig.devices[0])).sum()
        model.blocks[0].up.load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_an_ordinary_write_before_the_weight_is_saved_does_not_raise(rig):
    streamed, resident = twins(writing(lambda m, x: m.up.weight.mul_(0.5).add_(0.01)), rig.devices[0])
    for _ in range(2):
        same(step(streamed, rig.devices[0]), step(resident, rig.devices[0]))


class Normalises(nn.Module):
    """Code that is plain enough to be trusted after one call, were it not for its write."""

    def __init__(self):
        super().__init__()
        self.mean, self.var = (nn.Parameter(torch.ones(WIDTH), requires_grad=False) for _ in range(2))

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.var, None, None, True)


def test_a_block_that_writes_is_never_trusted(rig):
    gpu, model = rig.devices[0], Stack(2)
    model.blocks = nn.ModuleList(Normalises() for _ in range(2))
    streamed, resident = twins(model, gpu)
    for _ in range(3):
        same(step(streamed, gpu), step(resident, gpu))
    same(streamed.state_dict(), resident.state_dict())
    assert "blocks.1.mean" in host_names(streamed)


@pytest.mark.parametrize("alias_of", [lambda weight: weight.data, torch.Tensor.detach, lambda weight: weight[1:]])
def test_a_weight_stays_if_its_block_keeps_an_alias(gpu, alias_of):
    class Decays(nn.Linear):
        def forward(self, x):
            vars(self).setdefault("kept", {}).setdefault("bias", alias_of(self.bias)).mul_(0.5)
            return super().forward(x)

    resident = nn.Sequential(*(Decays(4, 4) for _ in range(3))).requires_grad_(False)
    streamed, x = autoplace.attach(copy.deepcopy(resident), gpu, stream=True), torch.ones(4, device=gpu)
    resident.to(gpu)
    same([streamed(x) for _ in range(3)], [resident(x) for _ in range(3)])
    assert streamed[1].weight.is_cpu and not streamed[1].bias.is_cpu


@pytest.mark.parametrize("alias_of", [lambda weight: weight, lambda weight: weight.data, lambda weight: weight[1:]])
@pytest.mark.parametrize("first_kept_at", [0, 2])
def test_a_weight_stays_if_an_alias_is_kept_outside_the_model(gpu, alias_of, first_kept_at):
    def run(place):
        kept, results = [], []
        model = place(writing(lambda m, x: len(results) == first_kept_at and kept.append(alias_of(m.mean))))
        for _ in range(4):
            results.append(step(model, gpu))
            for alias in kept:
                alias.data.mul_(0.5)
        assert not model.blocks[1].mean.is_cpu
        return results, model.blocks[1].var.is_cpu

    torch.manual_seed(0)
    got, others_still_stream = run(lambda model: autoplace.attach(model, gpu, stream=True))
    torch.manual_seed(0)
    same(got, run(lambda model: model.to(gpu))[0])
    assert others_still_stream


def test_a_weight_that_stays_follows_an_earlier_state_dict_and_goes_back_with_its_writes(gpu):
    def run(place):
        torch.manual_seed(0)
        kept, results = [], []
        model = place(writing(lambda m, x: results or kept.append(m.mean)))
        state = model.state_dict()
        results.append(step(model, gpu))
        state["blocks.1.mean"].mul_(2)
        kept[0].data = kept[0].data * 3
        results.append(step(model, gpu))
        kept[2].add_(1)
        kept.clear()
        results += [step(model, gpu), step(model, gpu), state["blocks.2.mean"]]
        return results, model.blocks[2].mean.is_cpu

    got, streams_again = run(lambda model: autoplace.attach(model, gpu, stream=True))
    same(got, run(lambda model: model.to(gpu))[0])
    assert streams_again


def test_writes_to_both_a_kept_alias_and_an_earlier_state_dict_are_refused(gpu):
    kept = []
    model = autoplace.attach(writing(lambda m, x: kept.append(m.mean.detach())), gpu, stream=True)
    state = model.state_dict()
    step(model, gpu)
    kept[1].add_(1)
    state["blocks.1.mean"].add_(2)
    with pytest.raises(autoplace.PlacementError, match="have both been written"):
        step(model, gpu)


class KeepsItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None


def test_a_weight_that_a_function_keeps_for_backward_still_streams(gpu):
    class Custom(Block):
        def forward(self, x):
            return KeepsItsWeight.apply(self.norm(x), self.up.weight)

    model, x = Stack(3), torch.randn(2, 4, device=gpu)
    model.blocks = nn.ModuleList(Custom(0.0) for _ in range(3))
    streamed, resident = twins(model, gpu)
    for each in (streamed, resident):
        for _ in range(3):
            (loss := each(x).square().sum()).backward()  # the last graph lives on through the next forward
    same(gradients(streamed), gradients(resident))
    assert loss.grad_fn and "blocks.1.up.weight" in host_names(streamed)


def staying_for_a_while(gpu, change):
    """The results around `change`, which comes after the alias of a weight has gone."""

    def run(place):
        torch.manual_seed(0)
        kept = []
        model = place(writing(lambda m, x: None))
        state, handle = (
            model.state_dict(),
            model.blocks[1].up.register_forward_hook(lambda m, *_: kept.append(m.weight)),
        )
        step(model, gpu)
        handle.remove()
        change(model, model.blocks[1].up.weight, state["blocks.1.up.weight"], kept)
        kept.clear()
        return [step(model, gpu) for _ in range(2)]

    same(run(lambda model: autoplace.attach(model, gpu, stream=True)), run(lambda model: model.to(gpu)))


def test_a_weight_that_stays_is_given_a_view_of_itself(gpu):
    staying_for_a_while(gpu, lambda model, weight, older, kept: setattr(weight, "data", weight.data.T))


def test_a_write_to_an_older_state_dict_survives_parking(gpu):
    staying_for_a_while(gpu, lambda model, weight, older, kept: (older.mul_(2), model.cpu(), model.to(gpu)))


def test_a_write_to_an_older_state_dict_is_saved(gpu):
    def save(model, weight, older, kept):
        older.mul_(2)
        same(model.state_dict()["blocks.1.up.weight"], older)

    staying_for_a_while(gpu, save)


def test_a_weight_that_stays_is_unfrozen_and_trained(gpu):
    def train(model, weight, older, kept):
        optimizer = torch.optim.Adam([weight.requires_grad_()])
        for _ in range(3):
            step(model, gpu)
            optimizer.step()
            kept.clear()

    staying_for_a_while(gpu, train)


def test_a_graph_that_has_a_staying_weight_survives_the_end_of_its_alias(gpu):
    kept = []

    class Custom(Block):
        def forward(self, x):
            kept.append(self.up.weight.detach())
            return KeepsItsWeight.apply(x, self.up.weight)

    def gradient(model):
        step(model, gpu)
        result = model(torch.ones(2, 4, device=gpu))
        kept.clear()
        with torch.no_grad():
            model.blocks[2](result)
        return torch.autograd.grad(result.sum(), model.stem.weight)

    model = Stack(3)
    model.blocks = nn.ModuleList(Custom(0.0) for _ in range(3))
    same(*map(gradient, twins(model, gpu)))


def test_a_first_call_that_fails_does_not_count_as_checked(gpu):
    def write(m, x):
        write_unseen(m.mean, lambda values: values.add_(x[1]))

    streamed, resident = twins(writing(write), gpu)
    with pytest.raises(IndexError):
        streamed(torch.ones(1, 4, device=gpu))
    for _ in range(2):
        same(step(streamed, gpu), step(resident, gpu))


def test_a_weight_stays_if_its_block_returns_a_view_of_it(gpu):
    class Table(nn.Linear):
        def forward(self, x):
            return self.bias[:2]

    model = autoplace.attach(nn.Sequential(*(Table(4, 4) for _ in range(3))).requires_grad_(False), gpu, stream=True)
    model(torch.ones(4, device=gpu)).zero_()
    assert not model[2].bias[:2].any() and model[2].weight.is_cpu


def test_an_alias_in_a_traceback_keeps_no_weight(gpu):
    def fails(m, x):
        alias = m.mean.detach()
        raise KeyError(alias.shape)

    model = autoplace.attach(writing(fails), gpu, stream=True)
    with pytest.raises(KeyError):
        step(model, gpu)
    assert "blocks.0.mean" in host_names(model)


def test_a_weight_stays_if_the_script_holds_an_alias(gpu):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).requires_grad_(False).to(gpu)
    alias, x = model[2].bias.data, torch.ones(4, device=gpu)
    before = model(x)
    with pytest.warns(UserWarning, match="Weights of 2 stay"):
        autoplace.attach(model, gpu, stream=True)
    alias.add_(1)
    same(model(x), before + 1)
    assert model[2].weight.is_cpu


def test_the_script_may_write_to_a_streamed_weight_as_soon_as_a_call_has_ended(rig, gpu):
    model = autoplace.attach(
        nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).requires_grad_(False), gpu, stream=True
    )
    with no_races(rig):
        result = model(torch.ones(4, device=gpu, requires_grad=True))
        model[2].bias.add_(1)
        result.sum().backward()
        model[1].weight.add_(1)
