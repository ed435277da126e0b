"""The contenders of `elementwise.py`. Each turns a case and its inputs into a call."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numba
import numexpr
import numpy as np
import scipy.special
import torch

from gpu_vectorize import get_num_threads, vectorize
from kernel_suite import Case

Call = Callable[[], Any]
Arrays = Sequence[np.ndarray]

jax.config.update("jax_enable_x64", True)
# Handing a call to another thread only adds latency when the caller waits for it anyway.
jax.config.update("jax_cpu_enable_async_dispatch", False)
for set_threads in (torch.set_num_threads, numexpr.set_num_threads):
    set_threads(get_num_threads())


def _with_erf(module: types.ModuleType, erf: Callable[..., Any]) -> Any:
    return types.SimpleNamespace(**{**vars(module), "erf": erf})


def _irloom(case: Case, arrays: Arrays) -> Call:
    return functools.partial(vectorize(case.scalar), *arrays)


class _Float32Literals(ast.NodeTransformer):
    """numba widens float32 to float64 beside a Python number, unless each is cast by hand."""

    def visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.Constant):
            return self.generic_visit(node)
        return ast.parse(f"np.float32({node.value})", mode="eval").body


@functools.cache
def _numba_ufunc(case: Case, target: str) -> Callable[..., Any]:
    function = case.scalar
    result = "int64" if case.name == "Mandelbrot" else case.dtype
    if case.dtype == "float32":
        tree = _Float32Literals().visit(ast.parse(inspect.getsource(function)))
        namespace = dict(function.__globals__)
        exec(ast.unparse(tree), namespace)
        function = namespace[function.__name__]
    signature = f"{result}({', '.join([case.dtype] * len(case.ranges))})"
    return numba.vectorize([signature], target=target, fastmath=True)(function)


def _numba(target: str, case: Case, arrays: Arrays) -> Call:
    return functools.partial(_numba_ufunc(case, target), *arrays)


def _numexpr(case: Case, arrays: Arrays) -> Call | None:
    names = dict(zip("abcd", arrays, strict=False))
    return functools.partial(numexpr.evaluate, case.text, names) if case.text else None


def _numpy(case: Case, arrays: Arrays) -> Call:
    return functools.partial(case.array, _with_erf(np, scipy.special.erf), *arrays)


def _torch(case: Case, arrays: Arrays) -> Call:
    return functools.partial(case.array, torch, *map(torch.from_numpy, arrays))


def _inductor(case: Case, arrays: Arrays) -> Call | None:
    if case.name == "Mandelbrot":  # it unrolls the loop, and then takes minutes to compile
        return None
    torch.compiler.reset()
    compiled = torch.compile(lambda *xs: case.array(torch, *xs), dynamic=False, fullgraph=True)
    return functools.partial(compiled, *map(torch.from_numpy, arrays))


def _jax(case: Case, arrays: Arrays) -> Call:
    """JAX has no strides, so a transposed input is transposed inside the compiled function."""
    xp = _with_erf(jax.numpy, jax.scipy.special.erf)
    turned = [not array.flags.c_contiguous for array in arrays]

    def upright(xs: Sequence[Any]) -> list[Any]:
        return [x.T if turn else x for x, turn in zip(xs, turned, strict=True)]

    compiled = jax.jit(lambda *xs: case.array(xp, *upright(xs)))
    on_device = [jax.device_put(array) for array in upright(arrays)]
    return lambda: compiled(*on_device).block_until_ready()


CONTENDERS: dict[str, Callable[[Case, Arrays], Call | None]] = {
    "irloom": _irloom,
    "jax.jit": _jax,
    "Inductor": _inductor,
    "numba": functools.partial(_numba, "cpu"),
    "numba parallel": functools.partial(_numba, "parallel"),
    "numexpr": _numexpr,
    "torch": _torch,
    "NumPy": _numpy,
}
