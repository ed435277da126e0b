"""Multiply-accumulates by operator. To cover another, add a row to `RULES`.

A rule reads sizes with `step.shape(i)` and `step.result_shape()`, which raise `Unknown` with the
reason if a size is open. Biases, masks and padding neither add to a count nor take from it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from math import prod

from onnx_analysis._graph import node_label
from onnx_analysis._propagation import contrib
from onnx_analysis._propagation.operators import schema
from onnx_analysis._propagation.run import MALFORMED, Step, Unknown


def own_macs(step: Step) -> int:
    """The MACs of one node, apart from the graphs that it holds. Raises `Unknown`."""
    if step.op not in RULES:
        if schema(step) is None and step.op not in contrib.RULES:
            raise Unknown(f"there is no cost rule for {step.op} at {node_label(step.node)}")
        return 0
    if step.fault:
        raise Unknown(f"{node_label(step.node)} cannot take its operands")
    try:
        return RULES[step.op](step)
    except MALFORMED:
        raise Unknown(f"{node_label(step.node)} is not a valid {step.op}") from None


def _matmul(step: Step, second: int = 1) -> int:
    left, _ = contrib.matmul_operands(step, second)
    return left[-1] * prod(step.result_shape())


def _convolution(step: Step, weight: int = 1) -> int:
    """Each output element reads one filter: its group's channels times the kernel."""
    return prod(step.shape(0)) and prod(step.result_shape()) * prod(step.shape(weight)[1:])


def _transposed_convolution(step: Step) -> int:
    """Each input element is spread by one filter."""
    return prod(step.shape(0)) * prod(step.shape(1)[1:])


def _recurrent(step: Step) -> int:
    """Each time step of each sequence meets every input weight and every recurrent weight."""
    return prod(step.shape(0)[:2]) * (prod(step.shape(1)) + prod(step.shape(2)))


def _einsum(step: Step) -> int:
    """Operands are contracted from left to right, and a pair costs the product of its indices."""
    left, arrow, right = step.attribute("equation").replace(" ", "").partition("->")
    terms = [_indices(term, step.shape(i)) for i, term in enumerate(left.split(","))]
    kept = set(right) if arrow else {letter for letter in left if left.count(letter) == 1}
    macs, current = 0, terms[0]
    for position, term in enumerate(terms[1:], start=2):
        # A size of 1 broadcasts.
        both = current | {i: size for i, size in term.items() if size != 1 or i not in current}
        macs += prod(both.values())
        needed = kept.union(*terms[position:])
        current = {i: size for i, size in both.items() if i in needed or i.startswith(".")}
    return macs


def _indices(term: str, shape: tuple[int, ...]) -> dict[str, int]:
    """The size of each letter of an operand, and of `.1`, `.2`... from the end of its ellipsis."""
    hidden = [f".{i}" for i in range(len(shape) - len(term) + 3, 0, -1)]
    parts = re.findall(r"\.\.\.|.", term)
    labels = [label for part in parts for label in (hidden if part == "..." else [part])]
    return dict(zip(labels, shape, strict=True))


def _attention(step: Step, past: int | None = 4) -> int:
    """Each element of the queries, and of the output, meets each key position once."""
    keys = step.shape(1)[-2] + (step.shape(past)[-2] if past and step.has(past) else 0)
    return keys * (prod(step.shape(0)) + prod(step.result_shape()))


def _group_query_attention(step: Step) -> int:
    past = step.shape(3)[2] if step.has(3) else 0
    keys: int = step.operand(6).scalar or past + step.shape(0)[1]
    return 2 * keys * prod(step.result_shape())


def _projecting_attention(step: Step, past: int = 4) -> int:
    batch, length, _ = step.shape(0)
    keys = length + (step.shape(past)[3] if step.has(past) else 0)
    query, _, value = contrib.attention_widths(step)
    return batch * length * (prod(step.shape(1)) + keys * (query + value))


def _linear_attention(step: Step) -> int:
    """Each token writes the state and reads it out; the delta rule also reads it first."""
    key_size = step.shape(1)[-1] // step.attribute("kv_num_heads")
    updates = 2 if "delta" in step.attribute("update_rule", "gated_delta") else 1
    return int(key_size * (updates * prod(step.shape(2)) + prod(step.result_shape())))


def _rows_times_matrix(step: Step) -> int:
    return step.shape(0)[-1] * prod(step.result_shape())


RULES: dict[str, Callable[[Step], int]] = {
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
    "com.microsoft.MultiHeadAttention": partial(_attention, past=6),
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.FusedConv": _convolution,
    "com.microsoft.FusedGemm": _matmul,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.QGemm": partial(_matmul, second=3),
    "com.microsoft.DynamicQuantizeMatMul": _matmul,
    "com.microsoft.MatMulIntegerToFloat": _matmul,
    "com.microsoft.MatMulNBits": _rows_times_matrix,
    "com.microsoft.DynamicQuantizeLSTM": _recurrent,
}
