"""Results return to the caller, from every way into the model."""

import inspect

import pytest
import torch
from torch import nn

import autoplace
from tests import tiny
from tests.bodies import Layer, Pair, placed, rows, split
from tests.rig import CPU, MISMATCH, same, scatter
from tests.zoo import ZOO


def test_outputs_go_where_the_inputs_were(rig):
    model, x = Pair(), rows()
    attached = placed(model, split(rig))
    for device in (CPU, rig.a, rig.b):
        got = attached(x.to(device))
        assert got.device == device
        same(got, model(x))


def test_the_first_accelerator_input_in_signature_order_decides(rig):
    class Sum(nn.Linear):
        def forward(self, first, second, third):
            return first + second + third

    one, two = rig.accelerators(2)
    assert placed(Sum(4, 4), one)(third=rows().to(one), second=rows().to(two), first=rows()).device == two


def test_outputs_can_stay_or_go_to_a_device(rig):
    x = rows().to(rig.a)
    assert placed(Pair(), split(rig), outputs="stay")(x).device == rig.b
    assert placed(Pair(), split(rig), outputs="cpu")(x).device == CPU


def test_a_result_that_the_model_itself_put_on_the_host_stays_there(rig):
    attached = placed(Pair(lambda m, x: m.a(x).detach().cpu()), rig.b)
    assert attached(rows().to(rig.b)).device == CPU


def test_a_loss_computed_on_the_host_returns_too(rig):
    attached = placed(Pair(lambda m, x: m.b(m.a(x)).sum()), {"a": rig.b, "b": "cpu"})
    assert attached(rows().to(rig.b)).device == rig.b


def test_a_submodule_called_alone(rig):
    attached = placed(Pair(), split(rig))
    assert attached.b(rows().to(rig.a)).device == rig.a


def test_a_vaes_latent_distribution_returns(rig):
    vae, inputs = ZOO["vae"]()
    attached = placed(vae, rig.b)
    latents = attached.encode(inputs["sample"].to(rig.a)).latent_dist
    assert latents.sample().device == attached.decode(latents.mode()).sample.device == rig.a
    same(latents.mode(), vae.encode(inputs["sample"]).latent_dist.mode())


def test_caches_stay_with_their_layers(rig):
    attached = placed(tiny.llama(), rig.split(tiny.LLAMA_SPLIT))
    result = attached(torch.randint(64, (1, 5)).to(rig.a), use_cache=True)
    assert result.logits.device == rig.a
    assert [layer.keys.device for layer in result.past_key_values.layers] == [rig.a, rig.a, rig.b, rig.b]


def test_an_object_that_the_caller_passed_in_keeps_its_identity(rig):
    class Memory:
        pass

    def remember(m, x, memory):
        memory.last = m.project(x)
        return memory

    memory = Memory()
    assert placed(Layer(remember), rig.b)(rows().to(rig.a), memory) is memory


class Codec(Pair):
    def encode_rows(self, x):
        return self.a(x) + self.b(x)

    score = decode = encode_rows

    def generate_stream(self, x):
        for _ in range(2):
            x = yield self.encode_rows(x) + x
        return "done"


@pytest.mark.parametrize("method", ["forward", "encode_rows", "decode", "score"])
def test_entry_methods(rig, method):
    model, x = Codec(), rows()
    with pytest.raises(RuntimeError, match=MISMATCH):
        getattr(scatter(model, split(rig)), method)(x.to(rig.a))
    got = getattr(placed(model, split(rig), methods=["score"]), method)(x.to(rig.a))
    same(got, getattr(model, method)(x))
    assert got.device == rig.a


def test_an_entry_method_that_yields(rig):
    model, x = Codec(), rows()
    stream = placed(model, split(rig)).generate_stream(x.to(rig.a))
    first, second = next(stream), stream.send(2 * x.to(rig.b))
    same((first, second), (model.encode_rows(x) + x, model.encode_rows(2 * x) + 2 * x))
    assert first.device == second.device == rig.a
    with pytest.raises(StopIteration, match="done"):
        next(stream)


def test_entry_methods_look_like_the_originals():
    model = tiny.llama()
    before = [(inspect.signature(m), m.__name__, m.__doc__, m.__self__) for m in (model.forward, model.generate)]
    autoplace.attach(model)
    assert [
        (inspect.signature(m), m.__name__, m.__doc__, m.__self__) for m in (model.forward, model.generate)
    ] == before


def test_submodules_named_like_entry_methods_are_left_as_modules():
    model = autoplace.attach(nn.Transformer(4, 2, 1, 1, 4, batch_first=True))
    assert isinstance(model.encoder, nn.TransformerEncoder)
    assert model.generate_square_subsequent_mask(2).shape == (2, 2)


def test_an_entry_method_catches_what_is_thrown_into_it(rig):
    class Patient(Codec):
        def generate_stream(self, x):
            try:
                yield x
            except TimeoutError:
                yield self.encode_rows(x)

    model, x = Patient(), rows()
    stream = placed(model, split(rig)).generate_stream(x.to(rig.a))
    next(stream)
    same(stream.throw(TimeoutError()), model.encode_rows(x))
    with pytest.raises(KeyError):
        stream.throw(KeyError())
