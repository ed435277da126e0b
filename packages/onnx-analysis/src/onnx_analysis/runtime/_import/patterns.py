"""Recognising the norms, GELUs, softmaxes and attention that an exporter has written out op by op.

A pattern looks back from the call that is about to be lowered, with shapes and constants known.
The calls that it passes over have been lowered too, but a plan holds only what its outputs need.
So a pattern need not ask whether anything else reads them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpu_vectorize._internal import Tensor, attention, host, ops, strides
from onnx_analysis.runtime._import.ops.products import has_microkernels
from onnx_analysis.runtime._import.values import Call, Term

# The longest chain that is followed back, which keeps tracing linear.
_MOST_STEPS = 6


def _made_by(term: Term | None, op: str) -> list[Term]:
    """The operands of the call that made a term, if that was this operator."""
    return [*filter(None, term.call.operands)] if term and term.call and term.call.op == op else []


def _either_way(operands: list[Term]) -> list[tuple[Term, Term]]:
    return [(operands[0], operands[1]), (operands[1], operands[0])] if len(operands) == 2 else []


def _is_near(number: float | None, wanted: float) -> bool:
    """Equal up to float32's rounding, and an exporter's."""
    return number is not None and math.isclose(number, wanted, rel_tol=3e-7)


def _factors(call: Call | None, budget: int = _MOST_STEPS) -> tuple[float, list[Term]]:
    """A product as a known number times other terms. The list is empty if it is no product."""
    if not (call and budget and len(operands := [*filter(None, call.operands)]) == 2):
        return 1, []
    first, second = operands
    if call.op == "Pow" and second.number in (2, 3):
        return 1, [first] * int(second.number or 0)
    if call.op == "Div" and second.number and len(second.shape) <= len(first.shape):
        factor, terms = _term_factors(first, budget - 1)
        return factor / second.number, terms
    if call.op != "Mul":
        return 1, []
    for x, scale in _either_way(operands):
        if scale.number is not None and len(scale.shape) <= len(x.shape):
            factor, terms = _term_factors(x, budget - 1)
            return factor * scale.number, terms
    (a, left), (b, right) = (_term_factors(x, budget // 2) for x in operands)
    return a * b, left + right


def _term_factors(term: Term, budget: int = _MOST_STEPS) -> tuple[float, list[Term]]:
    factor, terms = _factors(term.call, budget)
    return (factor, terms) if terms else (1, [term])


def _is_multiple(term: Term, factor: float, *terms: Term) -> bool:
    found, factors = _term_factors(term)
    return factors == list(terms) and _is_near(found, factor)


def _gelu(call: Call) -> Call | None:
    """`x * 0.5 * (1 + erf(x / sqrt(2)))`, or the same with the cubic under a tanh, in any order."""
    half, terms = _factors(call)
    for x, gate in _either_way(terms) if _is_near(half, 0.5) else ():
        for curve, one in _either_way(_made_by(gate, "Add")):
            if one.number != 1 or gate.shape != x.shape:
                continue
            if any(_is_multiple(u, math.sqrt(0.5), x) for u in _made_by(curve, "Erf")):
                return Call("Gelu", [x])
            if any(_is_gelu_cubic(u, x) for u in _made_by(curve, "Tanh")):
                return Call("Gelu", [x], {"approximate": "tanh"})
    return None


def _is_gelu_cubic(u: Term, x: Term) -> bool:
    scale, (total, *others) = _term_factors(u)
    parts = _either_way(_made_by(total, "Add"))
    has_cubic = any(a is x and _is_multiple(b, 0.044715, x, x, x) for a, b in parts)
    return has_cubic and not others and _is_near(scale, math.sqrt(2 / math.pi))


def _reduced(term: Term, op: str) -> tuple[Term, list[int]] | None:
    """The operand and the axes of the reduction that made a term, if that kept its axes."""
    if not (term.call and (operands := _made_by(term, op))):
        return None
    x, *given = operands
    axes = term.call.attributes.get("axes", ())
    axes = given[0].array.tolist() if given and given[0].array is not None else axes
    rank = len(x.shape)
    return (x, sorted(axis % rank for axis in axes)) if axes and len(term.shape) == rank else None


def _softmax(call: Call) -> Call | None:
    """`exp(s) / sum(exp(s))` or `s - log(sum(exp(s)))`, where `s` is `x - max(x)`."""
    first, second = filter(None, call.operands)
    for total in [second] if call.op == "Div" else _made_by(second, "Log"):
        weights, axes = _reduced(total, "ReduceSum") or (None, [])
        for shifted in _made_by(weights, "Exp") if len(axes) == 1 else ():
            op, wanted = ("Softmax", weights) if call.op == "Div" else ("LogSoftmax", shifted)
            pair = _made_by(shifted, "Sub")
            if first is wanted and pair and _reduced(pair[1], "ReduceMax") == (pair[0], axes):
                return Call(op, [pair[0]], {"axis": axes[0]})
    return None


def _quotients(call: Call) -> Iterator[tuple[Term, Term]]:
    """Each reading of a call as a numerator and a denominator."""
    operands = [*filter(None, call.operands)]
    if call.op == "Div":
        yield operands[0], operands[1]
    for x, inverse in _either_way(operands) if call.op == "Mul" else ():
        yield from ((x, y) for y in _made_by(inverse, "Reciprocal"))
        if (pair := _made_by(inverse, "Div")) and pair[0].number == 1 and len(pair[0].shape) <= 1:
            yield x, pair[1]


def _norm(call: Call) -> Call | None:
    """`y / sqrt(mean(y * y) + epsilon)`, which is a layer norm if `y` is `x - mean(x)`."""
    for y, deviation in _quotients(call):
        sums = (
            pair for u in _made_by(deviation, "Sqrt") for pair in _either_way(_made_by(u, "Add"))
        )
        for variance, epsilon in sums:
            squares, axes = _reduced(variance, "ReduceMean") or (y, [])
            rank = len(y.shape)
            if not axes or axes != [*range(axes[0], rank)] or not _is_multiple(squares, 1, y, y):
                continue
            if epsilon.number is None or len(epsilon.shape) > rank or y.tensor.type.kind != "float":
                continue
            attributes = {"axis": axes[0], "epsilon": epsilon.number}
            if (pair := _made_by(y, "Sub")) and _reduced(pair[1], "ReduceMean") == (pair[0], axes):
                return Call("LayerNormalization", [pair[0]], attributes)
            return Call("RMSNormalization", [y], attributes)
    return None


def _joined_to_norm(call: Call, position: int) -> Call | None:
    """A norm's scale or bias, as its operand at that position."""
    for x, parameter in _either_way([*filter(None, call.operands)]):
        norm = x.call
        if norm and norm.op.endswith("Normalization") and len(norm.operands) == position:
            takes_it = norm.op == "LayerNormalization" or (norm.op, position) == (
                "RMSNormalization",
                1,
            )
            fits = strides.broadcast_shapes(x.shape, parameter.shape) == x.shape
            if (
                takes_it
                and fits
                and parameter.array is not None
                and parameter.tensor.type == x.tensor.type
            ):
                return replace(norm, operands=[*norm.operands, parameter], outputs=(True,))
    return None


_REWRITES: dict[str, list[Callable[[Call], Call | None]]] = {
    "Div": [_norm, _gelu, _softmax],
    "Sub": [_softmax],
    "Mul": [_norm, _gelu, lambda call: _joined_to_norm(call, 1)],
    "Add": [lambda call: _joined_to_norm(call, 2)],
}


def rewritten(call: Call) -> Call:
    """The single operator that a call completes, or else the call itself."""
    for rewrite in _REWRITES.get(call.op, ()) if len([*filter(None, call.operands)]) == 2 else ():
        if found := rewrite(call):
            return found
    return call


def fused_attention(call: Call) -> Tensor | None:
    """`softmax(query @ keys, scaled and masked) @ value`, if that is what a call completes."""
    if call.op != "MatMul" or None in call.operands:
        return None
    weights, value = filter(None, call.operands)
    masked_rows: attention.MaskedRows = "none"
    if (choice := _made_by(weights, "Where")) and choice[1].number == 0:
        if _made_by(choice[0], "IsNaN") != [choice[2]] or choice[2].shape != weights.shape:
            return None
        weights, masked_rows = choice[2], "all"
    if not (_is_row_softmax(weights) and has_microkernels(value.tensor) and len(value.shape) > 1):
        return None
    found = _scores(_made_by(weights, "Softmax")[0], _MOST_STEPS)
    if not found or any(0 in x.shape or len(x.shape) < 2 for x in (value, *found[0])):
        return None
    (query, keys), scale, modifiers = found
    operands = query.tensor, keys.tensor.transpose(-1, -2), value.tensor
    result = attention.attend(*operands, [attention.scaled(scale), *modifiers], host(), masked_rows)
    return ops.cast(result, value.tensor.type)


def _is_row_softmax(term: Term) -> bool:
    if not (term.call and term.call.op == "Softmax" and term.shape):
        return False
    axis = term.call.attributes.get("axis", -1 if term.call.opset >= 13 else 1)
    return bool(axis % len(term.shape) == len(term.shape) - 1)


def _scores(
    term: Term, budget: int
) -> tuple[list[Term], float, list[attention.ScoreModifier]] | None:
    """The factors of the product behind some logits, its scale, and the modifiers that follow."""
    if factors := _made_by(term, "MatMul"):
        return factors, 1, []
    for earlier, edit in _edits(term) if budget else ():
        if earlier.shape == term.shape and (found := _scores(earlier, budget - 1)):
            factors, scale, modifiers = found
            if not isinstance(edit, float):
                return factors, scale, [*modifiers, edit]
            return (
                (factors, scale, [*modifiers, attention.scaled(edit)])
                if modifiers
                else (factors, scale * edit, [])
            )
    return None


def _edits(term: Term) -> Iterator[tuple[Term, attention.ScoreModifier | float]]:
    """Each reading of a term as an earlier one, edited or multiplied by a number."""
    factor, terms = _factors(term.call)
    if len(terms) == 1:
        yield terms[0], float(factor)
    for scores, mask in _either_way(_made_by(term, "Add")):
        yield scores, attention.masked(mask.tensor)
    if choice := _made_by(term, "Where"):
        mask, first, second = choice
        yield first, attention.filled(mask.tensor, second.tensor, where=False)
        yield second, attention.filled(mask.tensor, first.tensor, where=True)
