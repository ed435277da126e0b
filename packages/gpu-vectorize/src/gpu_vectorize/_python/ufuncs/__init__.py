"""NumPy's type rules and elementwise functions, as kernel IR."""

from gpu_vectorize._python.ufuncs.apply import UFUNCS, apply, call, exact
from gpu_vectorize._python.ufuncs.functions import ELEMENTWISE, as_float
from gpu_vectorize._python.ufuncs.operators import OPERATORS, construct, operate
from gpu_vectorize._python.ufuncs.rules import Kind, Unsupported, Weak, describe, promote, storage
from gpu_vectorize._python.ufuncs.scalars import (
    Numeric,
    Scalar,
    bounds_of,
    convert,
    fits,
    is_numeric,
    kind_of,
    overflow_message,
    truth,
)
from gpu_vectorize._python.ufuncs.special import special_function
from gpu_vectorize._python.ufuncs.type_rules import NUMBA_RULES, NUMPY_RULES, TypeRules

__all__ = [
    "ELEMENTWISE", "NUMBA_RULES", "NUMPY_RULES", "OPERATORS", "UFUNCS", "Kind", "Numeric", "Scalar",
    "TypeRules", "Unsupported", "Weak", "apply", "as_float", "bounds_of", "call", "construct",
    "convert", "describe", "exact", "fits", "is_numeric", "kind_of", "operate", "overflow_message",
    "promote", "special_function", "storage", "truth",
]  # fmt: skip
