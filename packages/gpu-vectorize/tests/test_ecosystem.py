"""pandas, xarray, Dask and pickle, against the same formula in their own operators."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_vectorize import from_source

subtract = from_source("lambda a, b: a - b")
both = from_source("lambda a, b: (a + b, a < b)")
take = from_source("lambda i, t: t[i]", excluded=["t"])
spread = from_source("lambda a: a[-1] - a[0]", signature="(n)->()")
pairs = from_source(
    """
def pairs(a):
    out = np.empty(len(a) - 1)
    for i in range(len(out)):
        out[i] = a[i] + a[i + 1]
    return out
""",
    signature="(n)->(m)",
)
GRID = np.arange(12.0).reshape(3, 4) ** 2


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def xr():
    return pytest.importorskip("xarray")


@pytest.fixture
def da():
    return pytest.importorskip("dask.array")


@pytest.mark.parametrize("ufuncs", [None, lambda *args, **kwargs: NotImplemented])
def test_a_foreign_array_is_refused_if_it_has_arithmetic_of_its_own(ufuncs):
    pd = pytest.importorskip("pandas")

    class Plain:
        def __array__(self, dtype=None, copy=None):
            return np.ones(2)

    class Length(Plain):
        __array_ufunc__ = ufuncs

    add = from_source("lambda a, b: a + b")
    assert add(Plain(), pd.array([1.0, 2.0], "Float64")).tolist() == [2, 3]
    for other in (1.0, np.ones(2), np.ma.ones(2), pd.Series([1.0, 2.0])):
        with pytest.raises(TypeError, match="Length has arithmetic of its own"):
            add(other, Length())


def test_series_are_aligned_and_keep_their_labels(pd):
    a = pd.Series([1, 2, 3], list("cab"), name="x")
    others = [2, a, a[::-1], pd.Series([5.0, 7.0], list("bz"), name="y"), np.arange(3)]
    for b in others:
        pd.testing.assert_series_equal(subtract(a, b), a - b)
    pd.testing.assert_series_equal(both(2, b=a)[1], a > 2)
    pd.testing.assert_index_equal(
        subtract(pd.Index([1, 2], name="i"), 1), pd.Index([0, 1], name="i")
    )
    assert subtract(a, 1, where=pd.Series({"b": True})).to_dict() == {"a": 0, "b": 2, "c": 0}
    with pytest.raises(ValueError, match="the labels have"):
        subtract(a, np.ones((2, 3)))


def test_frames_keep_their_labels_and_each_columns_dtype(pd):
    plain = pd.DataFrame(GRID, list("xyz"), list("abcd"))
    mixed = plain.astype({"a": "int8", "b": "float32", "c": "Int64"})
    for a in (plain, mixed):
        for b in (2, plain[::-1], GRID):
            pd.testing.assert_frame_equal(subtract(a, b), a - b)
        pd.testing.assert_frame_equal(both(a, 9)[1], a < 9)
    pd.testing.assert_frame_equal(subtract(plain, plain.loc["y"][::-1]), plain - plain.loc["y"])
    pd.testing.assert_series_equal(spread(plain), plain["d"] - plain["a"])


def test_missing_values_stay_missing_and_are_not_computed(pd):
    index = pd.Series([1, None, 0], dtype="Int64")
    expected = pd.Series([7.0, None, 5.0], dtype="Float64")
    pd.testing.assert_series_equal(take(index, pd.Series([5.0, 7.0], ["p", "q"])), expected)


def test_xarray_broadcasts_by_name(xr):
    a = xr.DataArray(GRID, {"y": [10, 20, 30]}, ["y", "x"], name="a", attrs={"units": "m"})
    for b in (2, a.T, a.isel(x=0), a.isel(y=[2, 0]), GRID):
        xr.testing.assert_identical(subtract(a, b), np.subtract(a, b))
    dataset = xr.Dataset({"a": a, "n": a.astype("int8")})
    xr.testing.assert_equal(both(dataset, 9)[1], dataset < 9)
    xr.testing.assert_equal(spread(a), a[:, -1] - a[:, 0])
    assert pairs(a).dims == ("y", "m")
    assert take(xr.DataArray([3, 0], dims="k"), a[0]).to_dict()["data"] == [9, 0]


@pytest.fixture
def climate(xr):
    values = np.random.default_rng(0).integers(0, 99, (4, 3, 2)).astype(float)
    return xr.DataArray(values, {"time": range(4), "lat": [5, 6, 7]}, ["time", "lat", "lon"], "t")


total = from_source("lambda a: a.sum()", signature="(n)->()")
running = from_source("lambda a: (a.cumsum(), a.max())", signature="(n)->(n),()")


def test_dim_names_the_core_dimensions(xr, da, climate):
    for x in climate, climate.chunk(2):
        for dim in "time", ["lat"], {"n": "time"}, ["time", "lon"]:
            xr.testing.assert_identical(
                total(x, dim=dim), x.sum("time" if dim == {"n": "time"} else dim)
            )
        xr.testing.assert_identical(running(x, dim="time")[0], x.cumsum("time"))
    assert pairs(climate, dim={"n": "time", "m": "gap"}).dims == ("lat", "lon", "gap")
    weighted = from_source("lambda a, w, k: a @ w * k", signature="(n),(n),()->()")
    weights, scale = climate.isel(lon=0).T[:, ::-1], climate.isel(time=0, lat=0, drop=True)
    found = weighted(climate, weights, scale, dim="time")
    xr.testing.assert_equal(found, (climate * weights).sum("time") * scale)
    corner = from_source("lambda a: a[1, 0]", signature="(n,m)->()")
    xr.testing.assert_equal(
        corner(climate, dim=["lon", "time"]), climate[0, :, 1].drop_vars("time")
    )


def test_dim_of_a_dataset(xr, climate):
    dataset = xr.Dataset({"t": climate, "u": climate.T[0], "height": climate.sum("time")})
    xr.testing.assert_equal(total(dataset, dim="time"), dataset.sum("time"))
    sums, greatest = running(dataset, dim="time")
    xr.testing.assert_equal(sums, dataset.cumsum("time").assign_coords(time=dataset.time))
    xr.testing.assert_equal(greatest, dataset.max("time"))


def test_a_bad_dim_is_refused(climate):
    for call, error, text in [
        (lambda: total(climate, dim="day"), ValueError, "no dimension 'day' among"),
        (lambda: running(climate, dim=["time", "lat"]), ValueError, "a name for each"),
        (lambda: total(climate, dim={"k": "time"}), ValueError, "the signature's: n"),
        (lambda: total(climate, dim="time", axis=0), TypeError, "dim or axis"),
        (lambda: total(climate.values, dim="time"), TypeError, "use axis"),
        (lambda: total(climate.to_dataset()), TypeError, "with dim="),
        (lambda: subtract(climate, 1, dim="time"), TypeError, "needs core dimensions"),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_dask_stays_lazy(da):
    def refuse(chunk):
        raise AssertionError("a chunk was computed")

    lazy = da.from_array(GRID, 2).map_blocks(refuse, meta=GRID[:0, :0])
    total, less = both(lazy, 1)
    assert (total.dtype, less.dtype, less.chunks) == (float, bool, lazy.chunks)
    assert pairs(lazy).shape == (3, 3)


def test_dask_results(da):
    a = da.from_array(GRID.astype("f4"), (2, 3))
    for b in (1.5, GRID, GRID[0].tolist(), a[:, :1], a.rechunk((1, 4))):
        expected = a.compute() - (b.compute() if isinstance(b, da.Array) else b)
        assert subtract(a, b).dtype == expected.dtype
        assert_array_equal(subtract(a, b).compute(), expected, strict=True)
    assert_array_equal(subtract(a, 1, where=a > 9).compute(), np.where(GRID > 9, GRID - 1, 0))
    assert_array_equal(subtract(a[a > 9], 1).compute(), a[a > 9].compute() - 1)
    assert_array_equal(pairs(a).compute(), GRID[:, 1:] + GRID[:, :-1])
    assert take(da.from_array([3, 0, 1], 2), a[0]).compute().tolist() == [9, 0, 1]
    with pytest.raises(TypeError, match="out= cannot be used"):
        subtract(a, 1, out=GRID.copy())


def test_dask_inside_xarray(xr, da):
    result = subtract(xr.DataArray(GRID, dims=["y", "x"]).chunk(2), 1)
    assert isinstance(result.data, da.Array)
    assert_array_equal(result, GRID - 1)


SCRIPT = """
import pickle, sys
import numpy as np
from gpu_vectorize import vectorize

OFFSET = 10

def shifted(x):
    return x + OFFSET

@vectorize(otypes="f", excluded=["t"], doc="Looks up.")
def f(i, t, scale=2):
    return shifted(t[i]) * scale

sys.stdout.buffer.write(pickle.dumps(f))
"""


def test_a_function_from_main_pickles_with_what_it_needs(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    pickled = subprocess.run([sys.executable, script], capture_output=True, check=True).stdout
    script.unlink()
    f = pickle.loads(pickled)
    assert_array_equal(f([1, 0], [1, 2]), np.float32([24, 22]), strict=True)
    assert (f.__name__, f.__doc__) == ("f", "Looks up.")
    assert pickle.loads(pickled) is f  # so that a worker compiles once, not once for each task


def test_the_cluster_example(repository):
    pytest.importorskip("distributed")
    command = [sys.executable, repository / "examples" / "dask_cluster.py", "--size", "400"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    assert "2 worker processes" in output
    assert "The same as in one process: True" in output


def test_importing_loads_no_array_library():
    script = (
        "import sys, gpu_vectorize as g; g.from_source('lambda x: x')([1]); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "gpu_vectorize" in loaded.split()
    assert not {"torch", "cupy", "pandas", "xarray", "dask", "numpy.ma"} & set(loaded.split())


def test_pandas_aligns_only_the_axes_that_a_signature_relates(pd):
    s, frame = pd.Series([1.0, 2, 3, 10, 20]), pd.DataFrame(GRID, [*"abc"], [*"wxyz"])
    effect = from_source("lambda a, b: a.mean() - b.mean()", signature="(n),(m)->()")
    assert effect(s[s < 5], s[s > 5]) == -13
    scaled = from_source("lambda row, k: row * k", signature="(n),()->(n)")
    by_row = pd.Series([3.0, 2, 1], [*"cba"])
    pd.testing.assert_frame_equal(scaled(frame, by_row), frame.mul(by_row, axis=0))
    product = from_source("lambda a, b: a @ b", signature="(n,k),(k,m)->(n,m)")
    pd.testing.assert_frame_equal(product(frame, frame.T[::-1]), frame @ frame.T)
    second = from_source("lambda a, b: b - a.sum()", signature="(n),(m)->(m)")
    pd.testing.assert_series_equal(second(s[:2], s[3:]), s[3:] - 3)


def test_xarray_does_not_align_two_core_dimensions_of_one_name(xr):
    series = xr.DataArray([1.0, 2, 3, 10, 20], {"time": range(5)})
    second = from_source("lambda a, b: b - a.sum()", signature="(n),(m)->(m)")
    xr.testing.assert_identical(second(series[:3], series[3:]), series[3:] - 6)
