"""Gradients through core dimensions, excluded arrays and arrays of state, against differences."""

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

pytest.importorskip("torch")

import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from gpu_vectorize import from_source, numba_compat, vectorize
from gpu_vectorize._vectorize.arrays.torch import autograd
from long_runs import long_cases, long_only
from row_programs import row_programs


def leaves(*shapes):
    random = np.random.default_rng(0)
    return [torch.tensor(random.uniform(0.2, 1, shape), requires_grad=True) for shape in shapes]


def likelihood(x, w, y):
    z = x @ w
    return y * z - np.log1p(np.exp(z))


def predators(start, rates, end):
    """Lotka and Volterra's equations, with a step that depends on the state."""
    y, t = start.copy(), 0.0
    while t < end:
        step = 0.05 if y[0] > 0.6 else 0.1
        slope = np.array([rates[0] - rates[1] * y[1], rates[2] * y[0] - rates[3]]) * y
        y = y + step * slope
        t += step
    return y


def diffusion(start, rate, scale):
    old, new = start * scale, start.copy()
    for _ in range(4):
        for i in range(1, len(old) - 1):
            new[i] = old[i] + rate * np.tanh(old[i - 1] - 2 * old[i] + old[i + 1])
        old, new = new, old
    return old, old.max()


def of_text(text):
    return f"lambda a, b, k: {text}", "(n),(n),()->()", [(2, 5), (5,), ()]


@pytest.mark.parametrize(
    ("function", "signature", "shapes"),
    [
        (likelihood, "(d),(d),()->()", [(4, 3), (3,), (4,)]),
        (predators, "(2),(4),()->(2)", [(3, 2), (4,), ()]),
        *long_cases(
            (diffusion, "(n),(),()->(n),()", [(2, 6), (), (2,)]),
            of_text("np.sort(a * b)[1] * k + np.median(a)"),
            of_text("np.interp(k, np.cumsum(b) - 0.5, a)"),
            of_text("np.linalg.solve(np.outer(a, b) + np.eye(5), a * k).std()"),
            of_text("sum([x * x for x in a if x > k]) + np.convolve(a, b)[3]"),
            of_text("np.pad(a, 2, 'reflect')[::-1].cumsum()[:5] @ b ** k"),
        ),
    ],
)
def test_both_modes(function, signature, shapes):
    f = (from_source if isinstance(function, str) else vectorize)(function, signature=signature)
    assert gradcheck(f, leaves(*shapes), check_forward_ad=True)


@long_only
def test_second_derivatives_and_transforms():
    assert gradgradcheck(vectorize(predators, signature="(2),(4),()->(2)"), leaves((2,), (4,), ()))
    f, (x, w, y) = vectorize(likelihood, excluded="w", signature="(d),()->()"), leaves((9, 3), 3, 9)

    def eager(w):
        return (y * (x @ w) - torch.nn.functional.softplus(x @ w)).sum()

    def ours(w):
        return f(x, w, y).sum()

    assert_close(torch.func.hessian(ours)(w), torch.func.hessian(eager)(w))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_close(*(torch.autograd.grad(each(w), w) for each in (compiled, eager)))


def test_a_large_call_sums_a_shared_gradient_in_parts(monkeypatch):
    f = from_source("lambda x, t: x * t[int(x * 7)] * np.random.rand()", excluded="t")
    found = []
    for limit in 1 << 22, 20:
        monkeypatch.setattr(autograd, "_MOST_UNSUMMED", limit)
        np.random.seed(0)
        x, table = leaves((3, 5), 7)
        found.append(torch.autograd.grad((y := f(x, table)).sum(), (x, table)))
    index = (x * 7).long().flatten()
    expected = y / x, torch.zeros_like(table).index_add(0, index, y.flatten()) / table
    assert_close(found, [expected, expected])


def test_an_element_that_is_overwritten_or_unused_adds_no_nan():
    source = "def f(a):\n roots = np.sqrt(a)\n roots[0] = 0\n return roots[:-1].sum()"
    x = torch.tensor([0.0, 4, 0], requires_grad=True)
    from_source(source, signature="(n)->()")(x).backward()
    assert x.grad.tolist() == [0, 0.25, 0]


@long_only
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_narrow_types_and_gufuncs(dtype):
    x = torch.ones(3000, 2, dtype=dtype, requires_grad=True)
    from_source("lambda a: np.cumsum(a * a)", signature="(n)->(n)")(x).sum().backward()
    assert_close(x.grad, torch.tensor([4, 2], dtype=dtype).expand(3000, 2))

    @numba_compat.guvectorize(["void(f8[:], f8[:])"], "(n)->()")
    def product(row, out):
        out[0] = 1
        for value in row:
            out[0] *= value

    assert gradcheck(product, leaves((2, 3)), check_forward_ad=True)


@long_only
@settings(max_examples=settings.default.max_examples // 20)
@given(row_programs(), st.sampled_from([2, 3000]))
def test_reverse_mode_is_the_transpose_of_forward_mode(source, rows):
    note(source)
    f = from_source(source, signature="(n),(n),(),(m)->(n),()")
    primals = tuple(x.detach() * 8 for x in leaves((rows, 6), 6, rows, 7))
    tangents = tuple(x.flip(0).sin() for x in primals)
    outputs, pushed = torch.func.jvp(f, primals, tangents)
    seeds = tuple(x.cos() for x in outputs)
    pulled = torch.func.vjp(f, *primals)[1](seeds)
    sides = (pushed, seeds), (pulled, tangents)
    assert_close(*(sum((a * b).sum() for a, b in zip(*side, strict=True)) for side in sides))
