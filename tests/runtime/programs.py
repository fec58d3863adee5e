"""The fuzzer's programs. Each is a tree of modules, with a list of steps over a growing list of 4 x 4 tensors."""

import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

SAVED = [torch.ops.aten._to_copy.default, torch.ops.aten.mm.default]
CHECKPOINTS = {
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selective": functools.partial(
        checkpoint, use_reentrant=False, context_fn=functools.partial(create_selective_checkpoint_contexts, SAVED)
    ),
}


def hooked(m, x, y):
    if x.requires_grad and not x.is_leaf:
        x.register_hook(lambda gradient: None if gradient is None else gradient * 0.5)
    return x + 1


PURE = {
    "weight": lambda m, x, y: (x @ m.weight).tanh(),
    "frozen": lambda m, x, y: x @ m.frozen / 2,
    "buffer": lambda m, x, y: x * m.buffer,
    "add": lambda m, x, y: x + y,
    "multiply": lambda m, x, y: x.tanh() * y,
    "where": lambda m, x, y: torch.where(x > 0.123, x, y),
    "cat": lambda m, x, y: torch.cat([x, y])[::2],
    "slice": lambda m, x, y: torch.cat([x, y], 1)[:, 2:6],
    "transpose": lambda m, x, y: x.T,
    "expand": lambda m, x, y: x[:1].expand(4, 4),
    "reshape": lambda m, x, y: x.reshape(-1).view(4, 4),
    "contiguous": lambda m, x, y: x.contiguous(),
    "same": lambda m, x, y: x,
    "detach": lambda m, x, y: x.detach(),
}
EFFECTS = {
    "scale in place": lambda m, x, y: x.mul_(0.5),
    "add in place": lambda m, x, y: x.add_(y.tanh() + 0),
    "set a row": lambda m, x, y: (x.__setitem__(0, y[1].clone()), x)[1],
    "through data": lambda m, x, y: (x.data.add_(1), x + 0)[1],
    "hook": hooked,
}
CALLS = {
    "call": lambda child, x, y: child(x, y),
    "no_grad": lambda child, x, y: torch.no_grad()(child)(x, y),
    "enable_grad": lambda child, x, y: torch.enable_grad()(child)(x, y),
    **{name: lambda child, x, y, run=run: run(child, x, y) for name, run in CHECKPOINTS.items()},
    "vmap": lambda child, x, y: torch.vmap(child, in_dims=(0, None))(torch.stack([x, x / 2]), y).mean(0),
    "jvp": lambda child, x, y: torch.func.jvp(lambda x: child(x, y), (x.clone(),), (torch.ones_like(x),))[1],
    # torch promises no strides for a gradient, and they decide whether `contiguous` copies.
    "grad": lambda child, x, y: torch.func.grad(lambda x: child(x, y).sum())(x).clone(
        memory_format=torch.contiguous_format
    ),
}
TRANSFORMS = ("vmap", "jvp", "grad")


class Node(nn.Module):
    """A region that is run twice must have no effects, and a transform takes no checkpoint."""

    def __init__(self, rng, depth, pure=False, transformed=False):
        super().__init__()
        self.weight, self.frozen = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 4), False)
        self.buffer, self.parts, self.steps = nn.Buffer(torch.randn(4, 4)), nn.ModuleList(), []
        for size in range(2, rng.randint(4, 7)):
            if depth and rng.random() < 0.5:
                name = rng.choice(["call"] * 5 + [x for x in CALLS if not (transformed and x in CHECKPOINTS)])
                inner = pure or name in CHECKPOINTS or name in TRANSFORMS, transformed or name in TRANSFORMS
                self.parts.append(Node(rng, depth - 1, *inner))
            else:
                name = rng.choice(list(EFFECTS if not pure and rng.random() < 0.3 else PURE))
            self.steps.append((name, max(rng.randrange(size), rng.randrange(size)), rng.randrange(size)))
        self.returns_a_sum = rng.random() < 0.6

    def forward(self, x, y):
        values, parts = [x, y], iter(self.parts)
        for name, first, second in self.steps:
            step = (
                functools.partial(CALLS[name], next(parts))
                if name in CALLS
                else functools.partial((PURE | EFFECTS)[name], self)
            )
            values.append(step(values[first], values[second]))
        return sum(value.tanh() for value in values[1:]) if self.returns_a_sum else values[-1]

    def extra_repr(self):
        return f"{self.steps}, {'sum' if self.returns_a_sum else 'last'}, {self.weight.device}"
