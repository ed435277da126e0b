"""ONNX's own operator tests, as an independent source of valid models and right answers."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_analysis as oa
import onnx_samples as samples


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


@pytest.fixture(scope="module")
def nested_cases(cases):
    found = [case for case in cases if any(True for _ in samples.subgraphs(case.model.graph))]
    assert len(found) > 20
    return found


def arrays(values, data):
    """The plain tensors among a case's inputs or outputs, by name."""
    pairs = zip(values, data, strict=True)
    return {
        value.name: onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item
        for value, item in pairs
        if type(value.type) is ir.TensorType
    }


def pins(model, inputs):
    """The shape of every input, and the value of those that can decide a shape."""
    given = arrays(model.graph.inputs, inputs)
    decisive = {n: a for n, a in given.items() if a.dtype.kind in "biu" or a.size <= 8}
    numeric = {name: array for name, array in decisive.items() if array.dtype.kind in "biuf"}
    return {"shapes": {name: array.shape for name, array in given.items()}, "values": numeric}


def test_captures_match_an_independent_walker(nested_cases):
    for case in nested_cases:
        expected = list(map(samples.free_names, samples.subgraphs(case.model.graph)))
        assert samples.capture_names(oa.load(case.model)) == expected, case.name


def test_no_false_errors_and_no_wrong_shapes(cases):
    exact = total = 0
    for case in cases:
        model, (inputs, outputs) = oa.load(case.model), case.data_sets[0]
        for value in model.graph.outputs:
            value.shape = None
        report = oa.analyze(model, **pins(model, inputs))
        assert [str(f) for f in report.findings if f.severity == "error"] == [], case.name
        assert report.macs is not None, case.name
        shapes = {row.name: row.shape for row in report.outputs}
        for name, array in arrays(model.graph.outputs, outputs).items():
            total += 1
            exact += shapes[name] == array.shape
            if shapes[name] is not None:
                pairs = zip(shapes[name], array.shape, strict=True)
                assert all(ours in (None, theirs) for ours, theirs in pairs), case.name
    # The rest depend on floats, strings or images that are not pinned.
    assert exact > 0.97 * total


def test_specialized_cases_give_the_expected_outputs(nested_cases):
    pytest.importorskip("onnxruntime")
    compared = 0
    for case in nested_cases:
        model, (inputs, outputs) = oa.load(case.model), case.data_sets[0]
        assert [f for f in oa.check(model) if f.severity == "error"] == [], case.name
        proto = ir.to_proto(oa.specialize(model, **pins(model, inputs)))
        onnx.checker.check_model(proto)
        feeds = dict(zip((value.name for value in model.graph.inputs), inputs, strict=True))
        feeds = {k: np.asarray(v) if isinstance(v, np.generic) else v for k, v in feeds.items()}
        try:
            samples.session(case.model).run(None, feeds)
        except Exception:  # The runtime lacks the opset, or a type.
            continue
        found = samples.session(proto).run(None, {v.name: feeds[v.name] for v in proto.graph.input})
        for ours, theirs in zip(found, outputs, strict=True):
            pairs = zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]
            for actual, expected in pairs:
                np.testing.assert_allclose(
                    actual, expected, rtol=1e-2, atol=1e-3, err_msg=case.name
                )
        compared += 1
    assert compared > 10
