"""Deciding how a launch is spread over threads, and how each operand is read or written.

A thread works on a *pack*: a few neighbours along the innermost axis, moved by one access of up to
128 bits. There are three schedules:

- **Elements.** Packs are numbered across all axes and dealt out to the grid. A *flat* launch treats
  all its elements as one axis, so that packs need not fit the innermost one, as with the three
  colours of an image.
- **Tiles**, where an input is transposed. A block copies a square of it to shared memory, along the
  input's own contiguous axis, and then computes the square along the result's.
- **Rows**, for reductions and scans. Each row goes to a *group* of threads, which `sharing` sizes.
  Where rows do not start or end on a pack's boundary, the elements before and after the whole packs
  are *peeled* off.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from gpu_vectorize._ir import ArrayType, Kernel, Type, Value
from gpu_vectorize._targets.cuda.sharing import BLOCK, UNSHARED, Sharing, share_rows
from gpu_vectorize._tensor.ir.layout import Axis, Layout

WIDEST_ACCESS = 16
TILE = 32

# A pack repeats the kernel's code. Past this cost, memory is not what a kernel waits for.
_PACK_COST = 512
# How many times wider a pack must get, to pay for finding coordinates element by element.
_GATHER_GAIN = 4
_FEWEST_PACKS_TO_PEEL = 8
_TILED_BYTES = 32  # per element, of all tiled inputs together: a block has 48 KiB of shared memory


class Access(Enum):
    """How an operand follows the innermost axis."""

    VALUE = auto()  # passed by value
    FIXED = auto()  # in memory, and the same all along the axis
    PACKED = auto()  # contiguous, and aligned for a whole pack
    STRIDED = auto()  # evenly spaced, and moved one element at a time
    GATHERED = auto()  # in a flat launch, found from each element's own coordinates
    TILED = auto()  # contiguous along the next axis out, and staged in shared memory


@dataclass(frozen=True)
class Variant:
    """All that the code depends on. Sizes and strides are arguments, so that shapes share code."""

    accesses: tuple[Access, ...]
    lanes: int  # the elements in a pack
    axes: int
    is_flat: bool
    index_bits: int
    peeled_by: int | None = None  # the operand whose address says where a row's packs start
    sharing: Sharing = UNSHARED


@dataclass(frozen=True)
class GridPlan:
    """One launch. `numbers` are the kernel's last arguments; the variant fixes their names."""

    variant: Variant
    numbers: dict[str, np.integer[Any]]
    blocks: int

    @property
    def threads(self) -> int:
        return self.variant.sharing.block


def plan(kernel: Kernel, layout: Layout, misalignments: Sequence[int], max_blocks: int) -> GridPlan:
    """Plan a launch whose operands lie these many bytes past a multiple of `WIDEST_ACCESS`."""
    axes = _axes(kernel, layout)
    tiled, axes = _transposed_inputs(kernel, axes)
    variant = _variant(kernel, layout, axes, misalignments, tiled)
    sizes = [axis.size for axis in axes]  # of what the grid counts: rows, tiles or packs
    team, numbers = 1, {"length": layout.size if variant.is_flat else sizes[-1]}
    if kernel.has_rows:
        packs, are_columns = sizes.pop() // variant.lanes, _reads_columns(kernel, axes, variant)
        sharing = share_rows(
            kernel, math.prod(sizes), packs, variant.lanes, are_columns=are_columns
        )
        variant, team = replace(variant, sharing=sharing), sharing.group
    elif tiled:
        team, numbers["height"] = BLOCK, sizes[-2]
        sizes[-2:] = (-(-size // TILE) for size in sizes[-2:])
    elif not variant.is_flat:
        sizes[-1] //= variant.lanes
    numbers["count"] = math.prod(sizes) // (variant.lanes if variant.is_flat else 1)
    for axis, size in enumerate(sizes[1:], 1):
        multiplier, shift = reciprocal(size, variant.index_bits)
        numbers |= {f"size{axis}": size, f"multiplier{axis}": multiplier, f"shift{axis}": shift}
    for position, access in enumerate(variant.accesses):
        if access == Access.GATHERED or not (access == Access.VALUE or variant.is_flat):
            followed = enumerate(axes if variant.is_flat else axes[:-1])
            numbers |= {f"stride{n}_{position}": axis.strides[position] for n, axis in followed}
        if access in (Access.STRIDED, Access.TILED):
            numbers[f"step{position}"] = axes[-1].strides[position]
    typed = {name: _unsigned(number, variant.index_bits) for name, number in numbers.items()}
    blocks = min(max(1, -(-numbers["count"] * team // variant.sharing.block)), max_blocks)
    return GridPlan(variant, typed | _core_numbers(kernel, layout), blocks)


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


def _transposed_inputs(kernel: Kernel, axes: list[Axis]) -> tuple[list[int], list[Axis]]:
    """The inputs to stage in tiles, and the axes with their contiguous one second to last."""
    *outer, inner = axes
    # A thread that fails leaves its part of the next tile unfilled.
    if kernel.has_rows or kernel.failures or inner.size < TILE // 2:
        return [], axes
    for n, axis in reversed(list(enumerate(outer))):
        tiled, room = [], _TILED_BYTES
        for position, parameter in enumerate(kernel.arguments):
            itemsize, step = parameter.type.itemsize, inner.strides[position]
            is_transposed = axis.strides[position] == itemsize < abs(step)
            may_be_replaced = step in inner.strides[len(kernel.arguments) :]
            is_plain = isinstance(parameter.declared, Type)
            if is_transposed and is_plain and not may_be_replaced and itemsize <= room:
                tiled.append(position)
                room -= itemsize
        if tiled and axis.size >= TILE // 2:
            return tiled, [*outer[:n], *outer[n + 1 :], axis, inner]
    return [], axes


def _variant(
    kernel: Kernel, layout: Layout, axes: list[Axis], misalignments: Sequence[int], tiled: list[int]
) -> Variant:
    def accesses(lanes: int, is_flat: bool) -> tuple[Access, ...]:
        return tuple(
            _access(operand, axes, position, misalignments[position], lanes, is_flat)
            if layout.strides[position] is not None or isinstance(operand.declared, ArrayType)
            else Access.VALUE
            for position, operand in enumerate(kernel.operands)
        )

    def widest(is_flat: bool, most_lanes: int = WIDEST_ACCESS) -> Variant:
        lanes = min(_most_lanes(kernel, accesses(1, is_flat)), most_lanes)
        if not is_flat:
            lanes = math.gcd(lanes, axes[-1].size)
        while lanes > 1 and Access.PACKED not in accesses(lanes, is_flat):
            lanes //= 2
        bits = _index_bits(layout, axes)
        return Variant(accesses(lanes, is_flat), lanes, len(axes), is_flat, bits)

    if kernel.has_rows:
        return _peeled(kernel, axes, misalignments, widest(False, 1)) or widest(False)
    if tiled:
        variant = widest(False, TILE * TILE // BLOCK)
        staged = (Access.TILED if n in tiled else each for n, each in enumerate(variant.accesses))
        return replace(variant, accesses=tuple(staged))
    flat, nested = widest(True), widest(False)
    is_wider = flat.lanes >= _GATHER_GAIN * nested.lanes or flat.lanes > nested.lanes == 1
    return flat if len(axes) == 1 or is_wider else nested


def _most_lanes(kernel: Kernel, accesses: Sequence[Access]) -> int:
    """The largest pack that is worth having, if alignment allows it."""
    pairs = zip(kernel.operands, accesses, strict=True)
    sizes = [operand.type.itemsize for operand, each in pairs if each == Access.PACKED]
    lanes = WIDEST_ACCESS // max(sizes, default=WIDEST_ACCESS)
    while lanes > 1 and lanes * kernel.cost > _PACK_COST:
        lanes //= 2
    return lanes


def _peeled(
    kernel: Kernel, axes: list[Axis], misalignments: Sequence[int], scalar: Variant
) -> Variant | None:
    """The variant that peels each row, if the rows need that and are long enough.

    An operand's *phase* says where in a pack each of its rows starts. Operands with the most common
    phase reach a pack's boundary at the same element, so those are the ones that stay wide.
    """
    lanes, (*outer, row) = _most_lanes(kernel, scalar.accesses), axes
    if lanes == 1 or row.size < _FEWEST_PACKS_TO_PEEL * lanes:
        return None
    phases, votes = {}, Counter[tuple[int, ...]]()
    for position, operand in enumerate(kernel.operands):
        if scalar.accesses[position] == Access.PACKED:
            offsets = (misalignments[position], *(axis.strides[position] for axis in outer))
            phases[position] = tuple(n // operand.type.itemsize % lanes for n in offsets)
            votes[phases[position]] += 4 if any(offsets[1:]) else 1  # a shared row stays in cache
    ((phase, _),) = votes.most_common(1)
    if not any(phase) and row.size % lanes == 0:
        return None
    accesses = tuple(
        access if phases.get(position, phase) == phase else Access.STRIDED
        for position, access in enumerate(scalar.accesses)
    )
    return replace(scalar, accesses=accesses, lanes=lanes, peeled_by=accesses.index(Access.PACKED))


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


def _reads_columns(kernel: Kernel, axes: list[Axis], variant: Variant) -> bool:
    """Whether the rows run down the columns of an array, so that neighbouring rows touch."""
    return Access.PACKED not in variant.accesses and any(
        access == Access.STRIDED and beside == operand.type.itemsize and not operand.is_position
        for access, beside, operand in zip(
            variant.accesses, axes[-2].strides, kernel.operands, strict=True
        )
    )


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
