"""A view of a graph as trees of single ops, for patterns to match.

A front end may put one op in a map or several, and a number in a kernel or in a `Scalar`. As an
expression, `x * 0.5` looks the same either way.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from gpu_vectorize._ir import combiner, f32, f64
from gpu_vectorize._tensor.ir.nodes import Map, Node, Reduce, Scalar
from gpu_vectorize._tensor.ir.sizes import Ints, Size, is_static, same
from gpu_vectorize._tensor.ir.tensor import Tensor

_MOST_OPS = 6  # of a map that is looked into


@dataclass(eq=False, slots=True)
class Expression:
    """`opcode` is a kernel's, or `sum`, `max`, `number`, or `tensor` for anything else.

    `tensor` holds the elements, if any node does. A reduction's `axes` count from the end.
    """

    opcode: str
    operands: tuple[Expression, ...] = ()
    tensor: Tensor | None = None
    number: float | Size | None = None
    axes: Ints = ()

    def of(self, opcode: str) -> tuple[Expression, ...]:
        """The operands, if this is that op."""
        return self.operands if self.opcode == opcode else ()

    def either_way(self, opcode: str) -> Iterator[tuple[Expression, Expression]]:
        """The operands of a commutative op, in both orders."""
        if operands := self.of(opcode):
            yield operands[0], operands[1]
            yield operands[1], operands[0]

    @property
    def constant(self) -> float | None:
        return self.number if isinstance(self.number, float) else None

    def is_near(self, wanted: float) -> bool:
        return is_near(self.constant, wanted)


def is_near(number: float | None, wanted: float) -> bool:
    """Equal up to float32's rounding, and an exporter's."""
    return number is not None and math.isclose(number, wanted, rel_tol=3e-7)


class Expressions:
    """Gives each node its expression. They must be asked for in program order."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Expression] = {}

    def add(self, node: Node) -> Expression:
        expression = self._known[node] = self._built(node) or Expression("tensor")
        expression.tensor = expression.tensor or node.whole
        return expression

    def _built(self, node: Node) -> Expression | None:
        if isinstance(node, Scalar):
            is_symbolic = not is_static(node.value)  # type: ignore[arg-type]
            return Expression("number", number=node.value if is_symbolic else float(node.value))  # type: ignore[arg-type]
        if node.type not in (f32, f64):
            return None
        if isinstance(node, Reduce):
            names = {combiner("add", node.type): "sum", combiner("maximum", node.type): "max"}
            if name := names.get(node.combiner):
                axes = tuple(axis - len(node.shape) for axis in node.axes)
                return Expression(name, (self._operand(node.operands[0]),), axes=axes)
        if isinstance(node, Map) and len(node.kernel.ops) <= _MOST_OPS:
            return self._expanded(node)
        return None

    def _expanded(self, node: Map) -> Expression | None:
        values = dict(zip(node.kernel.arguments, map(self._operand, node.operands), strict=True))
        for op in node.kernel.ops:
            if len(op.results) != 1 or op.blocks:
                return None
            operands = tuple(values[x] for x in op.operands)
            if op.opcode == "const" and not isinstance(op.attribute, complex):
                values[op.result] = Expression("number", number=float(op.attribute))
            elif (
                op.opcode == "cast"
                and operands[0].opcode == "number"
                and op.result.type in (f32, f64)
            ):
                values[op.result] = Expression("number", number=operands[0].number)
            else:
                values[op.result] = Expression(op.opcode, operands)
        result = values[node.kernel.results[0]]
        is_copy = result.tensor is not None and result.opcode != "number"
        return None if is_copy else result

    def _operand(self, x: Tensor) -> Expression:
        """A node's own expression, if the view only broadcasts the node."""
        node = x.node
        extra = x.ndim - len(node.shape)
        is_broadcast = extra >= 0 and same(x.offset, 0) and not any(x.strides[:extra])
        for size, stride, own_size, own_stride in zip(
            x.shape[extra:], x.strides[extra:], node.shape, node.strides, strict=False
        ):
            if own_size == 1:
                is_broadcast = is_broadcast and (size == 1 or not stride)
            else:
                is_broadcast = is_broadcast and same(size, own_size) and same(stride, own_stride)
        key = node if is_broadcast or isinstance(node, Scalar) else x
        if key not in self._known:
            self._known[key] = Expression("tensor", tensor=node.whole if is_broadcast else x)
        return self._known[key]
