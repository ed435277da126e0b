"""ONNX's own operator tests, through `Backend`."""

import os
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.runner import Runner

from graph_protocol import InputError
from long_runs import IS_LONG
from onnx_analysis.runtime import Backend
from onnx_runtime_checks import reference

# There ONNX Runtime crashes on some of the cases, as it loads them.
UNDER_WINE = "WINEPREFIX" in os.environ
# Running the tests with UPDATE_COMPILED_CASES=1 writes it again.
LIST = Path(__file__).with_name("compiled_cases.txt")


@pytest.fixture(scope="module")
def cases():
    pytest.importorskip("onnx", "1.24")  # older cases predate corrections to the standard
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    found = [x for x in found if "bernoulli" not in x.name]  # they expect NumPy's very draws
    # An expanded case repeats another in simpler operators, and they take most of the time.
    step = 1 if IS_LONG or os.environ.get("UPDATE_COMPILED_CASES") else 5
    return [x for n, x in enumerate(found) if "_expanded" not in x.name or n % step == 0]


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def difference(case, results):
    try:
        Runner.assert_similar_outputs(arrays(case.data_sets[0][1]), results, case.rtol, case.atol)
    except AssertionError as error:
        return f"{case.name}: {' '.join(str(error).split())[:200]}"
    return None


@pytest.mark.hypothesis  # so that `nox -s fuzz` runs all the cases
def test_the_listed_cases_compile_none_is_wrong_and_the_rest_run_as_in_the_runtime(cases):
    compiled, handed, wrong = set(), 0, []
    for case in cases:
        inputs = arrays(case.data_sets[0][0])
        try:
            results = Backend.prepare(case.model, fallback=False).run(inputs)
            compiled.add(case.name)
        except InputError as error:
            assert "cannot be compiled" in str(error), case.name
            if UNDER_WINE or not runs_in_the_runtime(case, inputs):
                continue
            results = Backend.prepare(case.model).run(inputs)
            handed += 1
        wrong.append(difference(case, results))
    assert not any(wrong), "\n".join(filter(None, wrong))
    if os.environ.get("UPDATE_COMPILED_CASES"):
        LIST.write_text("\n".join(sorted(compiled)) + "\n")
    assert not listed(cases) - compiled
    assert handed > 60 or UNDER_WINE


def test_the_listed_cases_with_their_inputs_as_weights(cases):
    names, wrong = listed(cases), []
    for case in cases:
        if case.name in names and "_expanded" not in case.name:
            model = onnx.ModelProto.FromString(case.model.SerializeToString())
            for value, array in zip(model.graph.input, arrays(case.data_sets[0][0]), strict=True):
                weight = onnx.numpy_helper.from_array(np.asarray(array), value.name)
                model.graph.initializer.append(weight)
            del model.graph.input[:]
            wrong.append(difference(case, Backend.prepare(model, fallback=False).run([])))
    assert len(wrong) > 500
    assert not any(wrong), "\n".join(filter(None, wrong))


def listed(cases):
    """Those of this version's cases that are known to compile."""
    return set(LIST.read_text().split()) & {case.name for case in cases}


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
