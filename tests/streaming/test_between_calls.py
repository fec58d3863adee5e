"""Between its calls, a streamed model is an ordinary one."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import nn
from transformers import PreTrainedTokenizerFast, pipeline

import autoplace
from tests import tiny
from tests.rig import CPU, same
from tests.streaming.support import BLOCK_BYTES, Stack, check, host_names, no_races, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*device map")


@pytest.fixture
def gpu(rig):
    return rig.devices[-1]


def test_saving_and_what_libraries_read(gpu, tmp_path):
    model = tiny.llama().requires_grad_(False)
    want = copy.deepcopy(model.state_dict())
    autoplace.attach(model, gpu, stream=True).save_pretrained(tmp_path)
    same(load_file(tmp_path / "model.safetensors"), dict(want))
    assert (model.device, getattr(model, "hf_device_map", {"": 0})) == (gpu, {"": gpu.index})
    weights = list(model.model.layers.parameters())
    assert all(weight.is_pinned() for weight in weights)
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == len(weights)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_streams_too(rig, gpu, duplicate):
    streamed, resident = twins(Stack(3), gpu)
    twin = duplicate(streamed)
    streamed.blocks[1].up.weight.data.zero_()
    check(rig, twin, resident, gpu)
    assert host_names(twin) == host_names(streamed)


def test_parking_and_casting(rig, gpu):
    streamed, resident = twins(Stack(3), gpu)
    names, x = host_names(streamed), torch.ones(4)
    with autoplace.trace() as traced:
        same(streamed.to(CPU)(x), resident(x.to(gpu)))
    assert traced.copies == []
    same(streamed.to(gpu, torch.float64)(x.double()), resident.double()(x.double().to(gpu)))
    assert host_names(streamed) == names and streamed.blocks[0].up.weight.is_pinned()


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("stream", [True, ["model.layers.1.self_attn.q_proj"]], ids=["blocks", "a layer"])
def test_an_adapter_added_later_trains_and_merges(rig, gpu, dora, stream):
    models, ids = [], torch.tensor([[5, 6, 7]], device=gpu)
    for model in twins(tiny.llama().requires_grad_(False), gpu, stream=stream):
        torch.manual_seed(0)
        models.append(
            get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=dora))
        )
    if stream is True:
        assert {weight.device for weight in models[0].parameters() if weight.requires_grad} == {gpu}
    models[0].load_state_dict(models[1].state_dict())
    with no_races(rig):
        want = models[1](ids).logits
        same(models[0](ids).logits, want)
        assert {weight.device for weight in models[0].parameters() if weight.requires_grad} == {gpu}
        models[0].merge_adapter()
        models[0].unmerge_adapter()
        merged = models[0].merge_and_unload()
        same(merged(ids).logits, want)
    assert merged.model.layers[1].self_attn.q_proj.weight.is_cpu


def test_merging_keeps_the_nodes_that_distributed_training_hooks(gpu):
    model = get_peft_model(tiny.llama(), LoraConfig(target_modules=["q_proj"]))
    autoplace.attach(model, gpu, stream=True)
    adapters, reduced = [weight for weight in model.parameters() if weight.requires_grad], []
    nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in adapters]
    for node in nodes:
        node.register_hook(lambda *_: reduced.append(None))
    model.merge_adapter()
    model.unmerge_adapter()
    model(torch.tensor([[5, 6, 7]], device=gpu)).logits.sum().backward()
    assert len(reduced) == len(adapters)


def test_a_pipeline_takes_it_with_a_device(rig):
    streamed, resident = twins(tiny.llama().requires_grad_(False), rig.devices[0])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"a": 5, "?": 6}, unk_token="?")))
    same(
        *(
            pipeline("feature-extraction", x, tokenizer=tokenizer, device=rig.devices[0])("a")
            for x in (streamed, resident)
        )
    )
    assert host_names(streamed)


def test_tied_weights_are_uploaded_once_or_stay(rig, gpu):
    model = Stack(3)
    model.blocks[0].down.weight, model.blocks[2].up = model.blocks[0].up.weight, model.blocks[1].up
    streamed, resident = twins(model, gpu)
    with autoplace.trace() as traced, torch.no_grad():
        streamed(torch.ones(4, device=gpu))
    assert [copy.bytes for copy in traced] == [BLOCK_BYTES - 4 * 64 * 64, BLOCK_BYTES // 2, BLOCK_BYTES // 2]
    check(rig, streamed, resident, gpu)


def test_the_first_parameter_stays_on_the_device(gpu):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).requires_grad_(False)
    assert host_names(autoplace.attach(model, gpu, stream=True)) == set(model.state_dict()) - {"0.weight"}


def test_mapped_weights_stay_in_their_file(rig, gpu, tmp_path):
    model = Stack(3)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    resident = copy.deepcopy(model).to(gpu)
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    address = model.blocks[1].up.weight.data_ptr()
    check(rig, autoplace.attach(model, gpu, stream=True), resident, gpu)
    assert model.blocks[1].up.weight.data_ptr() == address


BAD = {
    "no frozen weights": lambda gpu: ((gpu,), {"stream": ["stem"]}),
    "Did you mean 'blocks.1'": lambda gpu: ((gpu,), {"stream": ["block.1"]}),
    "would compute on cpu": lambda gpu: ((), {"stream": ["blocks.1"]}),
    "found no block": lambda gpu: (("cpu",), {"stream": True}),
    "not a list of names": lambda gpu: ((gpu,), {"stream": 0.5}),
    "not a share of RAM": lambda gpu: ((gpu,), {"stream": True, "pin": 40}),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_request_changes_nothing(gpu, message):
    model, (args, options) = Stack(2), BAD[message](gpu)
    with pytest.raises(autoplace.PlacementError, match=message):
        autoplace.attach(model, *args, **options)
    assert host_names(model) == set(model.state_dict()) and not hasattr(model, "_autoplace")
