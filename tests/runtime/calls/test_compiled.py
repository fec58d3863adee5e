"""Placement in a compiled model whose graph breaks."""

import pytest
import torch
from torch import nn

from tests.bodies import fails_without_autoplace, placed
from tests.rig import gradients, same


class Breaks(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.tanh()


@pytest.mark.filterwarnings("ignore")
def test_more_graph_breaks_than_the_compiler_will_recompile_for(rig):
    torch.compiler.reset()
    model = nn.Sequential(*(type(f"Breaks{size}", (Breaks,), {})(size, size + 1) for size in range(2, 14)))
    device_map, x = {str(index): (rig.a, rig.b)[index % 2] for index in range(12)}, torch.randn(3, 2)
    fails_without_autoplace(model, device_map, x.to(rig.a))
    attached = placed(model, device_map)
    compiled = torch.compile(attached, backend="eager")
    for _ in range(2):
        got, want = compiled(x.to(rig.a)), model(x)
        got.sum().backward()
        want.sum().backward()
        same((got, gradients(attached)), (want, gradients(model)))
        assert got.device == rig.a
    torch.compiler.reset()
