"""Calls on tensors, and their gradients, against eager torch and finite differences."""

import math
import weakref

import numpy as np
import pytest

from gpu_vectorize import from_source, vectorize

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad, gradcheck, gradgradcheck  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from gpu_vectorize._vectorize.arrays.torch.library import real_tensors  # noqa: E402

K = 1.0
subtract = from_source("lambda a, b: a - b")
scaled_root = from_source("lambda x, h: h * np.sqrt(x) if x > 0 else x * h * h")
lookup = from_source("lambda x, t: x * x * t[int(x > 0)]", excluded=["t"])


def eager_scaled_root(x, h):
    return torch.where(x > 0, h * torch.where(x > 0, x, 1).sqrt(), x * h * h)


def random(*shape, dtype=torch.float64, grad=True):
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_(grad)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def compile_():
    torch.compiler.reset()
    yield lambda f, **options: torch.compile(
        f, fullgraph=True, **{"backend": "aot_eager", **options}
    )
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8", "complex64"])
def test_tensors_in_and_out(dtype, device):
    x = (random(2, 3, 4, 5, grad=False) * 9).to(device, getattr(torch, dtype))
    x = x.contiguous(memory_format=torch.channels_last)
    for b in (x[0, :, :1], 3, torch.tensor(2).to(x.dtype)):
        assert_close(subtract(x, b), x - b, rtol=0, atol=0, check_stride=True)
    assert subtract(x[:0], 1).shape == (0, 3, 4, 5)
    assert_close(subtract(x[0, 0, 0, 0], 1), x[0, 0, 0, 0] - 1)


def test_a_cpu_scalar_joins_cuda_tensors_by_value():
    scalar = real_tensors(torch.device("cuda:0")).adopt(torch.tensor(2.5, dtype=torch.float16))
    assert (type(scalar), scalar) == (np.float16, 2.5)


def test_inductor_keeps_the_operators_out_of_cuda_graphs(compile_):
    compile_(subtract)(random(3), 1)
    for operator in (torch.ops.gpu_vectorize.launch, torch.ops.gpu_vectorize.version_token):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


def test_dynamo_never_walks_the_table_of_modules(compile_):
    """It would fail whenever the collector unloaded one meanwhile."""

    def backend(graph, inputs):
        sources.extend(
            guard.name for guard in torch._guards.TracingContext.get().guards_context.dynamo_guards
        )
        return graph

    sources, f = [], from_source("lambda a: a + 1")
    assert_close(compile_(lambda x: f(x), backend=backend)(torch.ones(2)), torch.full((2,), 2.0))
    assert sources
    assert not [name for name in sources if "sys.modules" in name]


def test_a_repeated_call_skips_the_general_path(device, monkeypatch):
    f, x = from_source("lambda a, b, n: a * b - n"), random(4, 3, grad=False).to(device).T
    f(x, x, 1), f(x, x, 1)
    monkeypatch.setattr(f, "_bundle", None)
    assert_close(f(x, x + 1, 5), x * (x + 1) - 5, check_stride=True)


def test_a_repeated_call_records_its_gradient_without_the_general_path(device, monkeypatch):
    f, x = from_source("lambda a, n: (a * a * n, a > 0)"), random(4, 3, grad=False).to(device)
    x.requires_grad_()
    f(x, 1), f(x, 1)
    monkeypatch.setattr(f, "_bundle", None)
    y, is_positive = f(x, 5)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 10 * x)
    assert not is_positive.requires_grad
    gone = weakref.ref(y)
    del y
    assert gone() is None  # without the collector, so the node does not hold its output


def test_a_repeated_call_still_notices_what_torch_adds_to_a_tensor():
    f, z = from_source("lambda z: z * 2"), random(5, dtype=torch.complex128, grad=False)
    odd = torch.frombuffer(bytearray(84), dtype=z.dtype, offset=4)
    watched, freed = z.clone().requires_grad_(), z.clone()
    freed.untyped_storage().resize_(0)

    def after_repeats(call):
        with torch.no_grad():
            f(watched), f(watched), f(z)
        return call()

    def tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(z, z))).tangent

    assert_close(after_repeats(lambda: f(z.conj())), z.conj() * 2)
    assert_close(after_repeats(lambda: f(odd)), z * 0)
    assert_close(after_repeats(tangent), z * 2)
    assert_close(after_repeats(lambda: torch.vmap(f)(z[None])), z[None] * 2)
    assert after_repeats(lambda: f(watched)).requires_grad
    assert after_repeats(lambda: f(z.to("meta"))).is_meta
    assert "launch" in after_repeats(lambda: make_fx(lambda z: f(z))(z)).code
    with pytest.raises(ValueError, match="freed"):
        after_repeats(lambda: f(freed))


def test_views_whose_memory_is_not_their_value():
    z = random(5, dtype=torch.complex128, grad=False)
    assert_close(subtract(z.conj(), z.conj().imag), z.conj() + z.imag)
    out = torch.empty_like(z).conj()
    assert_close(subtract(z, 1, out=out), z - 1)
    odd = torch.frombuffer(bytearray(41), dtype=torch.float64, offset=1)
    assert_close(subtract(odd, z), -z)


def test_numpy_arrays_and_lists_join_tensors():
    x = torch.arange(3.0, dtype=torch.float64)
    for b in (np.arange(3.0)[::-1], np.array([2, 1, 0], ">f8"), [2, 1, 0]):
        assert subtract(x, b).tolist() == [-2, 0, 2]


def test_out_with_overlap_and_where(device):
    x = torch.arange(10000, device=device).reshape(100, 100)
    expected = torch.where(x % 2 == 0, x - x.T, x)
    assert subtract(x, x.T, out=x, where=x % 2 == 0) is x
    assert_close(x, expected)


def test_autograd_notices_a_write_to_what_it_saved():
    x, weight = random(3), random(3, grad=False)
    loss = (x * weight).sum()
    subtract(weight, 1, out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: subtract(x.to_sparse(), 1), TypeError, "dense tensors"),
        (lambda x: subtract(x.to(torch.float8_e5m2), 1), TypeError, "no dtype torch.float8_e5m2"),
        (lambda x: subtract(x, x.to("meta")), TypeError, "cannot mix arrays on meta and on cpu"),
        (lambda x: subtract(x, 1, out=np.ones(3)), TypeError, "out must be an array like"),
        (lambda x: subtract(x, 1, out=x[:1].expand(3)), ValueError, "share memory"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3))


def test_gradients_through_branches_and_broadcasting(device):
    inputs = random(3, 1).to(device), random(4).to(device)
    assert gradcheck(scaled_root, inputs, check_forward_ad=True)
    assert gradgradcheck(scaled_root, inputs, check_fwd_over_rev=True)


def newton_root(a, tolerance=1e-13):
    x = a
    while abs(x * x - a) > tolerance:
        x = (x + a / x) / 2
    return x


def first_terms(x, n):
    total = 0.0
    for k in range(1, 10):
        if k > n:
            break
        if k % 3 == 0:
            continue
        total += x**k / k
    return total


@pytest.mark.parametrize(
    "source",
    [
        "lambda x, y: (x % y, x // y, np.clip(x, -0.5, y), int(x > y))",
        "lambda x, y: np.logaddexp(x, y) + max(x, y) * math.erf(x) + np.ldexp(x, 3)",
        "lambda x, y: np.where(x > 0, np.log(x), y) + abs(y) ** x",
        "lambda x, y: (x + 1j * y) ** 2 / (y - 2j) + abs(x + 1j * y)",
    ],
)
def test_gradcheck(source):
    assert gradcheck(from_source(source), (random(5, 1), random(3)), check_forward_ad=True)


def test_complex_gradients():
    z = random(3, dtype=torch.complex128)
    assert gradcheck(from_source("lambda z, x: np.exp(z) * z.conjugate() + x"), (z, random(3)))


def test_gradients_through_loops():
    x = (random(4).abs() + 1).detach().requires_grad_()
    assert_close(
        *(torch.autograd.grad(f(x).sum(), x) for f in (vectorize(newton_root), torch.sqrt))
    )
    series = vectorize(first_terms)
    assert gradgradcheck(lambda x: series(x, torch.arange(4) * 2), x)


def test_bfloat16_gradients():
    x = random(100, dtype=torch.bfloat16)
    square = from_source("lambda x: x * x")
    assert_close(torch.autograd.grad(square(x).sum(), x)[0], 2 * x, rtol=0, atol=0)


def test_an_unused_output_and_a_masked_element_contribute_no_nan():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    f = from_source("lambda x: (2 * x, np.sqrt(x))")
    assert torch.autograd.grad(f(x)[0].sum(), x)[0].tolist() == [2, 2]
    assert torch.autograd.grad(f(x, where=x > 0)[1].sum(), x)[0].tolist() == [0, 0.25]


def test_gradients_flow_through_out():
    def into(x, h, old):
        return scaled_root(x, h, out=old.clone(), where=torch.tensor([True, False, True]))

    assert gradcheck(into, (random(3), random(1), random(2, 3)), check_forward_ad=True)


def test_an_excluded_tensor_gets_a_gradient():
    assert gradcheck(lambda x: lookup(x, random(2, grad=False)), random(5))
    assert gradcheck(lookup, (random(5), random(2)))


@pytest.mark.parametrize("source", ["lambda x: np.nextafter(x, 9.0)", "lambda x: np.frexp(x)[0]"])
def test_bit_twiddling_has_no_gradient(source):
    y = from_source(source)(random(4))
    with pytest.raises(NotImplementedError, match="bits of a float"):
        y.sum().backward()


def test_backward_uses_the_globals_of_its_forward(monkeypatch, compile_):
    f = vectorize(lambda x: x * K)
    for function in (f, compile_(lambda x: f(x))):
        x, results = torch.ones(2, requires_grad=True), []
        for value in (2.0, 3.0):
            monkeypatch.setitem(globals(), "K", value)
            results.append(function(x))
        assert [y[0].item() for y in results] == [2, 3]
        assert [torch.autograd.grad(y.sum(), x)[0][0].item() for y in results] == [2, 3]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x, h: f(x, h).sum(), argnums=(0, 1)),
        lambda f: torch.func.jacfwd(f, argnums=1),
        lambda f: torch.func.hessian(f),
        lambda f: torch.func.vmap(f, in_dims=(1, None)),
        lambda f: torch.func.vmap(f, in_dims=(None, 0)),
    ],
)
def test_torch_func(transform):
    x, h = random(2, 2, grad=False), random(2, grad=False)
    assert_close(transform(scaled_root)(x, h), transform(eager_scaled_root)(x, h))


def test_forward_mode_reaches_a_tensor_that_needs_no_gradient():
    with forward_ad.dual_level(), torch.no_grad():
        y = subtract(1, forward_ad.make_dual(torch.ones(2), torch.ones(2)))
        assert forward_ad.unpack_dual(y).tangent.tolist() == [-1, -1]


def test_transforms_that_would_be_wrong_raise():
    x = random(2, grad=False)
    with pytest.raises(NotImplementedError, match="cannot be nested"):
        torch.func.jacfwd(torch.func.jacfwd(scaled_root))(x, x)
    with pytest.raises(ValueError, match="cannot batch 't'"):
        torch.func.vmap(lookup)(x, random(2, 2, grad=False))


def test_compile_with_gradients_and_dynamic_shapes(compile_):
    from torch._dynamo.testing import CompileCounterWithBackend

    def model(f, x, h, scale):
        return f(f(x.T, h=h).cos(), scale) + f(x.T, x.shape[0])

    counter = CompileCounterWithBackend("aot_eager")
    compiled = compile_(model, backend=counter, dynamic=True)
    for size in (3, 4, 6):
        inputs = random(size, 5), random(size)
        results = (
            compiled(scaled_root, *inputs, size / 7),
            model(eager_scaled_root, *inputs, size / 7),
        )
        assert_close(*results)
        assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in results))
    assert counter.frame_count == 1


def test_compile_with_options(compile_):
    pair = from_source("lambda x, mode: (x + 1, x > 0) if mode == 'up' else (x, x < 0)")

    def model(x, table, out):
        subtract(x, 1, out=out, where=x > 0)
        return lookup(x, table), *pair(x, "up")

    x, table, outs = random(6, grad=False), random(2, grad=False), torch.ones(2, 6).unbind()
    outs = [out.clone() for out in outs]
    assert_close(compile_(model)(x, table, outs[0]), model(x, table, outs[1]))
    assert_close(*outs)


def test_tracers_record_the_call():
    from torch.fx.experimental.proxy_tensor import make_fx

    class Model(torch.nn.Module):
        def forward(self, x):
            return subtract(x, 2.0)

    x = torch.ones(3)
    for traced in (make_fx(Model())(x), torch.export.export(Model(), (x,)).module()):
        assert_close(traced(x * 5), x * 3)
    assert subtract(x.to("meta"), 1).is_meta


def test_second_derivatives_at_special_values():
    x = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    assert gradgradcheck(from_source("lambda x: np.logaddexp(x, 0.0)"), x)
    assert gradgradcheck(from_source("lambda z: np.sin(z) ** 2"), x + 0.5j)
