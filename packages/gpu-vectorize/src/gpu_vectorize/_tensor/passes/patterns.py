"""Recognising the norms, GELUs and softmaxes that a model or an exporter has written out op by op.

Each becomes the library's own form, which is faster or more accurate. What the pattern passes over
stays in the graph for as long as anything else reads it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from gpu_vectorize._functions import composites
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, claim, rewrite
from gpu_vectorize._tensor.ir.nodes import Map, Node, Origin
from gpu_vectorize._tensor.ir.sizes import Ints, same, same_sizes
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics
from gpu_vectorize._tensor.library.layers import normalization
from gpu_vectorize._tensor.passes.expressions import Expression, Expressions, is_near

# The longest chain of multiplications that is followed back, which keeps the pass linear.
_MOST_STEPS = 6


class _Match(NamedTuple):
    """The node is `compute(x)`. `name` is for its kernel."""

    name: str
    x: Expression
    compute: Callable[[Tensor], Tensor]


def match_patterns(graph: TensorGraph) -> TensorGraph:
    expressions = Expressions()

    def rule(node: Node, translate: Translate) -> Tensor | None:
        expression = expressions.add(node)
        for pattern in _PATTERNS.get(expression.opcode, ()) if isinstance(node, Map) else ():
            for name, x, compute in pattern(expression):
                if (
                    x.tensor
                    and x.tensor.type == node.type
                    and same_sizes(x.tensor.shape, node.shape)
                ):
                    operand = translate(x.tensor)
                    result = compute(operand)
                    list(claim(Origin(name, node.origin and node.origin.source), [result]))
                    return result
        return None

    return rewrite(graph, rule)


def _factors(x: Expression, budget: int = _MOST_STEPS) -> tuple[float, list[Expression]]:
    """A product as a number times other expressions."""
    if x.constant is not None:
        return x.constant, []
    if budget and (pair := x.of("div")) and (divisor := pair[1].constant):
        factor, terms = _factors(pair[0], budget - 1)
        return factor / divisor, terms
    if budget and (pair := x.of("mul")):
        has_number = any(each.constant is not None for each in pair)
        (a, left), (b, right) = (
            _factors(y, budget - 1 if has_number else budget // 2) for y in pair
        )
        return a * b, left + right
    return 1, [x]


def _is_multiple(x: Expression, factor: float, *terms: Expression) -> bool:
    """`terms` may be products themselves."""
    found, factors = _factors(x)
    parts = [_factors(term) for term in terms]
    if factors == list(terms):
        return is_near(found, factor)
    is_alike = factors == [each for _, own in parts for each in own]
    return is_alike and is_near(found, factor * math.prod(number for number, _ in parts))


def _gelu(root: Expression) -> Iterator[_Match]:
    """`x * 0.5 * (1 + erf(x / sqrt(2)))`, or the same with the cubic under a tanh, in any order."""
    half, terms = _factors(root)
    if not is_near(half, 0.5) or len(terms) != 2:
        return
    for x, gate in (terms, terms[::-1]):
        for curve, one in gate.either_way("add"):
            if one.constant != 1:
                continue
            if any(_is_multiple(u, math.sqrt(0.5), x) for u in curve.of("erf")):
                yield _Match("gelu", x, partial(ops.map, composites.gelu))
            if any(_is_gelu_cubic(u, x) for u in curve.of("tanh")):
                yield _Match("gelu", x, partial(ops.map, composites.tanh_gelu))


def _is_gelu_cubic(u: Expression, x: Expression) -> bool:
    scale, terms = _factors(u)
    if len(terms) != 1 or not is_near(scale, math.sqrt(2 / math.pi)):
        return False
    return any(a is x and _is_multiple(b, 0.044715, x, x, x) for a, b in terms[0].either_way("add"))


def _softmax(root: Expression) -> Iterator[_Match]:
    """`exp(s) / sum(exp(s))` or `s - log(sum(exp(s)))`, where `s` is `x - max(x)`."""
    first, second = root.operands
    is_log = root.opcode == "sub"
    for total in second.of("log") if is_log else [second]:
        for weights in total.of("sum"):
            for shifted in weights.of("exp"):
                if first is not (shifted if is_log else weights) or not shifted.of("sub"):
                    continue
                x, peak = shifted.operands
                if peak.of("max") == (x,) and peak.axes == total.axes:
                    compute = statistics.log_softmax if is_log else statistics.softmax
                    yield _Match("softmax", x, partial(_along, compute, total.axes))


def _along(compute: Callable[..., Tensor], axes: Ints, x: Tensor) -> Tensor:
    return compute(x, [x.ndim + axis for axis in axes])


def _mean(x: Expression) -> tuple[Expression, Ints] | None:
    """The operand and the axes of a mean."""
    if (pair := x.of("div")) and (terms := pair[0].of("sum")) and (tensor := terms[0].tensor):
        count, divisor = statistics.count(tensor, pair[0].axes), pair[1].number
        if len(pair[0].axes) <= tensor.ndim and divisor is not None and same(count, divisor):  # type: ignore[arg-type]
            return terms[0], pair[0].axes
    return None


def _quotients(root: Expression) -> Iterator[tuple[Expression, ...]]:
    """Each reading as a numerator and a denominator."""
    if pair := root.of("div"):
        yield pair
    for x, inverse in root.either_way("mul"):
        if (pair := inverse.of("div")) and pair[0].constant == 1:
            yield x, pair[1]


def _norm(root: Expression) -> Iterator[_Match]:
    """`y / sqrt(mean(y * y) + epsilon)`, which is a layer norm if `y` is `x - mean(x)`."""
    for y, deviation in _quotients(root):
        for variance, epsilon in (x for u in deviation.of("sqrt") for x in u.either_way("add")):
            squares, axes = _mean(variance) or (y, ())
            if not axes or squares.of("mul") != (y, y) or (eps := epsilon.constant) is None:
                continue
            if (pair := y.of("sub")) and _mean(pair[1]) == (pair[0], axes):
                yield _Match(
                    "layer_norm", pair[0], partial(_along, partial(_layer_norm, eps), axes)
                )
            elif root.opcode == "div":  # the library's form multiplies
                compute = partial(normalization.rms_norm, weight=None, eps=eps)
                yield _Match("rms_norm", y, partial(_along, compute, axes))


def _layer_norm(eps: float, x: Tensor, axes: Ints) -> Tensor:
    return normalization.layer_norm(x, axes, None, None, eps)[0]


_PATTERNS: dict[str, list[Callable[[Expression], Iterator[_Match]]]] = {
    "div": [_norm, _gelu, _softmax],
    "mul": [_norm, _gelu],
    "sub": [_softmax],
}
