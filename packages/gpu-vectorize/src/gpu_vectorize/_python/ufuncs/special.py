"""The functions of `scipy.special`. SciPy is never imported here: a caller of one has done so."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_vectorize._functions import MathFunction, named_in
from gpu_vectorize._functions.special.polygamma import HIGHEST_ORDER, polygamma
from gpu_vectorize._ir import Builder, bf16, f32, type_named
from gpu_vectorize._python.kinds import Kind, Weak, storage
from gpu_vectorize._python.ufuncs.apply import exact
from gpu_vectorize._python.ufuncs.rules import Unsupported
from gpu_vectorize._python.ufuncs.scalars import Numeric, Scalar, convert, kind_of
from graph_protocol._support import plural


def special_function(callee: Any) -> Callable[..., Scalar] | None:
    """How to translate a call of this, if it is one of SciPy's that kernels have."""
    if (special := sys.modules.get("scipy.special")) is None:
        return None
    if callee is special.polygamma:
        return _polygamma
    for name, function in named_in("scipy").items():
        if callee is getattr(special, name, None):
            return functools.partial(_call, name, callee, function)
    return None


def _call(
    name: str, original: Any, function: MathFunction, builder: Builder, /, *operands: Numeric
) -> Scalar:
    """The result has the type that SciPy's own function gives for these types."""
    kinds = [*map(kind_of, operands)]
    if len(operands) != len(function.parameters):
        raise Unsupported(f"`{name}` takes {plural(len(function.parameters), 'operand')} here")
    if any(storage(kind).kind == "complex" for kind in kinds):
        raise Unsupported(f"kernels have `{name}` for real numbers only")
    type_ = type_named(original(*map(_sample, kinds)).dtype.name)
    assert type_ is not None
    values = [convert(builder, x, type_).value for x in operands]
    with exact(builder):
        return Scalar.of(function(*values))


def _sample(kind: Kind) -> Any:
    if isinstance(kind, Weak):
        return kind.python()
    return np.empty(0, (f32 if kind == bf16 else kind).dtype)


def _polygamma(builder: Builder, /, n: Numeric, x: Numeric) -> Scalar:
    if not isinstance(n, int | np.integer) or not 0 <= n <= HIGHEST_ORDER:
        raise Unsupported(f"the order of `polygamma` must be a constant from 0 to {HIGHEST_ORDER}")
    original = functools.partial(sys.modules["scipy.special"].polygamma, n)
    return _call("polygamma", original, polygamma(int(n)), builder, x)
