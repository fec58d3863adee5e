"""A script for one large card: `autoplace run examples/one_large_card.py`.

With a GPU, it sizes its model to need half as much again as the card has. Without one, it simulates two small cards.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

DEPTH = 24


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(DEPTH))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = hidden + checkpoint(block, hidden, use_reentrant=False)
        return hidden


def main():
    if not torch.accelerator.is_available():
        from autoplace.testing import simulate

        simulate(devices=2, memory="20MiB")
    card = torch.accelerator.get_memory_info(0)[1]
    width = int((1.5 * card / (16 * DEPTH)) ** 0.5) // 64 * 64  # a weight, its gradient and AdamW's state take 16 bytes
    with torch.device(0):
        model, batch = Model(width), torch.randn(64, width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(8):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
