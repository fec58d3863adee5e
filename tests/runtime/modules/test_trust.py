"""Which modules run under operator repair."""

import pytest
import torch
from torch import nn

import autoplace
from tests.bodies import Layer, Pair, mode_is_on, placed, rows
from tests.rig import on, same, scatter


@pytest.fixture
def watched(monkeypatch):
    """Calls a model, and says whether its last `nn.Linear` was watched."""
    seen, linear = [], nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *args: (seen.append(mode_is_on()), linear(*args))[1])
    return lambda model: (model(rows()), seen[-1])[1]


def library_model(rig, **options):
    return autoplace.attach(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(rig.b), **options)


@pytest.mark.parametrize(
    ("repair", "want"), [("auto", [True, False]), ("always", [True, True]), ("never", [False, False])]
)
def test_library_modules_on_one_device(rig, watched, repair, want):
    model = library_model(rig, repair=repair)
    assert [watched(model), watched(model)] == want


CHANGES = {
    "move": lambda model, rig: model.to(rig.a),
    "child": lambda model, rig: model.__setitem__(1, nn.Linear(4, 4).to(rig.b)),
    "eval": lambda model, rig: model.eval(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_watching_resumes_for_one_call_after_a_change(rig, watched, name):
    model = library_model(rig)
    watched(model)
    CHANGES[name](model, rig)
    assert [watched(model), watched(model)] == [True, False]


def test_a_replaced_forward_or_a_users_hook_is_always_watched(rig, watched):
    model = library_model(rig)
    watched(model)
    handle = model[1].register_forward_hook(lambda module, args, result: result + torch.ones(4))
    assert [watched(model), watched(model)] == [True, True]
    handle.remove()
    assert [watched(model), watched(model)] == [True, False]
    original = model[1].forward
    model[1].forward = lambda x: original(x)
    assert [watched(model), watched(model)] == [True, True]


def test_a_users_class_is_watched_in_a_branch_that_it_first_takes_late(rig):
    model, x = Layer(lambda m, x, step: m.project(x) + (torch.ones(4) if step == 20 else 0)), rows()
    attached = placed(model, rig.b)
    same([attached(x, step) for step in range(21)][-1], model(x, 20))


def test_a_library_module_that_needed_a_repair_stays_watched(rig):
    model, x = nn.Linear(4, 4), rows()
    bias = model.bias.detach()
    del model.bias
    model.bias = bias  # a plain attribute, which no move reaches
    attached = placed(model, rig.b)
    same([attached(x), attached(x)], [model(x)] * 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("repair", ["auto", "always", "never"])
def test_the_fused_encoder_gives_the_very_same_result(repair):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    model = Pair(lambda m, x, padding: m.b(m.a(x), src_key_padding_mask=padding), b=encoder).eval()
    inputs = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        want = model(*inputs)
        assert not want[0, 2].any()  # only the nested path leaves zeros there
        assert torch.equal(placed(model, None, repair=repair)(*inputs), want)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("row", [[False, False, True], [True, False, False]])
def test_a_split_encoder_gives_one_devices_values_at_padded_positions(rig, mode, has_norm, row):
    layer, norm = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.LayerNorm(4)
    nn.init.normal_(norm.bias)
    model = nn.TransformerEncoder(layer, 2, norm if has_norm else None).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([row, [False] * 3])
    attached = placed(model, {"": rig.b, "layers.0": rig.a})
    with mode():
        same(attached(x, None, padding), model(x, None, padding))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_split", [False, True])
def test_an_encoder_of_a_subclass_with_hooks_gives_one_devices_padding(rig, is_split):
    class Encoder(nn.TransformerEncoder):
        def forward(self, *args):
            return super().forward(*args) + 1

    model = Encoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2, nn.Linear(4, 3), mask_check=False).eval()
    model.register_forward_hook(lambda _, args, result: result.mean(1))
    inputs = torch.randn(2, 3, 4), None, torch.tensor([[False, False, True], [False] * 3])
    attached = placed(model, {"": rig.b, "layers.0": rig.a if is_split else rig.b})
    with torch.no_grad():
        same([attached(*inputs) for _ in range(3)], [model(*inputs)] * 3)


def test_a_fused_layer_that_is_split_later(rig):
    model, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 4)
    attached = autoplace.attach(scatter(model, {"": rig.a}))
    attached.linear2.to(rig.b)
    with torch.no_grad():
        same(attached(on(rig.a, x)), model(x))
