"""The compiler's symbolic sizes as torch's SymInts, so that torch's definitions can run on them.

A SymInt hands each operation to its `node`, and so does torch's C++. Here a comparison is answered
at once, which records a guard, so only integers are ever symbolic.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpu_vectorize._internal import Symbolic, sizes, strides
from irloom._torch.aten.dtypes import DynamicFloat


def to_torch(number: Any) -> Any:
    """A number that varies as one of torch's symbolic numbers. Anything else stays as it is."""
    if isinstance(number, Symbolic):
        return torch.SymInt(_Node(number))
    return torch.SymFloat(_Node(number)) if isinstance(number, DynamicFloat) else number


def from_torch(number: Any) -> Any:
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.value if is_symbolic else number


def _unary(function: Any) -> Any:
    return lambda node: _Node(function(node.value))


def _binary(function: Any) -> Any:
    return lambda node, other: _Node(function(node.value, other.value))


def _laid_out(expected: Callable[..., Any], ndim: int | None = None) -> Callable[..., _Node]:
    def test(node: _Node, shape: Sequence[_Node], steps: Sequence[_Node]) -> _Node:
        own, given = (tuple([x.value for x in each]) for each in (shape, steps))
        return _Node(ndim in (None, len(own)) and strides.same_layout(own, given, expected(own)))

    return test


class _Node:
    """It has the methods of torch's `SymNode` that definitions of ops call."""

    shape_env = None

    def __init__(self, value: Any) -> None:
        self.value: Any = DynamicFloat(value) if isinstance(value, float) else value

    add, sub, mul, mod = map(_binary, (operator.add, operator.sub, operator.mul, operator.mod))
    floordiv = int_floordiv = _binary(operator.floordiv)
    truediv = int_truediv = float_truediv = _binary(operator.truediv)
    pow = float_pow = pow_by_natural = _binary(operator.pow)
    eq, ne, lt, le = map(_binary, (operator.eq, operator.ne, operator.lt, operator.le))
    gt, ge, sym_min, sym_max = map(_binary, (operator.gt, operator.ge, min, max))
    sym_and = and_ = _binary(operator.and_)
    sym_or = or_ = _binary(operator.or_)
    neg, abs, sym_not, sym_float = map(_unary, (operator.neg, abs, operator.not_, float))
    ceil, floor, trunc, sym_sqrt = map(_unary, (math.ceil, math.floor, math.trunc, math.sqrt))
    clone = _unary(lambda value: value)
    is_contiguous = _laid_out(strides.row_major)
    is_channels_last_contiguous_2d = _laid_out(strides.channels_last, 4)
    is_channels_last_contiguous_3d = _laid_out(strides.channels_last, 5)

    def is_non_overlapping_and_dense(self, shape: Sequence[_Node], steps: Sequence[_Node]) -> _Node:
        return _Node(strides.is_dense(*(tuple([x.value for x in each]) for each in (shape, steps))))

    def sym_ite(self, first: _Node, second: _Node) -> _Node:
        return first if self.value else second

    def wrap_int(self, value: Any) -> _Node:
        return _Node(value)

    wrap_float = wrap_bool = wrap_int

    def is_bool(self) -> bool:
        return isinstance(self.value, bool)

    def is_float(self) -> bool:
        return isinstance(self.value, float)

    def is_int(self) -> bool:
        return not (self.is_bool() or self.is_float())

    def is_constant(self) -> bool:
        return False

    is_nested_int = is_constant

    def has_hint(self) -> bool:
        return True

    is_symbolic = has_hint

    def maybe_as_int(self) -> int | None:
        return self.value if self.is_int() and sizes.is_static(self.value) else None

    def maybe_as_bool(self) -> bool | None:
        return self.value if self.is_bool() else None

    def guard_int(self, *place: Any) -> int:
        return int(self.value)

    def guard_float(self, *place: Any) -> float:
        return float(self.value)

    def guard_bool(self, *place: Any) -> bool:
        return bool(self.value)

    int_ = guard_int
    bool_ = expect_true = guard_size_oblivious = guard_bool
    guard_or_false = guard_or_true = statically_known_true = guard_bool

    def str(self) -> Any:
        return repr(self.value)

    _graph_repr = str
