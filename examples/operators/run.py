"""Build both example libraries, and compare each with plain PyTorch."""

from pathlib import Path

import torch

import kernel_codegen as kc

HERE = Path(__file__).parent


def by_formula():
    ops = kc.build(HERE / "swiglu.yaml")
    x, gate = torch.randn(2, 4, 8, requires_grad=True)
    result, expected = ops.swiglu(x, gate), x * torch.nn.functional.silu(gate)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), gate) for y in (result, expected)))
    print("swiglu and its gradient agree with PyTorch")


def by_hand():
    ops = kc.build(HERE / "ema" / "ops.yaml")
    steps = torch.ones(5, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(ops.ema(steps, 0.5), 1 - 0.5 ** steps.cumsum(0))
    torch.autograd.gradcheck(lambda x: ops.ema(x, 0.5), steps)
    print("ema of five ones:", ops.ema(steps, 0.5).tolist())


if __name__ == "__main__":
    by_formula()
    by_hand()
