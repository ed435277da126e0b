"""Counted loops with random bodies, against the same steps in NumPy."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpu_vectorize._functions.primitives import sin
from gpu_vectorize._ir import f32
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.library.arrays import indexing, statistics
from gpu_vectorize._tensor.library.arrays.loops import CountedLoop
from gpu_vectorize._tensor.library.arrays.matmul import matmul
from tensor_runs import Compiled


def _mix(a, b):
    return ops.map(lambda x, y: sin(x + y), a, b)


def _first_row_from(a, b):
    return indexing.scatter(a, 0, ops.index_along(0, (1, b.shape[1])), b.slice(0, -1, None))


def _inner_loop(a, b):
    loop = CountedLoop(3)
    return loop.finish([_mix(loop.carry(a), b)], [])[0][0]


# Operations on two square matrices, in the tensor IR and in NumPy.
STEPS = [
    (_mix, lambda a, b: np.sin(a + b)),
    (lambda a, b: a.transpose(0, 1), lambda a, b: a.T),
    (lambda a, b: a.flip(0), lambda a, b: a[::-1]),
    (lambda a, b: ops.full(a.shape, 0.5, f32), lambda a, b: np.full_like(a, 0.5)),
    (
        lambda a, b: ops.multiply(matmul(a, b), ops.scalar(1 / 32, f32)),
        lambda a, b: a @ b / np.float32(32),
    ),
    (
        lambda a, b: statistics.mean(a, [1]).expand(a.shape),
        lambda a, b: np.broadcast_to(a.mean(1, keepdims=True), a.shape),
    ),
    (
        lambda a, b: ops.concat([a.slice(0, 1, None), b.slice(0, 0, 1)], 0),
        lambda a, b: np.concatenate([a[1:], b[:1]]),
    ),
    (_first_row_from, lambda a, b: np.concatenate([b[-1:], a[1:]])),
    (_inner_loop, lambda a, b: np.sin(np.sin(np.sin(a + b) + b) + b)),
]
picks = st.integers(0, 11)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), picks, picks), max_size=6),
    st.tuples(picks, picks, picks),
    st.sampled_from([(5, 4), (2, 9), (4, 130), (1, 3)]),
    st.sampled_from([None, ["t..", ".."], ["tnn", "nn"]]),
)
@example([(STEPS[2], 0, 0), (STEPS[2], 1, 0), (STEPS[7], 5, 3)], (2, 0, 2), (5, 4), None)
def test_states_may_swap_stay_or_be_views_of_anything(steps, results, sizes, dims):
    def body(side, values):
        for functions, first, second in steps:
            values.append(functions[side](*(values[n % len(values)] for n in (first, second))))
        return [values[~n % len(values)] for n in results]

    def function(x, w):
        loop = CountedLoop(x.shape[0])
        *states, row = body(0, [loop.carry(w), loop.carry(w), loop.slice(x.flip(0)), w])
        finals, stacks = loop.finish(states, [row])
        return [*finals, *stacks]

    count, side = sizes
    random = np.random.default_rng(0)
    x, w = (random.standard_normal((*n, side, side), np.float32) / 2 for n in ([count], []))
    states, rows = [w, w], []
    for element in x[::-1]:
        *states, row = body(1, [*states, element, w])
        rows.append(row)
    for got, wanted in zip(Compiled(function, dims)(x, w), [*states, np.stack(rows)], strict=True):
        np.testing.assert_allclose(got, wanted, 1e-3, 1e-3)
