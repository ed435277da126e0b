"""Multiply-accumulates per kernel. To add a rule, add a row to `_RULES`.

A rule takes the arguments by their schema's names, and the first result. Composite operators such
as `linear`, `einsum` and `conv2d` need none, since they are counted by the kernels that they call.
Those that multiply elementwise and then reduce, such as `linalg_vecdot`, are in `COMPOSITES`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fx_analysis._analyze.amounts import Amount, Unknown, amount
from fx_analysis._nodes import tensors_in
from fx_analysis._private import OpOverload
from fx_analysis._schemas import bind

Arguments: TypeAlias = Mapping[str, Any]
Rule: TypeAlias = Callable[[Arguments, Tensor], Any]

# Operators of these namespaces count as zero, unless they have a rule or are named as a matmul.
_KNOWN_NAMESPACES = frozenset(
    {"aten", "prim", "prims", "profiler", "quantized_decomposed", "_c10d_functional"}
)
# Matmuls, convolutions, attention and recurrence in any layout, and the solvers built on them.
_PRODUCT = re.compile(
    r"""(^|_)( \w*mm | matmul | linear | \w*conv(olution|[23]d)? | attention | rnn | lstm | gru
    | [cp]dist | affine_grid | \w*solve | cholesky | geqrf | ormqr | svd
    | linalg_(det|eig\w*|householder|inv|ldl|lstsq|lu|matrix_exp|pinv|qr|slogdet) )(_|$)""",
    re.VERBOSE,
)


def kernel_macs(
    kernel: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: Any,
    composite: str | None,
) -> Amount:
    """`composite` is the key in `COMPOSITES` of the operator that called the kernel, if any."""
    packet = kernel.overloadpacket
    name, rules = packet.__name__.removesuffix("_"), COMPOSITES[composite] if composite else {}
    if kernel.namespace == "aten" and (rule := rules.get(name) or _RULES.get(name)):
        first = result[0] if isinstance(result, tuple) else result
        return amount(rule(bind(kernel, args, kwargs), first))
    if packet in flop_registry:
        return amount(flop_registry[packet](*args, **kwargs, out_val=result) // 2)
    is_plain = kernel.namespace in _KNOWN_NAMESPACES and not _PRODUCT.search(packet.__name__)
    if is_plain or torch.Tag.pointwise in kernel.tags:
        return 0
    return Unknown(f"{packet} has no formula; see torch.utils.flop_counter.register_flop_formula")


def attention_macs(query: Tensor, key: Tensor, value: Tensor) -> Any:
    """Each query meets every key and then every value. A mask saves nothing."""
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _product(left: str) -> Rule:
    """Each result is one dot product with a row of the operand `left`."""
    return lambda a, out: out.numel() * a[left].shape[-1]


def _convolution(a: Arguments, out: Tensor) -> Any:
    # Each position of the output, or of the input if transposed, meets every weight once.
    visited = a["input"] if a["transposed"] else out
    return visited.numel() * math.prod(a["weight"].shape[1:])


def _convolution_backward(a: Arguments, out: Tensor) -> Any:
    return _convolution(a, a["grad_output"]) * sum(a["output_mask"][:2])


def _attention(a: Arguments, out: Tensor) -> Any:
    return attention_macs(a["query"], a["key"], a["value"])


def _attention_backward(a: Arguments, out: Tensor) -> Any:
    # Two gradients for each of the two matmuls, and the scores once more.
    return 2 * _attention(a, out) + a["query"].numel() * a["key"].shape[-2]


def _weighted_bags(a: Arguments, out: Tensor) -> Any:
    """With weights, the bags are a sparse matrix times the table. Without, they are only sums."""
    return 0 if a["per_sample_weights"] is None else a["indices"].numel() * out.shape[-1]


def _rows(x: Tensor) -> Any:
    return math.prod(x.shape[:-1])


def _multi_head_attention(a: Arguments, out: Tensor) -> Any:
    projections = 2 * (_rows(a["query"]) + _rows(a["key"])) * a["embed_dim"] ** 2
    return projections + _attention(a, out)


def _encoder_layer(a: Arguments, out: Tensor) -> Any:
    weights = ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2")
    x = a["src"]
    return _rows(x) * sum(a[name].numel() for name in weights) + attention_macs(x, x, x)


def _recurrent(*weights: str) -> Rule:
    """Every step of every sequence meets each weight matrix once."""

    def rule(a: Arguments, out: Tensor) -> Any:
        matrices = [w for w in tensors_in([a[name] for name in weights]) if w.dim() == 2]
        return _rows(a["input"]) * sum(matrix.numel() for matrix in matrices)

    return rule


_RULES: dict[str, Rule] = {
    "mm": _product("self"),
    "bmm": _product("self"),
    "mv": _product("self"),
    "dot": _product("self"),
    "vdot": _product("self"),
    "addmm": _product("mat1"),
    "addmv": _product("mat"),
    "baddbmm": _product("batch1"),
    "addbmm": lambda a, out: a["batch1"].numel() * out.shape[-1],
    "_addmm_activation": _product("mat1"),
    "_int_mm": _product("self"),
    "_scaled_mm": _product("self"),
    "_grouped_mm": lambda a, out: a["self"].numel() * a["mat2"].shape[-1],
    "_weight_int4pack_mm": _product("self"),
    "_weight_int4pack_mm_for_cpu": _product("self"),
    "_weight_int8pack_mm": _product("self"),
    "addr": lambda a, out: out.numel(),
    "linalg_cross": lambda a, out: 2 * out.numel(),
    "_embedding_bag": _weighted_bags,
    "_embedding_bag_forward_only": _weighted_bags,
    "dist": lambda a, out: math.prod(torch.broadcast_shapes(a["self"].shape, a["other"].shape)),
    "_cdist_forward": _product("x1"),
    "_euclidean_dist": _product("x1"),
    "_pdist_forward": _product("self"),
    "_compute_linear_combination": _product("coefficients"),
    "affine_grid_generator": _product("theta"),
    "_trilinear": lambda a, out: out.numel() * (math.prod(a["i2"].shape[1:]) + a["i3"].shape[-1]),
    "convolution": _convolution,
    "_convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "conv_tbc": lambda a, out: out.numel() * _rows(a["weight"]),
    "_scaled_dot_product_attention_math_for_mps": _attention,
    "_scaled_dot_product_cudnn_attention": _attention,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "_scaled_dot_product_fused_attention_overrideable": _attention,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "mkldnn_rnn_layer": _recurrent("weight0", "weight1"),
    "_cudnn_rnn": _recurrent("weight"),
    "miopen_rnn": _recurrent("weight"),
    # These get their matmuls ready-made, and only apply the gates.
    "_thnn_fused_gru_cell": lambda a, out: 0,
    "_thnn_fused_lstm_cell": lambda a, out: 0,
}

_MULTIPLIES: dict[str, Rule] = {"mul": lambda a, out: out.numel()}
_MEASURES: dict[str, Rule] = {
    name: lambda a, out: a["self"].numel() for name in ("norm", "linalg_vector_norm")
}
# The rules that hold only inside a composite operator. Elsewhere these kernels count as zero.
COMPOSITES: dict[str, dict[str, Rule]] = {
    "linalg_vecdot": _MULTIPLIES,
    "inner": _MULTIPLIES,
    "outer": _MULTIPLIES,
    "ger": _MULTIPLIES,
    "kron": _MULTIPLIES,
    "einsum": _MULTIPLIES,
    "tensordot": _MULTIPLIES,
    "cosine_similarity": _MULTIPLIES,
    "cosine_embedding_loss": _MULTIPLIES,
    "pairwise_distance": _MEASURES,
    "triplet_margin_loss": _MEASURES,
}
