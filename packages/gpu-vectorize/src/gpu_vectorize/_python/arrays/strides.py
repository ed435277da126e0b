"""How NumPy would lay out an array, which tells a view from a copy and decides the order "K".

This is only a model: a kernel's own memory is always row-major, and an argument is read
where it lies. Strides count elements, and are computed at run time only where a program can tell.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_vectorize._python.control.branches import choose
from gpu_vectorize._python.control.context import Context, Flag
from gpu_vectorize._python.control.guards import same
from gpu_vectorize._python.control.values import flag_of
from gpu_vectorize._python.kinds import Strided
from gpu_vectorize._python.ufuncs import Numeric, Unsupported, operate

Shape = Sequence[Numeric]


class Layout(NamedTuple):
    """`order` lists the axes from the outermost. Without `strides`, they have no gaps."""

    order: tuple[int, ...]
    strides: tuple[Numeric, ...] | None = None

    @classmethod
    def row_major(cls, ndim: int) -> Layout:
        return cls(tuple(range(ndim)))

    def is_row_major(self, shape: Shape) -> bool:
        """Whether it is known before the run to be C-contiguous."""
        moving = [axis for axis in self.order if not same(shape[axis], 1)]
        return self.strides is None and moving == sorted(moving)

    def transposed(self, axes: Sequence[int]) -> Layout:
        strides = self.strides and tuple(self.strides[axis] for axis in axes)
        return Layout(tuple(axes.index(axis) for axis in self.order), strides)


def equal(context: Context, a: Numeric, b: Numeric) -> Flag:
    return same(a, b) or flag_of(context, operate(context, "equal", a, b))


def times(context: Context, a: Numeric, b: Numeric) -> Numeric:
    return a if same(b, 1) else b if same(a, 1) else operate(context, "multiply", a, b)


def strides_of(context: Context, shape: Shape, layout: Layout) -> tuple[Numeric, ...]:
    if layout.strides is not None:
        return layout.strides
    strides: list[Numeric] = [1] * len(shape)
    for outer, inner in zip(layout.order[-2::-1], layout.order[::-1], strict=False):
        strides[outer] = times(context, strides[inner], shape[inner])
    return tuple(strides)


def layout_of(context: Context, shape: Shape, kind: Strided) -> Layout:
    """The layout of an argument."""
    if kind.overlap:
        return Layout(kind.order, kind.factors)
    if set(kind.factors) == {1}:
        return Layout(kind.order)
    strides: list[Numeric] = [0] * len(shape)
    span: Numeric = 1
    for axis in reversed(kind.order):
        if factor := kind.factors[axis]:
            strides[axis] = times(context, span, factor)
            span = times(context, times(context, span, abs(factor)), shape[axis])
    return Layout(kind.order, tuple(strides))


def order_letter(order: Any, allowed: str = "CFAK") -> str:
    """NumPy's `order` argument, in upper case."""
    if not (isinstance(order, str) and len(order) == 1 and order.upper() in allowed):
        raise Unsupported(f"`order` must be one of {', '.join(map(repr, allowed))}")
    return order.upper()


def is_fortran(context: Context, shape: Shape, layout: Layout) -> Flag:
    """Whether the order "A" means "F"."""
    if layout.is_row_major(shape):
        return False
    transposed = layout.transposed(range(len(shape))[::-1])
    return is_contiguous(context, shape[::-1], transposed)


def new_layout(
    context: Context, order: Any, shape: Shape, like_shape: Shape, like: Layout
) -> Layout:
    """That of a new array, as NumPy's `order` argument asks for one like this."""
    letter, rows = order_letter(order), Layout.row_major(len(shape))
    columns = Layout(rows.order[::-1])
    if letter == "K":  # which sorts the axes by stride, so those that are broadcast go innermost
        still = (axis for axis, stride in enumerate(like.strides or ()) if same(stride, 0))
        broadcast = [axis for axis in still if not same(like_shape[axis], 1)]
        order = *(axis for axis in like.order if axis not in broadcast), *broadcast
        return dense_layout(context, shape, order, [(like_shape, like)])
    flag = is_fortran(context, like_shape, like) if letter == "A" else letter == "F"
    if isinstance(flag, bool):
        return columns if flag else rows
    context.has_chosen_order = True
    strides = choose(
        context,
        flag,
        lambda: strides_of(context, shape, columns),
        lambda: strides_of(context, shape, rows),
    )
    return Layout(rows.order, strides)


def common_order(operands: Sequence[tuple[Shape, Layout]], ndim: int) -> tuple[int, ...]:
    """The order of an elementwise result. An axis moves outward only if all operands agree."""
    depths = []
    for shape, (order, strides) in operands:
        moving = (n for n in order if not (same(shape[n], 1) or (strides and same(strides[n], 0))))
        depths.append({axis + ndim - len(shape): depth for depth, axis in enumerate(moving)})
    result: list[int] = []
    for axis in reversed(range(ndim)):
        place = 0
        for passed, other in enumerate(result, 1):
            votes = [each[other] < each[axis] for each in depths if {axis, other} <= each.keys()]
            if not all(votes):
                break
            if votes:
                place = passed
        result.insert(place, axis)
    return tuple(result)


def dense_layout(
    context: Context, shape: Shape, order: tuple[int, ...], operands: Sequence[tuple[Shape, Layout]]
) -> Layout:
    """That of a new array in its operands' `order`, or if the run may choose another, in that."""
    if not (context.has_chosen_order and any(layout.strides for _, layout in operands)):
        return Layout(order)
    steps = [_steps(context, *operand, len(shape)) for operand in operands]
    strides: list[Numeric] = [1] * len(shape)
    for outer, inner in itertools.combinations(range(len(shape)), 2):
        is_asked: Flag = False
        is_agreed: Flag = True
        for each in steps:
            is_idle = context.either(*(equal(context, each[n], 0) for n in (outer, inner)))
            is_less = flag_of(context, operate(context, "less", each[outer], each[inner]))
            is_asked = context.either(is_asked, context.negate(is_idle))
            is_agreed = context.both(is_agreed, context.either(is_idle, is_less))
        kept = times(context, strides[outer], shape[inner]), strides[inner]
        swapped = strides[outer], times(context, strides[inner], shape[outer])
        strides[outer], strides[inner] = choose(
            context, context.both(is_asked, is_agreed), *(lambda x=x: x for x in (swapped, kept))
        )
    return Layout(order, tuple(strides))


def _steps(context: Context, shape: Shape, layout: Layout, ndim: int) -> list[Numeric]:
    """How far an operand moves along each axis of a result."""
    steps: list[Numeric] = [0] * (ndim - len(shape))
    for size, stride in zip(shape, strides_of(context, shape, layout), strict=True):
        options = 0, operate(context, "absolute", stride)
        steps.append(choose(context, equal(context, size, 1), *(lambda x=x: x for x in options)))
    return steps


def is_contiguous(context: Context, shape: Shape, layout: Layout) -> Flag:
    """Whether the elements follow each other in row-major order."""
    if layout.is_row_major(shape):
        return True
    flag: Flag = True
    wanted = strides_of(context, shape, Layout.row_major(len(shape)))
    for size, stride, dense in zip(shape, strides_of(context, shape, layout), wanted, strict=True):
        is_right = context.either(equal(context, size, 1), equal(context, stride, dense))
        flag = context.both(flag, is_right)
    return flag


def can_reshape(context: Context, shape: Shape, layout: Layout, new_shape: Shape) -> Flag:
    """Whether a view can have the new shape: each axis must continue the next, or end a new one."""
    if layout.is_row_major(shape) or sum(not same(size, 1) for size in shape) < 2:
        return True
    inner_counts, new_counts = (
        strides_of(context, each, Layout.row_major(len(each))) for each in (shape, new_shape)
    )
    flag: Flag = True
    span: Numeric = 0  # how far the nearest longer axis inside this one reaches
    axes = zip(shape, strides_of(context, shape, layout), inner_counts, strict=True)
    for size, stride, count in reversed([*axes]):
        is_single = equal(context, size, 1)
        ends = (equal(context, count, new_count) for new_count in new_counts)
        flag = context.both(flag, context.either(is_single, equal(context, stride, span), *ends))
        spans = span, times(context, stride, size)
        span = choose(context, is_single, *(lambda x=x: x for x in spans))
    return flag
