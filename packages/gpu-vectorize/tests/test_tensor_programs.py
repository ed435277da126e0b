"""Random tensor programs against NumPy, on each target. In integers, they agree exactly."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuda_emulator import Emulator, Gpu
from gpu_vectorize._ir import Failure, combiner, i32
from gpu_vectorize._targets.cpu import PROCESSORS, Cpu
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Window
from gpu_vectorize._tensor.library.arrays import indexing, statistics
from gpu_vectorize._tensor.library.layers import pooling
from gpu_vectorize._tensor.schedule.codegen import Compiler
from tensor_runs import Compiled, evaluate
from thresholds import thresholds

OUTSIDE = Failure(IndexError, "outside")
LARGEST = 6000


def axes(x, k):
    """A set of axes that is never empty."""
    return tuple(axis for axis in range(x.ndim) if k >> axis & 1) or (k % x.ndim,)


def factors(x, k):
    divisors = [n for n in range(1, x.size + 1) if x.size % n == 0]
    return divisors[k % len(divisors)], x.size // divisors[k % len(divisors)]


def along(x, k, *part):
    return x[(slice(None),) * (k % x.ndim) + (slice(*part),)]


def wrapped(index, x, k):
    size = x.shape[k % x.ndim]
    inside = ops.map(lambda i, n: abs(i.builder.op("rem", i, n)), index, ops.scalar(size, i32))
    return indexing.checked(inside, size, OUTSIDE)


def numpy_scatter(x, y, k):
    index, result = abs(np.fmod(y, x.shape[k % x.ndim])), x.copy()
    index = np.broadcast_to(index, x.shape)
    places = list(np.indices(x.shape))
    places[k % x.ndim] = index
    np.add.at(result, tuple(places), x)
    return result


def numpy_argmax(x, y, k):
    reduced = axes(x, k)
    rows = np.moveaxis(x, reduced, range(-len(reduced), 0))
    found = rows.reshape(*rows.shape[: -len(reduced)], -1).argmax(-1)
    return np.expand_dims(found, reduced).astype(np.int32)


def numpy_pool(x, y, k):
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)])
    return np.lib.stride_tricks.sliding_window_view(padded, 3, -1)[..., ::2, :].sum(-1, np.int32)


# Each step takes two earlier values and a number, as tensors and then as arrays.
STEPS = {
    "add": (lambda x, y, k: ops.map(lambda a, b: a + b, x, y), lambda x, y, k: x + y),
    "costly": (
        lambda x, y, k: ops.map(lambda a, b: a.builder.op("rem", a * b, 1009), x, y),
        lambda x, y, k: np.fmod(x * y, 1009),
    ),
    "scalar": (
        lambda x, y, k: ops.map(lambda a, n: a * n, x, ops.scalar(k, i32)),
        lambda x, y, k: x * k,
    ),
    "index": (
        lambda x, y, k: ops.map(lambda a, i: a - i, x, ops.index_along(k % x.ndim, x.shape, i32)),
        lambda x, y, k: x - np.indices(x.shape, np.int32)[k % x.ndim],
    ),
    "iota": (
        lambda x, y, k: ops.index_along(k % x.ndim, x.shape, i32),
        lambda x, y, k: np.indices(x.shape, np.int32)[k % x.ndim],
    ),
    "transpose": (
        lambda x, y, k: x.transpose(k % x.ndim, k // 3 % x.ndim),
        lambda x, y, k: x.swapaxes(k % x.ndim, k // 3 % x.ndim),
    ),
    "reshape": (
        lambda x, y, k: ops.reshape(x, factors(x, k)),
        lambda x, y, k: x.reshape(factors(x, k)),
    ),
    "merge": (
        lambda x, y, k: ops.reshape(x, (*x.shape[:-2], math.prod(x.shape[-2:]))),
        lambda x, y, k: x.reshape(*x.shape[:-2], -1),
    ),
    "shorten": (
        lambda x, y, k: x.slice(k % x.ndim, k % 3 - 1, -1 if k > 7 else 5),
        lambda x, y, k: along(x, k, k % 3 - 1, -1 if k > 7 else 5),
    ),
    "slice": (
        lambda x, y, k: x.slice(k % x.ndim, k % 2, None, 1 + k // 8),
        lambda x, y, k: along(x, k, k % 2, None, 1 + k // 8),
    ),
    "flip": (lambda x, y, k: x.flip(k % x.ndim), lambda x, y, k: np.flip(x, k % x.ndim)),
    "expand": (
        lambda x, y, k: x.expand((2, *x.shape)),
        lambda x, y, k: np.broadcast_to(x, (2, *x.shape)),
    ),
    "concat": (
        lambda x, y, k: ops.concat([x, y], k % x.ndim),
        lambda x, y, k: np.concatenate([x, y], k % x.ndim),
    ),
    "pad": (
        lambda x, y, k: ops.pad(x, k % x.ndim, k % 3, 2, 7),
        lambda x, y, k: np.pad(
            x, [(k % 3, 2) if a == k % x.ndim else (0, 0) for a in range(x.ndim)], constant_values=7
        ),
    ),
    "sum": (
        lambda x, y, k: statistics.reduce("add", x, axes(x, k)),
        lambda x, y, k: x.sum(axes(x, k), np.int32, keepdims=True),
    ),
    "centre": (
        lambda x, y, k: ops.map(lambda a, b: a - b, x, statistics.reduce("maximum", x, axes(x, k))),
        lambda x, y, k: x - x.max(axes(x, k), keepdims=True),
    ),
    "argmax": (
        lambda x, y, k: ops.cast(statistics.arg_extreme(x, axes(x, k), greatest=True), i32),
        numpy_argmax,
    ),
    "cumsum": (
        lambda x, y, k: ops.scan(combiner("add", i32), [x], k % x.ndim)[0],
        lambda x, y, k: x.cumsum(k % x.ndim, np.int32),
    ),
    "gather": (
        lambda x, y, k: indexing.gather(x, {k % x.ndim: wrapped(y, x, k)}),
        lambda x, y, k: np.take_along_axis(x, abs(np.fmod(y, x.shape[k % x.ndim])), k % x.ndim),
    ),
    "scatter": (
        lambda x, y, k: indexing.scatter(x, k % x.ndim, wrapped(y, x, k), x, "add"),
        numpy_scatter,
    ),
    "pool": (
        lambda x, y, k: pooling.pool("add", x, [Window(3, 2, 1, 1, (x.shape[-1] + 1) // 2)]),
        numpy_pool,
    ),
}
LAYOUTS = [
    lambda x: x,
    lambda x: x.T.copy().T,
    lambda x: np.repeat(x, 2, -1)[..., ::2],
    lambda x: x[:1],
    lambda x: x[..., :1].copy(),
]


@st.composite
def programs(draw):
    """Inputs, steps, and NumPy's value for each. A step that NumPy refuses is left out."""
    shape = draw(
        st.tuples(*[st.sampled_from([2, 1, 3, 9, 20])] * 2, st.sampled_from([4, 1, 14, 67]))
    )
    rng = np.random.default_rng(0)
    layouts = draw(st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=3))
    inputs = [layout(rng.integers(-9, 9, shape, np.int32)) for layout in layouts]
    values, steps, back = list(inputs), [], st.sampled_from([1, 1, 1, 2, 3, 5])
    step = st.tuples(st.sampled_from(list(STEPS)), back, back, st.integers(0, 15))
    for name, x, y, k in draw(st.lists(step, min_size=3, max_size=10)):
        x, y = -x % len(values), -y % len(values)
        try:
            value = STEPS[name][1](values[x], values[y], k)
        except (ValueError, IndexError):
            continue
        if 0 < value.size <= LARGEST:
            values.append(value)
            steps.append((name, x, y, k))
    return inputs, steps, values, [-1, *draw(st.lists(st.integers(0, len(values) - 1), max_size=2))]


@functools.cache
def compiler(name):
    if name == "sse" and Cpu().processor.is_arm:
        pytest.skip("needs an x86 CPU")
    targets = {"host": Cpu, "sse": lambda: Cpu(PROCESSORS["x86-64-v2"]), "emulator": Emulator}
    return Compiler(targets.get(name, Gpu)())


@pytest.fixture
def small_chunks():
    with thresholds("large"):
        yield


def as_function(steps, outputs):
    def function(*tensors):
        tensors = list(tensors)
        for step, x, y, k in steps:
            tensors.append(STEPS[step][0](tensors[x], tensors[y], k))
        return [tensors[n] for n in outputs]

    return function


def assert_outputs(results, values, outputs):
    for actual, n in zip([results] if len(outputs) == 1 else results, outputs, strict=True):
        np.testing.assert_array_equal(actual, values[n], strict=True)


def check(case, name):
    inputs, steps, values, outputs = case
    results = evaluate(as_function(steps, outputs), *inputs, compiler=compiler(name))
    assert_outputs(results, values, outputs)


@pytest.mark.parametrize("name", ["host", "emulator"])
@given(case=programs(), data=st.data())
def test_programs_with_symbolic_sizes(name, case, data):
    """Each input's sizes are symbols of their own, so the trace must find which are equal."""
    inputs, steps, _, outputs = case
    dims = [[f"d{n}{axis}" for axis in range(3)] for n in range(len(inputs))]
    served = Compiled(as_function(steps, outputs), dims, compiler(name))
    growths = st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=3, max_size=3)
    with thresholds(data.draw(st.sampled_from(["usual", "large"]))):
        for growth in [(0, 0, 0), *data.draw(growths)][: 4 if name == "host" else 2]:
            widths = [
                [(0, more * (n > 1)) for n, more in zip(x.shape, growth, strict=True)]
                for x in inputs
            ]
            values = [
                np.pad(x, each, "wrap").copy() for x, each in zip(inputs, widths, strict=True)
            ]
            try:
                for step, x, y, k in steps:
                    values.append(STEPS[step][1](values[x], values[y], k))
            except (ValueError, IndexError):
                continue
            if all(0 < value.size < 4 * LARGEST for value in values):
                assert_outputs(served(*values[: len(inputs)]), values, outputs)


@given(programs())
def test_programs(case):
    for name in "usual", "long":
        with thresholds(name):
            check(case, "host")


@settings(max_examples=settings().max_examples // 2)
@pytest.mark.parametrize(
    "name", ["host", "emulator", pytest.param("gpu", marks=pytest.mark.cuda(stand_in=True))]
)
@given(case=programs())
def test_programs_in_chunks(small_chunks, name, case):
    check(case, name)


@pytest.mark.skipif(Cpu().processor.is_arm, reason="needs an x86 processor")
@settings(max_examples=settings().max_examples // 5)
@given(case=programs())
def test_programs_without_avx(small_chunks, case):
    check(case, "sse")


@pytest.mark.parametrize(
    "name", ["host", "emulator", pytest.param("gpu", marks=pytest.mark.cuda(stand_in=True))]
)
@pytest.mark.parametrize("bad", [-1, 5, 1 << 40])
def test_an_index_out_of_range_raises_even_under_a_reduction(name, bad):
    def bag(table, words):
        rows = indexing.checked(words, 5, OUTSIDE).unsqueeze(1)
        return statistics.reduce("add", indexing.gather(table, {0: rows}), [0])

    with pytest.raises(IndexError, match="outside"):
        evaluate(bag, np.ones((5, 40), np.int32), np.array([0, bad, 4]), compiler=compiler(name))
