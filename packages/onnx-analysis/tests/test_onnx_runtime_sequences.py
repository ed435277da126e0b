"""Recurrent layers, Fourier transforms, selection, sampling and random numbers."""

import numpy as np
import pytest

import onnx_samples as samples
from graph_protocol import InputError
from onnx_analysis.runtime import InferenceSession
from onnx_runtime_checks import agreeing, assert_same, normal, reference
from tensor_runs import counting_launches


def model(text, **weights):
    return samples.with_weights(samples.parse(text, opset=20), **weights)


def compiled(text, **weights):
    return InferenceSession(model(text, **weights), fallback=False)


@pytest.mark.parametrize(
    ("op", "attributes", "last"),
    [
        ("LSTM", 'direction="bidirectional", clip=0.7', ", h, p"),
        ("LSTM", 'direction="reverse", input_forget=1', ""),
        ("GRU", 'direction="bidirectional", linear_before_reset=1', ""),
        ("GRU", 'activations=["HardSigmoid", "Elu"], activation_alpha=[0.3, 0.5]', ""),
        ("RNN", 'direction="bidirectional", activations=["Relu", "Relu"]', ""),
    ],
)
def test_a_recurrent_layer_is_one_plan_for_sequences_of_any_lengths(op, attributes, last):
    ways, sums = 1 + ("bidirectional" in attributes), 10 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    results = "y, a, c" if op == "LSTM" else "y, a"
    text = f"""g (float[T,N,6] x, int32[N] n, float[{ways},N,10] h) => ({results})
        {{ {results} = {op}<hidden_size=10, {attributes}>(x, w, r, b, n, h{last}) }}"""
    shapes = {"w": (sums, 6), "r": (sums, 10), "b": (2 * sums,), "p": (30,)}
    weights = {name: normal(ways, *shape) / 3 for name, shape in shapes.items()}
    feeds = [
        {"x": normal(max(n), len(n), 6), "n": np.int32(n), "h": normal(ways, len(n), 10)}
        for n in ([5, 2, 0, 4, 1], [9, 30, 3, 30, 7, 1])
    ]
    session = agreeing(model(text, **weights), *feeds)
    with counting_launches() as launches, pytest.raises(IndexError, match="sequence_lens"):
        session.run(None, feeds[0] | {"n": np.int32([6, 1, 1, 1, 1])})
    assert launches.call_count == 1


def test_a_quantised_lstm_is_that_of_its_dequantised_weights():
    head = 'g (float[T,1,12] x) => (y) { y = %s<hidden_size=8, direction="bidirectional">(%s) }'
    w, r = ((normal(2, n, 32) * 30).astype(np.int8) for n in (12, 8))
    scale, zero = abs(normal(2, 32)) / 99, np.zeros((2, 32), np.int8)
    text = head % ("com.microsoft.DynamicQuantizeLSTM", "x, w, r, , , , , , s, z, s, z")
    feed, floats = (
        {"x": normal(9, 1, 12)},
        (q * scale[:, None] for q in (w, r)),
    )
    session = agreeing(model(text, w=w, r=r, s=scale, z=zero), feed, tolerance=0.03)
    plain = model(head % ("LSTM", "x, w, r"), w=next(floats).mT, r=next(floats).mT)
    assert_same(session.run(None, feed), reference(plain).run(None, feed))


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1]


@pytest.mark.parametrize(("length", "type_"), [(420, "float"), (67, "float"), (6, "double")])
def test_transforms_of_real_and_complex_signals(length, type_):
    session = compiled(f"""g ({type_}[N,{length},1] x, {type_}[N,{length},2] z)
            => (half, back, inverse) <int64 n = {{{length}}}> {{
        half = DFT<onesided=1>(x)  back = DFT<onesided=1, inverse=1>(half, n)
        inverse = DFT<inverse=1>(z) }}""")
    x, z = (normal(5, length, n).astype("f" if type_ == "float" else "d") for n in (1, 2))
    half, back, inverse = session.run(None, {"x": x, "z": z})
    tolerance = 30 * np.finfo(x.dtype).eps
    expected = np.fft.rfft(x[..., 0].astype(float))
    np.testing.assert_allclose(as_complex(half), expected, atol=tolerance * length**0.5)
    np.testing.assert_allclose(back, x, atol=tolerance)
    np.testing.assert_allclose(as_complex(inverse), np.fft.ifft(as_complex(z)), atol=tolerance)


def test_the_phase_of_a_silent_frame_is_a_number_as_in_the_runtime():
    text = """g (float[1,N] x) => (y) <int64 step = {5}> { y = STFT(x, step, window) }"""
    window = np.hanning(21)[:20].astype("f")
    silence = {"x": np.full((1, 50), -0.03, "f")}
    session = agreeing(model(text, window=window), {"x": normal(1, 333)}, silence)
    (spectrum,) = session.run(None, silence)
    assert spectrum.any(axis=-1).all()
    assert (spectrum[:, :, 0, 1] > 0).all()


def test_the_top_elements_keep_the_order_of_ties():
    session = compiled("""g (float[N,M] x, int64[1] k) => (a, i, b, j)
        { a, i = TopK(x, k)  b, j = TopK<largest=0>(x, k) }""")
    for shape, k in ((3, 200), 5), ((4, 77), 77), ((3, 90), 31), ((2, 9), 0):
        x = normal(*shape).round(1)
        x[0] = np.sort(x[0])
        orders = (np.argsort(y, kind="stable")[:, :k] for y in (-x, x))
        expected = [y for order in orders for y in (np.take_along_axis(x, order, 1), order)]
        assert_same(session.run(None, {"x": x, "k": np.array([k])}), expected, 0)
    with pytest.raises(InputError, match="does not have 10 elements"):
        session.run(None, {"x": x, "k": np.array([10])})


def test_masks_of_any_count():
    text = """g (float[N,3,M] x, bool[K] keep) => (places, rows)
        { places = NonZero(x)  rows = Compress<axis=-1>(x, keep) }"""
    feeds = [
        {"x": normal(4, 3, 6) * (normal(4, 3, 6) > least), "keep": normal(5) > least}
        for least in (0, 9, -9)
    ]
    agreeing(model(text), *feeds)


@pytest.mark.parametrize(
    "attributes",
    [
        'mode="linear", padding_mode="zeros"',
        'mode="cubic", padding_mode="reflection", align_corners=1',
        'mode="nearest", padding_mode="border"',
    ],
)
def test_grids_that_reach_far_outside_the_image(attributes):
    text = f"""g (float[2,3,H,W] x, float[2,9,B,2] p) => (y)
        {{ y = GridSample<{attributes}>(x, p) }}"""
    agreeing(model(text), {"x": normal(2, 3, 5, 7), "p": normal(2, 9, 11, 2) * 2}, tolerance=1e-4)


def test_random_numbers_have_their_distributions_and_seeds():
    text = """g (float[N] x, float[1,3] logits) => (a, b, c, seeded) {
        a = RandomNormalLike<mean=1.0, scale=2.0>(x)  b = RandomUniformLike<low=-1.0, dtype=11>(x)
        c = Multinomial<sample_size=9000>(logits)
        seeded = RandomUniform<shape=[9], seed=3.0>() }"""
    feed = {"x": np.zeros(40_000, "f"), "logits": np.log(np.float32([[1, 2, 7]]))}
    session = compiled(text)
    np.random.seed(0)
    first, second = session.run(None, feed), session.run(None, feed)
    a, b, c, _ = first
    assert np.quantile(a, [0.0228, 0.5, 0.8413]) == pytest.approx([-3, 1, 3], abs=0.1)
    assert np.quantile(b, [0, 0.25, 1]) == pytest.approx([-1, -0.5, 1], abs=0.02)
    assert np.bincount(c[0]) / c.size == pytest.approx([0.1, 0.2, 0.7], abs=0.02)
    assert abs(np.corrcoef([a[1:], a[:-1], b[1:], second[0][1:]]) - np.eye(4)).max() < 0.02
    assert not np.array_equal(first[3], second[3])
    np.random.seed(0)
    assert_same(compiled(text).run(None, feed), first, 0)
