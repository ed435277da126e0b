"""Compiling an ONNX model and running it beside ONNX Runtime, for `irloom fuse`."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

import numpy as np

import onnx_analysis as oa
from graph_protocol import InputError
from irloom._commands.inputs import Arrays, fitted
from irloom._commands.trials.racing import Figures, is_rounding, race
from onnx_analysis.runtime import InferenceSession
from onnx_analysis.runtime._internal import example_feed, input_dtypes, reference

# ONNX Runtime's threads spin for about this long after a call, and would slow the next contender.
_REST_SECONDS = 0.05


def report(path: Path, pins: dict[str, Any], arrays: Arrays, *, as_json: bool) -> int:
    """Print how a model fares when compiled, and return the exit status."""
    model = oa.load(path)
    feed = example_feed(model, fitted(arrays, input_dtypes(model)), **pins)
    start = time.perf_counter()
    session = InferenceSession(model)
    try:
        actual = session.run(None, feed)
        compile_seconds = time.perf_counter() - start
        run_reference = reference(model, list(feed))
        expected = run_reference(list(feed.values()))
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{path}: the model fails on these inputs: {cause}") from error
    errors = list(map(_error, actual, expected))
    calls = [lambda: run_reference(list(feed.values())), lambda: session.run(None, feed)]
    before, after = race(calls, lambda: time.sleep(_REST_SECONDS), streak=5)
    largest = max((error for error, _ in errors), default=0.0)
    figures = Figures(compile_seconds, before, after, largest, all(fine for _, fine in errors))
    if as_json:
        print(figures.json("onnxruntime", explanation=session.explain()))
    else:
        print(figures.text(str(path), session.explain(), "ONNX Runtime"))
    return 0 if figures.matches else 1


def _error(actual: Any, expected: Any) -> tuple[float, bool]:
    """The largest difference, and whether rounding explains it."""
    if isinstance(expected, dict | list):
        pairs = [list(x.values() if isinstance(x, dict) else x) for x in (actual, expected)]
        errors = [_error(len(actual), len(expected)), *map(_error, *pairs)]
        return max(error for error, _ in errors), all(fine for _, fine in errors)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf, False
    differs = (actual != expected) & ((actual == actual) | (expected == expected))
    if not differs.any():
        return 0.0, True
    if expected.dtype.kind not in "biuf":
        return math.inf, False
    gaps = abs(actual[differs].astype(float) - expected[differs].astype(float))
    error = float(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).max())
    scale = float(abs(expected[np.isfinite(expected)].astype(float)).max(initial=0))
    return error, expected.dtype.kind == "f" and is_rounding(error, scale, expected.itemsize)
