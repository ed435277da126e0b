import functools

import numpy as np
import onnx
import pytest

import graph_protocol as gp
import onnx_analysis as oa
import onnx_downloads
import onnx_samples as samples

pytestmark = pytest.mark.models
RANDOM = np.random.default_rng(0)


def fetch(name, *arguments):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("pip" if name == "silero" else "huggingface_hub")
    try:
        return getattr(onnx_downloads, name)(*arguments)
    except onnx_downloads.Offline as reason:
        pytest.skip(str(reason))


@functools.cache
def real(name):
    return oa.load(fetch(name))


def silero_feeds(length=576, batch=1):
    shapes = {"input": (batch, length), "state": (2, batch, 128)}
    return shapes, {name: RANDOM.normal(size=s).astype(np.float32) for name, s in shapes.items()}


def assert_shapes_match_the_runtime(report, proto, feeds):
    """Every value of the main graph, made an output, is what the report says or leaves open."""
    rows = [tensor for row in report.nodes if row.scope == 0 for tensor in row.outputs]
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=row.name) for row in rows)
    for row, array in zip(rows, samples.run(proto, **feeds), strict=True):
        assert row.dtype == array.dtype.name, row.name
        pairs = zip(row.shape, array.shape, strict=True)
        assert all(ours in (None, theirs) for ours, theirs in pairs), row.name


@pytest.mark.parametrize(
    ("name", "nodes", "subgraphs", "depth", "captures"),
    [("silero", 689, 50, 4, 88), ("minilm", 637, 0, 0, 0), ("piper", 6423, 0, 0, 0)],
)
def test_structure_and_no_false_errors(name, nodes, subgraphs, depth, captures):
    model = real(name)
    scopes, usage = gp.walk(oa.OnnxGraph(model.graph)), oa.analyze_implicit_usage(model.graph)
    assert sum(len(scope.nodes()) for scope in scopes) == nodes
    assert max(scope.path().count("_branch(") for scope in scopes) == depth
    assert (len(usage), sum(map(len, usage.values()))) == (subgraphs, captures)
    assert oa.check(model) == []


@pytest.mark.parametrize("variant", ["16k_op15", "16k_sequence", "half", "op18_ifless"])
def test_no_false_errors_in_other_exports(variant):
    findings = oa.check(oa.load(fetch("silero", f"silero_vad_{variant}.onnx")))
    assert [finding for finding in findings if finding.severity == "error"] == []


def test_silero_report():
    report = oa.analyze(real("silero"), silero_feeds()[0], {"sr": 16000})
    # The STFT over four frames, four convolutions, one LSTM step and the head.
    encoder = 3 * (4 * 129 * 128 + 2 * 128 * 64 + 64 * 64 + 64 * 128)
    assert report.macs == 4 * 258 * 256 + encoder + 2 * 512 * 128 + 128
    running = [row for row in report.nodes if row.live_bytes is not None]
    assert all(tensor.nbytes is not None for row in running for tensor in row.outputs)
    notes = [row.note for row in running if row.op == "If"]
    assert notes[0] == "decided by the value of input 'sr'"
    assert all(note.startswith("decided by") for note in notes)
    assert any("dimension" in note and "'input'" in note for note in notes)


@pytest.mark.parametrize(("rate", "length", "batch"), [(16000, 576, 1), (8000, 288, 3)])
def test_silero_specialized_has_no_if_and_equal_outputs(rate, length, batch):
    shapes, feeds = silero_feeds(length, batch)
    proto = samples.valid(oa.specialize(real("silero"), shapes, {"sr": rate}))
    assert "If" not in samples.operators(proto)
    expected = samples.run(fetch("silero"), sr=np.int64(rate), **feeds)
    for ours, theirs in zip(samples.run(proto, **feeds), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    optimised = samples.session(proto, optimise=True).run(None, feeds)
    np.testing.assert_allclose(optimised[0], expected[0], atol=1e-5)
    assert_shapes_match_the_runtime(oa.analyze(oa.load(proto)), proto, feeds)


@pytest.mark.parametrize("pinned", ["shapes", "values"])
def test_silero_partly_specialized(pinned):
    shapes, feeds = silero_feeds()
    feeds["sr"] = np.array(16000)
    pins = {"shapes": shapes, "values": {"sr": 16000}}
    proto = samples.valid(oa.specialize(real("silero"), **{pinned: pins[pinned]}))
    assert samples.operators(proto).count("If") < 25
    found = samples.run(proto, **{value.name: feeds[value.name] for value in proto.graph.input})
    np.testing.assert_array_equal(found[0], samples.run(fetch("silero"), **feeds)[0])


def test_silero_extracted_whole_and_from_inside_a_branch():
    model, (_, feeds) = real("silero"), silero_feeds()
    whole = samples.valid(oa.extract(model, ["input", "state", "sr"], ["output"]))
    expected = samples.run(fetch("silero"), sr=np.int64(16000), **feeds)[0]
    np.testing.assert_array_equal(samples.run(whole, sr=np.int64(16000), **feeds)[0], expected)
    name = "If_0_then_branch__Inline_0__/stft/Conv_output_0"
    stft = samples.valid(oa.extract(model, ["input"], [name]))
    assert samples.run(stft, input=feeds["input"])[0].shape == (1, 258, 4)


def minilm_macs(batch, length):
    return 6 * batch * length * (4 * 384**2 + 2 * 384 * 1536 + 2 * length * 384)


def test_minilm():
    report = oa.analyze(real("minilm"), shapes={"input_ids": (2, 16)})
    proto = onnx.load(fetch("minilm"))
    assert report.macs == minilm_macs(2, 16)
    assert report.parameter_bytes == sum(len(t.raw_data) for t in proto.graph.initializer)
    assert report.peak_bytes is not None
    feeds = {value.name: np.ones((2, 16), np.int64) for value in proto.graph.input}
    assert_shapes_match_the_runtime(report, proto, feeds)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 40), (2, 500)])
def test_minilm_costs_are_formulas(batch, length):
    sizes = {"batch_size": batch, "sequence_length": length}
    macs, peak = (eval(formula, {}, sizes) for formula in samples.costs(real("minilm")))
    assert (macs, peak) == (
        minilm_macs(batch, length),
        oa.analyze(real("minilm"), sizes).peak_bytes,
    )


def test_minilm_specialized_has_no_shape_arithmetic():
    proto = samples.valid(oa.specialize(real("minilm"), {"input_ids": (2, 16)}))
    assert not {"Shape", "Concat", "Constant"} & set(samples.operators(proto))
    assert len(proto.graph.node) <= 317
    feeds = {value.name: RANDOM.integers(2, size=(2, 16)) for value in proto.graph.input}
    np.testing.assert_array_equal(
        samples.run(proto, **feeds), samples.run(fetch("minilm"), **feeds)
    )


def test_minilm_costs_the_same_once_the_runtime_has_fused_it(tmp_path):
    path, runtime = fetch("minilm"), pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    model = oa.load(tmp_path / "fused.onnx")
    assert any(node.domain == "com.microsoft" for node in model.graph)
    report = oa.analyze(model, shapes={"input_ids": (2, 16)})
    assert (report.macs, report.findings) == (minilm_macs(2, 16), ())


def test_piper_names_what_its_length_depends_on():
    shapes = {"input": (1, 8)}
    report = oa.analyze(real("piper"), shapes)
    assert report.macs is None
    frames = report.unknown["macs"].split("'")[-2]

    proto = onnx.load(fetch("piper"))
    proto.graph.output.append(onnx.ValueInfoProto(name=frames))
    feeds = {"input": np.arange(8)[None], "input_lengths": [8], "scales": np.float32([0, 1, 0])}
    audio, count = samples.run(proto, **feeds)
    report = oa.analyze(real("piper"), shapes, {frames: count})
    assert report.macs is not None
    assert report.outputs[0].shape == audio.shape
    assert_shapes_match_the_runtime(report, proto, feeds)
