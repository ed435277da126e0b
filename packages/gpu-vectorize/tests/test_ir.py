"""The kernel IR: printing, verifying and simplifying."""

from textwrap import dedent

import pytest

import graph_protocol
from gpu_vectorize._ir import (
    ArrayType,
    Builder,
    VerificationError,
    c64,
    f16,
    f32,
    f64,
    format_kernel,
    i8,
    i64,
    u8,
)
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._passes.sweeps import plan_sweeps
from graph_protocol.testing import check_conformance
from ir_kernels import build, reduce


def halvings(b, x):
    b.check(x > 0, ValueError, "not positive")
    return b.while_([x, b.const(0, i64)], lambda y, n: y > 1, lambda y, n: [y / 2, n + 1])[1]


def prints_as(kernel, text):
    assert format_kernel(kernel) == dedent(text).lstrip()


def test_printing():
    prints_as(
        build(lambda b, x: b.if_(x < 0, lambda: [-x], lambda: [b.op("exp", x)], rare=True), f32),
        """
        kernel kernel(%0: f32):
          %1: f32 = const 0.0
          %2: bool = lt %0, %1
          %3: f32 = if rare %2
            then:
              %4: f32 = neg %0
              yield %4
            else:
              %5: f32 = exp %0
              yield %5
          return %3
        """,
    )


def test_a_kernel_is_a_graph():
    kernel = build(halvings, f32)
    check_conformance(lambda: kernel)
    check, loop = (op for op in kernel.ops if op.effect)
    assert check in graph_protocol.dependencies(kernel)[loop]


@pytest.mark.parametrize(
    ("number", "type_", "stored"),
    [(300, i8, 44), (-1, u8, 255), (0.1, f32, 0.10000000149011612), (1e300, f32, float("inf"))],
)
def test_constants_take_their_type(number, type_, stored):
    assert Builder().const(number, type_).constant == stored


def leaks_from_a_branch(b, x):
    inner = []
    b.if_(x > 0, lambda: inner.append(-x) or [])
    return inner[0] + x


@pytest.mark.parametrize(
    ("function", "types", "reason"),
    [
        (lambda b, x, y: x + y, (f32, f64), "do not fit: %2: f32 = add %0, %1"),
        (lambda b, x: x + x, (f16,), "do not fit"),
        (lambda b, x: x * x, (c64,), "do not fit"),
        (lambda b, x: x / x, (i64,), "do not fit"),
        (lambda b, x: x.bitcast(i64), (f32,), "do not fit"),
        (lambda b, x: x.select(x, x), (f32,), "do not fit"),
        (lambda b, x: b.if_(x > 0, lambda: [x], lambda: [x > 1]), (f32,), "do not fit"),
        (lambda b, x: b.while_([x], lambda y: y, lambda y: [y]), (f32,), "do not fit"),
        (lambda b, t, i: b.load(t, [i, i]), (ArrayType(f32, 1, True), i64), "do not fit"),
        (lambda b, t, i: b.store(t, [i], i) or [], (ArrayType(i64, 1, True), i64), "do not fit"),
        (lambda b, t: -t, (ArrayType(f32, 1, True),), "do not fit"),
        (lambda b, x: b.if_(x > 0, lambda: [reduce("add", x)], lambda: [x]), (f32,), "top level"),
        (leaks_from_a_branch, (f32,), "not defined here"),
    ],
)
def test_the_verifier_rejects(function, types, reason):
    with pytest.raises(VerificationError, match=reason):
        build(function, *types)


def test_simplify_merges_follows_constants_and_drops_unused_slots():
    def wasteful(b, x):
        yes = b.const(True, (x > 0).type)
        (square,) = b.if_(yes, lambda: [x * x], lambda: [x])
        return b.while_([x * x, x], lambda y, z: y < square, lambda y, z: [y + y, z - y])[0]

    prints_as(
        simplify(build(wasteful, f32)),
        """
        kernel kernel(%0: f32):
          %1: f32 = mul %0, %0
          %2: f32 = while %1
            test(%3: f32):
              %5: bool = lt %3, %1
              yield %5
            body(%4: f32):
              %6: f32 = add %4, %4
              yield %6
          return %2
        """,
    )


def test_simplify_keeps_checks_and_both_zeros():
    kernel = simplify(build(lambda b, x: halvings(b, x) is None or [x * 0.0, x * -0.0], f32))
    assert [op.opcode for op in kernel.ops] == ["const", "gt", "check", "mul", "const", "mul"]


def test_softmax_is_three_sweeps_that_compute_exp_once():
    def softmax(b, x):
        e = b.op("exp", x - reduce("maximum", x))
        return e * (1 / reduce("add", e))

    kernel = build(softmax, f32)
    sweeps = plan_sweeps(kernel, kernel.arguments, keep_above=5).sweeps
    assert [[op.opcode for op in sweep.ops] for sweep in sweeps] == [[], ["sub", "exp"], ["mul"]]
    assert [op.opcode for op in sweeps[2].before] == ["div"]
    assert sweeps[1].kept == sweeps[2].inputs
