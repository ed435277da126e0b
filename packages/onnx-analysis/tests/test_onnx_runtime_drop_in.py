"""The module in the place of `onnxruntime`. A test that takes `ort` also runs on the real one."""

import pickle
import queue
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as their_errors

import onnx_samples as samples
from graph_protocol import InputError
from onnx_analysis import runtime
from onnx_runtime_checks import kernels, normal

X = normal(2, 4)
RELU = "g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }"
SCALE = "g (float[N,4] x) => (float[N,4] y) { y = Mul(x, w) }"
UNIQUE = "g (float[N] x) => (float[M] y) { y = Unique(x) }"

either = pytest.mark.parametrize("ort", [onnxruntime, runtime], ids=["theirs", "ours"])
# The modules of the session, and of the objects that it is given.
mixed = pytest.mark.parametrize(
    ("ort", "objects"),
    [(onnxruntime, onnxruntime), (runtime, runtime), (runtime, onnxruntime)],
    ids=["theirs", "ours", "ours with theirs"],
)


def model(text, **weights):
    proto = samples.parse(text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    return proto.SerializeToString()


def with_external_weight(folder, weight):
    proto = onnx.load_from_string(model(SCALE, w=weight))
    onnx.save(
        proto, folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    return (folder / "m.onnx").read_bytes()


def run_python(code, folder):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "members"),
    [
        ("InferenceSession", "run_async io_binding set_providers get_provider_options _model_path"),
        ("SessionOptions", "add_session_config_entry graph_optimization_level"),
        ("RunOptions", "terminate add_run_config_entry"),
    ],
)
def test_the_members_that_libraries_read(name, members):
    made = getattr(runtime, name)(*[model(RELU)] if name == "InferenceSession" else [])
    assert [member for member in members.split() if not hasattr(made, member)] == []


@pytest.mark.parametrize(
    "name", ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "OrtMemType"]
)
def test_the_enumerations_have_the_same_numbers(name):
    ours, theirs = (getattr(module, name).__members__ for module in (runtime, onnxruntime))
    assert {k: int(x) for k, x in ours.items()} == {k: int(x) for k, x in theirs.items()}


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_the_options_have_the_same_defaults(name):
    ours, theirs = getattr(runtime, name)(), getattr(onnxruntime, name)()
    for attribute in filter(dir(theirs).__contains__, ours._DEFAULTS):
        value = getattr(theirs, attribute)
        assert getattr(ours, attribute) == getattr(value, "value", value), attribute


@either
def test_a_misspelt_or_mistyped_option_is_refused(ort):
    with pytest.raises(AttributeError, match="intra_op_threads"):
        ort.SessionOptions().intra_op_threads = 2
    with pytest.raises(TypeError):
        ort.SessionOptions().intra_op_num_threads = "2"


@either
def test_providers(ort, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(model(RELU))
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"], disabled_optimizers=[])
    session.set_providers([("CPUExecutionProvider", {})])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert session._model_path == str(path)
    assert "CPUExecutionProvider" in ort.get_available_providers()


@either
def test_none_is_no_input_and_one_element_is_a_scalar(ort):
    text = "g (int64 rate, int64[1] k) => (int64[1] y) <int64[1] k = {2}> { y = Mul(rate, k) }"
    feed = {"rate": [8000], "k": None, "speaker": None}
    assert ort.InferenceSession(model(text)).run(None, feed)[0].tolist() == [16000]


@either
def test_what_an_output_does_not_declare_is_inferred(ort):
    (output,) = ort.InferenceSession(model("g (float[N,3] x) => (y) { y = Neg(x) }")).get_outputs()
    assert (output.type, output.shape) == ("tensor(float)", ["N", 3])


@mixed
def test_terminate_cancels_a_call(ort, objects):
    session, options = ort.InferenceSession(model(RELU)), objects.RunOptions()
    options.terminate = True
    with pytest.raises(their_errors.Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    np.testing.assert_array_equal(session.run(None, {"x": X}, options)[0], np.maximum(X, 0))


@mixed
def test_options_fix_a_dimension_and_replace_a_weight(ort, objects):
    options, weight = objects.SessionOptions(), normal(4, seed=1)
    options.add_free_dimension_override_by_name("N", 2)
    options.add_initializer("w", value := objects.OrtValue.ortvalue_from_numpy(weight))
    session = ort.InferenceSession(model(SCALE, w=normal(4)), options)
    assert session.get_inputs()[0].shape == [2, 4]
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X * value.numpy())
    with pytest.raises(their_errors.InvalidArgument):
        session.run(None, {"x": normal(3, 4)})


@mixed
@pytest.mark.parametrize("way", ["folder", "arrays", "contents"])
def test_bytes_with_external_weights(ort, objects, way, tmp_path):
    options, weight = objects.SessionOptions(), normal(4)
    encoded, contents = with_external_weight(tmp_path, weight), weight.tobytes()
    value = objects.OrtValue.ortvalue_from_numpy(weight)
    if way == "folder":
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(tmp_path))
    elif way == "arrays":
        options.add_external_initializers(["w"], [value])
    else:
        options.add_external_initializers_from_files_in_memory(["w.bin"], [contents], [16])
    session = ort.InferenceSession(encoded, options)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X * weight)
    if objects is runtime:
        assert kernels(session)


def test_our_options_reach_the_runtime_when_it_must_run_the_whole_model(tmp_path):
    options = runtime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = runtime.InferenceSession(model(RELU), options)
    session.run(None, {"x": X})
    assert session.end_profiling() == str(*tmp_path.iterdir())
    with pytest.raises(InputError, match="enable_profiling"):
        runtime.InferenceSession(model(RELU), options, fallback=False)


@mixed
def test_values_go_in_and_come_out(ort, objects):
    array = X.copy()
    value = objects.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type()) == ([2, 4], "tensor(float)")
    assert value.data_ptr() == array.ctypes.data
    value.update_inplace(-X)
    (result,) = ort.InferenceSession(model(RELU)).run_with_ort_values(["y"], {"x": value})
    np.testing.assert_array_equal(result.numpy(), np.maximum(-X, 0))


def test_the_runtimes_session_takes_our_values():
    feed = {"x": runtime.OrtValue.ortvalue_from_numpy(X)}
    (result,) = onnxruntime.InferenceSession(model(RELU)).run_with_ort_values(["y"], feed)
    np.testing.assert_array_equal(result.numpy(), np.maximum(X, 0))


@either
def test_a_binding_reads_and_writes_the_callers_memory(ort):
    text = "g (float[N,4] x) => (float[N,4] y, float[N,4] z) { y = Relu(x)  z = Neg(x) }"
    session, x, y = ort.InferenceSession(model(text)), X.copy(), np.empty_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        x *= -2
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, np.maximum(x, 0))
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-x, y])


def test_an_output_may_be_bound_to_an_input():
    text = "g (float[N,N] x) => (float[N,N] y) { y = Transpose(x) }"
    session = runtime.InferenceSession(model(text))
    binding, value = session.io_binding(), runtime.OrtValue.ortvalue_from_numpy(normal(40, 40))
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(value.numpy(), normal(40, 40).T)


@either
def test_a_buffer_of_the_wrong_size_is_refused_and_left_as_it_was(ort):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session, small = ort.InferenceSession(model(RELU), options), np.full((1, 4), 7, "f")
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(small))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert (small == 7).all()


def test_another_device_is_refused_by_name():
    with pytest.raises(RuntimeError, match="'cuda'"):
        runtime.OrtValue.ortvalue_from_numpy(X, "cuda")


def test_run_async_gives_its_callback_the_results_or_the_error():
    session, calls = runtime.InferenceSession(model(RELU)), queue.Queue()
    session.run_async(None, {"x": X}, lambda *arguments: calls.put(arguments), "good")
    (result,), tag, error = calls.get(timeout=60)
    np.testing.assert_array_equal(result, np.maximum(X, 0))
    assert (tag, error) == ("good", "")
    session.run_async(None, {"x": X.T}, lambda *arguments: calls.put(arguments), "bad")
    assert "'x' must have the shape" in calls.get(timeout=60)[2]


@either
def test_handlers_for_the_runtimes_errors_catch_ours(ort, tmp_path):
    with pytest.raises(their_errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "missing.onnx")
    with pytest.raises(their_errors.InvalidProtobuf):
        ort.InferenceSession(b"\xff\xff\xff not a model")
    with pytest.raises(their_errors.InvalidArgument):
        ort.InferenceSession(model(RELU)).run(None, {"x": X.T})


def test_an_error_survives_a_pickle():
    with pytest.raises(InputError) as caught:
        runtime.InferenceSession(model(RELU)).run(None, {})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (caught.type, "the input 'x' is missing")


class Labelled(runtime.InferenceSession):
    def __init__(self, label):
        super().__init__(model(RELU))
        self.label = label


def test_a_subclass_survives_a_pickle():
    copy = pickle.loads(pickle.dumps(Labelled("first")))
    assert (type(copy), copy.label) == (Labelled, "first")
    np.testing.assert_array_equal(copy.run(None, {"x": X})[0], np.maximum(X, 0))


def test_our_class_in_the_runtimes_place_still_hands_nodes_to_it(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", runtime.InferenceSession)
    session = onnxruntime.InferenceSession(model(UNIQUE))
    assert session.run(None, {"x": np.float32([1, 1])})[0].tolist() == [1]


@pytest.mark.parametrize(
    "switch",
    [
        "runtime.replace_onnxruntime()",
        "sys.modules['onnxruntime'] = runtime",
    ],
)
def test_a_library_that_imports_onnxruntime_gets_our_sessions(switch, tmp_path):
    (tmp_path / "m.onnx").write_bytes(model(UNIQUE))
    code = f"""if True:
        import sys
        from onnx_analysis import runtime
        {switch}
        import onnxruntime
        session = onnxruntime.InferenceSession("m.onnx", onnxruntime.SessionOptions())
        assert "Unique: there is no kernel" in session.explain()
        assert session.run(None, {{"x": [1, 1]}})[0].tolist() == [1]"""
    run_python(code, tmp_path)


def test_without_onnxruntime_a_library_gets_our_module(tmp_path):
    (tmp_path / "m.onnx").write_bytes(model(RELU))
    code = """if True:
        import sys
        sys.modules["onnxruntime"] = None
        from onnx_analysis import runtime
        runtime.replace_onnxruntime()
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = onnxruntime.InferenceSession("m.onnx", options)
        assert session.run(None, {"x": [[-1, 0, 1, 2]]})[0].tolist() == [[0, 0, 1, 2]]
        assert issubclass(InvalidArgument, ValueError)
        assert not any("onnxruntime/" in str(module) for module in list(sys.modules.values()))"""
    run_python(code, tmp_path)
