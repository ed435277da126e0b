"""Partitioning FX graphs: against torch's partitioner, and up to 100,000 nodes."""

import gc
import operator
import tracemalloc
from functools import partial

import torch
from torch import fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import fx_analysis as fa
import harness

aten = torch.ops.aten
UNSUPPORTED = aten.mm.default


def supported(node):
    return node.op == "call_function" and node.target is not UNSUPPORTED


def step(graph, x, index):
    """Every fifth node is unsupported."""
    if index % 5 == 2:
        return graph.call_function(UNSUPPORTED, (x, x))
    return graph.call_function(aten.sin.default, (x,))


def add(graph, x, y):
    return graph.call_function(aten.add.Tensor, (x, y))


def residual_blocks(graph, x, size):
    for _ in range(size // 5):
        y = x
        for index in range(4):
            y = step(graph, y, index)
        x = add(graph, x, y)
    return x


def chain(graph, x, size):
    for index in range(size):
        x = step(graph, x, index)
    return x


def wide_fan(graph, x, size):
    root = step(graph, x, 0)
    branches = [step(graph, root, index) for index in range(size - 2)]
    return graph.call_function(aten.cat.default, (branches,))


def long_skips(graph, x, size):
    """A U-Net: each node of the first third is also read by its mirror image."""
    skips = [x := step(graph, x, index) for index in range(size // 3)]
    for index, skip in enumerate(reversed(skips)):
        x = add(graph, step(graph, x, index), skip)
    return x


def writes(graph, x, size):
    """A chain that also reads one buffer throughout, and writes it now and then."""
    buffer = x
    for index in range(size):
        if index % 50 == 49:
            graph.call_function(aten.mul_.Tensor, (buffer, 0.5))
        else:
            x = add(graph, x, buffer) if index % 5 == 0 else step(graph, x, index)
    return x


def build(shape, size):
    graph = fx.Graph()
    graph.output(shape(graph, graph.placeholder("x"), size))
    return graph


def against_torch():
    module = fx.GraphModule({}, build(residual_blocks, 1000))
    support = create_op_support(lambda _, node: supported(node))
    theirs = []

    def run_torch():
        partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
        theirs.extend(list(found.nodes) for found in partitioner.propose_partitions())

    torch_time = harness.once(run_torch)
    our_time = harness.race({"ours": partial(fa.partition, module.graph, supported)})["ours"]
    ours = fa.partition(module.graph, supported)
    x = torch.rand(4, 4) / 4
    for regions in (ours, theirs):
        torch.testing.assert_close(fa.outline(module, regions)(x), module(x))
    return harness.table(
        ["1,000 nodes of residual blocks", "time", "regions", "speed-up"],
        [
            ["torch's CapabilityBasedPartitioner", harness.duration(torch_time), len(theirs), ""],
            ["fx_analysis", harness.duration(our_time), len(ours), f"{torch_time / our_time:.0f}x"],
        ],
    )


def allocated(run):
    tracemalloc.start()
    run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def measure(shape):
    """For each size, the best time and the peak of the memory that partitioning allocates."""
    small, large = (partial(fa.partition, build(shape, n), supported) for n in (10_000, 100_000))
    gc.collect()
    # Samples of equal length, taken in turns, meet the same noise.
    rounds = [(harness.once(small, repeat=10), harness.once(large)) for _ in range(2)]
    seconds = map(min, zip(*rounds, strict=True))
    return zip(seconds, map(allocated, (small, large)), strict=True)


def scaling():
    rows = []
    for shape in (residual_blocks, chain, wide_fan, long_skips, writes):
        small, large = measure(shape)
        time_growth, memory_growth = map(operator.truediv, large, small)
        times = harness.duration(small[0]), harness.duration(large[0]), f"{time_growth:.1f}x"
        memory = f"{large[1] / 2**20:.0f} MiB", f"{memory_growth:.1f}x"
        rows.append([shape.__name__.replace("_", " "), *times, *memory])
    header = ["graph", "10,000 nodes", "100,000 nodes", "growth", "memory at 100,000", "growth"]
    return harness.table(header, rows)


if __name__ == "__main__":
    arguments = harness.parser(__doc__).parse_args()
    harness.publish("partition", f"{against_torch()}\n\n{scaling()}", write=arguments.write)
