"""Structured operators, built once: by pip from a generated project, if there is pip."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("yaml")
pytest.importorskip("torch")

import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import kernel_codegen as kc
from operator_builds import (
    EXAMPLES,
    cache_in,
    needs_compiler,
    needs_cuda_torch,
    nvcc,
    with_inductor,
)

pytestmark = needs_compiler
OTHERS = Path(__file__).parent / "by_hand"
DESCRIBE_RULES = """
def backward(grad, unused, self, weight, others, *rest):
    return None, None, [grad[0].expand_as(x) * (n + 1) for n, x in enumerate(others)], None
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("by hand")
    shutil.copytree(EXAMPLES / "ema/kernels", folder / "kernels")
    shutil.copy(OTHERS / "others.cpp", folder / "kernels")
    rule = "def backward(grad, self, other, *, result):\n    return grad * result / self, None\n"
    rule += "def jvp(*arguments):\n    return None\n"
    (folder / "kernels/new_Tensor.py").write_text(rule)
    (folder / "kernels/describe.py").write_text(DESCRIBE_RULES)
    entries = [(place / "ops.yaml").read_text() for place in (EXAMPLES / "ema", OTHERS)]
    (folder / "ops.yaml").write_text("\n".join(entries))
    kc.generate(folder / "ops.yaml", folder / "project")
    return folder / "project"


@pytest.fixture(scope="module")
def ops(project):
    # Merely finding the module `pip` would stop setuptools from working in this process.
    if not all(any(importlib.metadata.distributions(name=tool)) for tool in ("pip", "setuptools")):
        with cache_in(project.with_name("extensions")):
            return kc.build(project.with_name("ops.yaml"))
    site = project.with_name("site")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, project], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("CXX", "none: the wheel has the library")
        return importlib.import_module("series")


def reference(x, decay, dim=-1):
    average, steps = 0, []
    for step in x.unbind(dim):
        steps.append(average := decay * average + (1 - decay) * step)
    return torch.stack(steps, dim)


def sample(*shape, **options):
    return torch.randn(shape, dtype=torch.float64, **options)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_the_variants_agree_with_a_loop(ops, dim):
    x = sample(4, 5, 3).transpose(0, 2)
    expected = reference(x, 0.25, dim)
    assert_close(ops.ema(x, 0.25, dim), expected)
    assert_close(ops.ema(x.flip(dim), 0.25, dim, reverse=True), expected.flip(dim))
    for out in (sample(0), sample(3, 5, 4), sample(4, 5, 3).transpose(0, 2)):
        assert ops.ema(x, 0.25, dim, out=out) is out
        assert_close(out, expected)
    assert ops.ema_(x, 0.25, dim) is x
    assert_close(x, expected)


def test_bad_calls_raise(ops):
    with pytest.raises(RuntimeError, match="decay must be from 0 to 1"):
        ops.ema(sample(3), 2.0)
    with pytest.raises(RuntimeError, match="dtype"):
        ops.ema(sample(3), 0.5, out=torch.empty(3))
    with pytest.raises(RuntimeError, match="single memory location"):
        ops.ema_(sample(1).expand(3), 0.5)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        ops.ema(sample(3, requires_grad=True), 0.5, out=sample(3))


@pytest.mark.parametrize("in_place", [False, True])
def test_gradients(ops, in_place):
    def function(x):
        return ops.ema_(x.clone(), 0.3, 0) if in_place else ops.ema(x, 0.3, 0)

    x = sample(4, 2, requires_grad=True)
    assert gradcheck(function, x, check_forward_ad=True)
    assert gradgradcheck(function, x, check_fwd_over_rev=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func(ops):
    x = sample(4)
    for transform in (torch.func.grad, torch.func.jacfwd, torch.func.hessian):
        expected = transform(lambda x: reference(x, 0.3).sin().sum())(x)
        assert_close(transform(lambda x: ops.ema(x, 0.3).sin().sum())(x), expected)


def test_a_missing_rule_raises(ops):
    x, y = sample(3, requires_grad=True), sample(3, requires_grad=True)
    assert_close(torch.autograd.grad(ops.new(x, y.detach()).sum(), x)[0], y)
    with pytest.raises(NotImplementedError, match=r"kernels/new_Scalar\.py"):
        ops.new(x, 2).sum().backward()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.new(x, 2), (x,), (y,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.describe(sample(1), None, [forward_ad.make_dual(sample(1), sample(1))], [])


def test_a_rule_may_give_none_for_zero(ops):
    x, y = sample(3, requires_grad=True), sample(3, requires_grad=True)
    ops.new(x, y).sum().backward()
    assert_close(x.grad, y.detach())
    assert y.grad is None
    assert_close(torch.func.jvp(ops.new, (x, y), (x, y))[1], torch.zeros_like(x))


def test_each_variant_has_the_tags_of_its_group(ops):
    wanted = {torch.Tag.nondeterministic_bitwise, torch.Tag.pointwise, torch.Tag.pt2_compliant_tag}
    for variant in (ops._ops.new, ops._ops.new_, ops._ops.new_out):
        assert set(variant.Tensor.tags) == wanted
    assert ops._ops.new.Scalar.tags == [torch.Tag.pt2_compliant_tag]


def test_writing_a_saved_tensor_is_noticed(ops):
    for write in (lambda t: ops.ema_(t, 0.5), lambda t: ops.ema(sample(3), 0.5, out=t)):
        saved = sample(3)
        loss = (sample(3, requires_grad=True) * saved).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_every_kind_of_argument_arrives(ops):
    x = sample(3)
    numbers, text = ops.describe(x, None, [], [])
    assert numbers.tolist() == [0, 0, 0, -1, 3, -1, -1, 1, 4, 6]
    assert bytes(text.tolist()) == b"a\"\\\n*/ {}'''"
    out = sample(0), torch.empty(0, dtype=torch.int64)
    given = x, x, [x, x], [None, x, None], 2.5, [7, 8], [9], [0.5], [False, True], 11
    assert ops.describe(*given, lambda_="hi", out=out) is out
    assert out[0].tolist() == [1, 2, 3, 2.5, 8, 9, 0.5, 2, 11, 6]
    assert bytes(out[1].tolist()) == b"hi"


def test_gradients_of_a_list_of_tensors(ops):
    x, y = sample(3, requires_grad=True), sample(2, requires_grad=True)
    numbers, _ = ops.describe(sample(1), None, [x, y], [None])
    assert_close(torch.autograd.grad(numbers[0], (x, y)), (x * 0 + 1, y * 0 + 2))


def test_a_tensor_iterator_broadcasts_and_promotes(ops):
    x, y = sample(3, 1), torch.arange(4)
    assert_close(ops.new(x, y), x * y)
    assert_close(ops.new(x, y, out=torch.empty(0)), (x * y).float())
    assert_close(ops.new_(x.clone(), x), x * x)
    assert ops.new(x.to("meta"), y.to("meta")).shape == (3, 4)


def test_an_output_may_overlap_an_input(ops):
    x = sample(4)
    assert_close(x * 3, ops.new(x, 3, out=x))


def test_opcheck(ops):
    registered = torch.ops.series
    torch.library.opcheck(registered.ema.default, (sample(3, 4, requires_grad=True), 0.5))
    torch.library.opcheck(registered.ema_.default, (sample(3, 4), 0.5), {"reverse": True})
    torch.library.opcheck(registered.ema_out.default, (sample(3, 4), 0.5), {"out": sample(3, 4)})


def test_inductor_with_dynamic_shapes(ops):
    def model(x):
        filled = ops.ema(x.detach(), 0.25, 0, out=x.new_empty(x.shape))
        return ops.ema_(ops.ema(x, 0.5) * filled, 0.75, reverse=True)

    compiled = with_inductor(model)
    for shape, stance in [((3, 4), "default"), ((5, 7), "fail_on_recompile")]:
        x = sample(*shape, requires_grad=True)
        with torch.compiler.set_stance(stance):
            results = compiled(x), model(x)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))


def test_the_cuda_source_compiles(project, tmp_path):
    from kernel_codegen._template._native import compile_command

    package = project / "series"
    command = compile_command(package, package / "kernels/ema.cu", nvcc())
    subprocess.run([*command, "-o", tmp_path / "ema.o"], check=True)
    command = compile_command(package, package / "kernels/ema.cpp", nvcc())
    subprocess.run([*command, "-fsyntax-only"], check=True)


@pytest.mark.cuda
def test_on_cuda(ops):
    needs_cuda_torch()
    x = sample(5, 300, 3, device="cuda", requires_grad=True)
    result, expected = ops.ema(x, 0.25, 1), reference(x, 0.25, 1)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (result, expected)))
    assert_close(ops.ema_(x.detach().clone(), 0.25, 1), expected)
