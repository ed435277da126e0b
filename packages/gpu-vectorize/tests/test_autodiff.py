"""Derivatives of kernels built straight in the IR, against torch's and against closed forms."""

import numpy as np
import pytest

from gpu_vectorize._ir import OPCODES, ArrayType, c128, f16, f32, f64, i32, i64
from gpu_vectorize._passes.autodiff import GradientError, jvp, vjp
from gpu_vectorize._passes.autodiff.rules import PARTIALS
from ir_kernels import build, reduce, run

FLOAT_OPS = [name for name, row in OPCODES.items() if f64 in row.accepts and row.gives(f64) == f64]
POINTS = np.array([-3.7, -1.0, -0.4, 0.0, 0.3, 1.0, 1.6, 12.5])
ONE = np.ones(1)


def test_every_float_op_has_a_rule():
    assert {name: len(PARTIALS[name]) for name in FLOAT_OPS} == {
        name: OPCODES[name].arity for name in FLOAT_OPS
    }


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_rule_agrees_with_torch_in_both_modes(name):
    torch = pytest.importorskip("torch")
    reference = {
        "fma": lambda a, b, c: a * b + c,
        "rint": torch.round,
        "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
        "tgamma": lambda x: torch.sin(torch.pi * x.clamp(max=0.5)).sign() * x.lgamma().exp(),
        "remainder": lambda a, b: a - b * torch.round(a / b),
    }.get(name) or getattr(torch, name)
    arity = OPCODES[name].arity
    points = POINTS[POINTS % 1 != 0] if name in ("lgamma", "tgamma") else POINTS
    grid = [axis.ravel() for axis in np.meshgrid(*[points] * arity)]
    tensors = [torch.tensor(axis, requires_grad=True) for axis in grid]
    value = reference(*tensors)
    expected = [gradient.numpy() for gradient in torch.autograd.grad(value.sum(), tensors)]
    defined = np.isfinite([value.detach().numpy(), *expected]).all(0)
    defined &= name != "cbrt" or grid[0] != 0
    assert defined.sum() >= 2

    kernel = build(lambda b, *operands: b.op(name, *operands), *[f64] * arity)
    backward = np.atleast_2d(run(vjp(kernel, range(arity)), *grid, 2 * ONE))
    np.testing.assert_allclose(
        backward[:, defined] / 2, np.array(expected)[:, defined], 1e-12, 1e-15
    )
    forward = run(jvp(kernel, range(arity)), *grid, *[ONE * (i + 1) for i in range(arity)])
    total = sum(gradient[defined] * (i + 1) for i, gradient in enumerate(expected))
    np.testing.assert_allclose(forward[defined], total, 1e-12, 1e-13)


GUARDED_ROOTS = {
    "if": lambda b, x: b.if_(x > 0, lambda: [b.op("sqrt", x)], lambda: [x * 3]),
    "select": lambda b, x: (x > 0).select(b.op("sqrt", x), x * 3),
    "hoisted": lambda b, x: (lambda y: b.if_(x > 0, lambda: [y], lambda: [x * 3]))(b.op("sqrt", x)),
    "clamped": lambda b, x: b.op("sqrt", (x > 0).select(x, 0)) + (x > 0).select(0, x * 3),
}


@pytest.mark.parametrize("form", GUARDED_ROOTS)
def test_a_side_not_taken_contributes_no_nan(form):
    kernel, x = build(GUARDED_ROOTS[form], f64), np.array([-1.0, 0.0, 4.0])
    first = vjp(kernel, [0])
    assert run(first, x, ONE).tolist() == [3, 3, 0.25]
    assert run(jvp(kernel, [0]), x, ONE).tolist() == [3, 3, 0.25]
    assert run(vjp(first, [0]), x, ONE, ONE).tolist() == [0, 0, -1 / 32]


def test_backward_is_linear_in_a_zero_seed():
    backward = vjp(build(lambda b, x: b.op("exp", x), f64), [0])
    assert run(vjp(backward, [1]), 0 * ONE, 0 * ONE, ONE) == 1


def scaled_power(b, scale, x, n):
    def body(i, product):
        return i + 1, *b.if_(i >= 0, lambda: [product * x], lambda: [product / x])

    return b.while_([b.const(-1, i64), scale * x], lambda i, _: i < n, body)[1]


def test_loops_twice():
    kernel = build(scaled_power, f64, f64, i64)
    scale, x, n = np.full(6, 3.0), np.linspace(0.5, 2, 6), np.arange(6)
    first = vjp(kernel, [0, 1])
    np.testing.assert_allclose(run(first, scale, x, n, ONE), [x**n, scale * n * x ** (n - 1)])
    np.testing.assert_allclose(
        run(vjp(first, [0, 1], [1]), scale, x, n, ONE, ONE),
        [n * x ** (n - 1), scale * n * (n - 1) * x ** (n - 2)],
        atol=1e-14,
    )


def test_gradients_have_their_parameters_types():
    kernel = build(lambda b, h, x: (h.cast(f32).cast(f64) * x).cast(f16), f16, f64)
    half = np.float16([1.5])
    d_h, d_x = run(vjp(kernel, [0, 1]), half, 3 * ONE, half)
    assert (d_h.dtype, d_h, d_x.dtype, d_x) == (np.float16, 4.5, np.float64, 2.25)


def test_complex_values_count_as_two_parts():
    def squared_norm(b, z):
        return b.op("real", z) * b.op("real", z) + b.op("imag", z) * b.op("imag", z)

    assert run(vjp(build(squared_norm, c128), [0]), np.array([3 - 4j]), ONE) == 6 - 8j


def test_integers_and_unused_parameters_give_zero():
    kernel = build(lambda b, x, y: [x.cast(i32), x.cast(i32).cast(f64)], f64, f64)
    assert run(vjp(kernel, [0, 1]), ONE, ONE, ONE) == [0, 0]


def test_reading_a_sign_bit_is_no_obstacle():
    kernel = build(lambda b, x: (x.bitcast(i64) < 0).select(x * 2, x), f64)
    assert run(vjp(kernel, [0]), np.array([-0.0, 0.0]), ONE).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("function", "declared", "reason"),
    [
        (lambda b, x: (x.bitcast(i64) + 1).bitcast(f64), f64, "bits of a float"),
        (lambda b, x: reduce("add", x), f64, "reduces a row"),
        (lambda b, x: x.cast(f64), i64, "neither float nor complex"),
        (
            lambda b, t: b.op("real", b.load(t, [b.const(0, i64)])),
            ArrayType(c128, 1, True),
            "arrays of complex numbers",
        ),
    ],
)
def test_what_has_no_derivative_raises(function, declared, reason):
    for mode in (vjp, jvp):
        with pytest.raises(GradientError, match=reason):
            mode(build(function, declared), [0])
