"""Fuse a small model through both entry points, and check each against eager."""

import torch
from torch import nn
from torch.nn import functional

import irloom


class GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.widen = nn.Linear(width, 4 * width)
        self.narrow = nn.Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.widen(x).chunk(2, dim=-1)
        return self.norm(x + self.narrow(functional.silu(gate) * up))


model = nn.Sequential(*(GatedBlock(64) for _ in range(3))).eval()
x = torch.randn(8, 32, 64)

# For inference: export once, with a batch of any size.
program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
fused = irloom.fuse(program)
with torch.no_grad():
    for batch in (x, torch.randn(3, 32, 64)):
        torch.testing.assert_close(fused(batch), model(batch))
print(fused.explain())

# For training: the backend fuses the backward pass too.
compiled = torch.compile(model, backend="irloom")
weights = list(model.parameters())
gradients = [torch.autograd.grad(run(x).sin().mean(), weights) for run in (compiled, model)]
torch.testing.assert_close(*gradients)
print("Outputs and gradients match eager.")
