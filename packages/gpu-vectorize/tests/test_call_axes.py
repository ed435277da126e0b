"""axis, axes, keepdims, dtype and the methods of a ufunc, against NumPy's own ufuncs."""

import functools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_vectorize import from_source

dot = from_source("lambda a, b: (a * b).sum()", signature="(n),(n)->()")
total = from_source("lambda a: a.sum()", signature="(n)->()")
running = from_source("lambda a, k: a.cumsum() * k", signature="(n),()->(n)")
matmul = from_source("lambda a, b: a @ b", signature="(n,k),(k,m)->(n,m)")
add = from_source("lambda a, b: a + b", identity=0)
subtract = from_source("lambda a, b: a - b")
CUBE = np.arange(36.0).reshape(3, 4, 3) ** 2 % 17
same = functools.partial(assert_array_equal, strict=True)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize(
    "where", [{}, {"axis": 0}, {"axis": -2}, {"axes": [0, -3]}, {"axes": [(1,), (1,)]}]
)
def test_a_core_dimension_anywhere(where, keepdims):
    want = np.vecdot(CUBE, CUBE + 1, keepdims=keepdims, **where)
    same(dot(CUBE, CUBE + 1, keepdims=keepdims, **where), want)
    out = np.zeros_like(want)
    assert dot(CUBE, CUBE + 1, keepdims=keepdims, out=out, **where) is out
    same(out, want)


def test_outputs_with_core_dimensions():
    axes = [(0, 1), (1, 2), (2, 0)]
    same(matmul(CUBE, CUBE, axes=axes), np.matmul(CUBE, CUBE, axes=axes))
    same(running(CUBE, 2.0, axis=0), CUBE.cumsum(0) * 2)
    same(running(CUBE.tolist(), k=2.0, axes=[1, (), 0]), CUBE.cumsum(1).transpose(1, 0, 2) * 2)


@pytest.mark.parametrize("axis", [None, (0, 2), (2, 1), (1,), ()])
def test_one_core_dimension_over_several_axes(axis):
    same(total(CUBE, axis=axis), CUBE.sum(axis))
    same(total(CUBE, axis=axis, keepdims=True), CUBE.sum(axis, keepdims=True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: add(CUBE, CUBE, axis=0), TypeError, "need core dimensions"),
        (lambda: total(CUBE, axis=3), np.exceptions.AxisError, "out of bounds"),
        (lambda: total(CUBE, axis=(0, 0)), ValueError, "repeated"),
        (lambda: total(CUBE, axis=1.0), TypeError, "integer"),
        (lambda: total(CUBE, axis=0, axes=[0]), TypeError, "not both"),
        (lambda: total(CUBE, axes=0), TypeError, "must be a list"),
        (lambda: dot(CUBE, CUBE, axes=[0]), ValueError, "needs 3 entries"),
        (lambda: dot(CUBE, CUBE, axes=[0, (0, 1)]), ValueError, "for 1 core dimension"),
        (lambda: matmul(CUBE, CUBE, axis=0), TypeError, "use axes"),
        (lambda: running(CUBE, 1, keepdims=True), TypeError, "outputs with none"),
        (lambda: running(CUBE, 1, axis=None), ValueError, "one integer"),
        (lambda: total(CUBE, keepdims=True, out=CUBE.copy()), ValueError, "must have size 1"),
        (lambda: add(CUBE, CUBE, dtype=int), TypeError, "same_kind"),
        (lambda: total.reduce(CUBE), TypeError, "no core dimensions"),
        (lambda: from_source("lambda x: x").reduce(CUBE), ValueError, "two arguments"),
        (lambda: from_source("lambda a, b: (a, b)").reduce(CUBE), ValueError, "one result"),
        (lambda: subtract.reduce(CUBE[:0]), ValueError, "without an identity"),
        (lambda: subtract.reduce(CUBE, where=CUBE > 0), ValueError, "needs initial"),
        (lambda: add.reduce(CUBE, where=CUBE), TypeError, "must be boolean"),
        (lambda: add.accumulate(1.0), TypeError, "scalar"),
        (lambda: from_source("lambda a, b: a", identity="0"), TypeError, "must be a number"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_functions_own_parameter_comes_first():
    f = from_source("lambda x, axis=0, dtype=1: x + axis * dtype")
    assert f(np.ones(2), axis=2, dtype=3).tolist() == [7, 7]


def test_dtype_converts_the_arguments_before_the_function_runs():
    x = np.int8([100, 120])
    same(add(x, x, dtype="f4"), np.add(x, x, dtype="f4"))
    same(add(x, 1, dtype=complex), np.add(x, 1, dtype=complex))
    same(add(x, x, dtype=None), x + x)
    same(dot(x, x, dtype="i4", axis=0), np.vecdot(x, x, dtype="i4"))
    same(running(x, 2, dtype="i2"), np.int16([200, 440]))
    same(from_source("lambda z: abs(z)")([3 + 4j], dtype="f4"), np.float32([5]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": -1, "keepdims": True},
        {"axis": 1, "initial": 5},
        {"dtype": "f4"},
        {"where": CUBE[0] > 3, "initial": 1},
    ],
)
def test_reduce_goes_from_left_to_right(options):
    same(subtract.reduce(CUBE, **options), np.subtract.reduce(CUBE, **options))


def test_reduce_starts_from_the_identity():
    copy = pickle.loads(pickle.dumps(add))
    same(copy.reduce(CUBE[:0]), np.zeros((4, 3)))
    same(add.reduce(CUBE, axis=None), CUBE.sum())
    same(add.reduce(CUBE, (0, 2), out=np.empty(4)), CUBE.sum((0, 2)))
    assert add.reduce(3.0) == 3


def test_a_fold_has_the_type_that_the_function_gives():
    x = np.array([[8, 2, 4]])
    same(from_source("lambda a, b: a / b").accumulate(x, 1), np.divide.accumulate(x, 1))
    same(from_source("lambda a, b: a != 0 and b != 0").reduce(x, 1), np.logical_and.reduce(x, 1))
    same(add.reduce(np.int8([100, 100]), dtype="i8"), np.int64(200))


def test_accumulate_and_outer():
    same(subtract.accumulate(CUBE), np.subtract.accumulate(CUBE))
    same(subtract.accumulate(CUBE[:, :0], 1), CUBE[:, :0])
    same(
        subtract.outer(CUBE[0], [1, 2], dtype="f4"), np.subtract.outer(CUBE[0], [1, 2], dtype="f4")
    )


def test_tensors():
    torch = pytest.importorskip("torch")
    t = torch.from_numpy(CUBE)
    assert torch.equal(total(t, axis=(0, 2), keepdims=True), t.sum((0, 2), keepdim=True))
    assert torch.equal(add.accumulate(t, 1), t.cumsum(1))
    assert torch.equal(add.reduce(t, where=t[0] > 3), (t * (t[0] > 3)).sum(0))
    x = torch.ones(2, requires_grad=True)
    add.outer(x, t[0, 0].float(), dtype=torch.float64).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_xarray_reduces_and_rolls():
    xr = pytest.importorskip("xarray")
    data = xr.DataArray(CUBE, dims=("time", "lat", "lon"))
    xr.testing.assert_equal(data.reduce(total, "time"), data.sum("time"))
    xr.testing.assert_equal(data.reduce(total, ["time", "lon"]), data.sum(["time", "lon"]))
    xr.testing.assert_equal(data.rolling(lat=2).reduce(total), data.rolling(lat=2).sum())
    xr.testing.assert_equal(data.coarsen(lat=2).reduce(total), data.coarsen(lat=2).sum())
    xr.testing.assert_equal(running(data, 1, axis=0), data.cumsum("time"))


def test_dask_and_pandas():
    da, pd = pytest.importorskip("dask.array"), pytest.importorskip("pandas")
    lazy = da.from_array(CUBE, chunks=2)
    same(total(lazy, axis=0, dtype="f4").compute(), CUBE.sum(0, dtype="f4"))
    same(subtract.reduce(lazy, 1).compute(), np.subtract.reduce(CUBE, 1))
    frame = pd.DataFrame(CUBE[0], columns=list("abc"))
    pd.testing.assert_series_equal(total(frame, axis=0), frame.sum())
    pd.testing.assert_frame_equal(add.accumulate(frame), frame.cumsum())


def test_a_subclass_wraps_a_result_with_core_dimensions():
    class Tagged(np.ndarray):
        pass

    assert type(running(CUBE.view(Tagged), 1)) is Tagged
