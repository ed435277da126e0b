"""The kernels of a formula's derivative operators, in the argument order that those have."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add

from gpu_vectorize._internal import ir, simplify, vjp


def backward(kernel: ir.Kernel, tensors: Sequence[int]) -> ir.Kernel:
    """`(g, arguments...) -> (g * df/dx)...`, for the arguments at the positions `tensors`."""
    builder = ir.Builder(kernel.name)
    grad = builder.parameter(kernel.results[0].type)
    arguments = [builder.parameter(argument.type) for argument in kernel.arguments]
    return builder.finish(ir.inline(builder, vjp(kernel, tensors), [*arguments, grad]))


def double_backward(first: ir.Kernel, tensors: Sequence[int]) -> ir.Kernel:
    """`(c..., g, arguments...) -> (dg, dx...)`, where each `c` is the gradient of a result.

    A `c` of zero stands for a result that nobody used. It must add nothing, even where that
    result's derivative is NaN, as that of `x ** y` by `y` is for a negative `x`.
    """
    builder = ir.Builder(first.name)
    seeds = [builder.parameter(result.type) for result in first.results]
    arguments = [builder.parameter(argument.type) for argument in first.arguments]
    positions = [0, *(position + 1 for position in tensors)]
    rows = []
    for result, seed in enumerate(seeds):
        grads = ir.inline(builder, vjp(first, positions, [result]), [*arguments, seed])
        rows.append([seed.ne(0).select(grad, 0) for grad in grads])
    return simplify(builder.finish([reduce(add, terms) for terms in zip(*rows, strict=True)]))
