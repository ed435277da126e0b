"""Shared subroutines, and kernels that are very long or soon discarded."""

import gc

import numpy as np
import pytest

from gpu_vectorize import from_source
from gpu_vectorize._functions import APPROXIMATIONS
from gpu_vectorize._ir import MATH, f32, f64
from gpu_vectorize._targets.cpu import PROCESSORS, Cpu
from gpu_vectorize._targets.cpu.codegen import outlining
from gpu_vectorize._targets.cpu.native import jit
from ir_kernels import build, run
from language_runs import assert_same_bits, edge_values


def instructions(function, *dtypes):
    return function.inspect(*dtypes, stage="llvm").count("\n")


@pytest.mark.parametrize(("type_", "names"), [(f32, slice(0, None, 2)), (f64, slice(1, None, 2))])
def test_a_call_gives_the_bits_of_a_copy(type_, names, monkeypatch):
    def functions(b, x, y):
        return [b.op(name, *(x, y)[: MATH[name].arity]) for name in [*APPROXIMATIONS][names]]

    x, y = (each.ravel() for each in np.meshgrid(*[edge_values(type_.dtype)] * 2))
    kernel = build(functions, type_, type_)
    copies = run(kernel, x, y)
    assert "@exp" not in str([op.attribute for op in Cpu().compile(kernel)._kernel.walk()])
    monkeypatch.setattr(outlining, "_MOST_SHARING_COPIES", 0)
    assert "@exp" in str([op.attribute for op in Cpu().compile(kernel)._kernel.walk()])
    for called, copied in zip(run(kernel, x, y), copies, strict=True):
        assert_same_bits(called, copied, (x, y))


MIXED = """
def f(x, y, k):
    total = np.exp(k) + np.sin(y * 1e20)
    while x > 1:
        x = np.log(x) if y > 0 else np.cbrt(x) - 1
    return total + np.cos(x)
"""


def test_calls_in_branches_and_loops_on_vectors_of_two_widths_and_on_scalars():
    random, scope = np.random.default_rng(0), {"np": np}
    x, y = random.uniform(-50, 50, 333).astype("f"), random.uniform(-1, 1, 333)
    exec(MIXED, scope)
    expected = [scope["f"](*pair, np.float64(0.5)) for pair in zip(x, y, strict=True)]
    np.testing.assert_allclose(from_source(MIXED)(x, y, np.float64(0.5)), expected, atol=1e-5)


@pytest.mark.parametrize("processor", ["x86-64-v2", "x86-64-v3"])
def test_each_processor_has_its_own_subroutines(processor):
    if Cpu().processor.is_arm:
        pytest.skip("needs an x86 processor")
    kernel = build(lambda b, x: b.op("exp", b.op("sin", b.op("log", x))), f64)
    x = np.geomspace(1e-3, 1e3, 100)
    actual = run(kernel, x, target=Cpu(PROCESSORS[processor]))
    np.testing.assert_allclose(actual, np.exp(np.sin(np.log(x))), rtol=1e-14)


def test_a_long_kernel_has_a_few_instructions_for_each_math_op():
    source = "def f(y):\n" + " y = np.sin(y) + 1\n" * 200 + " return y"
    function, scope, x = from_source(source), {"np": np}, np.linspace(0, 9, 50)
    exec(source, scope)
    np.testing.assert_allclose(function(x), scope["f"](x), rtol=1e-14)
    assert instructions(function, "float64") < 200 * 5


def test_a_kernel_too_long_to_optimize_gives_the_same_answers(monkeypatch):
    random = np.random.default_rng(0)
    arguments = random.uniform(-50, 50, 333), random.uniform(-1, 1, 333).astype("f"), 0.5
    expected = from_source(MIXED)(*arguments)
    monkeypatch.setattr(jit, "_MOST_OPTIMIZED", 0)
    assert_same_bits(from_source(MIXED)(*arguments), expected)


def test_discarded_kernels_are_unloaded_with_their_jits(monkeypatch):
    monkeypatch.setattr(jit, "_LIBRARIES_PER_JIT", 2)
    kept, x = from_source("lambda x: -x"), np.ones(3)
    kept(x)
    before = dict(jit._LOADER._loaded)
    for number in range(8):
        assert from_source(f"lambda x: x * {number}")(x)[0] == number
    gc.collect()
    from_source("lambda x: x")(x)
    left = [each for key, each in jit._LOADER._loaded.items() if key not in before]
    assert len(left) == 1
    assert kept(x).tolist() == [-1] * 3
