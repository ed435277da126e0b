"""Polars and Arrow keep their types and their nulls, as their own operators do."""

import numpy as np
import pytest

pytest.importorskip("polars")
pytest.importorskip("pyarrow")

import polars as pl
import pyarrow as pa
from polars.testing import assert_frame_equal, assert_series_equal

from gpu_vectorize import from_source

subtract = from_source("lambda a, b: a - b")
both = from_source("lambda a, b: (a + b, a < b)")
take = from_source("lambda i, t: t[i]", excluded=["t"])
total = from_source("lambda a: a.sum()", signature="(n)->()")
centred = from_source("lambda a: a - a.mean()", signature="(n)->(n)")
BIG = 2**53 + 1
FRAME = pl.DataFrame(
    {"n": [BIG, None, 3, 4], "x": pl.Series([1, 2, None, np.nan], dtype=pl.Float32)}
)


@pytest.mark.parametrize("name", FRAME.columns)
def test_a_series(name):
    assert_series_equal(subtract(FRAME[name], 1), FRAME[name] - 1)
    assert_series_equal(subtract(FRAME[name][:0], 1), FRAME[name][:0])


def test_frames_go_by_column():
    assert_frame_equal(subtract(FRAME, FRAME.reverse()), FRAME - FRAME.reverse())
    assert both(FRAME, 2)[1]["n"].to_list() == [False, None, False, False]
    assert total(pl.DataFrame({"a": [1, 2], "b": [10, 20]})).to_list() == [11, 22]
    with pytest.raises(ValueError, match="same columns"):
        subtract(FRAME, FRAME.select("n"))


def test_the_function_does_not_run_on_a_null():
    assert take(pl.Series([None, None], dtype=pl.Int8), np.zeros(0)).to_list() == [None, None]
    assert from_source("lambda b: not b")(pl.Series([True, None])).to_list() == [False, None]


def test_expressions():
    n, x = pl.col("n"), pl.col("x")
    lazy = FRAME.lazy().select(subtract(pl.all(), 1))
    assert lazy.collect_schema() == FRAME.schema
    assert_frame_equal(lazy.collect(), FRAME.select(pl.all() - 1))
    assert_frame_equal(FRAME.select(subtract(n, b=x.min())), FRAME.select(n - x.min()))
    assert_frame_equal(FRAME.select(subtract(n, np.arange(4))), FRAME.select(n - pl.int_range(4)))
    fields = FRAME.select(both(n, 4)).unnest("n")
    assert_frame_equal(fields, FRAME.select(field_0=n + 4, field_1=n < 4))


def test_an_expression_says_why_it_does_not_compile():
    expression = from_source("lambda x: np.fft.fft(x)")(pl.col("x"))
    with pytest.warns(RuntimeWarning, match="fft"), pytest.raises(pl.exceptions.PolarsError):
        FRAME.select(expression)


def test_with_a_signature_an_expression_takes_each_group_whole():
    frame, v = pl.DataFrame({"k": [0, 1, 0, 1], "v": [1.0, 2.0, 4.0, 8.0]}), pl.col("v")
    groups = frame.group_by("k", maintain_order=True)
    assert_frame_equal(groups.agg(total(v)), groups.agg(v.sum()))
    assert_frame_equal(frame.select(centred(v).over("k")), frame.select((v - v.mean()).over("k")))


def test_a_column_of_arrays_has_a_core_dimension():
    assert total(pl.Series(np.arange(6).reshape(3, 2))).to_list() == [1, 5, 9]


def test_arrow():
    column = pa.array([0, BIG, None])[1:]
    assert subtract(column, 0) == pa.array([BIG, None])
    assert subtract(pa.chunked_array([column, column]), 1) == pa.chunked_array(
        [[BIG - 1, None]] * 2
    )
    assert both(pa.array([True, None]), False)[0] == pa.array([True, None])
    table = pa.table({"n": column, "x": pa.array([1, 2], pa.float32())})
    assert subtract(table, 0) == table
    assert subtract(table.to_batches()[0], 0) == table.to_batches()[0]
    assert subtract(pl.Series([None, 1, 1]), pa.array([1, None, 1])) == pa.array([None, None, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: subtract(pl.Series("s", ["a"]), 1), TypeError, "cast 's' to numbers"),
        (lambda: subtract(pa.array(["a"]), 1), TypeError, "no Arrow type string"),
        (lambda: subtract(FRAME["x"], 1j), TypeError, "no complex numbers"),
        (lambda: subtract(FRAME["x"], 1, out=np.zeros(4)), TypeError, "out="),
        (lambda: total(FRAME["n"]), ValueError, "fill them first"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("table", [pl.DataFrame, pa.table])
def test_tables_with_a_core_dimension_are_matched_by_name(table):
    a, b = table({"a": [1.0], "b": [10.0]}), table({"b": [1.0], "a": [0.0]})
    difference = from_source("lambda a, b: a - b", signature="(n),(n)->(n)")
    assert difference(a, b).equals(table({"a": [1.0], "b": [9.0]}))
    with pytest.raises(ValueError, match="same columns"):
        difference(a, table({"a": [1.0], "c": [2.0]}))
    second = from_source("lambda a, b: b + a.sum()", signature="(n),(m)->(m)")
    assert second(a, table({"c": [1.0], "d": [2.0]})).equals(table({"c": [12.0], "d": [13.0]}))
