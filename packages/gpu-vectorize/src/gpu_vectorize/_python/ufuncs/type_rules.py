"""The tables of type rules: NumPy's, and numba's for code that was written for numba."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpu_vectorize._ir import Builder, Type
from gpu_vectorize._python.kinds import Kind
from gpu_vectorize._python.ufuncs import numba_types, python_ints
from gpu_vectorize._python.ufuncs.apply import apply
from gpu_vectorize._python.ufuncs.operators import construct, operate
from gpu_vectorize._python.ufuncs.rules import promote
from gpu_vectorize._python.ufuncs.scalars import Numeric


@dataclass(frozen=True)
class TypeRules:
    """The types of what the user writes. The front end's own arithmetic always has NumPy's."""

    # A number as a library function, a cast or an array gets it.
    operand: Callable[[Builder, Numeric], Numeric]
    # The kind of a value that has these kinds on different paths.
    unify: Callable[[Iterable[Kind]], Kind]
    # A Python operator and a NumPy ufunc on numbers. Each takes the builder and the ufunc's name.
    operator: Callable[..., Any]
    ufunc: Callable[..., Any]
    # If set, an array expression is computed by the rules for numbers, and converted once, at its
    # root, to the type that this gives for the ufunc's name and the types of its operands.
    array_type: Callable[[str, tuple[Type, ...]], Type] | None
    # The functions of numbers that differ from those in `ELEMENTWISE`.
    functions: Mapping[Any, Callable[..., Any]]
    # The functions of arrays that widen their first argument, with the type for each of its own.
    widening: Mapping[Any, Callable[[Type], Type]]
    # A number as a cast to a type gives it, and as an assignment puts it into an array of the type.
    cast: Callable[[Builder, Type, Numeric], Numeric] = construct
    element: Callable[[Builder, Type, Numeric], Numeric] = construct
    # Whether dividing any number by zero raises. An array expression never does.
    checks_divisors: bool = False
    # Whether an index or an argument of `range` may be a float.
    truncates_indices: bool = False
    # Whether `min` and `max` give the common type, even where constants decide the winner.
    unifies_extremes: bool = False
    # Whether `a += b` puts any integer into an array of any other, as in `bytes += 1`.
    wraps_in_place: bool = False
    # Whether, to `isinstance`, a number of any width is also a Python number of its kind.
    has_python_numbers: bool = False
    # Whether an integer subscript of an array is known to be in range, and not negative.
    trusts_indices: bool = False


# The prelude's Python ints are sizes and indices, which need no checks.
PRELUDE_RULES = TypeRules(lambda builder, x: x, promote, operate, apply, None, {}, {})
NUMPY_RULES = replace(
    PRELUDE_RULES, operator=python_ints.operator, cast=python_ints.cast, element=python_ints.element
)
NUMBA_RULES = TypeRules(
    numba_types.strengthened,
    numba_types.unify,
    numba_types.operator,
    numba_types.ufunc,
    numba_types.array_type,
    numba_types.FUNCTIONS,
    numba_types.WIDENING,
    truncates_indices=True,
    unifies_extremes=True,
    wraps_in_place=True,
    has_python_numbers=True,
)
# numba's default for `njit`, which its ufuncs and `error_model="numpy"` turn off.
RAISING_NUMBA_RULES = replace(NUMBA_RULES, checks_divisors=True)
