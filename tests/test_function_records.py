"""Each name in a function's record means the same function there, with the same derivative."""

import math

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from gpu_vectorize._internal import functions, ir, parse_source, translate, vjp
from ir_kernels import build, run
from kernel_codegen._formulas.activations import ACTIVATIONS
from onnx_analysis.runtime import InferenceSession

POINTS = np.array([-120.0, -7.5, -2.0, -0.6, -0.1, 0.2, 0.7, 1.3, 4.0, 25.0, 80.0])


def operands(function):
    return [np.roll(POINTS, 3 * n) for n in range(len(function.parameters))]


def kernel(function, type_=ir.f64):
    return build(lambda b, *xs: function(*xs), *[type_] * len(function.parameters))


def aten(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def table(namespace):
    named = functions.named_in(namespace)
    return pytest.mark.parametrize(
        ("name", "function"), [pair for pair in named.items() if "calar" not in pair[0]], ids=str
    )


@table("numpy")
def test_numpy_names(name, function):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*operands(function))
    np.testing.assert_allclose(run(kernel(function), *operands(function)), expected, rtol=1e-14)


@table("math")
def test_math_names(name, function):
    point = [1.3 if name == "acosh" else 0.7, 0.4][: len(function.parameters)]
    actual = run(kernel(function), *map(np.atleast_1d, point))
    assert actual[0] == pytest.approx(getattr(math, name)(*point), rel=1e-14)


@table("aten")
def test_aten_names_and_derivatives(name, function):
    given = operands(function)
    leaves = [torch.tensor(x, requires_grad=True) for x in given]
    expected = aten(name)(*leaves)
    np.testing.assert_allclose(run(kernel(function), *given), expected.detach(), atol=1e-15)
    if not expected.requires_grad:
        return  # torch has no derivative, so test_special_functions.py compares ours with mpmath's
    along = 1 if function.name.startswith("gammainc") else 0  # torch has only that one
    (slope,) = torch.autograd.grad(expected.sum(), leaves[along])
    actual = run(vjp(kernel(function), [along]), *given, np.ones(len(POINTS)))
    defined = expected.isfinite().numpy()
    # torch's hardsigmoid has the slope 1/6 rounded to float32.
    np.testing.assert_allclose(actual[defined], slope[defined], rtol=1e-7, atol=1e-15)


@table("aten_backward")
def test_aten_backward_names(name, function):
    seed = np.roll(POINTS, 1)
    actual = run(build(lambda b, *xs: function.gradient(*xs), ir.f64, ir.f64), seed, POINTS)
    expected = aten(name)(torch.tensor(seed), torch.tensor(POINTS))
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14)


@table("onnx")
def test_onnx_names(name, function):
    opset = max(21, onnx.defs.get_schema(name).since_version) if onnx.defs.has(name) else None
    if opset is None:
        pytest.skip(f"this version of onnx has no {name}")
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} g (float[n] x) => (float[n] y) {{ y = {name}(x) }}")
    feed = {"x": POINTS.astype(np.float32)}
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feed)
    (actual,) = InferenceSession(model, fallback=False).run(None, feed)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(actual, run(kernel(function, ir.f32), feed["x"]))


@table("formula")
def test_formula_names_and_second_derivatives(name, function):
    names = ", ".join(function.parameters)
    formula = parse_source(f"lambda {names}: {name}({names})", ACTIVATIONS)
    given, ones = operands(function), np.ones(len(POINTS))
    forward = translate(formula, [ir.f64] * len(given)).kernel
    leaves = [torch.tensor(x, requires_grad=True) for x in given]
    expected = getattr(torch.ops.aten, name)(*leaves)
    np.testing.assert_allclose(run(forward, *given), expected.detach(), atol=1e-10)
    (slope,) = torch.autograd.grad(expected.sum(), leaves[0], create_graph=True)
    (curvature,) = torch.autograd.grad((slope + 0 * leaves[0]).sum(), leaves[0])
    actual = run(vjp(vjp(forward, [0]), [0]), *given, ones, ones)
    defined = expected.isfinite().numpy()
    np.testing.assert_allclose(actual[defined], curvature[defined], atol=1e-10)
