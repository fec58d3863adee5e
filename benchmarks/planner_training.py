"""Real training steps on simulated devices, to hold against what a plan predicts."""

import gc
from typing import NamedTuple

import diffusers
import peft
import torch
import transformers

import autoplace

LORA_RANK = 8


class Job(NamedTuple):
    family: str  # "FLUX.2" or "Llama"
    lora: bool
    checkpointing: bool
    dtype: torch.dtype = torch.float32
    tokens: int = 256
    vocabulary: int = 512

    def __str__(self):
        kind = f"{'LoRA' if self.lora else 'full'}{', checkpointed' if self.checkpointing else ''}"
        words = f" with {self.vocabulary} words" if self.vocabulary != 512 else ""
        return f"{self.family}{words}, {kind}, {str(self.dtype).removeprefix('torch.')}"

    def base_model(self):
        torch.manual_seed(0)
        if self.family == "Llama":
            sizes = {
                "vocab_size": self.vocabulary,
                "hidden_size": 128,
                "intermediate_size": 352,
                "num_hidden_layers": 8,
            }
            config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, use_cache=False, **sizes)
            model = transformers.LlamaForCausalLM(config)
            if self.checkpointing:
                model.activation_checkpointing_enable()
        else:
            sizes = {"num_layers": 2, "num_single_layers": 8, "attention_head_dim": 32, "num_attention_heads": 4}
            model = diffusers.Flux2Transformer2DModel(
                in_channels=32, joint_attention_dim=192, axes_dims_rope=(8, 8, 8, 8), **sizes
            )
            if self.checkpointing:
                model.enable_gradient_checkpointing()
        return torch.nn.Module.to(model, self.dtype)

    def with_adapters(self, model):
        if not self.lora:
            return model
        return peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))

    def inputs(self):
        if self.family == "Llama":
            ids = torch.randint(self.vocabulary, (2, self.tokens // 2))
            return {"input_ids": ids, "labels": ids}
        text, image = self.tokens // 4, self.tokens - self.tokens // 4
        return {
            "hidden_states": torch.randn(1, image, 32, dtype=self.dtype),
            "encoder_hidden_states": torch.randn(1, text, 192, dtype=self.dtype),
            "timestep": torch.rand(1),
            "guidance": torch.ones(1),
            "img_ids": torch.rand(image, 4),
            "txt_ids": torch.rand(text, 4),
        }

    def plan(self, budgets):
        """Made before the weights and the adapters exist."""
        with torch.device("meta"):
            model = self.base_model()
        rank = LORA_RANK if self.lora else None
        return autoplace.plan(model, budgets, example=self.inputs(), train=True, lora_rank=rank)


def train(model, inputs, steps=2):
    """The optimizer has its state from the second step on."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    model.train()
    for _ in range(steps):
        output = model(**inputs)
        if "labels" in inputs:
            loss = output.loss
        else:
            loss = torch.nn.functional.mse_loss(output.sample.float(), torch.zeros_like(output.sample).float())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        del output, loss


def measured_peaks(simulation, model, placement, inputs, run=train):
    gc.collect()
    before = simulation.used_bytes
    autoplace.attach(model, placement)
    inputs = {name: tensor.to(simulation.devices[0]) for name, tensor in inputs.items()}
    simulation.reset()
    run(model, inputs)
    return {device: peak - before[device] for device, peak in simulation.peak_bytes.items()}
