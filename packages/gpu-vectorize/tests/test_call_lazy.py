"""A call that runs later keeps all that its function read when the call was made."""

import pickle
import sys
import types

import numpy as np
import pytest

from gpu_vectorize import numba_compat, vectorize

LIMIT = 0
TABLE = np.zeros(2)
OPTIONS = {"limits": [0]}
settings = types.ModuleType("lazy_settings")


class Model:
    shared = 0

    def __init__(self):
        self.inner = types.SimpleNamespace(bias=0)

    def __call__(self, x):
        return x + self.inner.bias + LIMIT


MODEL = Model()


@vectorize
def helper(x):
    return x + LIMIT


def everything(x, given):
    return (
        MODEL(helper(x)) + TABLE[1] + OPTIONS["limits"][0] + settings.shift + Model.shared + given.k
    )


def lazily(library, function, *more):
    """A function that computes a call on three numbers, which is made now."""
    x = np.arange(3.0)
    if library == "polars":
        pl = pytest.importorskip("polars")
        expression = function(pl.col("x"), *more)
        return lambda: pl.DataFrame({"x": x}).select(expression).to_series().to_numpy()
    x = pytest.importorskip("dask.array").from_array(x, 2)
    if library == "xarray":
        x = pytest.importorskip("xarray").DataArray(x)
    result = function(x, *more)
    return (pickle.loads(pickle.dumps(result)) if library == "pickled" else result).compute


@pytest.mark.parametrize("library", ["dask", "xarray", "pickled", "polars"])
def test_a_later_change_does_not_reach_a_lazy_call(library, monkeypatch):
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    function, given, calls = vectorize(everything), types.SimpleNamespace(), []
    for value in (1, 2, 3):
        monkeypatch.setitem(globals(), "LIMIT", value)
        TABLE[1], OPTIONS["limits"][0], settings.shift = 10 * value, 100 * value, 1000 * value
        MODEL.inner.bias, Model.shared, given.k = 10**4 * value, 10**5 * value, 10**6 * value
        calls.append((lazily(library, function, given), function(np.arange(3.0), given)))
    for compute, expected in calls:
        np.testing.assert_array_equal(compute(), expected)


def test_methods_and_ported_functions_keep_their_globals_too(monkeypatch):
    x = pytest.importorskip("dask.array").ones(3, chunks=2)
    add = numba_compat.vectorize(lambda a, b: a + b + LIMIT)
    lazy = add(x, 1, dtype="float64"), add.reduce(x)
    monkeypatch.setitem(globals(), "LIMIT", 5)
    assert [each.compute().tolist() for each in lazy] == [[2, 2, 2], 3]


def test_an_unchanged_function_is_compiled_once_for_many_lazy_calls():
    x = pytest.importorskip("dask.array").ones(3)
    function = vectorize(lambda x: MODEL(x) + TABLE[0])
    function(x)
    (first,) = function._snapshots.values()
    function(x + 1)
    assert all(entry is first for entry in function._snapshots.values())


def test_a_pickle_keeps_scipys_functions_and_numpys_otypes():
    logsumexp = pytest.importorskip("scipy.special").logsumexp
    whole = np.vectorize(lambda x: x / 2, otypes=[int])
    function = vectorize(lambda x: logsumexp([x, x]) + whole(x))
    assert pickle.loads(pickle.dumps(function))(3.0) == function(3.0)
