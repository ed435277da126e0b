"""Decoders whose caches are updated in place, against ONNX Runtime with caches that are copied."""

import numpy as np
import onnx
import onnxruntime
import pytest

from gpu_vectorize._runtime.profiling import Stopwatch
from onnx_analysis.runtime import InferenceSession, OrtValue
from onnx_runtime_checks import normal

HEADER = '<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>'
CACHES = "float[b, 2, p, 16] keys, float[b, 2, p, 16] values"
RESULTS = "float[b, ?, ?] y, float[b, 2, t, 16] all_keys, float[b, 2, t, 16] all_values"
# As torch's exporter writes attention.
CONCATENATING = f"""{HEADER} g (float[b, 2, n, 16] x, {CACHES}) => ({RESULTS})
    <float scale = {{0.5}}, int64[3] flat = {{0, 0, -1}}> {{
    new = Tanh(x)
    all_keys = Concat<axis = 2>(keys, x)
    all_values = Concat<axis = 2>(values, new)
    turned = Transpose<perm = [0, 1, 3, 2]>(all_keys)
    scaled = Mul(turned, scale)
    scores = MatMul(x, scaled)
    weights = Softmax(scores)
    heads = MatMul(weights, all_values)
    y = Reshape(heads, flat)
}}"""
# As onnxruntime-genai's builder does.
GROUPED = f"""{HEADER} g (float[b, n, 128] x, {CACHES}, int32[b] last, int32 total)
    => ({RESULTS}) {{
    y, all_keys, all_values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
        x, "", "", keys, values, last, total)
}}"""


def sessions(text):
    data = onnx.parser.parse_model(text).SerializeToString()
    return InferenceSession(data, fallback=False), onnxruntime.InferenceSession(data)


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def bytes_moved(call):
    token = Stopwatch.current.set(watch := Stopwatch(tuple))
    call()
    Stopwatch.current.reset(token)
    return sum(work.nbytes for work in watch.laps)


@pytest.fixture(scope="module")
def concatenating():
    return sessions(CONCATENATING)


def with_values(session, x, keys, values):
    feed = {"x": OrtValue.ortvalue_from_numpy(x), "keys": keys, "values": values}
    return session.run_with_ort_values(None, feed)


def with_binding(session, x, keys, values):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_input("keys", keys)
    binding.bind_ortvalue_input("values", values)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    return binding.get_outputs()


def plainly(session, x, keys, values):
    return session.run(None, {"x": x, "keys": keys, "values": values})


def caches(length):
    return [normal(2, 2, length, 16, seed=seed) for seed in (1, 2)]


@pytest.mark.parametrize("step", [with_values, with_binding])
def test_a_cache_in_values_grows_and_each_value_stays(concatenating, step):
    ours, theirs = concatenating
    expected = [[None, *caches(20)]]
    actual = [[None, *map(OrtValue.ortvalue_from_numpy, caches(20))]]
    for n in range(70):
        x, parent = normal(2, 2, 3 if n == 5 else 1, 16, seed=n), -3 if n % 9 == 8 else -1
        actual.append(step(ours, x, *actual[parent][1:]))
        expected.append(plainly(theirs, x, *expected[parent][1:]))
        if n == 30:  # a write reaches the next step, and no earlier one
            actual[-1][1].numpy()[:, :, 2] = expected[-1][1][:, :, 2] = 1
    for values, arrays in zip(actual[1:], expected[1:], strict=True):
        assert [each.shape() for each in values] == [list(each.shape) for each in arrays]
        assert all(each.numpy().flags.c_contiguous for each in values)
        assert_close([each.numpy() for each in values], arrays)


def test_a_cache_in_values_is_read_once_and_not_copied(concatenating):
    (ours, _), x, past = concatenating, normal(2, 2, 1, 16), caches(500)
    _, *grown = with_values(ours, x, *map(OrtValue.ortvalue_from_numpy, past))
    results = []
    assert bytes_moved(lambda: results.extend(with_values(ours, x, *grown))) < 2.1 * past[0].nbytes
    assert results[1]._held.memory is grown[0]._held.memory


def test_run_gives_arrays_of_their_own(concatenating):
    (ours, theirs), x, past = concatenating, normal(2, 2, 1, 16), caches(20)
    _, *grown = with_values(ours, x, *map(OrtValue.ortvalue_from_numpy, past))
    _, *first = plainly(ours, x, *grown)
    _, *second = plainly(ours, x, *first)
    assert second[0].flags.c_contiguous
    assert not np.shares_memory(first[0], second[0])
    for _ in range(3):
        _, *past = plainly(theirs, x, *past)
    assert_close(second, past)


def test_a_buffer_that_is_bound_as_past_and_present_is_updated_in_place():
    ours, theirs = sessions(GROUPED)
    shared, past = ([np.zeros((2, 2, n, 16), np.float32) for _ in range(2)] for n in (4000, 0))
    binding, lengths = ours.io_binding(), np.int32([0, 0])
    for name, array in zip(("keys", "values"), shared, strict=True):
        binding.bind_cpu_input(name, array)
        binding.bind_output(f"all_{name}", "cpu", 0, np.float32, array.shape, array.ctypes.data)
    binding.bind_output("y")
    for n, added in enumerate([[7, 4], *[[1, 1]] * 4]):
        lengths = lengths + np.int32(added)
        feed = {"x": normal(2, max(added), 128, seed=n), "last": lengths - 1}
        feed["total"] = np.array(lengths.max())
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        moved = bytes_moved(lambda: ours.run_with_iobinding(binding))
        assert moved < shared[0].nbytes / 4
        y, *past = theirs.run(None, feed | dict(zip(("keys", "values"), past, strict=True)))
        for row, (count, length) in enumerate(zip(added, lengths, strict=True)):
            assert_close([binding.get_outputs()[-1].numpy()[row, :count]], [y[row, :count]])
            assert_close(*([x[row, :, :length] for x in each] for each in (shared, past)))


def test_an_output_that_overwrites_an_input_waits_for_its_readers():
    ours, _ = sessions(f"""{HEADER} g (float[n, n] x) => (float[n, n] y, float[n, n] z) {{
        y = Transpose(x)
        z = MatMul(y, x)
    }}""")
    x = normal(40, 40)
    old, binding = x.copy(), ours.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(x))
    binding.bind_output("z")
    ours.run_with_iobinding(binding)
    assert_close([x, binding.get_outputs()[1].numpy()], [old.T, old.T @ old])
