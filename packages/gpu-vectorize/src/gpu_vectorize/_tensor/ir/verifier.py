"""The rules that every tensor program keeps. The pipeline can check them after each pass."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_vectorize._ir import VerificationError, f32, i32
from gpu_vectorize._tensor.ir.graph import TensorGraph
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Append,
    Attention,
    Concat,
    Conv,
    Dequantize,
    FilterGradient,
    Iota,
    Map,
    MatMul,
    Node,
    Reduce,
    Reduction,
    Scalar,
    Scatter,
    Sliced,
    Softmax,
    TargetOp,
)
from gpu_vectorize._tensor.ir.sizes import Shape, hint
from gpu_vectorize._tensor.ir.strides import is_dense
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced


def verify(graph: TensorGraph, *, absent: tuple[type[Node], ...] = ()) -> None:
    """Raise `VerificationError` for a broken rule, or for a node of a kind that must be `absent`.

    Sizes are judged at their hints, so that checking a program records no guard.
    """
    defined = set(graph.inputs())
    for node in graph.nodes():
        if isinstance(node, absent):
            raise VerificationError(f"{node} should be gone by now")
        if any(x.node not in defined for x in node.operands):
            raise VerificationError(f"{node} comes before one of its operands")
        for problem in _problems(node):
            raise VerificationError(f"{node} {problem}")
        defined.add(node)
    if not all(map(_is_inside, graph.results)):
        raise VerificationError("a result lies outside its node")


def _hints(sizes: Shape) -> Shape:
    return tuple(map(hint, sizes))


def _is_inside(x: Tensor) -> bool:
    if isinstance(x.node, Iota) or 0 in _hints(x.shape):
        return True
    (low, high), (first, last) = _positions(x), _positions(x.node.whole)
    return first <= low and high <= last and 0 not in _hints(x.node.shape)


def _positions(x: Tensor) -> tuple[int, int]:
    """The lowest and the highest. An input may have negative strides."""
    moves = [(hint(size) - 1) * hint(step) for size, step in zip(x.shape, x.strides, strict=True)]
    low, high = (hint(x.offset) + sum(pick(n, 0) for n in moves) for pick in (min, max))
    return low, high


def _problems(node: Node) -> Iterator[str]:
    shape, shapes = _hints(node.shape), [_hints(x.shape) for x in node.operands]
    if not all(map(_is_inside, node.operands)):
        yield "reads outside an operand"
    if isinstance(node, Address | Scatter | Sliced) and isinstance(
        node.operands[0].node, Iota | Scalar
    ):
        yield "needs an operand that has memory"
    if isinstance(node, MatMul | Conv | Attention):
        is_exact = all(isinstance(x.node, Dequantize) and x.type == i32 for x in node.operands)
        if node.type != (i32 if is_exact else f32):
            yield "must give float32, or int32 for 8-bit integers"
    may_have_gaps = isinstance(node, Address | Append | Sliced | TargetOp) or 0 in shape
    if not (may_have_gaps or is_dense(shape, _hints(node.strides))):
        yield "has gaps or overlaps"
    if (expected := _result_shape(node, shapes)) not in (None, shape):
        yield f"has operands of the shapes {shapes}, which give {expected}"
    if isinstance(node, Map):
        taken = [x.type for x in node.kernel.arguments], node.kernel.results[0].type
        if taken != ([x.type for x in node.operands], node.type):
            yield "has a kernel of other types"


def _result_shape(node: Node, shapes: list[Shape]) -> Shape | str | None:
    """The shape that the operands give, "nothing" if they do not fit, or None if any may."""
    match node:
        case Map() | Softmax() | Reduction() if shapes:
            axes = node.axes if isinstance(node, Reduce) else ()
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(shapes[0]))
            return kept if len(set(shapes)) == 1 else "nothing"
        case Concat(axis=axis):
            joined = {replaced(x, axis, sum(y[axis] for y in shapes)) for x in shapes}
            return joined.pop() if len(joined) == 1 else "nothing"
        case MatMul():
            (*batch, rows, depth), right = shapes
            return (*batch, rows, right[-1]) if right[:-1] == (*batch, depth) else "nothing"
        case Conv(windows=windows, groups=groups):
            (images, channels, *_), (filters, depth, *_) = shapes
            counts = (hint(each.count) for each in windows)
            return (images, filters, *counts) if channels == groups * depth else "nothing"
        case FilterGradient(windows=windows, groups=groups):
            (images, channels, *_), (count, filters, *space) = shapes
            fits = images == count and space == [hint(each.count) for each in windows]
            taps = (hint(each.size) for each in windows)
            return (filters, channels // groups, *taps) if fits else "nothing"
        case Attention():
            query, key, value, *others = shapes
            fits = key == (*value[:-1], query[-1]) and key[:-2] == query[:-2]
            fits &= all(x == (*query[:-1], key[-2]) for x in others)
            return (*query[:-1], value[-1]) if fits else "nothing"
    return None
