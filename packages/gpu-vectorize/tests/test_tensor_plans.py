"""What the scheduler decides, and what a plan does with memory, threads and foreign code."""

import numpy as np
import pytest

import graph_protocol as gp
from gpu_vectorize import get_num_threads, set_num_threads
from gpu_vectorize._functions.primitives import exp, sin
from gpu_vectorize._ir import combiner, f32, f64
from gpu_vectorize._targets.cpu.native import jit
from gpu_vectorize._targets.cpu.native.grid import Field
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph
from gpu_vectorize._tensor.library import statistics
from gpu_vectorize._tensor.pipeline import compile_plan
from gpu_vectorize._tensor.schedule import inlining
from graph_protocol.testing import check_conformance
from tensor_runs import CPU, evaluate, placeholder, plan_of, run_plan


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def add(*tensors):
    return ops.map(lambda *xs: sum(xs[1:], xs[0]), *tensors)


def test_a_program_is_a_graph_and_prints():
    x = ops.placeholder(f32, (4, 6))
    total = statistics.reduce("add", ops.map(exp, x.transpose(0, 1)), [1])
    graph = TensorGraph([total.node])
    check_conformance(lambda: graph)
    assert gp.topological_order(graph)[-1] is total.node
    assert str(graph).splitlines() == [
        "%0: f32[4, 6] = input",
        "%1: f32[6, 4] = map exp %0[(6, 4) by (1, 6) from 0]",
        "%2: f32[6, 1] = reduce add along [1] %1",
        "return %2",
    ]


@pytest.mark.parametrize(
    ("function", "launches", "has_arena"),
    [
        (lambda x: statistics.softmax(x, [1]), 1, False),
        (lambda x: statistics.softmax(x, [0]), 1, False),
        (lambda x: statistics.two_pass_moments(ops.map(sin, x), [1]), 1, False),
        (lambda x: [ops.map(exp, x), ops.map(sin, x)], 1, False),
        (lambda x: add(x, add(x.select(0, 0), x.select(0, 1))), 1, False),
        (lambda x: add(x, ops.map(exp, x.select(0, 0))), 2, True),
        (lambda x: add(x, statistics.reduce("add", x, [1]).transpose(0, 1)), 2, True),
    ],
)
def test_launches(function, launches, has_arena):
    plan, _ = plan_of(function, random(40, 40))
    assert (len(plan.commands), len(plan.segments), plan.arena_bytes > 0) == (
        launches,
        1,
        has_arena,
    )


def pyramid(levels):
    def function(x):
        for _ in range(levels):
            x = add(*(x.slice(0, i, None, 2).slice(1, j, None, 2) for i in (0, 1) for j in (0, 1)))
        return x

    return function


def chain(length):
    def function(x):
        for _ in range(length):
            x = add(statistics.softmax(x, [1]).transpose(0, 1), x)
        return x

    return function


def test_a_pyramid_is_right():
    x = random(64, 64)
    np.testing.assert_allclose(evaluate(pyramid(6), x), [[x.sum(dtype=float)]], rtol=1e-5)


@pytest.mark.parametrize(("make", "size", "side"), [(pyramid, 5, 1024), (chain, 40, 8)])
def test_scheduling_does_work_in_step_with_the_graph(monkeypatch, make, size, side):
    visits, follow = [], inlining.operands_of
    monkeypatch.setattr(inlining, "operands_of", lambda *a: visits.append(a) or follow(*a))
    plan_of(make(size), random(side, side))
    small = len(visits)
    plan_of(make(2 * size), random(side, side))
    assert len(visits) - small <= 2.5 * small


def test_the_arena_is_reused():
    small, large = (plan_of(chain(n), random(32, 32))[0].arena_bytes for n in (4, 40))
    assert small == large


FOLDS = {
    "everything": (lambda x: statistics.reduce("add", x, [0, 1]), (1001, 517), np.sum),
    "columns": (lambda x: statistics.reduce("add", x, [0]), (5003, 300), lambda x: x.sum(0)),
    "three columns": (lambda x: statistics.reduce("add", x, [0]), (400_009, 3), lambda x: x.sum(0)),
    "two long rows": (lambda x: statistics.reduce("add", x, [1]), (2, 700_001), lambda x: x.sum(1)),
    "a long scan": (
        lambda x: ops.scan(combiner("add", f64), [ops.cast(x, f64)], 1)[0],
        (1, 700_001),
        np.cumsum,
    ),
}


@pytest.mark.parametrize("name", FOLDS)
def test_long_folds_are_spread_over_threads_and_do_not_depend_on_their_number(name):
    function, shape, reference = FOLDS[name]
    x, before, results = abs(random(*shape)) + 0.1, get_num_threads(), []
    plan, (out,) = plan_of(function, x)
    assert max(c.kernel.plan(c.layout).words[Field.THREADS] for c in plan.commands) >= 8
    try:
        for threads in (1, 2, 5):
            set_num_threads(threads)
            run_plan(plan, [x, out])
            results.append(out.tobytes())
    finally:
        set_num_threads(before)
    assert len(set(results)) == 1
    np.testing.assert_allclose(out.ravel(), np.ravel(reference(x.astype(float))), rtol=3e-7)


@pytest.mark.parametrize("axes", [[1], [0], [0, 1]], ids=str)
def test_a_new_shape_needs_no_new_machine_code(monkeypatch, axes):
    def function(x):
        total = statistics.reduce("add", ops.map(sin, x), axes)
        total.node.may_grow = True
        return total

    first, _ = plan_of(function, random(9, 21))
    evaluate(function, random(300, 300))  # the thread pool is machine code too
    monkeypatch.setattr(jit, "_compile", None)
    for shape in [(12, 16), (129, 40), (700, 333)]:
        x = random(*shape)
        expected = np.sin(x).sum(tuple(axes), float, keepdims=True)
        np.testing.assert_allclose(evaluate(function, x), expected, atol=1e-3)
        assert plan_of(function, x)[0].kernels == first.kernels


def as_array(view):
    owner, offset, type_, shape, strides = view
    return np.ndarray(shape, type_.dtype, owner, offset, [n * type_.itemsize for n in strides])


def test_an_extern_call_splits_a_plan_in_two_native_calls():
    def matmul(out, left, right):
        np.matmul(as_array(left), as_array(right), out=as_array(out))

    def function(x):
        product = ops.extern(matmul, [ops.map(sin, x), x.transpose(0, 1)], f32, (5, 5))
        return statistics.softmax(product, [1])

    x = random(5, 7)
    weights = np.exp(np.sin(x) @ x.T)
    np.testing.assert_allclose(evaluate(function, x), weights / weights.sum(1)[:, None], rtol=1e-5)
    assert len(plan_of(function, x)[0].segments) == 3


@pytest.mark.parametrize(
    ("update", "reference", "launches"),
    [
        (lambda x: ops.map(sin, x), np.sin, 1),
        (lambda x: ops.map(sin, x.transpose(0, 1)), lambda x: np.sin(x.T), 2),
    ],
)
def test_an_input_is_updated_in_place_where_that_is_safe(update, reference, launches):
    x = random(70, 70)
    given, expected = placeholder(x), reference(x)
    plan = compile_plan(CPU, [given], [], {given.node: update(given)})
    run_plan(plan, [x])
    np.testing.assert_allclose(x, expected, atol=1e-6)
    assert len(plan.commands) == launches
