"""The C++ and CUDA of formulas on their own, which compile quickly without PyTorch's dispatcher."""

import ctypes
import re
import runpy
import subprocess
from pathlib import Path

import pytest

pytest.importorskip("yaml")
pytest.importorskip("torch")

import numpy as np
import torch

import kernel_codegen as kc
from gpu_vectorize._internal import ir
from kernel_codegen._template import _native
from operator_builds import COMPILER, needs_compiler, nvcc

pytestmark = needs_compiler
HERE = Path(__file__).parent

# Each is also a NumPy expression. They reach every op that the printer knows.
FLOAT_FORMULAS = [
    *(f"{name}(x)" for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt")),
    *(f"{name}(x)" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "sqrt", "sign")),
    *(f"arc{name}(x)" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")),
    *(f"{name}(x, y)" for name in ("arctan2", "hypot", "fmod", "power", "copysign", "nextafter")),
    "floor(x) - (ceil(y) - trunc(x)) / (rint(y) * 2) * -x",
    "where(isnan(x) | (x > y) ^ ~(y <= 1) & (x != 0), minimum(x, y), maximum(x, -inf))",
    "x // y + x % y",
    "logaddexp(abs(x), y)",
]
SPECIAL = "erfinv(x) + digamma(y) + gammaincc(y, x)"
INTEGER_FORMULAS = [
    "x * y - abs(x) + -y",
    "x // y + x % y",
    "(x << y) ^ (x >> y) | ~x & x >> 3",
    "gcd(x, y)",
    "maximum(x, y) * bitwise_count(x) + (x << 2)",
]
EDGES = [0, -0.0, 1, -1, 0.5, 3, 1e-42, 1e30, -700, np.inf, -np.inf, np.nan]
HARNESS = """
extern "C" void run_{name}(char** data, const int64_t* strides, int64_t length) {{
  runtime::cpu_loop<formulas::{name}>({{data, strides, length, 1}}, nullptr, {{}});
}}
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    kc.generate(HERE / "formulas.yaml", folder)
    return folder / "formulas"


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    """The forward loops of many formulas, called through ctypes."""
    folder = tmp_path_factory.mktemp("loops")
    entry = "- func: lib::f{}(Tensor x, Tensor y) -> Tensor\n  formula: {}\n"
    formulas = [*FLOAT_FORMULAS, *INTEGER_FORMULAS]
    cases = [(n, "float32" if n < len(FLOAT_FORMULAS) else "int8") for n in range(len(formulas))]
    cases += [(n, "int64") for n in range(len(FLOAT_FORMULAS), len(formulas))]
    cases.append((len(formulas), "float64"))
    formulas.append(SPECIAL)
    (folder / "ops.yaml").write_text("".join(entry.format(*pair) for pair in enumerate(formulas)))
    kc.generate(folder / "ops.yaml", folder)
    cases += [(formulas.index(text), "float64") for text in ("log(x)", "sin(x)", "power(x, y)")]
    source = folder / "lib/csrc/formulas_cpu.cpp"
    functions = "".join(HARNESS.format(name=f"f{n}_{dtype}") for n, dtype in cases)
    text = '#include "cpu_loops.h"\n#include "formulas.h"\n#pragma GCC visibility push(default)\n'
    source.write_text(text + functions)
    library = shared(_native.compile_command(folder / "lib", source, None), folder)
    return {(formulas[n], dtype): library[f"run_f{n}_{dtype}"] for n, dtype in cases}


def shared(command, folder):
    output = folder / "library.so"
    subprocess.run(
        [*(word for word in command if word != "-c"), "-shared", "-o", output], check=True
    )
    return ctypes.CDLL(str(output))


def array_of(kind, items):
    return (kind * len(items))(*items)


def inputs_of(dtype):
    random = np.random.default_rng(0)
    if dtype.startswith("float"):
        edges, others = EDGES, random.normal(0, 2, 40)
    else:
        limits = np.iinfo(dtype)
        edges = [0, 1, -1, 7, 8, 63, 64, limits.min, limits.max]
        others = random.integers(limits.min, limits.max, 20)
    values = np.concatenate([np.array(edges, dtype), others.astype(dtype)])
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def test_printed_formulas_agree_with_numpy(loops):
    special = pytest.importorskip("scipy.special")
    for (formula, dtype), loop in loops.items():
        x, y = (
            np.linspace([0.01, 2], [0.99, 9], 50).T.copy()
            if formula == SPECIAL
            else inputs_of(dtype)
        )
        with np.errstate(all="ignore"):
            expected = eval(formula, vars(special) | vars(np) | {"x": x, "y": y})
        result = np.empty_like(expected)
        operands = result, x, y
        strides = array_of(ctypes.c_int64, [a.itemsize for a in operands] + [0, 0, 0])
        pointers = array_of(ctypes.c_void_p, [a.ctypes.data for a in operands])
        loop(pointers, strides, ctypes.c_int64(x.size))
        if dtype.startswith("float"):
            limits = np.finfo(dtype)
            tolerance = {"rtol": 8 * limits.eps, "atol": 4 * limits.smallest_subnormal}
            np.testing.assert_allclose(result, expected, err_msg=formula, **tolerance)
        else:
            np.testing.assert_array_equal(result, expected, err_msg=formula)


def test_decompositions_agree_with_numpy(tmp_path):
    formulas = [f for f in FLOAT_FORMULAS + INTEGER_FORMULAS if not re.search("next|gcd|count", f)]
    formulas += ["x ** 3 if x > y else x ** 2"]
    entry = "- func: lib::f{}(Tensor x, Tensor y) -> Tensor\n  formula: {}\n"
    (tmp_path / "ops.yaml").write_text("".join(entry.format(*pair) for pair in enumerate(formulas)))
    kc.generate(tmp_path / "ops.yaml", tmp_path)
    functions = runpy.run_path(str(tmp_path / "lib/_decompositions.py"))
    formulas[-1] = "where(x > y, x ** 3, x ** 2)"
    for number, formula in enumerate(formulas):
        for dtype in ["int8", "int64"] if formula in INTEGER_FORMULAS else ["float32"]:
            # PyTorch's fmod is NaN where the quotient overflows.
            x, y = (np.where(a == np.float32(1e-42), 2, a) for a in inputs_of(dtype))
            with np.errstate(all="ignore"):
                expected = torch.tensor(eval(formula, vars(np) | {"x": x, "y": y}))
            (result,) = functions[f"f{number}_{dtype}"](
                lambda value, kind: torch.tensor(value, dtype=kind), *map(torch.tensor, (x, y))
            )
            torch.testing.assert_close(result, expected, equal_nan=True, msg=lambda m: formula + m)  # noqa: B023


def test_the_cuda_source_compiles(package, tmp_path):
    command = _native.compile_command(package, package / "csrc/formulas_cuda.cu", nvcc())
    subprocess.run([*command, "-o", tmp_path / "formulas.o"], check=True)
    command = _native.compile_command(package, package / "csrc/library.cpp", nvcc())
    subprocess.run([*command, "-fsyntax-only"], check=True)


def test_the_cuda_kernel_indexes_rightly_on_the_host(package, tmp_path):
    folders = [f"-I{HERE / 'fake_cuda'}", f"-I{package / 'csrc'}"]
    command = [*COMPILER, "-std=c++20", "-fPIC", *folders, HERE / "fake_cuda/launch.cpp"]
    launch = shared(command, tmp_path).launch
    for storage, dtype in [(0, torch.float32), (2, torch.bfloat16)]:
        for shape in [(), (1024,), (1025,), (7, 300), (5, 3, 211)]:
            grad = torch.randn(shape[::-1]).to(dtype).permute(list(range(len(shape)))[::-1])
            x = torch.randn(shape[-1:]).to(dtype).expand(shape)
            gate = torch.randn(shape).to(dtype)
            # The two results interleave with a third array, which must stay as it is.
            results = torch.full((*shape, 3), 9, dtype=dtype).unbind(-1)
            operands = [*results[:2], grad, x, gate]
            strides = [[s * t.element_size() for s in reversed(t.stride())] for t in operands]
            rows = [array_of(ctypes.c_int64, row) for row in strides]
            launch(
                array_of(ctypes.c_void_p, [tensor.data_ptr() for tensor in operands]),
                array_of(ctypes.c_void_p, [ctypes.addressof(row) for row in rows]),
                array_of(ctypes.c_int64, shape[::-1]),
                len(shape),
                ctypes.c_double(0.5),
                storage,
            )
            a, b = (tensor.double().requires_grad_() for tensor in (x, gate))
            grads = torch.autograd.grad(a * b * torch.sigmoid(0.5 * b), (a, b), grad.double())
            expected = [*(g.to(dtype) for g in grads), torch.full(shape, 9, dtype=dtype)]
            torch.testing.assert_close(list(results), expected)


def test_the_platform_has_every_math_opcode():
    header = Path(_native.__file__).parent / "csrc" / "scalars.h"
    assert set(re.findall(r"FROM_PLATFORM\((\w+)\)", header.read_text())) >= ir.MATH.keys()
