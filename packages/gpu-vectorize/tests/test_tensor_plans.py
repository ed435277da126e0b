"""What the scheduler decides, and what a plan does with memory and threads."""

import logging

import numpy as np
import pytest

import graph_protocol as gp
from gpu_vectorize import get_num_threads, set_num_threads
from gpu_vectorize._functions.primitives import exp, sin
from gpu_vectorize._ir import VerificationError, combiner, f32, f64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph
from gpu_vectorize._tensor.ir.nodes import Softmax
from gpu_vectorize._tensor.ir.printer import format_graph
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.ir.verifier import verify
from gpu_vectorize._tensor.library.arrays import statistics
from gpu_vectorize._tensor.library.arrays.matmul import matmul
from gpu_vectorize._tensor.pipeline import compile_plan
from gpu_vectorize._tensor.schedule import inlining
from gpu_vectorize._tensor.schedule.plan import Program
from graph_protocol.testing import check_conformance
from tensor_runs import CPU, evaluate, placeholder, plan_of


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def add(*tensors):
    return ops.map(lambda *xs: sum(xs[1:], xs[0]), *tensors)


def test_a_program_is_a_graph_and_prints():
    x = ops.placeholder(f32, (4, 6))
    total = statistics.reduce("add", ops.map(exp, x.transpose(0, 1)), [1])
    graph = TensorGraph([total])
    check_conformance(lambda: graph)
    assert gp.topological_order(graph)[-1] is total.node
    assert format_graph(graph).splitlines() == [
        "%0: f32[4, 6] = input",
        "%1: f32[6, 4 by 1, 6] = map<exp> %0[6, 4 by 1, 6]",
        "%2: f32[6, 1] = reduce<combiner=add, axes=(1,), part=0> %1",
        "return %2",
    ]


def test_the_verifier_finds_a_view_outside_its_node_and_a_node_that_should_be_gone():
    x = ops.placeholder(f32, (4, 6))
    with pytest.raises(VerificationError, match="reads outside an operand"):
        verify(TensorGraph([ops.map(exp, Tensor(x.node, (4, 6), (6, 1), 1))]))
    with pytest.raises(VerificationError, match="should be gone"):
        verify(TensorGraph([statistics.softmax(x, [1])]), absent=(Softmax,))


def test_compiling_leaves_a_program_as_it_was_and_logs_each_pass(caplog):
    x = ops.placeholder(f32, (40, 70_000))
    y = statistics.softmax(matmul(x, x.transpose(0, 1)), [1])
    results = [y, statistics.reduce("add", x, [0, 1])]
    before = format_graph(TensorGraph(results))
    with caplog.at_level(logging.DEBUG, "gpu_vectorize.passes"):
        compile_plan(CPU, Program([x.node], [(each, each.strides) for each in results]))
    assert format_graph(TensorGraph(results)) == before
    assert "matmul" in caplog.messages[0] and "gemm" in caplog.messages[-1]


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
    plan = plan_of(function, random(40, 40))
    assert (len(plan.commands), plan.arena_bytes > 0) == (launches, has_arena)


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
    small, large = (plan_of(chain(n), random(32, 32)).arena_bytes for n in (4, 40))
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
    launches = CPU.target.plan_launches(plan_of(function, x).commands, 2)
    assert max(each.plan.grid.threads for each in launches) >= 8
    try:
        for threads in (1, 2, 5, 40):
            set_num_threads(threads)
            out = evaluate(function, x)
            results.append(out.tobytes())
    finally:
        set_num_threads(before)
    assert len(set(results)) == 1
    np.testing.assert_allclose(out.ravel(), np.ravel(reference(x.astype(float))), rtol=3e-7)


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
    plan = compile_plan(CPU, Program([given.node], [], {given.node: update(given)}))
    CPU.target.link(plan.commands, plan.arguments)(())(x, np.empty(plan.arena_bytes, np.uint8))
    np.testing.assert_allclose(x, expected, atol=1e-6)
    assert len(plan.commands) == launches
