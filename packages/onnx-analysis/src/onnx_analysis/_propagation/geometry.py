"""Result shapes where ONNX's inference differs from what runtimes compute.

ONNX gives these operators their types only, so each rule also says what they cannot take.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from onnx_analysis import _geometry
from onnx_analysis._propagation.facts import Fact, shaped
from onnx_analysis._propagation.run import ShapeRule, Step, Unknown
from onnx_analysis._sizes import (
    Mismatch,
    Size,
    below,
    broadcast,
    differ,
    floor_divide,
    number,
)


def _placement(step: Step, *more: str) -> dict[str, Any]:
    names = ("strides", "dilations", "pads", "auto_pad", *more)
    return {name: step.attribute(name) for name in names if name in step.attributes}


def _image(step: Step) -> tuple[Size, ...]:
    """The first operand's shape, with the channels second even if it has them last."""
    if len(shape := step.shape(0)) < 3:
        raise Mismatch("the input needs a batch, channels and a spatial axis")
    return (shape[0], shape[-1], *shape[1:-1]) if _has_channels_last(step) else shape


def _as_image(step: Step, batch: Size, channels: Size, lengths: Sequence[Size]) -> Fact:
    is_last = _has_channels_last(step)
    return shaped((batch, *lengths, channels) if is_last else (batch, channels, *lengths))


def _has_channels_last(step: Step) -> bool:
    return bool(step.attribute("channels_last")) or step.node.op_type.startswith("Nhwc")


def _filters(step: Step, index: int) -> tuple[Size, Size, Sequence[Size]]:
    """The first two sizes of a convolution's weight, and its kernel."""
    rank = len(step.shape(0))
    step.require(index, "weight", [None] * rank)
    first, second, *kernel = step.shape(index, rank)
    kernel = step.attribute("kernel_shape") or kernel
    step.require(index, "weight", [None, None, *kernel])
    if (group := step.attribute("group", 1)) < 1 or differ(first % group, 0):
        raise Mismatch(f"the weight's first axis does not divide into {group} groups")
    if step.attribute("auto_pad", "NOTSET") != "NOTSET" and step.attribute("pads"):
        raise Mismatch("it has both auto_pad and pads")
    return first, second, kernel


def convolution(
    step: Step, weight: int = 1, bias: int | None = 2, *, is_blocked: bool = False
) -> list[Fact]:
    """With `is_blocked`, the channels are padded to a machine's vector width, and not checked."""
    batch, channels, *lengths = _image(step)
    filters, depth, kernel = _filters(step, weight)
    if differ(channels, wanted := depth * step.attribute("group", 1)) and not is_blocked:
        raise Mismatch(f"the input has {channels} channels, but the weight is for {wanted}")
    if bias is not None:
        step.require(bias, "bias", [filters])
    windows = _geometry.sliding(lengths, kernel, **_placement(step))
    return [_as_image(step, batch, filters, [window.count for window in windows])]


def _transposed_convolution(step: Step) -> list[Fact]:
    batch, channels, *lengths = _image(step)
    wanted, depth, kernel = _filters(step, 1)
    if differ(channels, wanted):
        raise Mismatch(f"the input has {channels} channels, but the weight is for {wanted}")
    filters = depth * step.attribute("group", 1)
    step.require(2, "bias", [filters])
    placement = _placement(step, "output_padding", "output_shape")
    windows = _geometry.transposed(lengths, kernel, **placement)
    return [shaped((batch, filters, *(window.count for window in windows)))]


def pooling(step: Step) -> list[Fact]:
    batch, channels, *lengths = _image(step)
    kernel, placement = step.required("kernel_shape"), _placement(step, "ceil_mode")
    if any(
        pad >= each for pad, each in zip(placement.get("pads", ()), [*kernel] * 2, strict=False)
    ):
        raise Mismatch("a pad is not smaller than the kernel")
    windows = _geometry.sliding(lengths, kernel, **placement, is_pooling=True)
    # ONNX Runtime leaves dilation out of SAME padding, and the standard does not.
    is_same = step.attribute("auto_pad", "").startswith("SAME")
    counts = [None if is_same and each.dilation > 1 else each.count for each in windows]
    return [_as_image(step, batch, channels, counts)] * 2


def global_pooling(step: Step) -> list[Fact]:
    batch, channels, *lengths = _image(step)
    return [_as_image(step, batch, channels, [1] * len(lengths))]


def _axes(axes: Sequence[int], rank: int) -> list[int]:
    if any(not -rank <= axis < rank for axis in axes) or len({a % rank for a in axes}) < len(axes):
        raise Mismatch(f"{list(axes)} are not different axes of a tensor of rank {rank}")
    return [axis % rank for axis in axes]


def resize(step: Step) -> list[Fact]:
    shape = list(step.shape(0))
    axes = _axes(step.attribute("axes") or range(len(shape)), len(shape))
    policy = step.attribute("keep_aspect_ratio_policy", "stretch")
    try:
        lengths = [shape[axis] for axis in axes]
        lengths = [n for n, _ in _geometry.resized(lengths, *_scales_and_sizes(step), policy)]
    except Unknown:
        lengths = [None] * len(axes)
    changed = dict(zip(axes, lengths, strict=True))
    return [shaped(changed.get(axis, old) for axis, old in enumerate(shape))]


def _scales_and_sizes(step: Step) -> tuple[Sequence[float], Sequence[Size]]:
    sizes = step.elements(3) if step.has(3) else []
    index = 2 if step.op == "Resize" and step.opsets[""] > 10 else 1
    if not step.has(index) or step.operand(index).shape == (0,):
        return step.attribute("scales", ()), sizes
    if (scales := step.operand(index).data) is None and not sizes:
        raise Unknown
    return () if scales is None else scales.ravel().tolist(), sizes


def _einsum(step: Step) -> list[Fact]:
    shapes = [step.shape(index) for index in range(len(step.operands))]
    equation = _geometry.equation(step.attribute("equation"), shapes)
    terms = zip(
        step.attribute("equation").split("->")[0].split(","), equation.operands, strict=True
    )
    hidden = {sum(x[0] == "." for x in labels) for term, labels in terms if "..." in term}
    if len(hidden) > 1 or (any(hidden) and ".1" not in equation.result):
        raise Mismatch("an ellipsis must stand for the same axes throughout, and in the result")
    return [shaped(equation.sizes[label] for label in equation.result)]


def _pad(step: Step) -> list[Fact]:
    shape = list(step.shape(0))
    try:
        axes = _axes(step.integers(3) if step.has(3) else range(len(shape)), len(shape))
        pads = step.elements(1) if step.has(1) else step.required("pads")
    except Unknown:
        return [shaped([None] * len(shape))]
    if len(pads) != 2 * len(axes):
        raise Mismatch(f"there are {len(pads)} pads for {len(axes)} axes")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        shape[axis] += before + after
        if below(shape[axis], 0):
            raise Mismatch(f"the pads cut off more than all of axis {axis}")
    return [shaped(shape)]


def by_head(step: Step, index: int, heads: int | None) -> tuple[Size, ...]:
    """An operand of attention as (batch, heads, positions, features), whichever way it is given."""
    if len(shape := step.shape(index)) == 4:
        return shape
    if len(shape) != 3 or not heads or differ(shape[2] % heads, 0):
        raise Mismatch(f"operand {index} is not of rank 4, and cannot be split into heads")
    return shape[0], heads, shape[1], floor_divide(shape[2], heads)


def _attention(step: Step) -> list[Fact]:
    batch, heads, queries, depth = by_head(step, 0, step.attribute("q_num_heads"))
    key, value = (by_head(step, index, step.attribute("kv_num_heads")) for index in (1, 2))
    kv_heads, keys, width = key[1], key[2], value[3]
    if any(map(differ, (batch, depth, *key[:3]), (key[0], key[3], *value[:3]))):
        raise Mismatch("the queries, keys and values disagree in a size")
    if number(kv_heads) and differ(heads % kv_heads, 0):
        raise Mismatch(f"{heads} heads of queries cannot share {kv_heads} of keys")
    step.require(4, "past key", (batch, kv_heads, None, depth))
    past = step.shape(4, 4)[2] if step.has(4) else 0
    step.require(5, "past value", (batch, kv_heads, past, width))
    keys += past
    if step.has(3) and (mask := step.shape(3, 1)):
        broadcast(mask[:-1], (batch, heads, queries))
        if number(keys) and differ(mask[-1], 1) and below(keys, mask[-1]):
            raise Mismatch(f"the mask is for {mask[-1]} keys, but there are {keys}")
    is_split = len(step.shape(0)) == 4
    return [
        shaped((batch, heads, queries, width) if is_split else (batch, queries, heads * width)),
        shaped((batch, kv_heads, keys, depth)),
        shaped((batch, kv_heads, keys, width)),
        shaped((batch, heads, queries, keys)),
    ]


def _squeeze(step: Step) -> list[Fact]:
    shape = step.shape(0)
    try:
        axes = step.integers(1) if step.has(1) else step.attribute("axes")
    except Unknown:
        return [shaped([None] * (len(shape) - step.sizes(1)[0]))]
    if not axes:  # To runtimes, an empty list is the same as none.
        return [shaped(n for n in step.sizes(0) if n != 1)]
    squeezed = {each for axis in axes for each in _axes([axis], len(shape))}
    if any(differ(shape[axis], 1) for axis in squeezed):
        raise Mismatch(f"the axes {list(axes)} are not all of size 1")
    return [shaped(n for axis, n in enumerate(shape) if axis not in squeezed)]


def _slice(step: Step) -> list[Fact]:
    shape = list(step.shape(0))
    if "starts" in step.attributes:
        starts, ends, axes = (step.attribute(name) for name in ("starts", "ends", "axes"))
        strides = None
    else:
        try:
            axes = step.integers(3) if step.has(3) else range(step.sizes(1)[0])
        except Unknown:
            return [shaped([None] * len(shape))]
        starts, ends = step.elements(1, len(axes)), step.elements(2, len(axes))
        strides = step.elements(4, len(axes)) if step.has(4) else None
    axes = _axes(range(len(starts)) if axes is None else axes, len(shape))
    strides = [1] * len(axes) if strides is None else strides
    if {len(starts), len(ends), len(strides)} != {len(axes)} or 0 in strides:
        raise Mismatch("the starts, ends, axes and steps differ in number, or a step is 0")
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        shape[axis] = _geometry.sliced(shape[axis], *bounds)
    return [shaped(shape)]


def _top_k(step: Step) -> list[Fact]:
    """ONNX's inference refuses a `k` of 0, for which runtimes give empty results."""
    step.require(1, "count", [1])
    shape = list(step.shape(0))
    (axis,) = _axes([step.attribute("axis", -1)], len(shape))
    count = step.elements(1, 1)[0] if step.has(1) else step.attribute("k")
    if below(count, 0) or (differ(count, shape[axis]) and below(shape[axis], count)):
        raise Mismatch(f"an axis of {shape[axis]} has no {count} largest elements")
    shape[axis] = count
    return [shaped(shape)] * 2


def _window(step: Step) -> list[Fact]:
    """As for TopK, a length of 0 is allowed."""
    lengths = step.elements(0, 1)
    if len(lengths) != 1 or below(lengths[0], 0):
        raise Mismatch("the length must be a single number, from 0 up")
    return [shaped(lengths)]


def _prelu(step: Step) -> list[Fact]:
    is_per_channel = step.opsets[""] < 7
    return [shaped(step.shape(0) if is_per_channel else broadcast(step.shape(0), step.shape(1)))]


def _nonzero(step: Step) -> list[Fact]:
    """A scalar counts as a vector, as in NumPy 1. ONNX gives its result no rows."""
    return [shaped((max(len(step.shape(0)), 1), None))]


RULES: dict[str, ShapeRule] = {
    "Conv": convolution,
    "ConvInteger": partial(convolution, bias=None),
    "QLinearConv": partial(convolution, weight=3, bias=8),
    "DeformConv": partial(convolution, bias=3),
    **dict.fromkeys(["GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"], global_pooling),
    "ConvTranspose": _transposed_convolution,
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], pooling),
    **dict.fromkeys(["Resize", "Upsample"], resize),
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], _window),
    "Attention": _attention,
    "Einsum": _einsum,
    "NonZero": _nonzero,
    "Pad": _pad,
    "PRelu": _prelu,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "TopK": _top_k,
}
