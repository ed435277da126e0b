"""Rounding weights to 8 or 4 bits, with no calibration data.

A block's weight of the greatest size is mapped to about the lowest integer, since there is one
more integer below zero than above it. Of a few such scales, the block takes the one that errs
least. Scales are bfloat16, which has the whole range of float32.
"""

from __future__ import annotations

import statistics
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple, TypeVar

import torch

from graph_protocol._support import progress
from irloom._torch.aten.quantized import BLOCK, FOUR_BIT_ZERO

_Name = TypeVar("_Name", bound=Hashable)

BITS = {"int8": 8, "int4": 4}
# What the greatest weight of a block may be divided by, to give its scale.
_DIVISORS = {8: (-128, -127, -126), 4: (-8.8, -8.4, -8, -7.7, -7.4, -7.1, -6.8)}
_CHUNK = 1 << 17  # weights that are rounded together, and stay in the cache meanwhile
_SMALL = 1 / 4  # of the mean size of a layer


class Rounded(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


def round_layers(
    weights: Mapping[_Name, torch.Tensor], bits: int, tables: Collection[torch.Size]
) -> dict[_Name, Rounded]:
    """Each weight is (outputs, inputs). One that cannot be rounded, or would not gain, is left out.

    Two kinds of layer keep 8 bits. One has the shape of one of the embedding `tables`, and so gives
    the logits, where nothing averages its errors out. The other is far smaller than the rest, as
    the keys of grouped attention are: it does as much harm, and its bits cost little.
    """
    usable = {name: x.detach() for name, x in weights.items() if _can_be_rounded(x)}
    mean, rounded = statistics.fmean([x.numel() for x in usable.values()] or [0]), {}
    with progress("Quantising the weights", len(usable)) as advance:
        for name, x in usable.items():
            is_sensitive = x.shape in tables or x.numel() < _SMALL * mean
            rounded[name] = round_weight(x, 8 if is_sensitive else bits)
            advance()
    return rounded


def _can_be_rounded(x: torch.Tensor) -> bool:
    is_plain = type(x.data) is torch.Tensor and x.layout == torch.strided and not x.is_meta
    if not (is_plain and x.is_floating_point() and x.ndim == 2):
        return False
    return len(x) > 0 and x.shape[1] >= BLOCK and bool(x.abs().max().float().isfinite())


def round_weight(weight: torch.Tensor, bits: int) -> Rounded:
    rows, columns = weight.shape
    blocks = -(-columns // BLOCK)
    dtype = torch.int8 if bits == 8 else torch.uint8
    codes = weight.new_empty((rows, blocks * BLOCK * bits // 8), dtype=dtype)
    scales = weight.new_empty((rows, blocks), dtype=torch.bfloat16)
    step = max(_CHUNK // columns, 1)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        padded = torch.nn.functional.pad(weight[part].float(), (0, -columns % BLOCK))
        integers, scales[part] = _round_blocks(padded.reshape(-1, blocks, BLOCK), bits)
        integers = integers.flatten(1)
        if bits == 4:
            integers += FOUR_BIT_ZERO
            integers = integers[:, ::2] + 16 * integers[:, 1::2]
        codes[part] = integers
    return Rounded(codes, scales)


def _round_blocks(x: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    peak = torch.where(-low > high, low, high)

    def steps(scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        exact = x / torch.where(scale == 0, 1, scale)
        return exact, exact.round().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    def error(scale: torch.Tensor) -> torch.Tensor:
        """As a share of the peak, so that no square overflows."""
        exact, integers = steps(scale)
        in_steps: torch.Tensor = torch.linalg.vector_norm(exact - integers, dim=-1, keepdim=True)
        return in_steps * (scale / peak).abs()

    candidates = torch.stack([peak / divisor for divisor in _DIVISORS[bits]]).bfloat16().float()
    errors = torch.stack(list(map(error, candidates))).nan_to_num()
    best = candidates.gather(0, errors.min(0, keepdim=True).indices)[0]
    return steps(best)[1], best.squeeze(-1)
