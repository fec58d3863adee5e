"""The loss and the loop, as one device would need them."""

import random

import torch
import torch.nn.functional as F

from . import replicas
from .transformer import mixed_precision


def noisy_inputs(sample, generator):
    """The transformer's inputs at a random point between the image and noise, and the velocity to predict there."""
    inputs = dict(sample)
    latents = inputs.pop("latents")
    noise, time = torch.randn(latents.shape, generator=generator), torch.randn(1, generator=generator).sigmoid()
    noisy = torch.lerp(latents.float(), noise, time).to(latents.dtype)
    return inputs | {"hidden_states": noisy, "timestep": time, "guidance": torch.ones(1)}, noise - latents


def loss_of(model, sample, generator):
    inputs, velocity = noisy_inputs(sample, generator)
    with mixed_precision(getattr(model, "module", model)):
        prediction = model(**inputs).sample
    return F.mse_loss(prediction.float(), velocity)


@torch.no_grad()
def evaluate(model, samples):
    """The loss at the same noise every time. A step's own loss depends mostly on the noise that it drew."""
    generator = torch.Generator().manual_seed(1234)
    losses = [loss_of(model, samples[index], generator) for index in range(min(len(samples), 4))]
    return torch.stack(losses).mean().item()


def draw(samples, number, seed):
    """The run's `number`th sample and the source of its noise, whichever process asks, and after any restart."""
    epoch, position = divmod(number, len(samples))
    order = random.Random(f"{seed} order {epoch}").sample(range(len(samples)), len(samples))
    noise = torch.Generator().manual_seed(random.Random(f"{seed} noise {number}").getrandbits(32))
    return samples[order[position]], noise


def trained_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def optimizer_of(model, options):
    return torch.optim.AdamW(trained_weights(model).values(), lr=options.lr)


def train(model, optimizer, samples, options, done=0):
    """After each step, yields the number of steps done and the loss. The step's gradients are still in place."""
    weights, replica = list(trained_weights(model).values()), replicas.averaging_gradients(model)
    for step in range(done, options.steps):
        optimizer.zero_grad()
        loss = loss_of(replica, *draw(samples, step * replicas.count() + replicas.rank(), options.seed))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        yield step + 1, loss.item()
