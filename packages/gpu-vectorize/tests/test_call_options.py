"""The options of `vectorize`, and `inspect`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_vectorize import from_source, vectorize


def search(x, t):
    low, high = 0, len(t)
    while low < high:
        middle = (low + high) // 2
        if t[middle] < x:
            low = middle + 1
        else:
            high = middle
    return low


def dot(a, b):
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


def reverse(a):
    out = np.empty_like(a)
    for i in range(len(a)):
        out[i] = a[len(a) - 1 - i]
    return out


def differences(a):
    out = np.empty(len(a) - 1)
    for i in range(len(out)):
        out[i] = a[i + 1] - a[i]
    return a[0], out


ROWS = np.arange(24.0).reshape(2, 3, 4) ** 2


@pytest.mark.parametrize("otypes", ["fb", [np.float32, "int8"], (np.dtype(">f4"), "b")])
def test_otypes(otypes):
    @vectorize(otypes=otypes, doc="Twice.")
    def pair(x):
        return x, x

    assert [(y.dtype, y.item()) for y in pair(np.array([2.5]))] == [("f4", 2.5), ("i1", 2)]
    assert pair.__doc__ == "Twice."


@pytest.mark.parametrize("excluded", [["t"], {1}, "t"])
def test_excluded_by_name_or_position_however_it_is_passed(excluded):
    f, x = vectorize(search, excluded=excluded), np.array([1.5, 2.5])
    for _ in range(2):
        assert f(x, np.array([1, 2, 3, 4])).tolist() == [1, 2]
        assert f(x, t=[1, 2, 3, 4]).tolist() == [1, 2]
        assert f(x, np.arange(9.0)[::2]).tolist() == [1, 2]
        assert f(x, np.empty(0)).tolist() == [0, 0]


def test_an_excluded_array_is_bounds_checked_and_may_be_the_out():
    take, t = from_source("lambda i, t: t[i]", excluded=["t"]), np.arange(100)
    for _ in range(2):
        take(np.arange(100)[::-1], t, out=t)
    assert_array_equal(t, np.arange(100))
    with pytest.raises(IndexError):
        take([100], t)


def test_constants_that_compare_equal_are_told_apart():
    first = from_source(
        "lambda x, p: np.copysign(x, p[0]) if p[1] == 'sign' else p[0]", excluded=[1]
    )
    assert [first(1.0, (zero, "sign")) for zero in (0.0, -0.0)] == [1, -1]
    assert [first(1.0, (one, "")).dtype for one in (1, 1.0, True)] == ["i8", "f8", "?"]


def test_signature_with_a_scalar_result():
    f = vectorize(dot, signature=" (n), (n) -> () ")
    for _ in range(2):
        assert_allclose(f(ROWS, ROWS[0, 0]), np.vecdot(ROWS, ROWS[0, 0]))
        assert_allclose(f(ROWS.T, b=ROWS.T), np.vecdot(ROWS.T, ROWS.T))
        assert f([1.0, 2.0], [3.0, 4.0]) == 11
        assert_array_equal(f(np.empty((2, 0)), np.empty(0)), [0, 0])
    assert f(ROWS[0], [1, 0, 0, 0], where=[False, True, False]).tolist() == [0, 16, 0]


def test_signature_with_array_results():
    f, g = vectorize(reverse, signature="(n)->(n)"), vectorize(differences, signature="(n)->(),(m)")
    for rows in (ROWS, ROWS, ROWS.T, ROWS.T, ROWS[0, 0]):
        assert_array_equal(f(rows), rows[..., ::-1], strict=True)
        assert_array_equal(g(rows)[0], rows[..., 0])
        assert_array_equal(g(rows)[1], np.diff(rows))
    for _ in range(2):
        rows = ROWS.copy()
        assert_array_equal(f(rows, out=rows), ROWS[..., ::-1])
        assert_array_equal(f(ROWS, out=np.empty(ROWS.shape, "f4")), ROWS[..., ::-1])


@pytest.mark.parametrize(
    ("function", "signature", "arguments", "options", "error", "message"),
    [
        (dot, "(n),(n)->()", (ROWS, [1.0]), {}, ValueError, "'n' has size 1 in argument 'b' but 4"),
        (dot, "(3),(3)->()", (ROWS, ROWS), {}, ValueError, "but 3 in the signature"),
        (dot, "(n),(n)->()", (ROWS, 1.0), {}, ValueError, "argument 1 has 0 dimensions"),
        (dot, "(n)->()", (ROWS, ROWS), {}, TypeError, "lists 1 input, but the call has 2"),
        (differences, "(n)->(),(n)", (ROWS,), {}, ValueError, "size 3 in the result but 4"),
        (reverse, "(n)->(n)", (ROWS,), {"out": np.ones((2, 3, 1))}, ValueError, "out has shape"),
        (reverse, "(n)->(n)", (ROWS,), {"where": False}, TypeError, "core dimensions"),
    ],
)
def test_calls_that_do_not_fit_the_signature(
    function, signature, arguments, options, error, message
):
    with pytest.raises(error, match=message):
        vectorize(function, signature=signature)(*arguments, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"otypes": "float32"}, ValueError, "put names in a list"),
        ({"otypes": np.float32}, ValueError, "give a list"),
        ({"otypes": []}, ValueError, "is empty"),
        ({"otypes": [object]}, TypeError, "no dtype object"),
        ({"excluded": ["tt"]}, ValueError, "no parameter 'tt'; did you mean 't'"),
        ({"excluded": [2]}, ValueError, "no parameter 2"),
        ({"excluded": [1.0]}, TypeError, "names and positions"),
        ({"signature": "(n)(n)->()"}, ValueError, "not a valid signature"),
        ({"signature": "(n m)->()"}, ValueError, "not a valid signature"),
        ({"target": "cuda"}, TypeError, "target"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        vectorize(search, **options)


@pytest.mark.parametrize("first", [["float64(float64)"], "lambda x: x"])
def test_numbas_signatures_and_source_text_get_advice(first):
    with pytest.raises(TypeError, match="list none; for source text, use from_source"):
        vectorize(first)


def test_bfloat16_needs_tensors():
    with pytest.raises(TypeError, match="only torch tensors"):
        from_source("lambda x: x", otypes=["bfloat16"])([1.0])


def test_inspect():
    f = from_source("lambda x, y: x * y")
    assert "mul" in f.inspect("float32", np.float32)
    assert "cast" in f.inspect(np.ones(1, "i1"), float)
    assert "fmul" in f.inspect("float32", 2.0, stage="llvm")
    assert "mul" in f.inspect("float32", "bfloat16", stage="asm")
    assert "shared f32[:]" in vectorize(search, excluded=["t"]).inspect("f8", "f4")
    assert "load" in vectorize(dot, signature="(n),(n)->()").inspect("f8", "f8")
    with pytest.raises(ValueError, match="choose one of ir, llvm, asm, ptx"):
        f.inspect("f4", "f4", stage="sass")


def test_inspect_ptx_needs_no_gpu():
    ptx = from_source("lambda x: x * x").inspect("float32", stage="ptx", arch="sm_80")
    assert ".target sm_80" in ptx
    assert "mul.rn.f32" in ptx
