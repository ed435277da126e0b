"""Branches, loops and sizes that the data decides, against ONNX Runtime."""

import logging

import numpy as np
import pytest

import onnx_samples as samples
from graph_protocol import InputError
from onnx_analysis.runtime import InferenceSession
from onnx_runtime_checks import agreeing, normal
from tensor_runs import counting_launches


def model(text, **weights):
    return samples.with_weights(samples.parse(text), **weights)


def plans_run(session, feed):
    with counting_launches() as launches:
        session.run(None, feed)
    return launches.call_count


def plans_made(caplog, session, feed):
    caplog.clear()
    with caplog.at_level(logging.INFO, "gpu_vectorize.plans"):
        session.run(None, feed)
    return len(caplog.records)


def test_a_branch_on_an_input_is_part_of_one_plan_and_shares_packed_weights():
    text = """g (float[N,32] x, int64 rate) => (y) <int64 wanted = {16000}> {
        h = Relu(x)  is_wanted = Equal(rate, wanted)
        y = If(is_wanted) <then_branch = t () => (a) { a = MatMul(h, w) },
            else_branch = e () => (b) { n = Neg(h)  b = MatMul(n, w) }> }"""
    feeds = [{"x": normal(9, 32), "rate": np.array(rate)} for rate in (16000, 8000, 16000, 0)]
    session = agreeing(model(text, w=normal(32, 600)), *feeds)
    assert [plans_run(session, feed) for feed in feeds] == [1] * 4
    assert len(session._engine._context.prepared) == 1


def test_branches_on_data_join_again(caplog):
    blocks = "".join(
        f"""s{n} = Gather(x, i{n})  c{n} = Greater(s{n}, zero)
        h{n + 1} = If(c{n}) <then_branch = t () => (a{n}) {{ a{n} = Add(h{n}, x) }},
            else_branch = e () => (b{n}) {{ b{n} = Neg(h{n}) }}> """
        for n in range(3)
    )
    text = f"""g (float[N] x) => (h3) <float zero = {{0}}, int64 i0 = {{0}}, int64 i1 = {{1}},
        int64 i2 = {{2}}> {{ h0 = Relu(x) {blocks} }}"""
    session = agreeing(model(text), *({"x": np.float32([n, n, n, 2])} for n in (1, -1)))
    for signs in ([1, -1, 1, 1], [-1, 1, 1, 3, 4], [1, 1, -1, 0]):
        assert plans_made(caplog, session, {"x": np.float32(signs)}) == 0


def test_what_follows_masks_and_a_predicted_length_is_planned_once(caplog):
    text = """g (float[N] x) => (y) <float zero = {0}, float one = {1}, int64[2] front = {0, 1},
            float[3] down = {1, 1, 0.1}, float[3] up = {1, 1, 300}> {
        low = Less(x, zero)  kept = Compress(x, low)  sizes = Abs(kept)
        total = ReduceSum<keepdims=0>(sizes)  end = Add(total, one)  times = Range(zero, end, one)
        frames = Unsqueeze(times, front)  long = Resize(frames, , up)
        short = Resize(long, , down)  y = Mul(short, total) }"""
    session = agreeing(model(text), {"x": np.float32([-4.5, 2, -3, -1])})
    feeds = [{"x": np.float32(x)} for x in ([-9, -1, 5], [-70.25, 3, 3], [-2, -2, -2, -6.5, 1])]
    assert [plans_made(caplog, session, feed) for feed in feeds] == [0, 1, 0]  # 1 is no symbol
    agreeing(model(text), *feeds)


SCAN = """g (float[N,T,16] x, float[N,16] h0) => (h, c, ys) {
    h, c, ys = Scan(h0, h0, x) <num_scan_inputs = 1, scan_input_axes = [1],
        scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
        body = b (float[N,16] p, float[N,16] q, float[N,16] row) => (q, new, out) {
            m = MatMul(p, w)  s = Add(m, row)  %s  out = Add(new, q) }> }"""
ON_DATA = """top = ReduceMax<keepdims=0>(s)  two = Constant<value = float {2}>()
    big = Greater(top, two)  new = If(big) <then_branch = t () => (u) { u = Tanh(s) },
    else_branch = e () => (v) { v = Neg(s) }>"""


@pytest.mark.parametrize(("step", "is_counted"), [("new = Tanh(s)", True), (ON_DATA, False)])
def test_a_scan_is_one_command_unless_its_body_branches_on_data(step, is_counted):
    text = (SCAN % step).replace("=> (q, new, out) {", "=> (r, new, out) { r = Identity(q)")
    feeds = [{"x": normal(5, length, 16), "h0": normal(5, 16)} for length in (7, 1, 40)]
    session = agreeing(model(text, w=normal(16, 16) / 4), *feeds)
    assert (plans_run(session, feeds[-1]) == 1) == is_counted


def test_counted_loops_nest_and_scatter_afresh_in_each_iteration():
    text = """g (float[6] x, int64 n) => (y, rows) <int64 three = {3}, int64[1] axis = {0},
            float[1] nine = {9}> {
        y, rows = Loop(n, , x) <body = outer (int64 i, bool c, float[6] a) => (c2, b, marked) {
            c2 = Identity(c)  at = Unsqueeze(i, axis)  marked = ScatterElements(x, at, nine)
            b = Loop(three, c, a) <body = inner (int64 j, bool d, float[6] p) => (d2, q) {
                d2 = Identity(d)  e = Gather(marked, j)  s = Sin(p)  q = Add(s, e) }> }> }"""
    feeds = [{"x": normal(6), "n": np.array(n)} for n in (4, 6, 1)]
    session = agreeing(model(text), *feeds)
    assert plans_run(session, feeds[0]) == 1
    with pytest.raises(IndexError):
        session.run(None, {"x": normal(6), "n": np.array(7)})


def test_a_loop_that_its_condition_ends_may_grow_its_state(caplog):
    text = """g (float[N] x, int64 n, bool go) => (y, totals) <float top = {40}> {
        scale = Abs(x)
        z, totals = Loop(n, go, x) <body = b (int64 i, bool c, float[M] a)
                => (bool more, float[K] grown, float total) {
            grown = Concat<axis=0>(a, scale)  total = ReduceSum<keepdims=0>(grown)
            more = Less(total, top) }>
        y = Neg(z) }"""
    feeds = [
        {"x": np.float32([1, 2, 3]), "n": np.array(n), "go": np.array(go)}
        for n, go in ((100, True), (3, True), (2**63 - 1, True), (5, False), (0, True))
    ]
    session = agreeing(model(text), *feeds)
    assert plans_made(caplog, session, feeds[0] | {"x": np.float32([1, 1, 0, 1, 0])}) == 0


def test_a_body_that_does_not_fit_its_loop_is_named():
    text = """g (float[3] x, int64 n) => (y)
        { y = Loop(n, , x) <body = b (int64 i, float[3] a) => (z) { z = Neg(a) }> }"""
    with pytest.raises(InputError, match=r"Loop.*other inputs or outputs"):
        InferenceSession(model(text)).run(None, {"x": normal(3), "n": np.array(2)})
