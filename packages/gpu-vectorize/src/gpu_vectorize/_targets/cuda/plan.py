"""Deciding how a launch is spread over threads, and how each operand is read or written.

A thread works on a *pack*: a few neighbours along the innermost axis, moved by one access of up to
128 bits. Packs are numbered across all axes and dealt out to the grid. In a kernel with rows it is
the rows that are dealt out, each to a *group* of threads that shares its packs.

A *flat* launch treats all its elements as one axis, so that packs need not fit the innermost one,
as with the three colours of an image. Only it has code for a last, partial pack.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from gpu_vectorize._ir import ArrayType, Kernel, Type, Value
from gpu_vectorize._targets.layout import Axis, Layout

WARP = 32
BLOCK = 256  # the most threads that fit a multiprocessor whatever registers they use
WIDEST_ACCESS = 16

# A pack repeats the kernel's code. Past this cost, memory is not what a kernel waits for.
_PACK_COST = 512
_PACKS_PER_THREAD = 8
# How many times wider the packs must get, to pay for finding coordinates element by element.
_GATHER_GAIN = 4


class Access(Enum):
    """How an operand follows the innermost axis."""

    VALUE = auto()  # passed by value
    FIXED = auto()  # in memory, and the same all along the axis
    PACKED = auto()  # contiguous, and aligned for a whole pack
    STRIDED = auto()  # evenly spaced, and moved one element at a time
    GATHERED = auto()  # in a flat launch, found from each element's own coordinates


@dataclass(frozen=True)
class Variant:
    """All that the code depends on. Sizes and strides are arguments, so that shapes share code."""

    accesses: tuple[Access, ...]
    lanes: int  # the elements in a pack
    axes: int
    is_flat: bool
    index_bits: int


@dataclass(frozen=True)
class GridPlan:
    """One launch. `numbers` are the kernel's last arguments; the variant fixes their names."""

    variant: Variant
    numbers: dict[str, np.integer[Any]]
    blocks: int
    threads: int


def plan(kernel: Kernel, layout: Layout, misalignments: Sequence[int], max_blocks: int) -> GridPlan:
    """Plan a launch whose operands lie these many bytes past a multiple of `WIDEST_ACCESS`."""
    axes = _axes(kernel, layout)
    variant = _variant(kernel, layout, axes, misalignments)
    sizes = [axis.size for axis in axes]
    length = layout.size if variant.is_flat else sizes[-1]
    group, threads, numbers = 1, BLOCK, {"length": length}
    if kernel.has_rows:
        packs = sizes.pop() // variant.lanes
        group = 1 if _takes_rows_alone(kernel, axes, variant) else _group_size(packs)
        threads = group if group > WARP else BLOCK
        numbers |= {"count": math.prod(sizes), "group_bits": group.bit_length() - 1}
    else:
        numbers["count"] = layout.size // variant.lanes
        sizes[-1] //= 1 if variant.is_flat else variant.lanes
    for axis, size in enumerate(sizes[1:], 1):
        multiplier, shift = reciprocal(size, variant.index_bits)
        numbers |= {f"size{axis}": size, f"multiplier{axis}": multiplier, f"shift{axis}": shift}
    for position, access in enumerate(variant.accesses):
        if access == Access.GATHERED or not (access == Access.VALUE or variant.is_flat):
            followed = enumerate(axes if variant.is_flat else axes[:-1])
            numbers |= {f"stride{n}_{position}": axis.strides[position] for n, axis in followed}
        if access == Access.STRIDED:
            numbers[f"step{position}"] = axes[-1].strides[position]
    typed = {name: _unsigned(number, variant.index_bits) for name, number in numbers.items()}
    blocks = min(max(1, -(-numbers["count"] * group // threads)), max_blocks)
    return GridPlan(variant, typed | _core_numbers(kernel, layout), blocks, threads)


def reciprocal(divisor: int, bits: int) -> tuple[int, int]:
    """`m` and `s` with `n // divisor == ((n * m >> bits) + n) >> s` for `n < 2 ** (bits - 1)`.

    This is Granlund and Montgomery's method. The bound keeps the sum within `bits` bits.
    """
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << bits) // divisor + 1, shift


def _axes(kernel: Kernel, layout: Layout) -> list[Axis]:
    """The layout's axes, with the smallest cases made to share the code of larger ones."""
    axes = layout.axes(rows=kernel.has_rows)
    if kernel.has_rows:
        return axes if len(axes) > 1 else [Axis(1, (0,) * len(layout.strides)), *axes]
    if layout.size == 1:
        return [Axis(1, tuple(operand.type.itemsize for operand in kernel.operands))]
    return axes


def _variant(
    kernel: Kernel, layout: Layout, axes: list[Axis], misalignments: Sequence[int]
) -> Variant:
    def accesses(lanes: int, is_flat: bool) -> tuple[Access, ...]:
        return tuple(
            _access(operand, axes, position, misalignments[position], lanes, is_flat)
            if layout.strides[position] is not None or isinstance(operand.declared, ArrayType)
            else Access.VALUE
            for position, operand in enumerate(kernel.operands)
        )

    def widest(is_flat: bool) -> Variant:
        pairs = zip(kernel.operands, accesses(1, is_flat), strict=True)
        sizes = [operand.type.itemsize for operand, each in pairs if each == Access.PACKED]
        lanes = WIDEST_ACCESS // max(sizes, default=WIDEST_ACCESS)
        if not is_flat:
            lanes = math.gcd(lanes, axes[-1].size)
        while lanes > 1 and (
            lanes * kernel.cost > _PACK_COST or Access.PACKED not in accesses(lanes, is_flat)
        ):
            lanes //= 2
        bits = _index_bits(layout, axes)
        return Variant(accesses(lanes, is_flat), lanes, len(axes), is_flat, bits)

    if kernel.has_rows:
        return widest(False)
    flat, nested = widest(True), widest(False)
    return flat if len(axes) == 1 or flat.lanes >= _GATHER_GAIN * nested.lanes else nested


def _access(
    operand: Value, axes: list[Axis], position: int, misalignment: int, lanes: int, is_flat: bool
) -> Access:
    *outer, step = (axis.strides[position] for axis in axes)
    if is_flat:
        if outer != [axis.strides[position] * axis.size for axis in axes[1:]]:
            return Access.GATHERED
        outer = []
    if step == 0:
        return Access.FIXED
    contiguous = step == operand.type.itemsize and isinstance(operand.declared, Type)
    aligned = math.gcd(misalignment, *outer) % (lanes * operand.type.itemsize) == 0
    return Access.PACKED if contiguous and aligned else Access.STRIDED


def _index_bits(layout: Layout, axes: list[Axis]) -> int:
    """32 if every index and every byte offset fits, since a GPU's registers have 32 bits."""
    spans = [
        sum(abs(axis.strides[position]) * (axis.size - 1) for axis in axes)
        for position in range(len(layout.strides))
    ]
    return 32 if max([layout.size, *spans]) < 1 << 31 else 64


def _takes_rows_alone(kernel: Kernel, axes: list[Axis], variant: Variant) -> bool:
    """Whether each thread has rows of its own: to scan them, or to read columns side by side."""
    if any(op.opcode == "scan" for op in kernel.ops):
        return True
    return Access.PACKED not in variant.accesses and any(
        access == Access.STRIDED and beside == operand.type.itemsize and not operand.is_position
        for access, beside, operand in zip(
            variant.accesses, axes[-2].strides, kernel.operands, strict=True
        )
    )


def _group_size(packs: int) -> int:
    """The threads for one row: part of a warp, a warp, or a whole block for a long row."""
    wanted = packs if packs <= WARP else max(WARP, packs // _PACKS_PER_THREAD)
    return min(1 << (wanted - 1).bit_length(), BLOCK)


def _core_numbers(kernel: Kernel, layout: Layout) -> dict[str, np.integer[Any]]:
    indexed = [(n, each) for n, each in enumerate(kernel.arguments) if each.has_core]
    return {
        f"{name}{axis}_{position}": _unsigned(number, 64)
        for (position, parameter), core in zip(indexed, layout.cores, strict=True)
        if not parameter.is_position
        for name, numbers in (("core_size", core.shape), ("core_stride", core.strides))
        for axis, number in enumerate(numbers)
    }


def _unsigned(number: int, bits: int) -> np.integer[Any]:
    return np.uint32(number % 2**32) if bits == 32 else np.uint64(number % 2**64)
