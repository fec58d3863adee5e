"""Trains a LoRA on a toy FLUX.2 as a pipeline: one stage for each process, kept busy with micro-batches.

    torchrun --standalone --nproc-per-node 2 examples/pipeline_stages.py

autoplace chooses the cuts, and torch.distributed.pipelining runs the stages.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import toy_flux2
from peft import LoraConfig
from torch.distributed.pipelining import ScheduleGPipe, pipeline

import autoplace

MICRO_BATCHES = 4
MICRO_BATCH_SIZE = 2


class Denoiser(torch.nn.Module):
    """A pipeline takes tensors in and gives a tensor out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)  # every rank builds the same weights
        self.transformer = toy_flux2.transformer()
        targets = ["to_q", "to_k", "to_v", "to_qkv_mlp_proj"]
        self.transformer.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights="gaussian"))

    def forward(self, latents, text, timestep, image_ids, text_ids):
        # torch binds the first stage's inputs in the order of their first use, so use them in the signature's order.
        inputs = [tensor.clone() for tensor in (latents, text, timestep, image_ids, text_ids)]
        return self.transformer(*inputs, guidance=torch.ones_like(timestep), return_dict=False)[0]


def make_batch(size):
    """Random latents and prompts stand in for a data set. Returns the inputs and the flow-matching target."""
    torch.manual_seed(1)
    clean, noise, timestep = torch.randn(size, 16, 16), torch.randn(size, 16, 16), torch.rand(size)
    noisy = torch.lerp(clean, noise, timestep[:, None, None])
    image_ids, text_ids = (torch.arange(count).float()[None, :, None].repeat(size, 1, 4) for count in (16, 8))
    return (noisy, torch.randn(size, 8, 48), timestep, image_ids, text_ids), noise - clean


def make_optimizer(module):
    return torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad], lr=1e-2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--memory", default="1GiB", help="each stage's budget")
    parser.add_argument("--save-gradients", type=Path, metavar="FOLDER", help="write each rank's last gradients here")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --standalone --nproc-per-node 2 " + parser.prog)

    device = autoplace.local_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    rank, stages = dist.get_rank(), dist.get_world_size()

    model = Denoiser()
    inputs, target = make_batch(MICRO_BATCHES * MICRO_BATCH_SIZE)
    # This schedule keeps every micro-batch's activations until backward, so the plan is for the whole batch.
    plan = autoplace.plan(model, dict.fromkeys(range(stages), options.memory), example=inputs, train=True)
    if rank == 0:
        print(plan, flush=True)
    if len(plan.split_spec) + 1 != stages:
        raise SystemExit(f"The best plan has {len(plan.split_spec) + 1} stages. Start that many processes.")

    micro_batch = tuple(tensor[:MICRO_BATCH_SIZE].clone() for tensor in inputs)
    stage = pipeline(model, micro_batch, split_spec=plan.split_spec).build_stage(rank, device)
    schedule = ScheduleGPipe(stage, MICRO_BATCHES, loss_fn=torch.nn.functional.mse_loss)
    optimizer = make_optimizer(stage.submod)

    for step in range(options.steps):
        optimizer.zero_grad()
        stage_inputs = [tensor.to(device) for tensor in inputs] if stage.is_first else []
        if stage.is_last:
            losses = []
            schedule.step(*stage_inputs, target=target.to(device), losses=losses)
            print(f"step {step}: loss {torch.stack(losses).mean().item():.6f}", flush=True)
        else:
            schedule.step(*stage_inputs)
        optimizer.step()

    if options.save_gradients:
        options.save_gradients.mkdir(parents=True, exist_ok=True)
        gradients = {name: weight.grad for name, weight in stage.submod.named_parameters() if weight.requires_grad}
        torch.save(gradients, options.save_gradients / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
