"""The fused activations, matmuls and norms that ONNX Runtime's optimiser writes.

Each is taken apart into the standard operators, which the passes then fuse in their own way.
"""

from __future__ import annotations

from typing import Any

from gpu_vectorize._internal import (
    Ints,
    ShapeError,
    Tensor,
    composites,
    indexing,
    ir,
    normalization,
    ops,
    quantization,
    statistics,
)
from onnx_analysis.runtime._import.ops.arrays.pointwise import apply
from onnx_analysis.runtime._import.ops.layers.products import as_matrices, product, times
from onnx_analysis.runtime._import.ops.quantized.quantization import one_number, zero_of
from onnx_analysis.runtime._import.ops.table import RULES, Floats, lowers, require_alike
from onnx_analysis.runtime._import.values import Unsupported

# The activations that follow a matmul or a convolution, with the names of their parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _standard(name: str, *operands: Tensor | None, **attributes: Any) -> Tensor:
    result: Tensor = RULES[name].function(*operands, **attributes)
    return result


def summed(x: Tensor, *others: Tensor | None) -> Tensor:
    """In float32 or wider. The others broadcast to `x`, and any may be absent."""
    require_alike(x, *others)
    total = ops.widened(x)
    for other in filter(None, others):
        total = ops.map(lambda a, b: a + b, total, ops.widened(other).expand(x.shape))
    return total


def look_up(table: Tensor, indices: Tensor, what: str) -> Tensor:
    """Rows of a table. Unlike those of a Gather, these indices cannot count from the end."""
    failure = ir.Failure(IndexError, f"{what} is out of range")
    return indexing.gather_along(table, 0, indexing.checked(indices, table.shape[0], failure))


@lowers("com.microsoft.Gelu com.microsoft.BiasGelu")
def _gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.cast(apply(composites.gelu, summed(x, bias)), x.type)


@lowers("com.microsoft.FastGelu")
def _fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.cast(apply(composites.tanh_gelu, summed(x, bias)), x.type)


@lowers("com.microsoft.QuickGelu")
def _quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return _standard("Swish", x, alpha=alpha)


@lowers("com.microsoft.FusedMatMul com.microsoft.TransposeMatMul")
def _fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
    has_fallback: bool,
) -> Tensor:
    def factor(x: Tensor, has_rows_first: int, is_transposed: int) -> Tensor:
        if has_rows_first:
            x = x.move_axis(0, x.axis(-2))
        return x.transpose(-1, -2) if is_transposed and x.ndim > 1 else x

    left, right = factor(a, transBatchA, transA), factor(b, transBatchB, transB)
    result = as_matrices(lambda a, b: times(product(a, b, has_fallback), alpha), left, right)
    return ops.cast(result, a.type)


def _parameters_of(activation: str) -> tuple[str, ...]:
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"there is no kernel for its activation {activation!r}")
    return _ACTIVATIONS[activation]


@lowers("com.microsoft.FusedGemm")
def _fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    has_fallback: bool,
) -> Tensor:
    attributes = {"alpha": alpha, "beta": beta, "transA": transA, "transB": transB}
    result = _standard("Gemm", a, b, c, **attributes, has_fallback=has_fallback)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {x: given[x] for x in _parameters_of(activation) if given.get(x) is not None}
    return _standard(activation, result, **parameters)


@lowers("com.microsoft.FusedConv")
def _fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    activation: str = "",
    activation_params: Floats = (),
) -> Tensor:
    placement = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    result = _standard("Conv", x, weight, bias, group=group, kernel_shape=kernel_shape, **placement)
    result = summed(result, residual)
    if activation:
        parameters = dict(zip(_parameters_of(activation), activation_params, strict=False))
        result = _standard(activation, result, **parameters)
    return ops.cast(result, x.type)


@lowers("SimplifiedLayerNormalization")
def _simplified_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    """An RMS norm, and the reciprocal of the RMS."""
    wide, axes = ops.widened(x), range(x.axis(axis), x.ndim)
    result = ops.cast(normalization.rms_norm(wide, axes, scale, epsilon), scale.type)
    square = statistics.mean(ops.multiply(wide, wide), axes)
    return [result, ops.cast(normalization.inverse_root(square, epsilon), ir.f32)]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = summed(x, skip, bias)
    result, rstd = _simplified_norm(total, gamma, epsilon=epsilon)
    return [result, ops.full(rstd.shape, 0, ir.f32), rstd, ops.cast(total, x.type)]


@lowers("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = summed(x, skip, bias)
    result, mean, rstd = normalization.layer_norm(total, [x.axis(-1)], gamma, beta, epsilon)
    saved = (ops.cast(each, ir.f32) for each in (mean, rstd))
    return [ops.cast(result, x.type), *saved, ops.cast(total, x.type)]


@lowers("com.microsoft.EmbedLayerNormalization")
def _embed_norm(
    words: Tensor,
    segments: Tensor | None = None,
    word_table: Tensor | None = None,
    position_table: Tensor | None = None,
    segment_table: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Tensor]:
    """The normalised sum of the embeddings, the length of each text, and that sum itself."""
    if not (word_table and position_table) or (segments is None) != (segment_table is None):
        raise ShapeError("a table of embeddings, or its indices, are missing")
    batch, length = words.shape
    total = summed(
        look_up(word_table, words, "a word's id"),
        look_up(position_table, positions or ops.iota(length), "a position"),
        segment_table and segments and look_up(segment_table, segments, "a segment's id"),
    )
    result, _, _ = normalization.layer_norm(total, [2], gamma, beta, epsilon)
    lengths = ops.full((batch,), 0, ir.i32)
    if mask:
        is_word = ops.map(lambda m: m.eq(1).cast(ir.i32), mask.expand(words.shape))
        lengths = ops.cast(statistics.reduce("add", is_word, [1]), ir.i32).squeeze(1)
    return [ops.cast(result, word_table.type), lengths, ops.cast(total, word_table.type)]


@lowers("com.microsoft.QEmbedLayerNormalization")
def _quantized_embed_norm(
    words: Tensor, segments: Tensor | None = None, *others: Tensor | None, epsilon: float = 1e-12
) -> list[Tensor]:
    """The three tables, gamma and beta, then the mask, then their five scales and zero points."""
    if len(others) != 16:
        raise ShapeError(f"it has {len(others) + 2} operands, and takes 18")
    codes, mask, scales, zeros = others[:5], others[5], others[6:11], others[11:]
    word_table, position_table, segment_table, gamma, beta = map(_real, codes, scales, zeros)
    tables = word_table, position_table, segment_table
    return _embed_norm(words, segments, *tables, gamma, beta, mask, epsilon=epsilon)[:2]


def _real(codes: Tensor | None, scale: Tensor | None, zero: Tensor | None) -> Tensor | None:
    if not (codes and scale):
        return None
    return quantization.dequantize(codes, one_number(zero_of(codes, zero)), one_number(scale))
