"""What ONNX's inference cannot say: contents that follow from a shape, and a sequence's elements.

A rule takes a step and its inferred result, and gives a sharper one or raises `Unknown`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_analysis._propagation import facts
from onnx_analysis._propagation.facts import SMALL, Fact
from onnx_analysis._propagation.run import Step, Unknown

_LITERAL_TYPES = {ir.AttributeType.FLOAT: np.float32, ir.AttributeType.FLOATS: np.float32} | {
    ir.AttributeType.INT: np.int64,
    ir.AttributeType.INTS: np.int64,
}


def constant(step: Step) -> Fact | None:
    """The result of a well-formed Constant, which may be large and so is not shown to ONNX."""
    if step.operands or len(step.attributes) != 1 or len(step.node.outputs) != 1:
        return None
    (attribute,) = step.attributes.values()
    if attribute.name in ("value", "sparse_value") and attribute.type == ir.AttributeType.TENSOR:
        return facts.of_tensor(attribute.value)
    if attribute.name.startswith("value_") and attribute.type in _LITERAL_TYPES:
        return facts.of_array(np.array(attribute.value, _LITERAL_TYPES[attribute.type]))
    return None


def shape_axes(step: Step) -> range:
    """The dimensions that a Shape node reports."""
    if (shape := step.operand(0).shape) is None:
        raise Unknown
    return range(len(shape))[step.attribute("start", 0) : step.attribute("end")]


def sequence_of(items: Sequence[Fact], like: Fact) -> Fact:
    shape = facts.common_shape([item.shape for item in items])
    known = tuple(items) if len(items) <= SMALL else None
    return Fact(like.dtype, shape, wrappers=("sequence",), items=known)


def _shape(step: Step, result: Fact) -> Fact:
    dims = [(step.operand(0).shape or ())[axis] for axis in shape_axes(step)]
    return facts.of_elements(dims, (len(dims),))


def _size(step: Step, result: Fact) -> Fact:
    return facts.of_elements(facts.shaped([math.prod(step.shape(0))]).shape or (), ())


def _cast(step: Step, result: Fact) -> Fact:
    return step.operand(0) if result.dtype == step.operand(0).dtype else result


def _items(step: Step) -> list[Fact]:
    if (items := step.operand(0).items) is None:
        raise Unknown
    return list(items)


def _position(step: Step, index: int, default: int, count: int) -> int:
    position: int | None = step.operand(index).scalar if step.has(index) else default
    if position is None or not -count <= position <= max(default, count - 1):
        raise Unknown
    return position


def _sequence_insert(step: Step, result: Fact) -> Fact:
    items = _items(step)
    items.insert(_position(step, 2, len(items), len(items)), step.operand(1))
    return sequence_of(items, result)


def _sequence_erase(step: Step, result: Fact) -> Fact:
    items = _items(step)
    del items[_position(step, 1, -1, len(items))]
    return sequence_of(items, result)


def _sequence_at(step: Step, result: Fact) -> Fact:
    items = _items(step)
    return items[_position(step, 1, -1, len(items))]


def _split_to_sequence(step: Step, result: Fact) -> Fact:
    shape = step.sizes(0)
    axis = step.attribute("axis", 0) % len(shape)
    split = step.operand(1).data if step.has(1) else np.array(1)
    if split is None or split.ndim > 1:
        raise Unknown
    if split.ndim == 0 and (split <= 0 or shape[axis] > SMALL * int(split)):
        raise Unknown
    if split.ndim == 0:
        starts = range(0, shape[axis], int(split))
        lengths = [min(int(split), shape[axis] - start) for start in starts]
    else:
        lengths = split.tolist()
    if sum(lengths) != shape[axis]:
        raise Unknown
    keep = step.has(1) or step.attribute("keepdims", 1)
    before, after = shape[:axis], shape[axis + 1 :]
    shapes = [(*before, length, *after) if keep else (*before, *after) for length in lengths]
    return sequence_of([Fact(result.dtype, piece) for piece in shapes], result)


def _concat_from_sequence(step: Step, result: Fact) -> Fact:
    shapes = [sizes for item in _items(step) if (sizes := item.sizes) is not None]
    if not shapes or len(shapes) < len(_items(step)) or len(set(map(len, shapes))) > 1:
        raise Unknown
    first = shapes[0]
    if step.attribute("new_axis", 0):
        axis = step.attribute("axis") % (len(first) + 1)
        return Fact(result.dtype, (*first[:axis], len(shapes), *first[axis:]))
    axis = step.attribute("axis") % len(first)
    length = sum(shape[axis] for shape in shapes)
    return Fact(result.dtype, (*first[:axis], length, *first[axis + 1 :]))


def _has_element(step: Step, result: Fact) -> Fact:
    is_plain = step.has(0) and step.operand(0).wrappers[:1] != ("optional",)
    if is_plain and step.operand(0).dtype == facts.UNDEFINED:
        raise Unknown
    return facts.of_array(np.array(is_plain or (step.has(0) and bool(_items(step)))))


def _get_element(step: Step, result: Fact) -> Fact:
    return _items(step)[0] if step.operand(0).wrappers[:1] == ("optional",) else step.operand(0)


RULES: dict[str, Callable[[Step, Fact], Fact]] = {
    "Shape": _shape,
    "Size": _size,
    "Identity": lambda step, result: step.operand(0),
    "Cast": _cast,
    "SequenceEmpty": lambda step, result: sequence_of([], result),
    "SequenceConstruct": lambda step, result: sequence_of([*filter(None, step.operands)], result),
    "SequenceInsert": _sequence_insert,
    "SequenceErase": _sequence_erase,
    "SequenceAt": _sequence_at,
    "SequenceLength": lambda step, result: facts.of_elements([len(_items(step))], ()),
    "SplitToSequence": _split_to_sequence,
    "ConcatFromSequence": _concat_from_sequence,
    "Optional": lambda step, result: replace(result, items=tuple(filter(None, step.operands))),
    "OptionalHasElement": _has_element,
    "OptionalGetElement": _get_element,
}
