"""A generated operator against PyTorch: its build, its call, its kernel, and reading YAML."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import torch
import torchgen.gen

import harness
import kernel_codegen as kc

SWIGLU = Path(__file__).parent.parent / "examples" / "operators" / "swiglu.yaml"
NATIVE = Path(torchgen.__file__).parent / "packaged" / "ATen" / "native"
SIZE = 2**20


def eager(x, gate, beta=1.0):
    return x * gate / (1 + torch.exp(-beta * gate))


def silu(x, gate):
    return x * torch.nn.functional.silu(gate)


def row(task, ours, peer, theirs):
    return task, harness.duration(ours), peer, harness.duration(theirs), f"{theirs / ours:.2f}x"


def small_calls(ops):
    x, gate, out = torch.randn(3, 8)
    times = harness.race(
        {
            "ours": lambda: ops.swiglu(x, gate),
            "add": lambda: torch.add(x, gate),
            "ours out": lambda: ops.swiglu(x, gate, out=out),
            "add out": lambda: torch.add(x, gate, out=out),
        },
        rounds=5,
    )
    yield row("call on 8 floats", times["ours"], "`torch.add`", times["add"])
    yield row("the same with `out=`", times["ours out"], "`torch.add`", times["add out"])
    x.requires_grad_()
    times = harness.race({"ours": lambda: ops.swiglu(x, gate), "add": lambda: torch.add(x, gate)})
    yield row("the same, recording a gradient", times["ours"], "`torch.add`", times["add"])


def large_calls(ops):
    peers = {"the expression": eager, "`x * silu(gate)`": silu}
    x, gate = torch.randn(2, SIZE)
    cases = {
        "2^20 float32": (x, gate),
        "2^20 float64": (x.double(), gate.double()),
        "2^20 bfloat16": (x.bfloat16(), gate.bfloat16()),
        "2^20 float16": (x.half(), gate.half()),
        "2^20 float32, a row broadcast": (x.view(-1, 1024), gate[:1024]),
    }
    functions = {"ours": ops.swiglu, **peers}
    for task, inputs in cases.items():
        exact = eager(*(tensor.double() for tensor in inputs)).to(inputs[0].dtype)
        torch.testing.assert_close(ops.swiglu(*inputs), exact)
        times = harness.race({name: lambda f=f, a=inputs: f(*a) for name, f in functions.items()})
        yield from (row(task, times["ours"], peer, times[peer]) for peer in peers)

    inputs, grad = (x.requires_grad_(), gate.requires_grad_()), torch.randn(SIZE)
    steps = {
        name: lambda f=f: torch.autograd.grad(f(*inputs), inputs, grad)
        for name, f in functions.items()
    }
    torch.testing.assert_close(steps["ours"](), steps["the expression"]())
    times = harness.race(steps)
    task = "2^20 float32, forward and backward"
    yield from (row(task, times["ours"], peer, times[peer]) for peer in peers)


def reading():
    path = NATIVE / "native_functions.yaml"

    def with_torchgen():
        parsed = torchgen.gen.parse_native_yaml(str(path), str(NATIVE / "tags.yaml"))
        return torchgen.gen.get_grouped_native_functions(parsed.native_functions)

    # Each runs once, since torchgen caches what it parses.
    ours, theirs = harness.once(lambda: kc.load(path)), harness.once(with_torchgen)
    yield row("load `native_functions.yaml`", ours, "torchgen", theirs)


def main():
    arguments = harness.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCH_EXTENSIONS_DIR"] = cache
        build = harness.once(lambda: kc.build(SWIGLU))
        ops = kc.build(SWIGLU)
        rows = [*small_calls(ops), *large_calls(ops), *reading()]
    table = harness.table(["task", "kernel-codegen", "peer", "peer's time", "speed-up"], rows)
    text = (
        f"Building `swiglu` with an empty cache takes {harness.duration(build)}."
        f" The peers are eager PyTorch {torch.__version__} on {torch.get_num_threads()} threads."
    )
    harness.publish("operators", f"{text}\n\n{table}", write=arguments.write)


if __name__ == "__main__":
    main()
