"""ONNX's own operator tests, through `Backend`."""

import os
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.runner import Runner

from graph_protocol import InputError
from onnx_analysis.runtime import Backend
from onnx_runtime_checks import reference

# There ONNX Runtime crashes on some of the cases, as it loads them.
UNDER_WINE = "WINEPREFIX" in os.environ


@pytest.fixture(scope="module")
def cases():
    pytest.importorskip("onnx", "1.24")  # older cases predate corrections to the standard
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def difference(case, results):
    try:
        Runner.assert_similar_outputs(arrays(case.data_sets[0][1]), results, case.rtol, case.atol)
    except AssertionError as error:
        return f"{case.name}: {' '.join(str(error).split())[:200]}"
    return None


def test_most_cases_compile_none_is_wrong_and_the_rest_run_as_in_the_runtime(cases):
    compiled, handed, wrong = 0, 0, []
    for case in cases:
        inputs = arrays(case.data_sets[0][0])
        try:
            results = Backend.prepare(case.model, fallback=False).run(inputs)
            compiled += 1
        except InputError as error:
            assert "cannot be compiled" in str(error), case.name
            if UNDER_WINE or not runs_in_the_runtime(case, inputs):
                continue
            results = Backend.prepare(case.model).run(inputs)
            handed += 1
        wrong.append(difference(case, results))
    assert not any(wrong), "\n".join(filter(None, wrong))
    assert compiled > 0.6 * len(cases)
    assert handed > 100 or UNDER_WINE


def runs_in_the_runtime(case, inputs):
    inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
    feed = dict(zip((x.name for x in case.model.graph.input), inputs, strict=True))
    try:
        return not difference(case, reference(case.model).run(None, feed))
    except Exception:  # The runtime lacks the opset, or a type.
        return False


def test_one_node():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    outputs = Backend.run_node(node, [np.float32([1, 5]), np.float32(3)], fallback=False)
    assert outputs["y"].tolist() == [1, 3]
    assert not Backend.supports_device("CUDA")
