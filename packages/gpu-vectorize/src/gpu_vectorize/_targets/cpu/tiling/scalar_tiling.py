"""Deciding when a kernel that runs one element at a time is worth optimizing, and for what."""

from __future__ import annotations

import math

from gpu_vectorize._ir import Kernel
from gpu_vectorize._ir.opcodes import BRIEF
from gpu_vectorize._passes.dataflow import varying
from gpu_vectorize._passes.extents import estimate
from gpu_vectorize._passes.loops import MOST_FIXED
from gpu_vectorize._passes.loops.typical import SHORT, shapes_of
from gpu_vectorize._targets.cpu.codegen.tile import Scalar
from gpu_vectorize._tensor.ir.layout import CoreDims, Layout
from gpu_vectorize._tensor.ir.sizes import Size, is_static, same, typical

# LLVM's loop passes take about a tenth of a second, which less work seldom repays.
LEAST_WORK = 1 << 15
# The same for many rows whose loops depend on an argument, and so have guessed lengths.
LEAST_GUESSED_WORK = 1 << 18
# From this many elements, loops whose lengths depend on the data are taken to be long.
_MANY_ELEMENTS = 1000
# What stands for every length over `SHORT`.
_LONG = 4096


def has_loops_over_arguments(kernel: Kernel) -> bool:
    """Whether a number among the arguments, such as a count of steps, decides a loop's length."""
    decided = varying(kernel, (x for x in kernel.arguments if not x.has_core))
    return any(
        op.opcode == "while" and op.attribute != BRIEF and op in decided for op in kernel.walk()
    )


def is_much_work(kernel: Kernel, layout: Layout) -> bool:
    size, shapes = typical(layout.size), [[abs(typical(n)) for n in x.shape] for x in layout.cores]
    is_small = size * max(map(math.prod, shapes), default=1) < _MANY_ELEMENTS
    effort = estimate(kernel, shapes_of(kernel, shapes), at_least=is_small)
    return effort.cost * size >= LEAST_WORK


def scalar_variant(kernel: Kernel, layout: Layout) -> Scalar:
    arrays = (x for x in kernel.arguments if x.has_core)
    return Scalar(
        tuple(tuple(map(_length_class, core.shape)) for core in layout.cores),
        tuple(
            _known_strides(core, x.type.itemsize)
            for x, core in zip(arrays, layout.cores, strict=True)
        ),
        same(layout.size, 1),
    )


def _length_class(length: Size) -> int:
    if not is_static(length):
        return _LONG
    if length <= MOST_FIXED:
        return length
    return SHORT if length <= SHORT else _LONG


def _known_strides(core: CoreDims, itemsize: int) -> tuple[int | None, ...]:
    """Those that are one element, or a few, as from one pixel to the next."""
    return tuple(
        x if is_static(x) and 0 < x <= MOST_FIXED * itemsize else None for x in core.strides
    )
