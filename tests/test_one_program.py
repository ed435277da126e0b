"""One elementwise program means the same as Python, an FX graph, a YAML formula and ONNX.

The programs are seeded rather than drawn by Hypothesis, because the formulas must all be known
before their one extension is compiled. Eager PyTorch in float64 is the reference.
"""

import os
import random
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fx_analysis as fa
import irloom
import onnx_analysis as oa
from gpu_vectorize import from_source
from irloom._torch.backend import backend
from onnx_analysis.runtime import InferenceSession
from operator_builds import needs_compiler

# Each is defined for every real operand. `@` stands for the module that has the function.
FORMS = [
    "({0} + {1})",
    "({0} - {1})",
    "({0} * {1})",
    "({0} / (1.5 + {1} ** 2))",
    "(-{0} * 0.75)",
    "(2 - {0})",
    "@abs({0})",
    "@exp(-@abs({0}))",
    "@log(2 + @cos({0}))",
    "@sqrt({0} ** 2 + 0.5)",
    "@sin({0})",
    "@tanh({0})",
    "@atan({0})",
    "@maximum({0}, {1})",
    "@minimum({0}, {1})",
    "@where({0} > 0.25, {1}, {2})",
]
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-13}
WIDTH = 37  # no vector divides it


@dataclass(frozen=True)
class Program:
    name: str
    text: str

    def expression(self, module):
        return self.text.replace("@", f"{module}." if module else "")

    def source(self, module):
        return f"lambda x, y: {self.expression(module)}"

    def eager(self):
        return eval(self.source("torch"))


def generate(seed):
    """A program of `x` and `y`. Each form is the outermost in one of the first programs."""
    chance = random.Random(seed)

    def write(form, depth):
        if depth == 0:
            return form.format(*chance.sample(["x", "y"], 2), "(x * y)")
        return form.format(*(write(chance.choice(FORMS), depth - 1) for _ in range(3)))

    while True:
        text = write(FORMS[seed % len(FORMS)], 2)
        if {"x", "y"} <= set(compile(text.replace("@", ""), "", "eval").co_names):
            return Program(f"program_{seed}", text)


PROGRAMS = [generate(seed) for seed in range(len(FORMS))]
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=attrgetter("name"))
# Tracing with Dynamo and exporting to ONNX take most of a second for each program.
some_programs = pytest.mark.parametrize("program", PROGRAMS[1::2], ids=attrgetter("name"))
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


class Model(nn.Module):
    def __init__(self, program, layer=None):
        super().__init__()
        self.function, self.layer = program.eager(), layer or nn.Identity()

    def forward(self, x, y):
        return self.function(self.layer(x), y)


def operands(dtype):
    """`x`, a `y` that broadcasts, and the gradient of the result: the same in either dtype."""
    generator = torch.Generator().manual_seed(0)
    shapes = (5, WIDTH), (WIDTH,), (5, WIDTH)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def with_gradients(function, dtype):
    *inputs, weights = operands(dtype)
    result = function(*(tensor.requires_grad_() for tensor in inputs))
    return [result, *torch.autograd.grad(result, inputs, weights, materialize_grads=True)]


def assert_agrees(program, dtype, actual):
    """`actual` is the result, and then perhaps the two gradients."""
    expected = with_gradients(program.eager(), torch.float64)[: len(actual)]
    assert_close(
        actual,
        [tensor.to(dtype) for tensor in expected],
        rtol=TOLERANCES[dtype],
        atol=TOLERANCES[dtype],
        msg=lambda text: f"{program.expression('')}\n{text}",
    )


@each_dtype
@each_program
def test_as_a_python_function(program, dtype):
    function = from_source(program.source("np"))
    on_tensors = with_gradients(function, dtype)
    assert_agrees(program, dtype, on_tensors)
    on_arrays = function(*(tensor.numpy() for tensor in operands(dtype)[:2]))
    np.testing.assert_array_equal(on_arrays, on_tensors[0].detach().numpy(), strict=True)


@each_dtype
@each_program
def test_as_an_exported_graph(program, dtype):
    inputs = tuple(operands(dtype)[:2])
    fused = irloom.fuse(torch.export.export(Model(program), inputs))
    assert_agrees(program, dtype, [fused(*inputs)])
    assert fused.kernels
    assert not fused.unfused


@some_programs
def test_as_a_compiled_graph_with_its_backward_pass(program):
    torch.compiler.reset()
    compiled = torch.compile(program.eager(), backend=backend, fullgraph=True)
    assert_agrees(program, torch.float64, with_gradients(compiled, torch.float64))


@pytest.fixture(scope="module")
def operators(tmp_path_factory):
    pytest.importorskip("yaml")
    import kernel_codegen as kc

    folder = tmp_path_factory.mktemp("one_program")
    entries = (
        f"- func: one_program::{program.name}(Tensor x, Tensor y) -> Tensor\n"
        f"  formula: {program.expression('')}\n"
        for program in PROGRAMS
    )
    (folder / "ops.yaml").write_text("".join(entries))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", os.environ.get("TORCH_EXTENSIONS_DIR", str(folder)))
        return kc.build(folder / "ops.yaml")


@needs_compiler
@each_dtype
@each_program
def test_as_a_yaml_formula(operators, program, dtype):
    assert_agrees(program, dtype, with_gradients(getattr(operators, program.name), dtype))


@pytest.mark.filterwarnings("ignore")
@some_programs
def test_as_an_onnx_model(program):
    pytest.importorskip("onnxscript")
    x, y, _ = operands(torch.float32)
    exported = torch.onnx.export(Model(program).eval(), (x, y), verbose=False)
    session = InferenceSession(exported.model, fallback=False)
    (result,) = session.run(None, {"x": x.numpy(), "y": y.numpy()})
    assert_agrees(program, torch.float32, [torch.from_numpy(result)])


@pytest.mark.filterwarnings("ignore")
@some_programs
def test_its_onnx_export_has_the_same_analysis(program, tmp_path):
    pytest.importorskip("onnxscript")
    # Alone, the program would have no MACs and no weights to disagree about.
    model = Model(program, nn.Linear(WIDTH, WIDTH)).eval()
    exported = torch.export.export(model, tuple(operands(torch.float32)[:2]))
    torch.onnx.export(exported, f=tmp_path / "model.onnx", verbose=False, optimize=False)
    fx, onnx = fa.analyze(exported), oa.analyze(oa.load(tmp_path / "model.onnx"))

    def types(tensors):
        return [(tensor.dtype, tensor.shape, tensor.nbytes) for tensor in tensors]

    assert onnx.macs == fx.macs == 5 * WIDTH * WIDTH
    assert types(onnx.inputs) == types(fx.inputs)
    assert types(onnx.outputs) == types(fx.outputs)
    assert onnx.parameter_bytes == fx.parameter_bytes == 4 * (WIDTH + 1) * WIDTH
    # The export casts each integer literal to a float32 tensor, which is then briefly alive.
    assert onnx.peak_bytes - fx.peak_bytes in (0, 4)
    assert onnx.findings == fx.findings == ()
