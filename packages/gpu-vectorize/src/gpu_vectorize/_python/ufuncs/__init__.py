"""NumPy's type rules and elementwise functions, as kernel IR."""

from gpu_vectorize._python.kinds import PYTHON_INTS, Kind, Weak, describe, storage
from gpu_vectorize._python.ufuncs.apply import UFUNCS, apply, exact
from gpu_vectorize._python.ufuncs.functions import ELEMENTWISE, as_float
from gpu_vectorize._python.ufuncs.operators import OPERATORS, construct, operate, weakened
from gpu_vectorize._python.ufuncs.rules import Unsupported, limits, promote
from gpu_vectorize._python.ufuncs.scalars import (
    ANY_TYPE,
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
from gpu_vectorize._python.ufuncs.type_rules import (
    NUMBA_RULES,
    NUMPY_RULES,
    PRELUDE_RULES,
    RAISING_NUMBA_RULES,
    TypeRules,
)

__all__ = [
    "ANY_TYPE", "ELEMENTWISE", "NUMBA_RULES", "NUMPY_RULES", "OPERATORS", "PRELUDE_RULES",
    "PYTHON_INTS", "RAISING_NUMBA_RULES", "UFUNCS", "Kind", "Numeric", "Scalar", "TypeRules",
    "Unsupported", "Weak", "apply", "as_float", "bounds_of", "construct", "convert",
    "describe", "exact", "fits", "is_numeric", "kind_of", "limits", "operate", "overflow_message",
    "promote", "special_function", "storage", "truth", "weakened",
]  # fmt: skip
