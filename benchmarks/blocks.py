"""The fuser against eager torch and Inductor, on the blocks that models are made of."""

from __future__ import annotations

import os
import statistics
import tempfile
import time

import torch
from torch import randn
from torch.nn import functional as F

import harness
import irloom


def residual_layer_norm(x, residual, weight, bias):
    total = x + residual
    return total, F.layer_norm(total, weight.shape, weight, bias)


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def bias_gelu(x, bias):
    return F.gelu(x + bias)


def rotary(query, key, cos, sin):
    def turn(x):
        first, second = x.transpose(1, 2).chunk(2, -1)
        return x.transpose(1, 2) * cos + torch.cat((-second, first), -1) * sin

    return turn(query), turn(key)


def masked_softmax(scores, mask):
    return (scores * 0.125).masked_fill(mask, -torch.inf).softmax(-1)


def lstm_gates(x, hidden, cell):
    admit, forget, candidate, emit = (x + hidden).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def gru_gates(x, hidden, state):
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, 1), hidden.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (state - new)


def batch_norm_relu(x, skip, mean, variance, weight, bias):
    return (F.batch_norm(x, mean, variance, weight, bias) + skip).relu()


def standardize(x):
    return (x - x.mean(0)) / (x.std(0) + 1e-5)


def bias_gradient(grad, y):
    return (grad * (y > 0)).sum((0, 1))


def weighted_loss(prediction, target, weight):
    return ((prediction - target).square() * weight).mean()


def clip_by_norm(x):
    return x * (1 / x.norm()).clamp(max=1)


def embed(words, table, positions, weight, bias):
    return F.layer_norm(F.embedding(words, table) + positions, weight.shape, weight, bias)


def group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x, 32, weight, bias))


def batch_statistics(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


def axis_cases(batch=1):
    """The blocks that reduce, scan or index. `batch` multiplies their first axis."""

    def batched(first, *others):
        return randn(first * batch, *others)

    yield "column standardisation", standardize, (batched(4096, 512),)
    yield "bias gradient", bias_gradient, (batched(8, 256, 768), batched(8, 256, 768))
    yield "column maximum", lambda x: x.abs().amax(0), (batched(2048, 1024),)
    yield "softmax over channels", lambda x: x.softmax(1), (batched(4, 21, 128, 128),)
    pair = batched(1024, 1024), batched(1024, 1024)
    yield "weighted squared error", weighted_loss, (*pair, randn(1024))
    yield "clipping by the norm", clip_by_norm, (batched(1500, 1000),)
    labels = torch.randint(8000, (256 * batch,))
    yield "cross-entropy", F.cross_entropy, (batched(256, 8000), labels)
    words, tables = torch.randint(30_000, (8 * batch, 128)), (randn(30_000, 768), randn(128, 768))
    yield "embedding + LayerNorm", embed, (words, *tables, randn(768), randn(768))
    yield "cumsum along rows", lambda x: x.cumsum(-1), (batched(512, 2048),)
    yield "cumsum down columns", lambda x: (x * x).cumsum(0), (batched(2048, 512),)
    channels = randn(128), randn(128)
    yield "GroupNorm + SiLU", group_norm_silu, (batched(2, 128, 64, 64), *channels)
    yield "BatchNorm + ReLU, training", batch_statistics, (batched(16, 128, 28, 28), *channels)
    yield "argmax of rows", lambda x: x.argmax(-1), (batched(64, 32_000),)
    yield "argmax of columns", lambda x: x.argmax(0), (batched(1000, 1000),)
    yield "max pooling", lambda x: F.max_pool2d(x.relu(), 3, 2, 1), (batched(1, 64, 112, 112),)


def row_cases(batch=1):
    """The label, function and inputs of each block of pointwise work and row reductions."""

    def batched(first, *others):
        return randn(first * batch, *others)

    x, row = batched(1024, 768), randn(768)
    yield "residual + LayerNorm", residual_layer_norm, (x, batched(1024, 768), row, randn(768))
    yield "RMSNorm", rms_norm, (x, row)
    yield "RMSNorm, bfloat16", rms_norm, (x.bfloat16(), row.bfloat16())
    yield "SwiGLU", swiglu, (batched(512, 4096),)
    yield "bias + GELU", bias_gelu, (batched(512, 3072), randn(3072))
    heads = [batched(2, 256, 12, 64) for _ in range(2)]
    yield "rotary embedding", rotary, (*heads, randn(256, 64), randn(256, 64))
    causal = torch.ones(256, 256, dtype=torch.bool).triu(1)
    yield "masked softmax", masked_softmax, (batched(1, 12, 256, 256), causal)
    yield "LSTM gates", lstm_gates, (batched(128, 2048), batched(128, 2048), batched(128, 512))
    yield "GRU gates", gru_gates, (batched(128, 1536), batched(128, 1536), batched(128, 512))
    images = [batched(4, 256, 28, 28).to(memory_format=torch.channels_last) for _ in range(2)]
    channels = [torch.rand(256) + 0.5 for _ in range(4)]
    yield "BatchNorm + ReLU, channels-last", batch_norm_relu, (*images, *channels)
    token = batched(1, 768), batched(1, 768), row, randn(768)
    yield "residual + LayerNorm, one token", residual_layer_norm, token


class Block(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def measure(function, inputs):
    torch._dynamo.reset()
    program = torch.export.export(Block(function), inputs)
    start = time.perf_counter()
    fused = irloom.fuse(program)
    compile_seconds = time.perf_counter() - start
    contenders = {
        "eager": function,
        "Inductor": torch.compile(function, dynamic=False),
        "backend": torch.compile(function, dynamic=False, backend="irloom"),
        "fuse": fused,
    }
    tolerance = 2e-2 if inputs[0].dtype == torch.bfloat16 else 1e-4
    for run in contenders.values():
        torch.testing.assert_close(run(*inputs), function(*inputs), rtol=tolerance, atol=tolerance)
    calls = {name: lambda run=run: run(*inputs) for name, run in contenders.items()}
    return harness.race(calls, rounds=5), compile_seconds


def publish(section, cases, rivals, arguments):
    """Race each block, and give its speed against the fastest of `rivals`."""
    rows, ratios = [], {"fuse": [], "backend": []}
    for label, function, inputs in cases:
        if arguments.only and not any(word in label for word in arguments.only):
            continue
        with torch.no_grad():
            seconds, compile_seconds = measure(function, inputs)
        for name, found in ratios.items():
            found.append(min(seconds[rival] for rival in rivals) / seconds[name])
        times = [seconds[name] for name in ("eager", "Inductor", "fuse", "backend")]
        gains = [f"{found[-1]:.2f}x" for found in ratios.values()]
        rows.append(
            [label, *map(harness.duration, times), *gains, harness.duration(compile_seconds)]
        )
    if rows:
        means = [f"**{statistics.geometric_mean(found):.2f}x**" for found in ratios.values()]
        rows.append(["geometric mean", "", "", "", "", *means, ""])
        rival = rivals[0] if len(rivals) == 1 else "the faster"
        header = ["block", "eager", "Inductor", "`irloom.fuse`", "irloom backend"]
        header += [f"`fuse` against {rival}", f"backend against {rival}", "`fuse` compiles in"]
        harness.publish(section, harness.table(header, rows), write=arguments.write)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("only", nargs="*", help="run only blocks whose label holds one of these")
    arguments = parser.parse_args()
    os.environ["XDG_CACHE_HOME"] = (
        cache := tempfile.TemporaryDirectory()
    ).name  # to time compiling
    torch.manual_seed(0)
    # Freeing a large block makes glibc keep its heap, as in a process that has loaded a model.
    # Otherwise the first blocks time page faults, whichever contender runs them.
    torch.empty(30 << 20, dtype=torch.uint8)
    publish("blocks", row_cases(), ["Inductor"], arguments)
    publish("axis blocks", axis_cases(), ["eager", "Inductor"], arguments)
    cache.cleanup()


if __name__ == "__main__":
    main()
