"""Result shapes of the operators that ONNX Runtime's optimiser and quantiser add to a model.

ONNX has no inference for them. A result that a rule leaves out keeps its declared type.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnx_analysis._propagation import geometry
from onnx_analysis._propagation.facts import Fact, shaped
from onnx_analysis._propagation.run import Fault, ShapeRule, Step
from onnx_analysis._sizes import Mismatch, Size, broadcast, differ, floor_divide, maximum, number

_FLOAT = ir.DataType.FLOAT
# The widest block of channels in the runtime's NCHWc layout. It is 8 on machines without AVX-512.
_WIDEST_BLOCK = 16


# These operators have no schema here. This stands in for it, for each attribute that a rule reads.
_ATTRIBUTE_TYPES = {
    **dict.fromkeys(
        (
            *("K", "N", "axis", "bits", "ceil_mode", "channels", "channels_last", "gather_axis"),
            *("group", "hidden_size", "kv_num_heads", "num_heads", "past_present_share_buffer"),
            *("transA", "transB", "transBatchA", "transBatchB"),
        ),
        ir.AttributeType.INT,
    ),
    **dict.fromkeys(
        ("axes", "dilations", "kernel_shape", "pads", "qkv_hidden_sizes", "scales", "strides"),
        ir.AttributeType.INTS,
    ),
    **dict.fromkeys(("auto_pad", "keep_aspect_ratio_policy"), ir.AttributeType.STRING),
}
_REQUIRED_ATTRIBUTES = {
    **dict.fromkeys(["Attention", "MultiHeadAttention", "QAttention"], ("num_heads",)),
    **dict.fromkeys(["AveragePool", "MaxPool", "NhwcMaxPool"], ("kernel_shape",)),
    **dict.fromkeys(["MatMulBnb4", "MatMulNBits"], ("K", "N")),
    "GroupQueryAttention": ("num_heads", "kv_num_heads"),
    "QLinearAveragePool": ("kernel_shape",),
    "QLinearConcat": ("axis",),
}


def attribute_fault(step: Step) -> Fault | None:
    """What is wrong with the attributes of one of these operators, as ONNX's checker would say."""
    for name in _REQUIRED_ATTRIBUTES.get(step.node.op_type, ()):
        if name not in step.attributes:
            return Fault("invalid-node", f"the attribute {name!r} is missing")
    for name, attribute in step.attributes.items():
        if attribute.type != (wanted := _ATTRIBUTE_TYPES.get(name, attribute.type)):
            message = f"the attribute {name!r} must be {wanted.name}, not {attribute.type.name}"
            return Fault("invalid-node", message)
    return None


def matmul_operands(step: Step, second: int = 1) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    """The sizes of both factors, after any transposition that the attributes ask for."""

    def factor(index: int, letter: str) -> tuple[Size, ...]:
        shape = step.shape(index)
        if step.attribute(f"transBatch{letter}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], *shape[:-3:-1]) if step.attribute(f"trans{letter}") else shape

    return factor(0, "A"), factor(second, "B")


def attention_widths(step: Step) -> Sequence[Size]:
    """The widths of the queries, keys and values that a fused Attention projects."""
    return step.attribute("qkv_hidden_sizes") or [floor_divide(step.shape(1)[1], 3)] * 3


def multi_head_operands(step: Step) -> list[tuple[Size, ...]]:
    """The queries, keys and values of a MultiHeadAttention, each as `geometry.by_head` gives it.

    An operand of rank 5 packs it and those after it: (batch, positions, heads, 2 or 3, features).
    """
    found: list[tuple[Size, ...]] = []
    while len(found) < 3:
        if len(shape := step.shape(len(found))) == 5:
            found += [(shape[0], shape[2], shape[1], shape[4])] * (3 - len(found))
        else:
            found.append(geometry.by_head(step, len(found), step.attribute("num_heads")))
    return found


def attended_keys(step: Step) -> Size:
    """How many positions a GroupQueryAttention reads, of a cache that may be longer."""
    past = step.shape(3)[2] if step.has(3) else 0
    total = step.operand(6)
    is_given = total.data is not None or total.partial is not None
    return step.elements(6)[0] if is_given else past + step.shape(0)[1]


def _type(step: Step, index: int, default: ir.DataType | None = None) -> ir.DataType:
    return step.operand(index).dtype if default is None or step.has(index) else default


def _like(step: Step, index: int = 0, dtype: ir.DataType | None = None) -> Fact:
    return Fact(dtype or _type(step, index), step.operand(index).shape)


def _typed(rule: ShapeRule, like: int = 0) -> ShapeRule:
    """A standard operator's rule, whose results take the type of an operand."""
    return lambda step: [replace(fact, dtype=_type(step, like)) for fact in rule(step)]


def _with_width(step: Step, width: Size, typed_like: int = 0) -> Fact:
    return shaped((*step.shape(0)[:-1], width), _type(step, typed_like))


def _product(step: Step, dtype: ir.DataType | None = None, second: int = 1) -> list[Fact]:
    left, right = matmul_operands(step, second)
    if differ(left[-1], inner := right[-2:][0]):
        raise Mismatch(f"rows of {left[-1]} elements meet columns of {inner}")
    columns = right[-1:] if len(right) > 1 else ()
    shape = (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)
    return [shaped(shape, dtype or _type(step, 0))]


def _packed_product(step: Step) -> list[Fact]:
    step.require(0, "input", [*[None] * (len(step.shape(0)) - 1), step.attribute("K")])
    return [_with_width(step, step.attribute("N"))]


def _quantized_broadcast(step: Step, operands: Sequence[int]) -> list[Fact]:
    return [shaped(broadcast(*map(step.shape, operands)), _type(step, operands[-1]))]


def _quantized_concat(step: Step) -> list[Fact]:
    shapes, axis = list(map(step.shape, range(2, len(step.operands), 3))), step.attribute("axis")
    result = list(shapes[0])
    result[axis] = sum(shape[axis] for shape in shapes)
    return [shaped(result, _type(step, 1))]


def _quantized_gather(step: Step) -> list[Fact]:
    shape = list(step.shape(0))
    if _type(step, 0) == ir.DataType.UINT8:  # Several elements share a byte.
        shape[-1] *= 8 // step.attribute("bits", 4)
    axis = step.attribute("gather_axis", 0) % len(shape)
    return [shaped((*shape[:axis], *step.shape(1), *shape[axis + 1 :]), _type(step, 2))]


def _skip_norm(step: Step) -> list[Fact]:
    statistic = shaped((*step.shape(0)[:-1], 1), _FLOAT)
    return [_like(step), statistic, statistic, _like(step)]


def _embed_norm(step: Step, dtype: ir.DataType | None = None) -> list[Fact]:
    embedded = shaped((*step.shape(0), step.shape(2)[1]), dtype or _type(step, 2))
    return [embedded, shaped(step.shape(0)[:1], ir.DataType.INT32), embedded]


def _projecting_attention(step: Step, past: int = 4, typed_like: int = 0) -> list[Fact]:
    (batch, length, _), heads = step.shape(0), step.attribute("num_heads")
    width = attention_widths(step)[2]
    if step.has(past):
        is_shared = step.attribute("past_present_share_buffer")
        length = step.shape(past)[3] + (0 if is_shared else length)
    cache = shaped((2, batch, heads, length, floor_divide(width, heads)), _type(step, typed_like))
    return [_with_width(step, width, typed_like), cache]


def _multi_head_attention(step: Step) -> list[Fact]:
    (batch, heads, queries, depth), _, (_, _, keys, width) = multi_head_operands(step)
    if step.has(6):  # With the past's length as an operand, the cache does not grow.
        keys = step.shape(6)[2] + (0 if step.has(8) else keys)
    shapes = [(batch, heads, keys, depth), (batch, heads, keys, width)]
    return [shaped(shape, _type(step, 0)) for shape in [(batch, queries, heads * width), *shapes]]


def _group_query_attention(step: Step) -> list[Fact]:
    heads, kv_heads = step.attribute("num_heads"), step.attribute("kv_num_heads")
    batch, _, width = step.shape(0)
    depth = floor_divide(width, heads if step.has(1) else heads + 2 * kv_heads)
    # A cache that is allocated at its full length does not grow.
    length = maximum(step.shape(3)[2] if step.has(3) else 0, attended_keys(step))
    cache = shaped((batch, kv_heads, length, depth), _type(step, 3, _type(step, 0)))
    return [_with_width(step, heads * depth), cache, cache]


def _quantized_lstm(step: Step) -> list[Fact]:
    length, batch = step.shape(0)[:2]
    state = (step.shape(1)[0], batch, step.attribute("hidden_size"))
    return [shaped(shape, _FLOAT) for shape in ((length, *state), state, state)]


def _to_blocks(step: Step) -> list[Fact]:
    """The channels are padded to whole blocks, whose size the model does not record."""
    batch, *others = step.shape(0)
    channels = others.pop(-1 if step.attribute("channels_last") else 0)
    padded = {-channels % block + channels for block in (_WIDEST_BLOCK // 2, _WIDEST_BLOCK)}
    is_known = number(channels) is not None and len(padded) == 1
    return [shaped((batch, padded.pop() if is_known else None, *others), _type(step, 0))]


def _from_blocks(step: Step) -> list[Fact]:
    (batch, _, *lengths), channels = step.shape(0), step.attribute("channels")
    shape = (*lengths, channels) if step.attribute("channels_last") else (channels, *lengths)
    return [shaped((batch, *shape), _type(step, 0))]


_SAME_SHAPE = [
    *("BiasAdd", "BiasGelu", "BiasSoftmax", "FastGelu", "Gelu", "GroupNorm", "QuickGelu"),
    *("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax", "RotaryEmbedding"),
]
_MICROSOFT: dict[str, ShapeRule] = {
    **dict.fromkeys(_SAME_SHAPE, lambda step: [_like(step)]),
    **dict.fromkeys(["FusedGemm", "FusedMatMul", "GemmFastGelu", "TransposeMatMul"], _product),
    **dict.fromkeys(["MatMulBnb4", "MatMulNBits"], _packed_product),
    **dict.fromkeys(["NhwcMaxPool", "QLinearAveragePool"], _typed(geometry.pooling)),
    **dict.fromkeys(["QLinearAdd", "QLinearMul"], partial(_quantized_broadcast, operands=(0, 3))),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], _skip_norm),
    "Attention": _projecting_attention,
    "BiasSplitGelu": lambda step: [_with_width(step, floor_divide(step.shape(0)[-1], 2))],
    "DequantizeLinear": lambda step: [_like(step, 0, _type(step, 1))],
    "DynamicQuantizeLSTM": _quantized_lstm,
    "DynamicQuantizeMatMul": _product,
    "EmbedLayerNormalization": _embed_norm,
    "FusedConv": _typed(geometry.convolution),
    "GatherBlockQuantized": _quantized_gather,
    "GroupQueryAttention": _group_query_attention,
    "MatMulInteger16": partial(_product, dtype=ir.DataType.INT32),
    "MatMulIntegerToFloat": lambda step: _product(step, _type(step, 2)),
    "MultiHeadAttention": _multi_head_attention,
    "NhwcFusedConv": _typed(geometry.convolution),
    "QAttention": partial(_projecting_attention, past=8, typed_like=2),
    "QEmbedLayerNormalization": partial(_embed_norm, dtype=_FLOAT),
    "QGemm": lambda step: _product(step, _type(step, 8, _FLOAT), second=3),
    "QLinearConcat": _quantized_concat,
    "QLinearConv": _typed(partial(geometry.convolution, weight=3, bias=8), like=7),
    "QLinearGlobalAveragePool": _typed(geometry.global_pooling),
    "QLinearWhere": partial(_quantized_broadcast, operands=(0, 1, 4)),
    "QuantizeLinear": lambda step: [_like(step, 0, _type(step, 2, ir.DataType.UINT8))],
    "SkipGroupNorm": lambda step: [_like(step)] * 2,
    "nchwc.AveragePool": _typed(geometry.pooling),
    "nchwc.Conv": _typed(partial(geometry.convolution, is_blocked=True)),
    "nchwc.GlobalAveragePool": _typed(geometry.global_pooling),
    "nchwc.GlobalMaxPool": _typed(geometry.global_pooling),
    "nchwc.MaxPool": _typed(geometry.pooling),
    "nchwc.ReorderInput": _to_blocks,
    "nchwc.ReorderOutput": _from_blocks,
    "nchwc.Upsample": _typed(geometry.resize),
}
RULES: dict[str, ShapeRule] = {
    **{f"com.microsoft.{name}": rule for name, rule in _MICROSOFT.items()},
    # The runtime offers these in the default domain, at any opset.
    **dict.fromkeys(
        ["LayerNormalization", "MemcpyFromHost", "MemcpyToHost", "SimplifiedLayerNormalization"],
        lambda step: [_like(step)],
    ),
}
