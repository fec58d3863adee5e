"""transformers' `Trainer`, and checkpoints written by `save_pretrained`."""

import copy
import gc

import pytest
import torch
from peft import get_peft_model
from transformers import Trainer, TrainingArguments

import autoplace
from tests import tiny
from tests.integration.support import devices_of, fails_when_placed_by_hand, lora, small_devices, text_batch, twins
from tests.paging.support import card_of
from tests.rig import CPU, same

pytestmark = pytest.mark.filterwarnings("ignore:.*map")


@pytest.fixture
def trainer_for(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", f"{rig.kind}:0")  # TrainingArguments knows devices by vendor
    rows = [{name: values[0] for name, values in text_batch(1).items()} for _ in range(8)]

    def build(model, one_device=False, **options):
        arguments = TrainingArguments(
            tmp_path / ("whole" if one_device else "split"),
            max_steps=4,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-2,
            adam_epsilon=1e-4,
            logging_steps=1,
            save_steps=2,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        arguments._n_gpu = 1 if one_device else len(rig.devices)  # it counts only CUDA devices by itself
        return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)

    return build


def losses(trainer, **options):
    trainer.train(**options)
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]


MAPS = {
    "two_devices": lambda rig: rig.split(tiny.LLAMA_SPLIT),
    "a_device_and_the_cpu": lambda rig: {"": rig.devices[0], "model.layers.1": CPU},
    "the_last_device_alone": lambda rig: {"": rig.devices[-1]},
}


@pytest.mark.parametrize("name", MAPS)
def test_the_trainer_keeps_the_map_and_adds_no_data_parallel(rig, trainer_for, name):
    (model, whole), device_map = twins(tiny.llama), MAPS[name](rig)
    if len(device_map) > 1:
        fails_when_placed_by_hand(model, device_map, text_batch())
    wanted = devices_of(autoplace.attach(model, device_map))
    trainer = trainer_for(model, activation_checkpointing=True)
    reference = trainer_for(whole, one_device=True, activation_checkpointing=True)
    assert trainer.args.train_batch_size == 2
    same(losses(trainer), losses(reference))
    assert trainer.model_wrapped is model
    assert devices_of(model) == wanted
    same(model.state_dict(), whole.state_dict())
    same(trainer.evaluate()["eval_loss"], reference.evaluate()["eval_loss"])


@pytest.mark.parametrize("order", ["attach_first", "peft_first"])
def test_the_trainer_trains_a_peft_model(rig, trainer_for, order):
    (model, whole), device_map = twins(tiny.llama), rig.split(tiny.LLAMA_SPLIT)
    whole = get_peft_model(whole, lora("q_proj", "v_proj"))
    if order == "attach_first":
        model = get_peft_model(autoplace.attach(model, device_map), lora("q_proj", "v_proj"))
        model.load_state_dict(whole.state_dict())
    else:
        prefixed = {f"base_model.model.{name}" if name else "": device for name, device in device_map.items()}
        model = autoplace.attach(copy.deepcopy(whole), prefixed)
    trainer = trainer_for(model)
    same(losses(trainer), losses(trainer_for(whole, one_device=True)))
    assert trainer.model_wrapped is model
    assert set(devices_of(model).values()) == {rig.a, rig.b}


def test_a_resumed_run_equals_an_unbroken_one(rig, trainer_for, tmp_path):
    (model, whole), device_map = twins(tiny.llama), rig.split(tiny.LLAMA_SPLIT)
    trainer_for(autoplace.attach(model, device_map)).train()
    resumed = autoplace.attach(tiny.llama(), device_map)
    got = losses(trainer_for(resumed), resume_from_checkpoint=str(tmp_path / "split" / "checkpoint-2"))
    same(got, losses(trainer_for(whole, one_device=True)))
    assert devices_of(resumed) == devices_of(model)
    same(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize("count", [1, 2])
def test_auto_fine_tunes_every_weight_on_devices_that_cannot_hold_the_state(rig, trainer_for, count):
    model, whole = twins(lambda: tiny.llama(width=64))
    with small_devices(rig, count, 1.5, model):
        with pytest.raises(torch.OutOfMemoryError):
            trainer_for(copy.deepcopy(model), one_device=True).train()
        gc.collect()
        trainer = trainer_for(autoplace.attach(model, "auto"))
        got, cards = losses(trainer), set(map(card_of, model.parameters()))
    assert trainer.model_wrapped is model and len(cards) == count
    same(got, losses(trainer_for(whole, one_device=True)))
    same(model.state_dict(), whole.state_dict())


def tied_llama():
    model = tiny.llama()
    model.config.tie_word_embeddings = True
    return type(model)(model.config)


@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (tiny.llama, tiny.LLAMA_SPLIT),
        (tiny.flux2, tiny.FLUX2_SPLIT),
        (tied_llama, {"": 0, "model.layers.2": 1}),
    ],
)
@pytest.mark.parametrize("with_the_cpu", [False, True])
def test_save_pretrained_writes_the_one_device_files(rig, tmp_path, build, layout, with_the_cpu):
    model, whole = twins(build)
    devices = (rig.b, CPU) if with_the_cpu else (rig.a, rig.b)
    autoplace.attach(model, {name: devices[index] for name, index in layout.items()})
    wanted = devices_of(model)
    model.save_pretrained(tmp_path / "split")
    whole.save_pretrained(tmp_path / "whole")
    got, want = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("split", "whole"))
    assert got == want
    assert devices_of(model) == wanted
    with torch.no_grad():
        same(type(whole).from_pretrained(tmp_path / "split").state_dict(), whole.state_dict())
