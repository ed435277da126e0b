"""Multiply-accumulates by operator. To cover another, add a row to `RULES`.

A rule reads sizes with `step.shape(i)` and `step.result_shape()`. They may be symbolic, so it only
adds and multiplies them. Biases, masks and padding neither add to a count nor take from it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod

from onnx_analysis import _geometry
from onnx_analysis._graph import node_label
from onnx_analysis._propagation import contrib, ml
from onnx_analysis._propagation.operators import schema
from onnx_analysis._propagation.run import MALFORMED, Step, Unknown
from onnx_analysis._sizes import Size, broadcast, floor_divide, number


def own_macs(step: Step) -> int:
    """The MACs of one node, apart from the graphs that it holds. Raises `Unknown`."""
    if (count := number(symbolic_macs(step))) is None:
        raise Unknown(why_open(step))
    return count


def why_open(step: Step) -> str:
    """Why a step's sizes are not all numbers."""
    reasons = (
        f.origin.reason_unknown for f in (*step.operands, *step.results) if f and not f.is_static
    )
    return next(filter(None, reasons), f"a size of {node_label(step.node)} is not known")


def symbolic_macs(step: Step) -> Size:
    """As `own_macs`, in terms of the dimensions that are not numbers."""
    if schema(step) is None and step.op not in contrib.RULES:
        raise Unknown(f"there is no cost rule for {step.op} at {node_label(step.node)}")
    if step.op not in RULES:
        return 0
    if step.fault:
        raise Unknown(f"{node_label(step.node)} cannot take its operands")
    try:
        return RULES[step.op](step)
    except MALFORMED:
        raise Unknown(f"{node_label(step.node)} is not a valid {step.op}") from None


def _matmul(step: Step, second: int = 1) -> Size:
    left, _ = contrib.matmul_operands(step, second)
    return left[-1] * prod(step.result_shape())


def _convolution(step: Step, weight: int = 1) -> Size:
    """Each output element reads one filter: its group's channels times the kernel."""
    return prod(step.result_shape()) * prod(step.shape(weight)[1:])


def _transposed_convolution(step: Step) -> Size:
    """Each input element is spread by one filter."""
    return prod(step.shape(0)) * prod(step.shape(1)[1:])


def _recurrent(step: Step) -> Size:
    """Each time step of each sequence meets every input weight and every recurrent weight."""
    return prod(step.shape(0)[:2]) * (prod(step.shape(1)) + prod(step.shape(2)))


def _einsum(step: Step) -> Size:
    """Operands are contracted from left to right, and a pair costs the product of its indices."""
    shapes = [step.shape(index) for index in range(len(step.operands))]
    equation = _geometry.equation(step.attribute("equation"), shapes)
    terms = [dict(zip(*pair, strict=True)) for pair in zip(equation.operands, shapes, strict=True)]
    macs, current = 0, terms[0]
    for position, term in enumerate(terms[1:], start=2):
        both = {i: broadcast([current.get(i, 1)], [term.get(i, 1)])[0] for i in current | term}
        macs += prod(both.values())
        needed = set(equation.result).union(*terms[position:])
        current = {i: size for i, size in both.items() if i in needed}
    return macs


def _attention(step: Step, past: int | None = 4) -> Size:
    """Each element of the queries, and of the output, meets each key position once."""
    keys = step.shape(1)[-2] + (step.shape(past)[-2] if past and step.has(past) else 0)
    return keys * (prod(step.shape(0)) + prod(step.result_shape()))


def _multi_head_attention(step: Step) -> Size:
    query, key, value = contrib.multi_head_operands(step)
    past = step.elements(8)[0] if step.has(8) else step.shape(6)[2] if step.has(6) else 0
    return prod(query[:3]) * (past + key[2]) * (query[3] + value[3])


def _group_query_attention(step: Step) -> Size:
    return 2 * contrib.attended_keys(step) * prod(step.result_shape())


def _projecting_attention(step: Step, past: int = 4) -> Size:
    batch, length, _ = step.shape(0)
    keys = length + (step.shape(past)[3] if step.has(past) else 0)
    query, _, value = contrib.attention_widths(step)
    return batch * length * (prod(step.shape(1)) + keys * (query + value))


def _linear_attention(step: Step) -> Size:
    """Each token writes the state and reads it out; the delta rule also reads it first."""
    key_size = floor_divide(step.shape(1)[-1], step.attribute("kv_num_heads"))
    updates = 2 if "delta" in step.attribute("update_rule", "gated_delta") else 1
    return key_size * (updates * prod(step.shape(2)) + prod(step.result_shape()))


def _rows_times_matrix(step: Step) -> Size:
    return step.shape(0)[-1] * prod(step.result_shape())


def _linear_model(step: Step) -> Size:
    """Each sample meets every coefficient, and every element of the support vectors."""
    weights = (step.attribute(name, ()) for name in ("coefficients", "support_vectors"))
    return ml.samples(step) * sum(map(len, weights))


RULES: dict[str, Callable[[Step], Size]] = {
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "QLinearMatMul": partial(_matmul, second=3),
    "Gemm": _matmul,
    "GroupedMatMul": _rows_times_matrix,
    "Einsum": _einsum,
    "Conv": _convolution,
    "ConvInteger": _convolution,
    "QLinearConv": partial(_convolution, weight=3),
    "DeformConv": _convolution,
    "CausalConvWithState": _convolution,
    "ConvTranspose": _transposed_convolution,
    "RNN": _recurrent,
    "GRU": _recurrent,
    "LSTM": _recurrent,
    "Attention": _attention,
    "LinearAttention": _linear_attention,
    "ai.onnx.preview.FlexAttention": partial(_attention, past=None),
    "com.microsoft.Attention": _projecting_attention,
    "com.microsoft.QAttention": partial(_projecting_attention, past=8),
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.FusedConv": _convolution,
    "com.microsoft.NhwcFusedConv": _convolution,
    "com.microsoft.nchwc.Conv": _convolution,
    "com.microsoft.QLinearConv": partial(_convolution, weight=3),
    "com.microsoft.GemmFastGelu": _matmul,
    "com.microsoft.TransposeMatMul": _matmul,
    "com.microsoft.MatMulInteger16": _matmul,
    "com.microsoft.MatMulBnb4": _rows_times_matrix,
    "com.microsoft.FusedGemm": _matmul,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.QGemm": partial(_matmul, second=3),
    "com.microsoft.DynamicQuantizeMatMul": _matmul,
    "com.microsoft.MatMulIntegerToFloat": _matmul,
    "com.microsoft.MatMulNBits": _rows_times_matrix,
    "com.microsoft.DynamicQuantizeLSTM": _recurrent,
    "ai.onnx.ml.LinearClassifier": _linear_model,
    "ai.onnx.ml.LinearRegressor": _linear_model,
    "ai.onnx.ml.SVMClassifier": _linear_model,
    "ai.onnx.ml.SVMRegressor": _linear_model,
}
