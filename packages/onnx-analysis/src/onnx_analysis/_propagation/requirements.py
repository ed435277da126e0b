"""What runtimes demand of operands, and ONNX's inference does not check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from onnx_analysis import _geometry
from onnx_analysis._propagation import contrib, geometry
from onnx_analysis._propagation.facts import Array, show_shape
from onnx_analysis._propagation.run import Step
from onnx_analysis._propagation.symbolic import REDUCTIONS
from onnx_analysis._sizes import Mismatch, Size, below, differ, dim, number

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# By operator, the operands that must hold a single number, and those that must be vectors.
_SINGLE = {
    **dict.fromkeys(["CumProd", "CumSum", "Trilu"], (1,)),
    **dict.fromkeys(["ConvInteger", "Pad"], (2,)),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul"], (1, 2, 6, 7)),
    "Clip": (1, 2),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
}
_VECTORS = {**dict.fromkeys([*REDUCTIONS, "Squeeze"], (1,)), "ConstantOfShape": (0,), "Pad": (3,)}


def verify(step: Step) -> None:
    """Raise `Mismatch` if a runtime would refuse the operands, and `Unknown` if it is too open."""
    for index in _SINGLE.get(step.op, ()):
        if step.has(index) and prod(step.operand(index).sizes or ()) != 1:
            raise Mismatch(f"operand {index} is not a single number")
    for index in _VECTORS.get(step.op, ()):
        step.require(index, f"operand {index}", [None])
    if step.op in _RULES:
        _RULES[step.op](step)


def _require_broadcast(step: Step, index: int, name: str, target: Sequence[Size]) -> None:
    shape = step.shape(index) if step.has(index) else ()
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(differ(a, 1) and differ(a, b) for a, b in pairs):
        raise Mismatch(f"the {name} does not broadcast to {show_shape(tuple(map(dim, target)))}")


def _reshape(step: Step) -> None:
    has, wanted = prod(step.sizes(0)), step.result_shape()
    if differ(has, prod(wanted)):
        raise Mismatch(f"{has:,} elements do not fill {show_shape(step.results[0].shape)}")


def _gemm(step: Step) -> None:
    inner = contrib.matmul_operands(step)[0][-1]
    step.require(1, "second factor", (None, inner) if step.attribute("transB") else (inner, None))
    _require_broadcast(step, 2, "bias", step.result_shape())


def _per_channel(step: Step) -> None:
    if step.attribute("spatial", 1):
        names = ("scale", "bias", "mean", "variance")
        for index, name in enumerate(names, start=1):
            step.require(index, name, step.shape(0)[1:2] or [1])


def _layer_normalization(step: Step) -> None:
    for index, name in (1, "scale"), (2, "bias"):
        _require_broadcast(step, index, name, step.shape(0))


def _recurrent(step: Step) -> None:
    first, second, features = step.shape(0)
    directions = 2 if step.attribute("direction") == "bidirectional" else 1
    hidden = step.attribute("hidden_size") or step.shape(2)[2]
    rows, is_batch_first = _GATES[step.op] * hidden, step.attribute("layout")
    step.require(1, "input weight", (directions, rows, features))
    step.require(2, "recurrent weight", (directions, rows, hidden))
    step.require(3, "bias", (directions, 2 * rows))
    step.require(4, "list of lengths", [first if is_batch_first else second])
    state = (first, directions, hidden) if is_batch_first else (directions, second, hidden)
    step.require(5, "initial state", state)
    step.require(6, "initial cell", state)
    step.require(7, "peephole weight", (directions, 3 * hidden))


def _require_within(indices: Array | None, length: Size) -> None:
    if indices is not None and indices.size and number(length) is not None:
        for index in int(indices.min()), int(indices.max()):
            if not -length <= index < length:
                raise Mismatch(f"the index {index} is outside an axis of {length}")


def _gather(step: Step) -> None:
    _require_within(step.operand(1).data, step.shape(0)[step.attribute("axis", 0)])


def _by_element(step: Step) -> None:
    shape, indices = step.shape(0), step.shape(1)
    step.require(1, "tensor of indices", [None] * len(shape))
    step.require(2, "tensor of updates", indices)
    for axis, (length, count) in enumerate(zip(shape, indices, strict=True)):
        is_free = axis == step.attribute("axis", 0) % len(shape)
        if not is_free and differ(length, count) and below(length, count):
            raise Mismatch(f"the indices are longer than the data on axis {axis}")
    _gather(step)


def _by_tuple(step: Step) -> None:
    shape, (*outer, depth) = step.shape(0)[step.attribute("batch_dims", 0) :], step.sizes(1)
    step.require(2, "tensor of updates", (*outer, *shape[depth:]))
    if (indices := step.operand(1).data) is not None:
        for axis, length in enumerate(shape[:depth]):
            _require_within(indices[..., axis], length)


def _whole_blocks(step: Step, axes: Sequence[int], power: int) -> None:
    block = step.attribute("blocksize") ** power
    for length in (step.shape(0)[axis] for axis in axes):
        if differ(length % block, 0):
            raise Mismatch(f"an axis of {length} does not divide into blocks of {block}")


def _transpose(step: Step) -> None:
    step.require(0, "input", [None] * len(step.attribute("perm") or step.shape(0)))


def _cumulative(step: Step) -> None:
    _require_axis(step, *step.integers(1))


def _require_axis(step: Step, axis: int) -> None:
    if not -len(step.shape(0)) <= axis < len(step.shape(0)):
        raise Mismatch(f"there is no axis {axis}")


def _per_filter(step: Step) -> None:
    """A quantised weight has one scale and zero point, or one for each filter or column."""
    count = step.shape(3)[0 if step.op == "QLinearConv" else -1]
    for index, name in (4, "weight's scale"), (5, "weight's zero point"):
        if len(shape := step.shape(index)) == 1 and differ(shape[0], 1):
            step.require(index, name, [count])


def _deformable(step: Step) -> None:
    (batch, _, *lengths), groups = step.result_shape(), step.attribute("offset_group", 1)
    taps = groups * prod(step.shape(1)[2:])
    step.require(2, "offset", (batch, taps * len(lengths), *lengths))
    step.require(4, "mask", (batch, taps, *lengths))


def _columns(step: Step) -> None:
    placement = {name: step.attribute(name, ()) for name in ("strides", "dilations", "pads")}
    windows = _geometry.sliding(step.integers(1), step.integers(2), **placement)
    step.require(0, "input", (None, None, prod(window.count for window in windows)))


def _rotary(step: Step) -> None:
    batch, _, positions, _ = geometry.by_head(step, 0, step.attribute("num_heads"))
    step.require(2, "table of sines", step.shape(1))
    step.require(3, "tensor of positions", (batch, positions))


def _suppression(step: Step) -> None:
    step.require(0, "tensor of boxes", (None, None, 4))
    step.require(1, "tensor of scores", (step.shape(0)[0], None, step.shape(0)[1]))


def _affine_grid(step: Step) -> None:
    batch, _, *lengths = step.elements(1)
    step.require(0, "matrix", (batch, len(lengths), len(lengths) + 1))


def _labels(step: Step) -> None:
    batch, classes, *others = step.shape(0)
    step.require(1, "tensor of labels", (batch, *others))
    step.require(2, "list of weights", [classes])


def _quantization(step: Step) -> None:
    if differ(prod(step.shape(1)), 1) and not step.attribute("block_size"):
        for index, name in (1, "scale"), (2, "zero point"):
            step.require(index, name, [step.shape(0)[step.attribute("axis", 1)]])


def _division(step: Step) -> None:
    divisor = step.operand(1)
    if divisor.dtype.is_integer() and divisor.data is not None and not divisor.data.all():
        raise Mismatch("an integer is divided by zero")


_RULES: dict[str, Callable[[Step], None]] = {
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization"], _per_channel),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _layer_normalization),
    **dict.fromkeys(_GATES, _recurrent),
    **dict.fromkeys(["GatherElements", "Scatter", "ScatterElements"], _by_element),
    **dict.fromkeys(["GatherND", "ScatterND"], _by_tuple),
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], _quantization),
    **dict.fromkeys(["Div", "Mod"], _division),
    **dict.fromkeys(["CumProd", "CumSum"], _cumulative),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul"], _per_filter),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"], _labels),
    "AffineGrid": _affine_grid,
    "Col2Im": _columns,
    "DeformConv": _deformable,
    "LpNormalization": lambda step: _require_axis(step, step.attribute("axis", -1)),
    "MaxUnpool": lambda step: step.require(1, "tensor of indices", step.shape(0)),
    "NonMaxSuppression": _suppression,
    "ReverseSequence": lambda step: step.require(
        1, "list of lengths", [step.shape(0)[step.attribute("batch_axis", 1)]]
    ),
    "RotaryEmbedding": _rotary,
    "DepthToSpace": partial(_whole_blocks, axes=[1], power=2),
    "Gather": _gather,
    "Gemm": _gemm,
    "Reshape": _reshape,
    "SpaceToDepth": partial(_whole_blocks, axes=[2, 3], power=1),
    "Transpose": _transpose,
}
