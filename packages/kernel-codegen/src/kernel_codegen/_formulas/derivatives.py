"""The kernels of a formula's derivative operators, in the argument order that those have."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add

from gpu_vectorize._internal import ir, simplify, vjp


def backward(kernel: ir.Kernel, tensors: Sequence[int], flags: int) -> ir.Kernel:
    """`(g..., arguments...) -> (g . df/dx)...`, for the arguments at the positions `tensors`.

    With several results each `g` is optional, so that one which nobody used adds not even a NaN.
    Their flags come before the kernel's own `flags`, which are its last parameters.
    """
    builder, types = ir.Builder(kernel.name), [x.type for x in kernel.arguments]
    grads = [builder.parameter(result.type) for result in kernel.results]
    arguments = [builder.parameter(type_) for type_ in types[: len(types) - flags]]
    given = [builder.parameter(ir.boolean) for _ in grads if len(grads) > 1]
    arguments += [builder.parameter(ir.boolean) for _ in range(flags)]
    rows = []
    for result, grad in enumerate(grads):
        row = ir.inline(builder, vjp(kernel, tensors, [result]), [*arguments, grad])
        rows.append([given[result].select(x, 0) for x in row] if given else row)
    return builder.finish([reduce(add, terms) for terms in zip(*rows, strict=True)])


def double_backward(first: ir.Kernel, positions: Sequence[int]) -> ir.Kernel:
    """`(c..., g..., arguments...) -> (dg..., dx...)`, where each `c` is the gradient of a result.

    A `c` of zero stands for a result that nobody used. It must add nothing, even where that
    result's derivative is NaN, as that of `x ** y` by `y` is for a negative `x`.
    """
    builder = ir.Builder(first.name)
    seeds = [builder.parameter(result.type) for result in first.results]
    arguments = [builder.parameter(argument.type) for argument in first.arguments]
    rows = []
    for result, seed in enumerate(seeds):
        grads = ir.inline(builder, vjp(first, positions, [result]), [*arguments, seed])
        rows.append([seed.ne(0).select(grad, 0) for grad in grads])
    return simplify(builder.finish([reduce(add, terms) for terms in zip(*rows, strict=True)]))
