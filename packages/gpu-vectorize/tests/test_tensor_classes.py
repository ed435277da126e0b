"""One plan for a class of sizes: few classes, and the bits of a plan for just those sizes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_vectorize._functions.primitives import sin
from gpu_vectorize._ir import combiner, f32
from gpu_vectorize._runtime import executable
from gpu_vectorize._targets.cpu.native import jit
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Window
from gpu_vectorize._tensor.library.arrays import statistics
from gpu_vectorize._tensor.library.arrays.matmul import matmul
from gpu_vectorize._tensor.library.layers import attention, normalization, pooling
from gpu_vectorize._tensor.library.layers.convolution import convolve
from tensor_runs import Compiled
from thresholds import SETTINGS, thresholds


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def weight(*shape):
    return ops.constant(WEIGHTS.setdefault(shape, random(*shape) / 4), f32, is_frozen=True)


WEIGHTS = {}


def add(a, b):
    return ops.map(lambda x, y: x + y, a, b)


def encoder(x):
    """From (batch, tokens, 24) to the same, and to its mean over the tokens."""
    tokens = x.shape[1]
    projected = matmul(x, weight(24, 72)).split_axis(2, 3, 2, 12).permute((2, 0, 3, 1, 4))
    q, k, v = (projected.select(0, n) for n in range(3))
    heads = attention.attend(q, k, v, [attention.scaled(0.3), attention.causal(tokens, tokens)])
    y = add(x, matmul(ops.reshape(heads.transpose(1, 2), x.shape), weight(24, 24)))
    y = normalization.layer_norm(y, [2], None, None, 1e-5)[0]
    return [y, statistics.mean(y, [1])]


def image_block(x):
    """From (batch, 8, height, width), through three kinds of convolution and two of pooling."""

    def windows(x, step):
        return [Window(3, step, 1, 1, (n - 1) // step + 1) for n in x.shape[2:]]

    y = ops.map(sin, convolve(x, weight(8, 8, 3, 3), windows(x, 1), 1))
    y = convolve(add(x, y), weight(8, 1, 3, 3), windows(y, 2), 8)
    y = pooling.pool("maximum", convolve(y, weight(16, 8, 3, 3), windows(y, 1), 1), windows(y, 2))
    return [y, statistics.mean(y, [2, 3])]


def unfrozen(x, w):
    scores = statistics.softmax(matmul(x, w.transpose(0, 1)), [1])
    return [matmul(scores, w), ops.scan(combiner("add", f32), [scores], 0)[0]]


MODELS = {
    "encoder": (encoder, ["bn."], lambda b, n, m: [random(b, n, 24)]),
    "image": (image_block, ["b.hw"], lambda b, n, m: [random(b, 8, n, m)]),
    "unfrozen": (unfrozen, ["n.", "m."], lambda b, n, m: [random(n, 20), random(m, 20)]),
}
lengths = st.integers(1, 6) | st.integers(1, 40) | st.integers(120, 140)


@settings(max_examples=settings().max_examples // 10)
@pytest.mark.parametrize("name", MODELS)
@given(st.lists(st.tuples(st.integers(1, 3), lengths, lengths), min_size=4, max_size=4), st.data())
def test_a_result_does_not_depend_on_which_sizes_came_first(name, calls, data):
    function, dims, make = MODELS[name]
    with thresholds(data.draw(st.sampled_from(list(SETTINGS)))):
        served = Compiled(function, dims)
        for sizes in calls:
            arrays = make(*sizes)
            results = served(*arrays)
            for got, wanted in zip(results, Compiled(function, dims)(*arrays), strict=True):
                np.testing.assert_array_equal(got, wanted, strict=True)
            # In a tiny image, axes of known size can merge by chance, which reorders a sum.
            tolerance = 1e-4 if name == "image" and min(sizes[1:]) < 8 else 0
            for got, wanted in zip(results, Compiled(function)(*arrays), strict=True):
                np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


def test_new_sizes_of_a_class_need_no_trace_and_no_machine_code(monkeypatch):
    for name, sizes in ("encoder", (2, 20, 0)), ("image", (2, 60, 50)):
        function, dims, make = MODELS[name]
        served = Compiled(function, dims)
        served(*make(*sizes))
        with monkeypatch.context() as patch:
            patch.setattr(jit, "_compile", None)
            for more in range(40):
                served(*make(2 + more % 5, sizes[1] + more, sizes[2] + 3 * more))
        assert len(served.classes) == 1


def test_what_is_kept_for_each_size_is_bounded(monkeypatch):
    monkeypatch.setattr(executable, "_MOST_BOUND", 3)
    monkeypatch.setattr(executable, "_MOST_CLASSES", 2)
    served = Compiled(lambda x: ops.full((), len(range(x.size)), f32), ["n"])  # a class for each
    assert [served(random(n)) for n in (*range(2, 9), 2)] == [*range(2, 9), 2]
    assert (len(served._bound.items()), len(served.classes)) == (3, 2)


def test_the_plans_of_all_classes_share_what_is_prepared():
    served = Compiled(encoder, ["bn."])
    for batch, tokens in (1, 1), (1, 9), (2, 9), (3, 200):
        served(random(batch, tokens, 24))
    assert (len(served.classes), len(served.weights)) == (4, 2)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, 3e38])
def test_a_speculation_that_fails_gives_the_direct_result(bad):
    def function(x):
        filters = ops.constant(positive, f32, is_frozen=True)
        return convolve(x, filters, [Window(3, 1, 1, 1, n) for n in x.shape[2:]], 1)

    positive, x = abs(random(8, 8, 3, 3)) / 99 + np.float32(0.01), random(1, 8, 6, 6)
    x[0, 3, 2, 2], x[0, 3, 4, 2] = bad, -3e38
    direct = Compiled(function)(x)
    with thresholds("large"):
        served = Compiled(function, ["b.hw"])
        np.testing.assert_array_equal(served(x), direct)
    assert len(served.classes) == 2
