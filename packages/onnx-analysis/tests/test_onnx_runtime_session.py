"""`InferenceSession` as users call it."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_analysis as oa
import onnx_downloads
import onnx_samples as samples
from gpu_vectorize._runtime import executable
from graph_protocol import InputError
from onnx_analysis.runtime import InferenceSession
from onnx_runtime_checks import agreeing, assert_same, kernels, normal, reference
from tensor_runs import counting_launches


def layers(middle="h = Relu(a)", width=8):
    """Two products around one other node."""
    model = samples.parse(f"""g (float[n,{width}] x) => (float[n,{width}] y, float[n,{width}] h) {{
        a = MatMul(x, w)  {middle}  y = MatMul(h, w) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(width, width), "w"))
    return model


FEED = {"x": normal(5, 8)}
UNKNOWN = "h = com.microsoft.QuickGelu(a)"


@pytest.mark.parametrize("form", ["path", "text", "bytes", "proto", "ir"])
def test_each_form_of_a_model_and_its_pickle(form, tmp_path):
    model = layers()
    onnx.save(model, path := tmp_path / "model.onnx")
    forms = {"path": path, "text": str(path), "bytes": path.read_bytes(), "proto": model}
    session = InferenceSession(forms.get(form) or oa.load(path), providers=["CPUExecutionProvider"])
    path.unlink()
    for each in session, pickle.loads(pickle.dumps(session)):
        assert_same(each.run(None, FEED), reference(model).run(None, FEED))
        assert kernels(each)


def test_the_interface_is_the_runtimes():
    model = samples.parse("""g (float[n,?,3] x, int64 k, seq(float) s, float[1] w)
        => (float[n,?,3] y) <float[1] w = {2}> { y = Mul(x, w) }""")
    model.producer_name, model.model_version = "maker", 7
    model.metadata_props.add(key="names", value="a b")
    ours, theirs = InferenceSession(model), reference(model)
    for method in "get_inputs", "get_outputs", "get_overridable_initializers":
        described = [
            [(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs)
        ]
        assert described[0] == described[1]
    for field, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), field)


def test_outputs_by_name_are_new_arrays():
    model = samples.parse("""g (float[2] x) => (float[2] x, float[2] w, int64 n, float[2] y)
        <float[2] w = {1, 2}> { n = Size(x)  y = Add(x, w) }""")
    session, x = agreeing(model, {"x": normal(2)}), normal(2)
    for result in session.run(None, {"x": x}):
        result[...] = 0
    assert_same(
        session.run(["y", "w"], {"x": x}),
        [normal(2) + np.float32([1, 2]), np.float32([1, 2])],
    )


def test_a_default_can_be_overridden():
    model = samples.parse("""g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}>
        { v = Neg(w)  y = Mul(x, v) }""")
    agreeing(model, {"x": normal(2)}, {"w": normal(2, seed=1), "x": normal(2)}, {"x": normal(2)})


def test_inputs_in_any_layout_and_of_any_size():
    unaligned = np.frombuffer(b"\0" + normal(5, 8).tobytes(), "f", offset=1).reshape(5, 8)
    arrays = (
        normal(8, 6).T,
        normal(9, 16)[::-2, ::2],
        unaligned,
        normal(0, 8),
        normal(1, 8).tolist(),
    )
    agreeing(layers(), *({"x": x} for x in arrays))


@pytest.mark.parametrize(
    ("outputs", "feed", "words"),
    [
        (None, {}, "the input 'x' is missing"),
        (None, {**FEED, "xx": 1}, "no input 'xx'; did you mean 'x'"),
        (None, {"x": np.ones((5, 8))}, "'x' must be float32, not float64"),
        (None, {"x": normal(5, 7)}, r"'x' must have the shape \[n, 8\], not \[5, 7\]"),
        (None, {"x": normal(8)}, "'x' must have the shape"),
        (None, {"x": "text"}, "'x' is no array of float32"),
        (["z"], FEED, "no output 'z'; it has 'y', 'h'"),
    ],
)
def test_a_wrong_call_names_the_input(outputs, feed, words):
    with pytest.raises(InputError, match=words):
        InferenceSession(layers()).run(outputs, feed)


def test_shapes_that_disagree_name_the_node_and_the_inputs():
    session = InferenceSession(samples.parse("g (float[n] a, float[n] b) => (y) { y = Add(a, b) }"))
    with pytest.raises(InputError, match=r"g/Add\(y\): .* 'a' \[2\], 'b' \[3\]"):
        session.run(None, {"a": normal(2), "b": normal(3)})


def test_an_unsound_model_is_refused_when_loaded():
    with pytest.raises(InputError, match="'nope' is read but not defined"):
        InferenceSession(samples.parse(samples.UNDEFINED_NAME))


@pytest.mark.parametrize(
    "node", ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, u)"]
)
@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_an_index_out_of_range_raises(node, index):
    model = samples.parse(
        f"g (float[3] x, int64[1] i) => (y) <float[1] u = {{9}}> {{ y = {node} }}"
    )
    session = agreeing(model, {"x": normal(3), "i": np.array([-3])})
    with pytest.raises(IndexError, match="an index in 'i' is out of range"):
        session.run(None, {"x": normal(3), "i": np.array([index])})


def test_threads_share_a_session_while_its_plans_are_dropped(monkeypatch):
    monkeypatch.setattr(executable, "_MOST_BOUND", 3)
    monkeypatch.setattr(executable, "_MOST_CLASSES", 1)
    session, feeds = (
        InferenceSession(layers()),
        [{"x": normal(n % 7 + 1, 8, seed=n)} for n in range(60)],
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    theirs = reference(layers())
    for feed, result in zip(feeds, results, strict=True):
        assert_same(result, theirs.run(None, feed))


def test_dask_workers():
    distributed = pytest.importorskip("dask.distributed")
    session = InferenceSession(layers())
    with distributed.Client(n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
        assert_same(client.submit(session.run, None, FEED).result(), session.run(None, FEED))


def test_branches_on_shapes_and_on_data():
    model = samples.parse("""g (float[n] x) => (y) <int64 two = {2}, float zero = {0}> {
        size = Size(x)  short = Less(size, two)
        y = If(short) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) {
            total = ReduceSum<keepdims=0>(x)  positive = Greater(total, zero)
            b = If(positive) <then_branch = u () => (c) { c = Mul(x, total) },
                else_branch = v () => (d) { d = Concat<axis=0>(x, x) }> }> }""")
    agreeing(model, *({"x": np.float32(x)} for x in ([1], [1, 2], [1, -2], [5, 2], [2])))


def test_functions_with_attributes_defaults_and_omitted_operands():
    model = samples.parse(
        """g (float[n] x) => (y) <float top = {0.3}> { a = l.f<slope=0.5>(x)  y = l.f(a, top) }"""
        + samples.FUNCTION
        + """f <slope: float = 0.25> (x, high) => (y) {
            r = LeakyRelu<alpha: float = @slope>(x)  y = Clip(r, , high) }"""
    )
    agreeing(model, {"x": normal(20)})


@pytest.mark.parametrize("name", ["CAPTURES", "GRAPH_BY_REFERENCE", "UNSORTED"])
def test_hard_models(name):
    model = samples.parse(getattr(samples, name))
    made = {
        x.name: np.ones([n or 1 for n in x.shape], bool if "bool" in x.type else "f")
        for x in reference(model).get_inputs()
    }
    with counting_launches() as launches:
        agreeing(model, made)
    assert launches.called


@pytest.mark.usefixtures("fused_operators_fall_back")
def test_a_small_model_with_an_unknown_operator_is_handed_over_whole():
    session = agreeing(layers(UNKNOWN), FEED, fallback=True)
    assert "com.microsoft.QuickGelu: there is no kernel for it" in session.explain()
    assert "2 x MatMul: too little work" in session.explain()


@pytest.mark.usefixtures("fused_operators_fall_back")
@pytest.mark.parametrize("is_external", [False, True])
def test_a_large_model_is_cut_around_an_unknown_operator(is_external, tmp_path):
    model, feeds = (
        layers(UNKNOWN + "  unused = MatMul(w, w)", width=512),
        [{"x": normal(n, 512)} for n in (200, 3)],
    )
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=is_external)
    session = agreeing(path, *feeds, fallback=True)
    assert session.explain().count(", compiled:") == 2
    assert "QuickGelu: there is no kernel for it" in session.explain()
    assert kernels(session)


def test_an_operator_that_turns_out_to_have_no_kernel():
    model = samples.parse("""g (uint8[1,1,2,2] x) => (y) <float[4] s = {1, 1, 2, 2}>
        { y = Resize<mode="linear">(x, , s) }""")
    feed = {"x": np.uint8([[[[1, 50], [9, 200]]]])}
    assert "it interpolates integers" in agreeing(model, feed, fallback=True).explain()
    with pytest.raises(InputError, match="Resize: it interpolates integers"):
        InferenceSession(model, fallback=False).run(None, feed)


def test_without_fallback_the_error_lists_the_operators(monkeypatch):
    model = layers("i = Unique(a)  h = Det(a)")
    with pytest.raises(
        InputError, match=r"pass fallback=True.*\n +Unique, Det: there is no kernel"
    ):
        InferenceSession(model, fallback=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"install onnxruntime.*\n +Unique, Det"):
        InferenceSession(model)


@pytest.mark.parametrize("middle", ["h = Relu(a)", "h = com.microsoft.QuickGelu(a)"])
@pytest.mark.usefixtures("symlinks", "fused_operators_fall_back")
def test_external_weights_behind_links_as_in_a_hub_cache(middle, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(layers(middle, 32), blobs / "m.onnx", save_as_external_data=True, location="m.data")
    for name in "m.onnx", "m.data":
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"blob{name}"))
    session, feed = (
        pickle.loads(pickle.dumps(InferenceSession(snapshot / "m.onnx"))),
        {"x": normal(9, 32)},
    )
    assert_same(session.run(None, feed), reference(layers(middle, 32)).run(None, feed))


def test_options_and_providers():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with pytest.warns(UserWarning, match="not through CUDAExecutionProvider"):
        session = InferenceSession(layers(), options, [("CUDAExecutionProvider", {})])
    assert_same(session.run(None, FEED), reference(layers()).run(None, FEED))
    assert session.get_providers() == ["CPUExecutionProvider"]


def downloaded(name):
    try:
        return getattr(onnx_downloads, name)()
    except onnx_downloads.Offline as reason:
        pytest.skip(str(reason))


@pytest.mark.models
def test_minilm_needs_no_fallback():
    def feed(*shape):
        words = np.random.default_rng(0).integers(1000, 20_000, shape)
        return {
            "input_ids": words,
            "attention_mask": np.sign(words % 5),
            "token_type_ids": words % 2,
        }

    session = agreeing(downloaded("minilm"), feed(1, 16), feed(3, 37), feed(1, 2))
    assert {"attention", "Mul_Add_layer_norm", "MatMul_Add_gelu"} <= {
        x.name for x in kernels(session)
    }


@pytest.mark.models
def test_silero_is_one_plan_at_either_rate():
    feeds = [
        {"input": normal(n, size), "state": normal(2, n, 128), "sr": np.array(rate)}
        for n, size, rate in ((1, 576, 16000), (3, 288, 8000))
    ]
    session = agreeing(downloaded("silero"), *feeds, tolerance=1e-4)
    with counting_launches() as launches:
        session.run(None, feeds[0])
    assert launches.call_count == 1


@pytest.mark.models
def test_piper_needs_no_fallback():
    feeds = [
        {"input": np.arange(10, 10 + n)[None], "input_lengths": np.array([n]), "scales": scales}
        for n, scales in ((30, np.float32([0, 1, 0])), (41, np.float32([0, 0.8, 0])))
    ]
    agreeing(downloaded("piper"), *feeds, tolerance=2e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete a mapped file")
def test_the_files_may_be_deleted_before_the_first_call(tmp_path):
    text = "g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    w = np.arange(1024, dtype=np.float32).reshape(32, 32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    session = InferenceSession(tmp_path / "m.onnx", fallback=False)
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).unlink()
    np.testing.assert_array_equal(session.run(None, {"x": np.eye(32, dtype=np.float32)})[0], w)
