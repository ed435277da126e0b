"""Products, norms and small systems of equations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.table import copy_of, flat, implements, inexact


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    return np.dot(a, np.transpose(b) if np.ndim(a) else b)


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return flat(a)[:, None] * flat(b)


@implements(np.trace)
def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)


@implements(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any) -> Any:
    u, v = np.asarray(a), np.asarray(b)
    if u.shape[-1] != 3 or v.shape[-1] != 3:
        raise ValueError("a cross product needs vectors of three elements")
    terms = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(terms, -1)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    sizes = np.abs(inexact(x))
    is_of_vectors = axis is not None or np.ndim(sizes) < 2
    if isinstance(ord, str) and (is_of_vectors or ord != "fro"):
        raise ValueError("of the named norms, a kernel has only 'fro', for a matrix")
    if ord is not None and axis is None and np.ndim(sizes) not in (1, 2):
        raise ValueError("this norm needs a vector or a matrix")
    if ord is None or ord == "fro" or (is_of_vectors and ord == 2):
        return np.sqrt(np.sum(np.square(sizes), axis, keepdims=keepdims))
    if not is_of_vectors:
        if abs(ord) not in (1, math.inf):
            raise ValueError("a kernel has the matrix norms 'fro', 1, -1, inf and -inf")
        sums = sizes.sum(0) if abs(ord) == 1 else sizes.sum(1)
        size = sums.max() if ord > 0 else sums.min()
        return np.reshape(size, (1, 1)) if keepdims else size
    if ord == math.inf:
        return np.max(sizes, axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return np.min(sizes, axis, keepdims=keepdims)
    if ord == 0:
        return np.sum(sizes != 0, axis, dtype=sizes.dtype, keepdims=keepdims)
    return (np.sum(sizes**ord, axis, keepdims=keepdims) ** (1 / ord)).astype(sizes.dtype)


def _square(a: Any, dtype: Any) -> Any:
    rows, columns = np.shape(a)
    if rows != columns:
        raise np.linalg.LinAlgError("the matrix must be square")
    return copy_of(np.asarray(a, order="C"), dtype)


def _eliminate(matrix: Any, sides: Any) -> Any:
    """Gaussian elimination with partial pivoting, in place. It gives the permutation's sign."""
    count, sign = len(matrix), 1
    for k in range(count):
        pivot = k + np.argmax(np.abs(matrix[k:, k]))
        sign = sign if pivot == k else -sign
        for rows in (matrix, sides):
            for j in range(rows.shape[1]):
                rows[k, j], rows[pivot, j] = rows[pivot, j], rows[k, j]
        for i in range(k + 1, count if matrix[k, k] != 0 else 0):
            factor = matrix[i, k] / matrix[k, k]
            for rows in (matrix, sides):
                for j in range(rows.shape[1]):
                    rows[i, j] -= factor * rows[k, j]
    return sign


@implements(np.linalg.det)
def _det(a: Any) -> Any:
    matrix = _square(a, inexact(a).dtype)
    sign = _eliminate(matrix, matrix[:, :0])
    return sign * np.prod(np.diagonal(matrix))


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    dtype = np.result_type(inexact(a), inexact(b))
    matrix, solution = _square(a, dtype), copy_of(np.asarray(b, order="C"), dtype)
    sides = solution[:, None] if solution.ndim == 1 else solution
    if len(sides) != len(matrix):
        raise ValueError("the matrix and the right-hand side differ in length")
    _eliminate(matrix, sides)
    for i in range(len(matrix) - 1, -1, -1):
        if matrix[i, i] == 0:
            raise np.linalg.LinAlgError("Singular matrix")
        for j in range(sides.shape[1]):
            sides[i, j] = (sides[i, j] - matrix[i, i + 1 :] @ sides[i + 1 :, j]) / matrix[i, i]
    return solution


@implements(np.linalg.inv)
def _inv(a: Any) -> Any:
    return np.linalg.solve(a, np.eye(len(a), dtype=inexact(a).dtype))


@implements(np.linalg.cholesky)
def _cholesky(a: Any) -> Any:
    factor = _square(np.tril(a), inexact(a).dtype)
    for i in range(len(factor)):
        for j in range(i + 1):
            rest = factor[i, j] - np.vdot(factor[j, :j], factor[i, :j])
            if i == j and not rest.real > 0:
                raise np.linalg.LinAlgError("Matrix is not positive definite")
            factor[i, j] = np.sqrt(rest.real) if i == j else rest / factor[j, j]
    return factor
