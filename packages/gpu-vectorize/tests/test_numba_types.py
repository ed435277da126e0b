"""Code written for numba has numba's types and values. numba itself is the oracle.

`pytest --hypothesis-profile=long` runs many more of the generated programs.
"""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from gpu_vectorize import vectorize
from gpu_vectorize._ir import Builder, type_named
from gpu_vectorize._python.functions import Function
from gpu_vectorize._python.numba.jitted import Jitted
from gpu_vectorize._python.syntax.text import parse_source
from gpu_vectorize._python.ufuncs import NUMBA_RULES, OPERATORS, UFUNCS, Scalar
from language_runs import INTEGERS
from numba_programs import array_programs, scalar_programs

numba = pytest.importorskip("numba")

REAL = ["float32", "uint8", "float64", *INTEGERS, "bool"]
DTYPES = [*dict.fromkeys(REAL), "complex64", "complex128"]


def numbas_type(function, dtypes):
    """What numba's type inference says, without compiling anything."""
    target = numba.core.registry.cpu_target
    context, arguments = target.typing_context, tuple(numba.from_dtype(np.dtype(d)) for d in dtypes)
    try:
        found = context.resolve_function_type(context.resolve_value_type(function), arguments, {})
    except numba.core.errors.NumbaError:
        return None
    return found and str(found.return_type)


def our_type(compute, dtypes):
    builder = Builder()
    return compute(builder, *(Scalar.of(builder.parameter(type_named(d))) for d in dtypes)).type


def assert_types_agree(function, compute, arity, dtypes=DTYPES, but=()):
    numba.core.registry.cpu_target.target_context.refresh()
    cases = [each for each in itertools.product(dtypes, repeat=arity) if each not in but]
    expected = {each: name for each in cases if (name := numbas_type(function, each))}
    assert expected
    assert {each: our_type(compute, each).dtype.name for each in expected} == expected


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"divmod"}))
def test_the_type_of_each_operator(name):
    def compute(builder, *operands):
        return NUMBA_RULES.operator(builder, name, *operands)

    # numba makes `bool ** int32` a float32, by an accident of its overload resolution.
    assert_types_agree(OPERATORS[name], compute, getattr(np, name).nin, but=[("bool", "int32")])


@pytest.mark.parametrize("name", ["add", "divide", "power", "maximum", "hypot", "sqrt", "sign"])
def test_the_type_of_a_ufunc(name):
    function = getattr(np, name)

    def compute(builder, *operands):
        return NUMBA_RULES.ufunc(builder, UFUNCS[function], *operands)

    assert_types_agree(function, compute, function.nin)


# numba's `clip` takes only arrays, so test_numba_compat.py has it.
@pytest.mark.parametrize(
    "function", [f for f in NUMBA_RULES.functions if f is not np.clip], ids=lambda f: f.__qualname__
)
def test_the_type_of_each_function_that_differs(function):
    arity = 2 if function in (complex, math.atan2, math.hypot, math.pow, math.copysign) else 1
    assert_types_agree(function, NUMBA_RULES.functions[function], arity, DTYPES[:-2])


def both(source):
    """A function as numba compiles it, and as one of ours that has numba's types."""
    exec(source, scope := {"np": np, "math": math})
    ours = Function(Jitted(parse_source(source).target, error_model="numpy"), "f", None)
    return numba.njit(scope["f"], error_model="numpy"), ours


def sample(dtype, seed):
    values = [1, 2, 3, 7, 100, 127, 200, -1, -5, -100, 0.1, 2.5, 30000.25, -7.75]
    chosen = np.random.default_rng(seed).choice(values, 12)
    return (chosen if dtype.startswith("float") else chosen.astype("int64")).astype(dtype)


@settings(max_examples=settings.default.max_examples // 2)
@given(st.data(), st.sampled_from(REAL), st.sampled_from(REAL), st.sampled_from(["int8", "uint8"]))
def test_programs_agree_with_numba(data, x_dtype, y_dtype, n_dtype):
    theirs, ours = both(data.draw(scalar_programs("int" in x_dtype)))
    inputs = sample(x_dtype, 0), sample(y_dtype, 1), np.arange(12, dtype=n_dtype) % 4
    try:
        rows = [theirs(*row) for row in zip(*inputs, strict=True)]
    except numba.core.errors.NumbaError:
        reject()
    types = theirs.nopython_signatures[0].return_type
    results = vectorize(ours)(*inputs)
    for result, column, type_ in zip(results, zip(*rows, strict=True), types, strict=True):
        dtype = numba.np.numpy_support.as_dtype(numba.types.unliteral(type_))
        np.testing.assert_array_equal(result, np.array(column, dtype), strict=True)


@settings(max_examples=settings.default.max_examples // 5)
@given(array_programs(), st.sampled_from(REAL[:-1]), st.sampled_from(REAL[:-1]))
def test_array_expressions_agree_with_numba(source, x_dtype, y_dtype):
    theirs, ours = both(source)
    x, y = sample(x_dtype, 0), sample(y_dtype, 1)
    result = vectorize(ours, signature="(n),(n)->(n)")(x, y)
    expected = theirs(x, y)
    if "imum" in source:  # which of two zeros `np.maximum` gives is open, and shows in a quotient
        result, expected = (np.where(np.isinf(z), abs(z), z) for z in (result, expected))
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
def test_a_whole_exponent_that_varies(dtype):
    theirs, ours = both("def f(x, n): return x ** n")
    x, n = np.array([1, 2, 3, 255]).astype(dtype)[:, None], np.array([0, 1, 5, 7, -1, -2])
    expected = [[theirs(a, b) for b in n] for a in x[:, 0]]
    assert vectorize(ours)(x, n).tolist() == expected


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
def test_a_unary_operator_wraps_before_it_widens(dtype):
    theirs, ours = both("def f(x): return -x + 1, ~x << 3")
    x = np.array([0, 2, 128]).astype(dtype)
    assert np.transpose(vectorize(ours)(x)).tolist() == [[*theirs(each)] for each in x]


def test_the_greater_of_two_constants_has_their_common_type():
    _, ours = both("def f(x): return max(np.abs(0.0), True)")
    assert vectorize(ours)(1).dtype == np.float64
