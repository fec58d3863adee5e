"""The five situations for which the project exists."""

import warnings

import pytest
import torch
from torch import nn

import autoplace
from tests import tiny
from tests.bodies import Pair, check, fails_without_autoplace, placed, rows
from tests.rig import MISMATCH, gradients, on, same, scatter


def test_mistral_on_the_cpu_gets_tokens_from_a_gpu(rig):
    (gpu,), model, ids = rig.accelerators(1), tiny.mistral3(), torch.randint(11, 64, (1, 8))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "output_hidden_states": True}
    fails_without_autoplace(model, {"": "cpu"}, **on(gpu, batch))
    encoder = placed(model, "cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        got, want = encoder(**on(gpu, batch)).hidden_states, model(**batch).hidden_states
    same(got, want)
    assert {state.device for state in got} == {gpu}
    assert all(weight.is_cpu for weight in encoder.parameters())
    got[-1].sum().backward()
    want[-1].sum().backward()
    same(gradients(encoder), gradients(model))


def test_modernbert_is_evaluated_before_it_is_moved(rig):
    from transformers import ModernBertConfig, ModernBertModel

    size = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = ModernBertModel(ModernBertConfig(vocab_size=64, pad_token_id=0, **size)).eval()
    (gpu,), ids = rig.accelerators(1), torch.randint(64, (1, 8))
    want, ids = model(input_ids=ids).last_hidden_state, ids.to(gpu)
    fails_without_autoplace(model, {"": "cpu"}, input_ids=ids)
    autoplace.attach(model)
    with pytest.warns(UserWarning, match=r"model\.to\(.*attach\(model, 'cpu'\)") as caught:
        same(model(input_ids=ids).last_hidden_state, want)
        model(input_ids=ids)
    assert [warning.filename for warning in caught] == [__file__]
    model.to(gpu)
    with rig.watch() as seen:
        got = model(input_ids=ids).last_hidden_state
    assert seen.copies == []
    same(got, want)


def test_packed_sequences_are_cut_at_a_host_scalar(rig):
    model = Pair(lambda m, x, cu_seqlens, end: m.a(x)[cu_seqlens[:end]])
    inputs = rows(), torch.tensor([0, 2, -1, -1]), torch.tensor(2)
    attached = check(model, {"": rig.b}, *inputs, device="cpu")
    with rig.watch() as seen:
        attached(*inputs)
    assert seen.syncs == 0
    assert [copy.nbytes for copy in seen.copies if copy.target.type == "cpu"] == [2 * 4 * 4]  # the result


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(9, 4), nn.LSTM(4, 4), nn.Linear(4, 9)

    def forward(self, token, state):
        hidden, state = self.rnn(self.embed(token), state)
        return self.head(hidden), state

    def generate_text(self, kind):
        token, state, steps = torch.ones(1, 1, dtype=torch.long), (torch.zeros(1, 1, 4),) * 2, []
        for _ in range(4):
            logits, state = self.forward(getattr(token, kind)(), state)  # .cuda()
            token = logits.argmax(-1)
            steps.append(logits)
        return torch.cat(steps)


def test_generate_text_calls_cuda_and_forward_itself(rig):
    model, second = Sampler(), rig.accelerators(2)[1]
    with pytest.raises(RuntimeError, match=MISMATCH):
        scatter(model, {"": second}).generate_text(rig.kind)
    attached = placed(model, second)
    got, want = attached.generate_text(rig.kind), model.generate_text("cpu")
    same(got, want)
    got.sum().backward()
    want.sum().backward()
    same(gradients(attached), gradients(model))


def test_a_second_rank_on_another_vendors_accelerator(sim, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    device = autoplace.local_device()
    assert device == torch.device("sim:1")
    model = Pair(lambda m, x: m.b(m.a(x)) + torch.ones(4, device=torch.accelerator.current_accelerator()))
    x = rows()
    fails_without_autoplace(model, {"": device}, x.to(device))
    same(placed(model, device)(x.to(device)), model.b(model.a(x)) + 1)
