"""Histograms, covariances and correlations."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.table import flat, implements, require_real


def _outer_edges(values: Any, limits: Any) -> Any:
    if limits is not None:
        first, last = limits
        if first > last:
            raise ValueError("max must be larger than min in range parameter")
    elif len(values):
        first, last = values.min(), values.max()
    else:
        first, last = 0, 1
    if not (np.isfinite(first) and np.isfinite(last)):
        raise ValueError("the range of a histogram must be finite")
    margin = 0.5 if first == last else 0.0
    return first - margin, last + margin


@implements(np.histogram_bin_edges)
def _bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    require_real(a)
    if np.ndim(bins):
        edges = np.array(bins)
        if edges.ndim != 1 or np.any(edges[:-1] > edges[1:]):
            raise ValueError("`bins` must be a vector that increases monotonically")
        return edges
    if np.asarray(bins).dtype.kind not in "iu":
        raise TypeError("`bins` must be an integer or an array")
    if bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    first, last = _outer_edges(flat(a), range)
    edges = np.linspace(first, last, bins + 1).astype(np.result_type(first, last, flat(a), 1.0))
    if np.any(edges[:-1] >= edges[1:]):
        raise ValueError("too many bins for the range of the data")
    return edges


def _equal_bin(x: Any, edges: Any, scale: Any) -> Any:
    """Rounding may put the first guess off by one."""
    last = len(edges) - 2
    guess: Any = min(np.int64((x - edges[0]) * scale), last)
    if x < edges[guess]:
        guess -= 1
    return guess + 1 if guess < last and x >= edges[guess + 1] else guess


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if weights is not None and np.shape(weights) != np.shape(a):
        raise ValueError("weights should have the same shape as a")
    edges, shares = (
        np.histogram_bin_edges(a, bins, range),
        None if weights is None else flat(weights),
    )
    count = max(len(edges) - 1, 0)
    totals = np.zeros(count, np.int64 if shares is None else np.result_type(shares, np.float64))
    scale = count / (np.float64(edges[-1]) - edges[0]) if count else 0.0
    for i, x in enumerate(flat(a)):
        if count and edges[0] <= x <= edges[-1]:
            if np.ndim(bins):
                chosen = min(np.searchsorted(edges, x, "right"), count) - 1
            else:
                chosen = _equal_bin(edges.dtype.type(x), edges, scale)
            totals[chosen] += 1 if shares is None else shares[i]
    found = totals if shares is None else totals.astype(shares.dtype)
    if density:
        return found / np.diff(edges).astype(np.float64) / found.sum(), edges
    return found, edges


def _variables(m: Any, rowvar: bool) -> Any:
    """One in each row."""
    if np.ndim(m) > 2:
        raise ValueError("a covariance takes arrays of at most two dimensions")
    return np.atleast_2d(m) if rowvar or np.ndim(m) < 2 else np.transpose(m)


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: Any = False, ddof: Any = None) -> Any:
    """A matrix gives a matrix, even of one variable, since only the run knows how many it has."""
    rows = _variables(m, rowvar)
    if y is not None:
        rows = np.concatenate((rows, _variables(y, rowvar)))
    samples = np.asarray(rows, np.result_type(rows, np.float64))
    centred = samples - samples.mean(1, keepdims=True)
    lost = (0 if bias else 1) if ddof is None else ddof
    products = centred @ np.conjugate(centred.T) * (1 / np.float64(max(rows.shape[1] - lost, 0)))
    return products[0, 0] if y is None and np.ndim(m) < 2 else products


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = np.cov(x, y, rowvar)
    if np.ndim(covariance) == 0:
        return covariance / covariance
    spread = np.sqrt(np.diagonal(covariance).real)
    ratios = covariance / spread[:, None] / spread
    if np.iscomplexobj(ratios):
        return np.clip(ratios.real, -1, 1) + 1j * np.clip(ratios.imag, -1, 1)
    return np.clip(ratios, -1, 1)
