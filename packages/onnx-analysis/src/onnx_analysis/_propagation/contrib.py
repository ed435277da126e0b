"""Result shapes of the operators that ONNX Runtime's optimiser and quantiser add to a model.

ONNX has no inference for them. A result that a rule leaves out keeps its declared type.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_analysis._propagation.facts import Fact, Shape
from onnx_analysis._propagation.run import Step, Unknown

_Rule: TypeAlias = Callable[[Step], Sequence[Fact]]


def results(step: Step) -> Sequence[Fact]:
    return RULES[step.op](step) if step.op in RULES else ()


def matmul_operands(step: Step, second: int = 1) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes of both factors, after any transposition that the attributes ask for."""

    def factor(index: int, letter: str) -> tuple[int, ...]:
        shape = step.shape(index)
        if step.attribute(f"transBatch{letter}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], *shape[:-3:-1]) if step.attribute(f"trans{letter}") else shape

    return factor(0, "A"), factor(second, "B")


def attention_widths(step: Step) -> Sequence[int]:
    """The widths of the queries, keys and values that a fused Attention projects."""
    return step.attribute("qkv_hidden_sizes") or [step.shape(1)[1] // 3] * 3


def _dims(step: Step, index: int) -> Shape:
    if (shape := step.operand(index).shape) is None:
        raise Unknown
    return shape


def _like(step: Step, index: int) -> Fact:
    return Fact(step.operand(index).dtype, step.operand(index).shape)


def _with_width(step: Step, width: int | None, typed_like: int = 0) -> Fact:
    return Fact(step.operand(typed_like).dtype, (*_dims(step, 0)[:-1], width))


def _product(step: Step, dtype: ir.DataType, second: int = 1) -> list[Fact]:
    left, right = matmul_operands(step, second)
    columns = right[-1:] if len(right) > 1 else ()
    return [Fact(dtype, (*np.broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns))]


def _quantized_gemm(step: Step) -> list[Fact]:
    return _product(step, step.operand(8).dtype if step.has(8) else ir.DataType.FLOAT, second=3)


def _quantized_binary(step: Step) -> list[Fact]:
    return [Fact(step.operand(0).dtype, np.broadcast_shapes(step.shape(0), step.shape(3)))]


def _skip_norm(step: Step) -> list[Fact]:
    return [_like(step, 0), Fact(), Fact(), _like(step, 0)]


def _embed_norm(step: Step) -> list[Fact]:
    embedded = Fact(step.operand(2).dtype, (*_dims(step, 0), _dims(step, 2)[1]))
    return [embedded, Fact(ir.DataType.INT32, _dims(step, 0)[:1]), embedded]


def _multi_head_attention(step: Step) -> list[Fact]:
    heads, value = step.attribute("num_heads"), step.shape(2)
    width = value[2] if len(value) == 3 else heads * value[3]
    if len(value) != 3:
        return [_with_width(step, width), _like(step, 1), _like(step, 2)]
    length = value[1] + (step.shape(6)[2] if step.has(6) else 0)
    shapes = [(value[0], heads, length, step.shape(i)[2] // heads) for i in (1, 2)]
    return [_with_width(step, width), *(Fact(step.operand(0).dtype, shape) for shape in shapes)]


def _group_query_attention(step: Step) -> list[Fact]:
    heads, kv_heads = step.attribute("num_heads"), step.attribute("kv_num_heads")
    batch, length, width = step.shape(0)
    size = width // (heads if step.has(1) else heads + 2 * kv_heads)
    past = step.shape(3)[2] if step.has(3) else 0
    # A cache that is allocated at its full length does not grow.
    total = step.operand(6).scalar or past + length
    cache = Fact(
        step.operand(3 if step.has(3) else 0).dtype, (batch, kv_heads, max(past, total), size)
    )
    return [_with_width(step, heads * size), cache, cache]


def _quantized_lstm(step: Step) -> list[Fact]:
    length, batch = _dims(step, 0)[:2]
    state = (step.shape(1)[0], batch, step.attribute("hidden_size"))
    return [Fact(ir.DataType.FLOAT, shape) for shape in ((length, *state), state, state)]


_SAME_SHAPE = [
    *("BiasGelu", "BiasSoftmax", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding"),
    *("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"),
]
_MICROSOFT: dict[str, _Rule] = {
    **dict.fromkeys(_SAME_SHAPE, lambda step: [_like(step, 0)]),
    "Attention": lambda step: [_with_width(step, attention_widths(step)[2])],
    "DynamicQuantizeLSTM": _quantized_lstm,
    "DynamicQuantizeMatMul": lambda step: _product(step, step.operand(0).dtype),
    "EmbedLayerNormalization": _embed_norm,
    "FusedGemm": lambda step: _product(step, step.operand(0).dtype),
    "FusedMatMul": lambda step: _product(step, step.operand(0).dtype),
    "GroupQueryAttention": _group_query_attention,
    "MatMulIntegerToFloat": lambda step: _product(step, step.operand(2).dtype),
    "MatMulNBits": lambda step: [_with_width(step, step.attribute("N"))],
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": lambda step: [_with_width(step, attention_widths(step)[2], typed_like=2)],
    "QGemm": _quantized_gemm,
    "QLinearAdd": _quantized_binary,
    "QLinearMul": _quantized_binary,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
}
RULES: dict[str, _Rule] = {
    **{f"com.microsoft.{name}": rule for name, rule in _MICROSOFT.items()},
    # The runtime offers these two in the default domain, at any opset.
    "LayerNormalization": lambda step: [_like(step, 0)],
    "SimplifiedLayerNormalization": lambda step: [_like(step, 0)],
}
