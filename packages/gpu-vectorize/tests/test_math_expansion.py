"""What `expand` emits, and the script that writes its coefficients."""

import importlib
import re
from collections import Counter

import numpy as np
import pytest

from gpu_vectorize._functions import APPROXIMATIONS, expand
from gpu_vectorize._functions.approximations import coefficients
from gpu_vectorize._ir import MATH, f32, f64
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._targets.cpu import PROCESSORS, Cpu
from ir_kernels import build, run


def every_function(b, x, y):
    return [b.op(name, *(x, y)[: row.arity]) for name, row in MATH.items()]


def opcodes(kernel):
    return Counter(op.opcode for op in simplify(kernel).walk())


@pytest.mark.parametrize("type_", [f32, f64])
@pytest.mark.parametrize("fma", [True, False])
def test_what_is_left_to_the_target(type_, fma):
    used = opcodes(expand(build(every_function, type_, type_), fma=fma))
    assert used.keys() & MATH == {"remainder", "fmod"}
    assert ("fma" in used) == fma


@pytest.mark.parametrize("processor", ["x86-64-v4", "aarch64"])
def test_other_processors_need_no_c_library(processor):
    names = ["exp", "log", "sin", "tanh", "erf"]
    kernel = build(lambda b, x, y: [b.op(name, v) for name in names for v in (x, y)], f32, f64)
    text = Cpu(PROCESSORS[processor]).compile(kernel).inspect("asm")
    called = set(re.findall(r"\b(?:callq|bl)\s+(\w+)", text))
    assert called <= {"memcpy", "memset"}  # the names of our own subroutines stand in quotes
    assert "fmla" in text or "vfmadd" in text


def test_sin_and_cos_share_one_reduction():
    kernel = build(lambda b, x: b.op("sin", x) + b.op("cos", x), f32)
    assert opcodes(expand(kernel, fma=True))["while"] == 1


def test_a_reduction_is_not_shared_out_of_its_branch():
    def formula(b, x):
        (side,) = b.if_(x < 0, lambda: [b.op("sin", x)], lambda: [b.op("tan", x)])
        return side + b.op("cos", x)

    x = np.linspace(-1, 1, 100)
    want = np.where(x < 0, np.sin(x), np.tan(x)) + np.cos(x)
    np.testing.assert_allclose(run(build(formula, f64), x), want, rtol=0, atol=1e-15)


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_a_broadcast_argument_gives_the_same_bits(name):
    """A value that is the same in every lane is computed by scalar code."""
    arity = MATH[name].arity
    kernel = build(lambda b, *xs: b.op(name, *xs), *[f64] * arity)
    column = np.array([0.3, -2.5, 7, 1e300, 1e-310, 0, np.inf, np.nan])[:, None]
    inputs = [np.broadcast_to(x, (8, 300)) for x in (column, column[::-1])[:arity]]
    results = run(kernel, *inputs), run(kernel, *map(np.ascontiguousarray, inputs))
    np.testing.assert_array_equal(*results)


def test_the_coefficients_come_from_the_script(repository, monkeypatch):
    """Fitting float64 is slow, so only float32's tables are made again."""
    pytest.importorskip("mpmath")
    monkeypatch.syspath_prepend(repository / "packages" / "gpu-vectorize" / "tools")
    script = importlib.import_module("generate_coefficients")
    with script.mp.workprec(importlib.import_module("tables").WORKING_PRECISION):
        for polynomial in script.polynomials(32):
            table = getattr(coefficients, polynomial.goal.__name__.upper())
            assert (32 in table) == (32 in polynomial.terms)
            if 32 in table:
                assert table[32] == polynomial.fitted(32)[0]
