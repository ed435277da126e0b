"""The sizes and elements that ONNX's inference leaves open because they depend on named dimensions.

`SHAPES` fill the gaps in a result that ONNX has accepted. `ELEMENTS` compute on the small integer
tensors in which a model works out a shape.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import prod

import numpy as np

from onnx_analysis import _sizes
from onnx_analysis._propagation.facts import Fact, shaped
from onnx_analysis._propagation.run import ShapeRule, Step, Unknown
from onnx_analysis._sizes import Size, at_least, below, broadcast, ceil_divide, floor_divide, number


def _along(step: Step, length: Size, default_axis: int = 0) -> Fact:
    """The first operand's shape, with another length on the step's axis."""
    shape = list(step.shape(0))
    shape[step.attribute("axis", default_axis)] = length
    return shaped(shape)


def _broadcast(step: Step) -> list[Fact]:
    return [shaped(broadcast(*map(step.shape, range(len(step.operands)))))]


def _matmul(step: Step) -> list[Fact]:
    left, right = step.shape(0), step.shape(1)
    columns = right[-1:] if len(right) > 1 else ()
    return [shaped((*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))]


def _reshape(step: Step) -> list[Fact]:
    # An element that is not known may be 0 or -1, but stands for some size all the same.
    target = [_sizes.size(_sizes.dim(each)) for each in step.elements(1)]
    if step.operand(0).shape is None:
        return [shaped(None if each in (0, -1) else each for each in target)]
    old = step.shape(0)
    if not step.attribute("allowzero"):
        target = [old[axis] if each == 0 else each for axis, each in enumerate(target)]
    open_ = [axis for axis, each in enumerate(target) if _sizes.dim(each) in (None, -1)]
    for axis in open_:
        others = prod(each for other, each in enumerate(target) if other != axis)
        is_determined = len(open_) == 1 and others != 0
        target[axis] = floor_divide(prod(old), others) if is_determined else _sizes.size(None)
    return [shaped(target)]


def _flatten(step: Step) -> list[Fact]:
    shape, axis = step.shape(0), step.attribute("axis", 1)
    return [shaped((prod(shape[:axis]), prod(shape[axis:])))]


def _concat(step: Step) -> list[Fact]:
    axis = step.attribute("axis", 1)
    return [_along(step, sum(step.shape(i)[axis] for i in range(len(step.operands))), 1)]


def _split(step: Step) -> list[Fact]:
    count = len(step.node.outputs)
    lengths = step.elements(1, count) if step.has(1) else step.attribute("split")
    if not lengths:
        whole = step.shape(0)[step.attribute("axis", 0)]
        part = (ceil_divide if "num_outputs" in step.attributes else floor_divide)(whole, count)
        last = whole - (count - 1) * part if "num_outputs" in step.attributes else part
        lengths = [*[part] * (count - 1), last]
    return [_along(step, length) for length in lengths]


def _tile(step: Step) -> list[Fact]:
    shape = step.shape(0)
    return [shaped(map(operator.mul, shape, step.elements(1, len(shape))))]


def _range(step: Step) -> list[Fact]:
    (start,), (limit,), (delta,) = map(step.elements, range(3))
    if number(delta) is None:
        raise Unknown
    distance = limit - start if delta > 0 else start - limit
    return [shaped([_sizes.maximum(ceil_divide(distance, abs(delta)), 0)])]


def _depth_to_space(step: Step) -> list[Fact]:
    (batch, depth, height, width), block = step.shape(0), step.attribute("blocksize")
    return [shaped((batch, floor_divide(depth, block**2), height * block, width * block))]


def _space_to_depth(step: Step) -> list[Fact]:
    (batch, depth, *lengths), block = step.shape(0), step.attribute("blocksize")
    return [shaped((batch, depth * block**2, *(floor_divide(n, block) for n in lengths)))]


def _reduce(step: Step) -> list[Fact]:
    """For axes that are not known, the rank may be."""
    shape = step.shape(0)
    if step.attribute("keepdims", 1):
        return [shaped(1 if each == 1 else None for each in shape)]
    if step.operand(1).data is not None or not (count := step.sizes(1)[0]):
        raise Unknown
    return [shaped([None] * (len(shape) - count))]


_BROADCASTING = [
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Mean", "Sum", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
]
_FOLDS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
REDUCTIONS = [f"Reduce{name}" for name in _FOLDS.split()]

SHAPES: dict[str, ShapeRule] = {
    **dict.fromkeys(_BROADCASTING, _broadcast),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(["MatMul", "MatMulInteger"], _matmul),
    "Concat": _concat,
    "ConstantOfShape": lambda step: [shaped(step.elements(0))],
    "DepthToSpace": _depth_to_space,
    "Expand": lambda step: [shaped(broadcast(step.shape(0), step.elements(1)))],
    "Flatten": _flatten,
    "MaxUnpool": lambda step: [shaped(step.elements(2))],
    "Range": _range,
    "Reshape": _reshape,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Tile": _tile,
    "Unsqueeze": lambda step: [shaped([None] * (len(step.shape(0)) + step.sizes(1)[0]))],
}


def _elementwise(function: Callable[..., Size]) -> Callable[[Step], list[Size]]:
    def rule(step: Step) -> list[Size]:
        operands = [
            np.array(step.elements(index), object).reshape(step.sizes(index))
            for index in range(len(step.operands))
        ]
        return [function(*elements) for elements in np.broadcast(*operands)]

    return rule


def _quotient(dividend: Size, divisor: Size) -> Size:
    """ONNX rounds towards zero, so the signs must be known."""
    is_floor = at_least(dividend, 0) and at_least(divisor, 0)
    return floor_divide(dividend, divisor) if is_floor else None


def _remainder(dividend: Size, divisor: Size) -> Size:
    quotient = _quotient(dividend, divisor)
    return None if quotient is None else dividend - divisor * quotient


def _equal(first: Size, second: Size) -> int | None:
    return 1 if first == second else 0 if below(first, second) or below(second, first) else None


def _less(first: Size, second: Size) -> int | None:
    return 1 if below(first, second) else 0 if at_least(first, second) else None


def _where(condition: Size, first: Size, second: Size) -> Size:
    return None if number(condition) is None else first if condition else second


def _fold(function: Callable[[list[Size]], Size]) -> Callable[[Step], list[Size]]:
    def rule(step: Step) -> list[Size]:
        if prod(step.results[0].sizes or [0]) != 1:
            raise Unknown
        return [function(step.elements(0))]

    return rule


def _cast(step: Step) -> list[Size]:
    """Sizes are taken to fit the 32 bits in which TensorFlow's exports hold them."""
    if not (dtype := step.results[0].dtype).is_integer():
        raise Unknown
    elements = step.elements(0)
    return [x if number(x) is None else np.int64(x).astype(dtype.numpy()).item() for x in elements]


ELEMENTS: dict[str, Callable[[Step], list[Size]]] = {
    "Abs": _elementwise(lambda x: _sizes.maximum(x, -x)),
    "Add": _elementwise(operator.add),
    "Cast": _cast,
    "Div": _elementwise(_quotient),
    "Equal": _elementwise(_equal),
    "Greater": _elementwise(lambda first, second: _less(second, first)),
    "GreaterOrEqual": _elementwise(lambda first, second: _less(second, first + 1)),
    "Less": _elementwise(_less),
    "LessOrEqual": _elementwise(lambda first, second: _less(first, second + 1)),
    "Max": _elementwise(_sizes.maximum),
    "Min": _elementwise(_sizes.minimum),
    "Mod": _elementwise(_remainder),
    "Mul": _elementwise(operator.mul),
    "Neg": _elementwise(operator.neg),
    "ReduceProd": _fold(prod),
    "ReduceSum": _fold(sum),
    "Sub": _elementwise(operator.sub),
    "Where": _elementwise(_where),
}
