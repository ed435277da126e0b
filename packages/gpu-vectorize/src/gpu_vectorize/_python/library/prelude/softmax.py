"""The functions of `scipy.special` that take whole arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.table import implements_special, inexact


def _shift(x: Any, axis: Any, keepdims: Any) -> Any:
    """What to subtract so that no exponential overflows."""
    peak = np.max(x, axis, keepdims=keepdims, initial=-np.inf)
    return np.where(np.isfinite(peak), peak, 0)


@implements_special("logsumexp")
def _logsumexp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """The greatest term is 1. It is kept out of the sum, in which it would swamp the small ones."""
    x = np.atleast_1d(inexact(a))
    shifted = x - _shift(x, axis, axis is not None)
    rest = np.sum(np.exp(shifted) - (shifted == 0), axis, keepdims=keepdims)
    ones = np.sum(shifted == 0, axis, keepdims=keepdims)
    return np.log1p(rest + (ones - 1).astype(x.dtype)) + _shift(x, axis, keepdims)


@implements_special("softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    terms = np.exp(inexact(x) - np.max(x, axis, keepdims=axis is not None))
    return terms / np.sum(terms, axis, keepdims=axis is not None)


@implements_special("log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = inexact(x) - _shift(x, axis, axis is not None)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=axis is not None))
