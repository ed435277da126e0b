"""Operators by formula, built once, against the same expressions in eager PyTorch."""

import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

pytest.importorskip("yaml")
pytest.importorskip("torch")

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

import kernel_codegen as kc
from operator_builds import cache_in, needs_compiler, needs_cuda_torch, with_inductor

pytestmark = needs_compiler
FILE = Path(__file__).with_name("formulas.yaml")
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    with cache_in(tmp_path_factory.mktemp("extensions")):
        yield kc.build(FILE)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        needs_cuda_torch()
    return request.param


def swiglu(x, gate, beta=1.0):
    return x * gate / (1 + torch.exp(-beta * gate))


def sample(*shape, dtype=torch.float64, **options):
    return torch.randn(shape, dtype=dtype, **options)


@st.composite
def broadcastable(draw):
    """Two float32 tensors with any strides."""
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 3, 9, 20]), max_size=3))
    shape[:0] = draw(st.sampled_from([[], [2], [600]])) if len(shape) < 3 else []
    tensors = []
    for _ in range(2):
        own = [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, 1)) :]]
        order = draw(st.permutations(range(len(own))))
        steps = [draw(st.sampled_from([1, 1, 2])) for _ in own]
        base = torch.randn([own[axis] * steps[axis] for axis in order])
        base = base.permute([order.index(axis) for axis in range(len(own))])
        tensor = base[tuple(slice(None, None, step) for step in steps)]
        tensors.append(tensor.expand(shape) if draw(st.integers(0, 5)) == 5 else tensor)
    return tensors


def layout(tensor):
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.shape, [stride for size, stride in strides if size > 1 and tensor.numel()]


@given(broadcastable())
def test_broadcasting_and_strides(ops, tensors):
    result = ops.swiglu(*tensors, 0.5)
    assert_close(result, swiglu(*tensors, 0.5))
    assert layout(result) == layout(torch.add(*tensors))
    metas = [torch.empty_strided(x.shape, x.stride(), device="meta") for x in tensors]
    assert layout(ops.swiglu(*metas)) == layout(result)


@pytest.mark.parametrize("dtype", FLOATS)
def test_large_arrays_of_each_float_type(ops, dtype, device):
    x, gate = sample(2, 301, 457, dtype=dtype, device=device)
    for a, b in [
        (x, gate),
        (x.t(), gate[:, 0]),
        (x[:, :3], gate[:, 1::200]),
        (x, gate[0, 0].cpu()),
    ]:
        assert_close(ops.swiglu(a, b, 2.0), swiglu(a.double(), b.double(), 2.0).to(dtype))


def test_type_promotion(ops, device):
    dtypes = [torch.bool, *INTEGERS, *FLOATS]
    for first, second, shape in product(dtypes, dtypes, [(), (3,)]):
        x, y = torch.arange(3, device=device).to(first), torch.ones(shape, device=device).to(second)
        metas = x.to("meta"), y.to("meta")
        if first != torch.bool or second != torch.bool:
            assert_close(ops.axpy(x, y), x + y)
            assert ops.axpy(*metas).dtype == (x + y).dtype
        assert ops.swiglu(x, y).dtype == ops.swiglu(*metas).dtype == (x / y).dtype
    for dtype, scalar in product(dtypes, [True, 2, 2.5]):
        x = torch.arange(3, device=device).to(dtype)
        assert_close(ops.axpy(x, scalar), x + scalar)
        assert ops.axpy(x.to("meta"), scalar).dtype == (x + scalar).dtype
        assert_close(ops.above(0.5, x), x > 0.5)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_round_as_torch_does(ops, dtype, device):
    x, y = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (2, 999), dtype=dtype)
    x, y = x.to(device), y.to(device)
    assert_close(ops.axpy(x, y, alpha=7), x + 7 * y)
    assert_close(ops.mix(x, y, 2), (x ^ y >> 2) // 3 % 5)
    assert_close(ops.power(x, y % 5), x ** (y % 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hard_arguments_among_easy_ones(ops, dtype, device):
    info = torch.finfo(dtype)
    hard = [0, -0.0, info.tiny / 8, 1e22, info.max, -info.max, torch.inf, -torch.inf, torch.nan]
    x = torch.cat([sample(500, dtype=dtype), torch.tensor(hard, dtype=dtype)] * 2).to(device)
    expected = torch.where(x > 0, x.log() * x.sin(), x.tanh())
    assert_close(ops.wave(x), expected, equal_nan=True, rtol=8 * info.eps, atol=info.tiny)
    assert_close(ops.wave_(x), expected, equal_nan=True, rtol=8 * info.eps, atol=info.tiny)


def test_in_place_and_out(ops, device):
    x, gate = sample(2, 5, 7, device=device)
    expected = swiglu(x, gate)
    outs = [x.new_empty(0), x.new_empty(7, 10).t()[::2], x.float(), x.neg()._neg_view()]
    for out in outs:
        assert ops.swiglu(x, gate, out=out) is out
        assert_close(out, expected.to(out.dtype))
    narrow = x.half()
    assert_close(ops.swiglu(narrow, gate).half(), ops.swiglu_(narrow, gate))
    assert ops.swiglu_(x, gate) is x
    assert_close(x, expected)
    assert_close(swiglu(gate, gate), ops.swiglu(gate, gate, out=gate))


def test_bad_calls_raise(ops):
    x = sample(4, 4)
    for message, call in {
        "must match": lambda: ops.swiglu(x, sample(3)),
        "shape": lambda: ops.swiglu_(x[0].float(), x),
        "broadcast shape": lambda: ops.swiglu_(x[0], x.clone()),
        "can't be cast": lambda: ops.swiglu_(torch.arange(4), x[0]),
        "single memory location": lambda: ops.swiglu_(x, x.t()),
        "not implemented for Complex": lambda: ops.swiglu(x, x.cdouble()),
        "not implemented for Double": lambda: ops.mix(x, x, 1),
        "negative": lambda: ops.power(torch.arange(40), 30 - torch.arange(40)),
        "leaf Variable": lambda: ops.swiglu_(sample(4, requires_grad=True), x[0]),
        "automatic differentiation": lambda: ops.wave(sample(4, requires_grad=True), out=x[0]),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


def test_awkward_names_and_defaults(ops):
    x, y, z = sample(3, 4, requires_grad=True)
    assert_close(ops.delete(x, y, where=z), x * 0.5 + y * 2 + 3)
    assert_close(ops.delete(x, from_=y, lambda_=2.0, math=False, where=z), x * 2 + y * 2 + z)
    assert gradcheck(lambda x, y, z: ops.delete(x, y, math=False, where=z), (x, y, z))
    note = torch.ops.formulas.delete.default._schema.arguments[5]
    assert note.default_value == '"*/ \\\n#error {}'
    compiled = torch.compile(lambda x: ops.delete_(x + 1, y, where=z), backend="aot_eager")
    assert_close(compiled(x), ops.delete(x + 1, y, where=z))


@pytest.mark.parametrize("name", ["functional", "in place", "in place twice", "branches"])
def test_gradients(ops, name, device):
    function = {
        "functional": lambda x, gate: ops.swiglu(x, gate, 1.5),
        "in place": lambda x, gate: ops.swiglu_(x.clone()[1:], gate),
        "in place twice": lambda x, gate: ops.swiglu_(y := x * gate, y),
        "branches": lambda x, gate: ops.axpy(ops.wave(x), gate, alpha=3),
    }[name]
    inputs = [sample(*shape, device=device, requires_grad=True) for shape in [(3, 2), (2,)]]
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def split(x, bias=None):
    return x.sqrt() + (x * x).detach(), x * x if bias is None else x * bias * bias


@pytest.mark.parametrize("shape", [None, (2, 1)])
def test_several_results_an_optional_tensor_and_detach(ops, shape, device):
    inputs = [sample(*each, device=device).abs() for each in [(3,), shape] if each]
    expected = torch.broadcast_tensors(*split(*inputs))
    assert_close(ops.split(*inputs), expected)
    assert_close(ops.split(*inputs, out=(inputs[0].new_empty(0), inputs[0].new_empty(0))), expected)
    assert ops.split(*(x.to("meta") for x in inputs))[1].shape == expected[1].shape

    def loss(operator):
        return lambda *xs: torch.mul(*operator(*xs)).sum()

    every = tuple(range(len(inputs)))
    for transform in jacrev, jacfwd, hessian, lambda f, at: jacrev(jacrev(f, at), at):
        assert_close(*(transform(loss(f), every)(*inputs) for f in (ops.split, split)))
    # The root of a negative number has no part in the gradient of the other result.
    x = inputs[0].neg().requires_grad_()
    assert_close(*(torch.autograd.grad(f(x, *inputs[1:])[1].sum(), x) for f in (ops.split, split)))


def test_a_recorded_call_runs_no_python_and_keeps_its_inputs_safe(ops):
    x, gate = sample(3, requires_grad=True), sample(3)
    y = ops.swiglu(x, gate)
    assert type(y.grad_fn).__name__ == "CppFunction"
    y.sum().backward(retain_graph=True)
    gate.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_unused_derivative_that_is_nan_does_no_harm(ops):
    x = torch.tensor([-2.0, 3.0], dtype=torch.float64, requires_grad=True)
    three = torch.tensor(3.0, dtype=torch.float64)
    assert gradcheck(lambda x: ops.power(x, three), x, check_forward_ad=True)
    assert gradgradcheck(lambda x: ops.power(x, three), x, check_fwd_over_rev=True)


def test_derivatives_where_a_function_has_a_special_case(ops):
    def gated(x):
        return torch.logaddexp(x[0], x[1]) * x[1].sigmoid() + x[0].relu()

    for point in ([0.0, 0.0], [2.0, 2.0], [1.0, -800.0], [-1.0, 800.0]):
        x = torch.tensor(point, dtype=torch.float64)
        assert_close(grad(lambda x: ops.gated(*x))(x), grad(gated)(x))
        if abs(x[1]) < 10:
            assert_close(hessian(lambda x: ops.gated(*x))(x), hessian(gated)(x))


def test_gradients_have_their_inputs_types(ops):
    x, gate = sample(4, dtype=torch.bfloat16), sample(2, 1, dtype=torch.float32)
    inputs = x.requires_grad_(), gate.requires_grad_()
    assert_close(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (ops.swiglu, swiglu)))
    assert not ops.above(0.0, x).requires_grad


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        grad,
        jacfwd,
        hessian,
        lambda f: jacfwd(jacfwd(f)),
        lambda f: jacrev(jacfwd(f)),
        lambda f: jacrev(jacrev(f)),
        lambda f: vmap(grad(f)),
        lambda f: grad(lambda x: vmap(f)(x).sum()),
    ],
)
def test_torch_func(ops, transform, in_place):
    def loss(operator):
        return lambda x: operator(x.sin(), x * x, 0.5).square().sum()

    x, operator = sample(2, 3), ops.swiglu_ if in_place else ops.swiglu
    assert_close(transform(loss(operator))(x), transform(loss(swiglu))(x))


@pytest.mark.parametrize("modes", list(product([jacrev, jacfwd], repeat=3)))
def test_a_third_derivative_raises(ops, modes):
    with pytest.raises(NotImplementedError, match="second order"):
        modes[0](modes[1](modes[2](ops.wave)))(sample(2))


def test_writing_a_saved_tensor_is_noticed(ops):
    for write in (ops.wave_, lambda t: ops.wave(sample(3), out=t)):
        saved = sample(3)
        loss = (sample(3, requires_grad=True) * saved).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.filterwarnings("error")
def test_vmap_has_a_rule(ops):
    x, gates = sample(3, 4, dtype=torch.float32), sample(5)
    for dims, a, b in [((None, 0), x, gates), ((1, None), x, sample(2, 3)), ((1, 0), x, x.t())]:
        sizes = [t.shape[dim] for t, dim in zip((a, b), dims, strict=True) if dim is not None]
        slices = [
            [t] * sizes[0] if dim is None else t.unbind(dim)
            for t, dim in zip((a, b), dims, strict=True)
        ]
        assert_close(vmap(ops.swiglu, dims)(a, b), torch.stack([*map(ops.swiglu, *slices)]))


def test_opcheck(ops, device):
    registered = torch.ops.formulas
    x, gate = sample(4, 3, device=device).t(), sample(4, device=device)
    torch.library.opcheck(registered.swiglu_.default, (x, gate))
    torch.library.opcheck(registered.swiglu_out.default, (x, gate), {"out": torch.empty_like(x)})
    torch.library.opcheck(registered.swiglu.default, (x.requires_grad_(), gate.requires_grad_()))


def test_inductor_with_dynamic_shapes(ops):
    def model(x, gate, buffer):
        ops.axpy(x.detach(), gate.detach(), alpha=2, out=buffer)
        filled = ops.swiglu_(buffer.clone(), gate.detach())
        return ops.swiglu_(ops.swiglu(x, gate, 0.5) + filled, gate)

    compiled = with_inductor(model)
    for (rows, columns), stance in [((3, 4), "default"), ((5, 7), "fail_on_recompile")]:
        inputs = sample(rows, columns, requires_grad=True), sample(columns, requires_grad=True)
        buffers = sample(rows, columns), sample(rows, columns)
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs, buffers[0]), model(*inputs, buffers[1])
        assert_close(*results)
        assert_close(*buffers)
        assert_close(*(torch.autograd.grad(result.sum(), inputs) for result in results))


class Mixed(torch.nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, x, gate, counts):
        y = self.ops.swiglu(x * 2, gate, 0.5) + self.ops.wave(x)
        self.ops.axpy_(y, self.ops.gated(x, gate), alpha=3)
        y = y + self.ops.split(x.abs())[1] * self.ops.split(x.abs(), gate)[0]
        return y.relu(), self.ops.mix(counts, counts + 1, 2), self.ops.above(0.5, y)

    @staticmethod
    def inputs(rows=3):
        return torch.randn(rows, 4), torch.randn(4), torch.randint(99, (rows, 4))


def test_a_formula_exports_to_onnx_with_dynamic_shapes(ops):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    model, rows = Mixed(ops).eval(), {0: torch.export.Dim("rows")}
    shapes = (rows, None, rows)
    program = torch.onnx.export(model, Mixed.inputs(), dynamic_shapes=shapes, verbose=False)
    assert {node.domain for node in program.model.graph} == {""}
    assert_close(program(*(inputs := Mixed.inputs(5))), list(model(*inputs)))


def test_a_formula_fuses_and_costs_no_macs(ops):
    irloom, fa = pytest.importorskip("irloom"), pytest.importorskip("fx_analysis")
    model, inputs = Mixed(ops).eval(), Mixed.inputs()
    fused = irloom.fuse(model, inputs)
    with torch.no_grad():
        assert_close(fused(*inputs), model(*inputs))
    assert fused.kernels and not fused.unfused and not any(r.fallbacks for r in fused.regions)
    assert fa.analyze(model, inputs).macs == 0


def test_a_formula_with_a_loop_is_not_fused(ops):
    irloom, module, x = pytest.importorskip("irloom"), torch.nn.Module(), torch.arange(4)
    module.forward = lambda x: ops.power(x, x)
    fused = irloom.fuse(module, (x,))
    assert_close(fused(x), x**x)
    assert "formulas::power" in fused.explain() and not fused.kernels


def test_a_build_is_cached(ops, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert kc.build(FILE) is ops
    command = "import sys; from kernel_codegen._cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", command, "build", FILE], check=True)


def test_a_damaged_library_in_the_cache_is_built_again(ops):
    package = Path(ops.__file__).parent
    library = ops._native.find_or_build(package)
    damaged = library.read_bytes()[:20_000]
    library.unlink()  # This process has it mapped, so the file itself must stay whole.
    library.write_bytes(damaged)
    command = "import sys; from kernel_codegen._cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", command, "build", FILE], check=True)
    assert library.stat().st_size > len(damaged)


def test_a_changed_library_can_be_built_beside_the_old_one(ops, tmp_path):
    (tmp_path / "ops.yaml").write_text(FILE.read_text().replace("beta=1.0", "beta=2.0"))
    with pytest.warns(UserWarning, match=r"torch\.ops\.formulas_"):
        changed = kc.build(tmp_path / "ops.yaml")
    x = sample(3)
    assert_close(changed.swiglu(x, x), swiglu(x, x, 2.0))
    assert_close(ops.swiglu(x, x), swiglu(x, x, 1.0))
