"""`numba_compat`'s decorators, and numba's own functions inside kernels.

A test that takes `jit` runs on numba too, as its oracle.
"""

import importlib
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

from gpu_vectorize import CompileError, numba_compat, vectorize

numba = pytest.importorskip("numba")

X = np.array([0.25, 0.75])


@pytest.fixture(params=["numba", "gpu_vectorize.numba_compat"])
def jit(request):
    return importlib.import_module(request.param)


def test_a_float_accumulator_is_double(jit):
    @jit.guvectorize(["void(float32[:], float64[:])"], "(n)->()")
    def spread(row, out):
        first = second = 0.0
        for value in row:
            first += value
            second += np.float64(value) * value
        out[0] = math.sqrt(second / len(row) - (first / len(row)) ** 2)

    assert spread(np.tile(np.float32([101_000, 101_600]), 50_000)) == pytest.approx(300)


def test_small_integers_are_widened(jit):
    @jit.guvectorize([(numba.uint8[:], numba.uint8[:], numba.float64[:])], "(n),(n)->()")
    def dot(a, b, out):
        out[:] = 0
        for i in range(len(a)):
            out[0] += a[i] * b[i]

    pixels = np.full((3, 4), 200, "u1")
    assert dot(pixels, pixels).tolist() == [160_000] * 3


def test_without_signatures_types_follow_from_the_call(jit):
    assert jit.vectorize(lambda a, b: (a > 0) + (b > 0))(X, X).tolist() == [2, 2]
    assert jit.vectorize(nopython=True)(lambda a, b: a * b)(np.float32(X), 2.0).dtype == "f8"


def test_a_call_takes_the_first_signature_that_is_safe(jit):
    listed = ["int16(int16, int16)", numba.float32(numba.float32, numba.float32), "f8(f8, f8)"]
    times = jit.vectorize(listed, target="parallel")(lambda a, b: a * b)
    calls = [(np.int8([100]), 100), (np.float32([2]), 2.0), (np.int8([2]), 2.0), (np.int32([2]), 2)]
    assert [times(*each).dtype.name for each in calls] == ["int16", "float32", "float64", "float64"]
    assert times(np.int16([300]), np.int16([300])) == 90_000 - 2**16
    assert (times.nin, times.nout, times.types) == (2, 1, ["hh->h", "ff->f", "dd->d"])
    with pytest.raises(TypeError):
        times(1j, 2)


def test_an_output_by_position_and_a_reduction(jit):
    add = jit.vectorize(["int64(int64, int64)"], identity=0)(lambda a, b: a + b)
    out = np.zeros(2, "i8")
    assert add([1, 2], 10, out) is out and out.tolist() == [11, 12]
    assert add.reduce(np.arange(6).reshape(2, 3), axis=None) == 15
    assert add.reduce(np.zeros(0, "i8")) == 0


def test_an_output_parameter_along_an_axis(jit):
    @jit.guvectorize(["void(f8[:], f8, f8[:])"], "(n),()->(n)", nopython=True, cache=False)
    def running(row, start, out):
        for i in range(len(row)):
            start += row[i]
            out[i] = start

    out = np.zeros((3, 2))
    running(np.ones((3, 2), "i4"), 10.0, out, axes=[0, (), 0])
    assert out.tolist() == [[11, 11], [12, 12], [13, 13]]


def test_outputs_keep_what_is_not_written_and_can_be_added_to(jit):
    @jit.guvectorize("(n),()->(n),()")
    def mark(row, limit, flags, count):
        for i, value in enumerate(row):
            if value > limit:
                flags[i] = 300
                count[0] += 1

    flags, count = np.full((2, 2), 7, "u1"), np.array([10, 20])
    mark(np.array([[0.0, 2], [3, 4]]), 1, flags, count)
    assert (flags.tolist(), count.tolist()) == ([[7, 44], [44, 44]], [11, 22])
    with pytest.raises(TypeError):
        mark(X, 1)


def test_a_function_that_writes_to_an_input(jit):
    @jit.guvectorize(["void(f8[:], i8[:], f8[:])"], "(n),(),(m)")
    def every(row, step, out):
        for i in range(len(out) - 1):
            out[i] = row[i * step[0]]

    out = np.full((2, 3), -1.0)
    every(np.arange(12.0).reshape(2, 6), [1, 2], out)
    assert out.tolist() == [[0, 1, -1], [6, 8, -1]]


def test_an_input_that_is_written_cannot_be_broadcast():
    @numba_compat.guvectorize(["void(f8[:], f8[:])"], "(n),(n)")
    def add_to(row, total):
        total += row

    with pytest.raises(ValueError, match="writes to 'total'"):
        add_to(np.ones((3, 2)), np.zeros(2))


@pytest.mark.parametrize(("writable", "expected"), [((), 1), (("x",), 2)])
def test_a_converted_input_is_written_only_if_it_is_writable(writable, expected):
    @numba_compat.guvectorize(["void(f8[:], f8[:])"], "(n)->()", writable_args=writable)
    def double(x, out):
        x *= 2
        out[0] = x.sum()

    x = np.ones(3, "f4")
    assert double(x) == 6 and x.tolist() == [expected] * 3


def test_a_jitted_function_keeps_its_types_and_its_caller_keeps_numpys():
    square = numba.njit(lambda x: x * x)
    inner, outer = vectorize(lambda x: (square(x), x * x))(np.uint8([200]))
    assert (inner.dtype, inner[0], outer.dtype, outer[0]) == ("u8", 40_000, "u1", 64)
    assert vectorize(square)(np.uint8([200])) == 40_000
    assert not square.signatures  # numba compiled nothing


def test_a_jitted_function_with_a_signature_and_typed_locals():
    @numba.njit("f4(f8[:], i4)", locals={"total": numba.float32})
    def total_of(row, count):
        total = 0.0
        for i in numba.prange(count):
            total += row[i] + numba.float32(0)
        return total

    row = np.array([2.0**24, 1, 1, 1])
    result = vectorize(lambda row: total_of(row, 4), signature="(n)->()")(row)
    assert result.dtype == "f4" and result == total_of(row, 4) == 2**24


def test_ufuncs_and_gufuncs_inside_a_kernel(jit):
    half = jit.vectorize(["f4(f4)"])(lambda x: x / 2 if x > 0 else 0)

    @jit.guvectorize(["void(f4[:], f4[:])"], "(n)->(n)")
    def mirror(row, out):
        out[:] = row[::-1]

    def both(row):
        out = np.empty_like(row)
        mirror(half(row), out)
        return out + half(row[0])

    result = vectorize(both, signature="(n)->(n)")(np.float32([2, -2, 8]))
    assert result.dtype == "f4" and result.tolist() == [5, 1, 2]


def test_a_ported_function_pickles_with_its_helpers():
    square = numba.njit(lambda x: x * x)
    ufunc = numba_compat.vectorize(["u8(u1)"])(lambda x: square(x))

    @numba_compat.guvectorize(["void(u1[:], u8[:])"], "(n)->()")
    def first(row, out):
        out[0] = ufunc(row[0])

    code = (
        "import pickle, sys, numpy as np; f = pickle.loads(sys.stdin.buffer.read());"
        "print(f(np.uint8([200])), 'numba' in sys.modules)"
    )
    code = f"import sys; sys.path = {sys.path!r}; {code}"
    run = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(first), stdout=-1)
    assert run.stdout.split() == [b"40000", b"False"]


def test_a_ported_function_takes_tensors_and_has_gradients():
    torch = pytest.importorskip("torch")
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    numba_compat.vectorize(["f4(f4)"])(lambda x: 0.5 * x**3)(x).sum().backward()
    assert x.grad.tolist() == [1.5, 6]


@pytest.mark.parametrize(
    ("decorate", "error", "message"),
    [
        (lambda: numba_compat.vectorize(["f8(flaot64)"]), ValueError, "flaot64"),
        (lambda: numba_compat.vectorize(["f8(f8"]), ValueError, "not a signature"),
        (lambda: numba_compat.vectorize([float]), TypeError, "not a signature"),
        (lambda: numba_compat.vectorize(["f8(f8)"]), TypeError, "does not fit the signature"),
        (lambda: numba_compat.vectorize(fastmaths=True), TypeError, "fastmath"),
        (lambda: numba_compat.vectorize(target="gpu"), ValueError, "no target"),
        (lambda: numba_compat.guvectorize("(n)->(m)"), ValueError, "'m'"),
        (lambda: numba_compat.guvectorize(["f8[:], f8"], "(n)->()"), TypeError, "an array"),
        (lambda: numba_compat.guvectorize(["f8, f8[:]"], "(n)->()"), TypeError, "layout"),
    ],
)
def test_bad_arguments_are_refused_by_the_decorator(decorate, error, message):
    with pytest.raises(error, match=message):
        decorate()(lambda a, b: a)


def test_a_call_that_fits_no_signature_lists_them():
    with pytest.raises(CompileError, match=r"takes \(float64\)(.|\n)*\(float32\)"):
        numba_compat.vectorize(["f4(f4)"])(lambda x: x)(X)


@pytest.mark.parametrize(("target", "expected"), [("cpu", "f8"), ("parallel", "f4")])
def test_only_some_targets_prefer_an_exact_signature_to_an_earlier_one(jit, target, expected):
    same = jit.vectorize(["f8(f8)", "f4(f4)"], target=target)(lambda a: a)
    assert same(np.float32([1])).dtype == expected


@pytest.mark.parametrize("signatures", [[], ["f4(f4, b1)", "f8(f8, b1)"], [(numba.f8, numba.b1)]])
def test_numbas_own_code_calls_a_ported_ufunc(signatures):
    halve = numba_compat.vectorize(signatures)(lambda x, keep: x if keep else x / 2)
    caller = numba.njit(lambda row: halve(row, False) + halve(row[0], True))
    assert caller(X).tolist() == [0.375, 0.625]


def window_mean(a, weights):
    return np.mean(a[-1:2]) + weights[0] * a[0] + weights[1] * a[1]


@pytest.mark.parametrize(
    ("stencil", "shapes"),
    [
        (numba.stencil(lambda a: (a[0] > a[-1]) & (a[0] >= a[2])), [(9,)]),
        (numba.stencil(lambda a: a[-3] - a[3]), [(4,)]),
        (numba.stencil(cval=7.0)(lambda a, b: 0.5 * (a[0, 1] - b[1, -1])), [(4, 5), (4, 5)]),
        (
            numba.stencil(neighborhood=((-1, 1),), standard_indexing=("weights",))(window_mean),
            [(9,), (2,)],
        ),
    ],
)
def test_a_stencil(stencil, shapes):
    arrays = [np.random.default_rng(0).random(shape) for shape in shapes]
    signature = f"{','.join(map(str, shapes))}->{shapes[0]}"
    ported = vectorize(lambda *given: stencil(*given), signature=signature)
    expected = stencil(*arrays)
    for each in (ported, pickle.loads(pickle.dumps(ported))):
        np.testing.assert_allclose(each(*arrays), expected, rtol=1e-14, strict=True)


@pytest.mark.parametrize(
    "function", [lambda a: np.clip(a, 0.0, 0.5), lambda a: np.linspace(a[0], a[1], 2)]
)
def test_the_types_of_library_functions(function):
    jitted, x = numba.njit(function), X.astype("float32")
    ported = vectorize(jitted, signature="(n)->(n)")
    np.testing.assert_array_equal(ported(x), jitted(x), strict=True)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(lambda a: np.ptp(a), "i1"), (lambda a: np.ptp(a), "u1"), (lambda a: np.trace(a), "f4")],
)
def test_the_type_of_a_reduction(function, dtype):
    jitted, x = numba.njit(function), np.array([[-128, 127], [100, 3]]).astype(dtype)
    found = vectorize(jitted, signature="(n,n)->()")(x)
    assert found == jitted(x)
    assert found.dtype.name == str(jitted.nopython_signatures[0].return_type)


def test_a_float_bounds_a_range_or_a_slice(jit):
    @jit.guvectorize(["void(f8[:], f8, f8[:])"], "(n),()->()")
    def head(row, count, out):
        out[0] = row[:count].sum()
        for i in range(count):
            out[0] += i

    assert head(np.ones(5), 3.7) == 6


def _quotient(a, b):
    return a // b


@pytest.mark.parametrize("zero", [0, 0.0])
@pytest.mark.parametrize(
    "function", [lambda a, b: a % b, lambda a, b: divmod(a, b)[0], lambda a, b: a / b + b**-1]
)
def test_dividing_by_zero_raises_under_njit(function, zero):
    jitted = numba.njit(function)
    assert vectorize(jitted)([7], [zero + 2]) == jitted(7, zero + 2)
    for each in jitted, vectorize(jitted):
        with pytest.raises(ZeroDivisionError):
            each(7, zero)


def test_dividing_by_zero_follows_the_error_model_of_the_outermost_function(jit):
    inner = numba.njit(_quotient)
    lenient = numba.njit(lambda a, b: inner(a, b), error_model="numpy")
    of_arrays = numba.njit(lambda a: a // 0)
    assert vectorize(lenient)([7], [0]) == lenient(7, 0) == 0
    assert vectorize(of_arrays, signature="(n)->(n)")([7]) == of_arrays(np.array([7])) == 0
    with np.errstate(all="ignore"):
        assert jit.vectorize(["i8(i8, i8)"])(lambda a, b: inner(a, b))([7], [0]) == 0
