"""Rounding weights to 8 or 4 bits, with no calibration data.

A block's weight of the greatest size is mapped to about the lowest integer, since there is one
more integer below zero than above it. Of a few such scales, the block takes the one that errs
least. Scales are bfloat16, which has the whole range of float32.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

import gpu_vectorize
from graph_protocol._support import progress
from irloom._torch.aten.layers.quantized import BLOCK, FOUR_BIT_ZERO

_Name = TypeVar("_Name", bound=Hashable)

BITS = {"int8": 8, "int4": 4}
# What the greatest weight of a block may be divided by, to give its scale.
_DIVISORS = {8: (-128, -127, -126), 4: (-8.8, -8.4, -8, -7.7, -7.4, -7.1, -6.8)}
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
    return len(x) > 0 and x.shape[1] >= BLOCK and all(end.float().isfinite() for end in x.aminmax())


def round_weight(weight: torch.Tensor, bits: int) -> Rounded:
    padding = 0, -weight.shape[1] % BLOCK
    floats = torch.nn.functional.pad(weight, padding) if any(padding) else weight
    blocks = floats.cpu().float().contiguous().view(len(weight), -1, BLOCK)
    codes, scales = _kernel()(blocks, torch.tensor(_DIVISORS[bits]).float(), 2 ** (bits - 1))
    codes = codes.flatten(1)
    if bits == 4:
        codes = codes.add_(FOUR_BIT_ZERO).view(torch.uint8)
        codes = codes[:, ::2].add(codes[:, 1::2], alpha=16)
    return Rounded(codes.to(weight.device), scales.to(weight.device, torch.bfloat16))


@functools.cache
def _kernel() -> Any:
    """It is made on first use, since a model that is only run needs no Python front end."""
    return gpu_vectorize.vectorize(_round_block, signature="(n),(k),()->(n),()")


def _round_block(x: Any, divisors: Any, limit: Any) -> Any:
    """The integers, from `-limit` and under `limit`, and their scale."""
    peak = x.min() if -x.min() > x.max() else x.max()
    best, least = np.float32(0), np.float32(np.inf)
    for divisor in divisors:
        # Rounded to bfloat16, which is the upper half of a float32.
        scale = (((peak / divisor).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
        steps = x / scale
        misses = steps - np.clip(np.rint(steps), -limit, limit - 1)
        error = np.sum(misses * misses) * (scale / peak) ** 2  # so that no square overflows
        if error < least:
            best, least = scale, error
    integers = np.clip(np.rint(x / best), -limit, limit - 1)
    return np.where(best == 0, 0, integers).astype(np.int8), best
