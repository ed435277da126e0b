"""Random graphs of ATen ops against eager: values, strides, aliasing, writes and gradients."""

import math

import torch
from functorch.compile import aot_function, make_boxed_func
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from fuser_checks import assert_like_eager, assert_same, twins
from irloom._torch.regions.rewrite import Fusion
from thresholds import SETTINGS, thresholds


def axis(x, k):
    return k % x.ndim


def reshaped(x, y, k):
    divisors = [n for n in range(1, x.numel() + 1) if x.numel() % n == 0]
    return x.reshape(divisors[k % len(divisors)], -1)


def part(x, y, k):
    return x[(slice(None),) * axis(x, k) + (slice(k % 2, None, 1 + k // 4 % 2),)]


# A step takes two earlier tensors and a number. All are continuous and keep values small, so that
# rounding cannot grow into a real difference.
PURE = {
    "add": lambda x, y, k: x + y,
    "sub": lambda x, y, k: torch.sub(x, y, alpha=0.5),
    "mul": lambda x, y, k: x.tanh() * y,
    "div": lambda x, y, k: x / (y * y + 1),
    "scale": lambda x, y, k: x * 0.5 + k,
    "sigmoid": lambda x, y, k: x.sigmoid(),
    "silu": lambda x, y, k: torch.nn.functional.silu(x),
    "cast": lambda x, y, k: (x.double() + 1).float(),
    "clone": lambda x, y, k: x.clone(),
    "contiguous": lambda x, y, k: x.contiguous(),
    "sum": lambda x, y, k: x.sum(-1, keepdim=bool(k % 2)),
    "mean": lambda x, y, k: x - x.mean((-1, -2)[: 1 + k % 2], keepdim=True),
    "logsumexp": lambda x, y, k: x.logsumexp(axis(x, k), keepdim=True),
    "softmax": lambda x, y, k: x.softmax(-1),
    "layer_norm": lambda x, y, k: torch.layer_norm(x, x.shape[-1:], eps=0.5),
    "transpose": lambda x, y, k: x.transpose(axis(x, k), axis(x, k // 3)),
    "reshape": reshaped,
    "flatten": lambda x, y, k: x.flatten(),
    "part": part,
    "select": lambda x, y, k: x.select(axis(x, k), -1),
    "chunk": lambda x, y, k: x.chunk(2, axis(x, k))[-1],
    "expand": lambda x, y, k: x.unsqueeze(axis(x, k)).expand(2, *[-1] * (x.ndim + 1)),
    "diagonal": lambda x, y, k: x.diagonal(),
    "unfold": lambda x, y, k: x.unfold(-1, 2, 1),
    "cat": lambda x, y, k: torch.cat((x, y), axis(x, k)),
    "stack": lambda x, y, k: torch.stack((x, -y), axis(x, k)),
    "flip": lambda x, y, k: x.flip(axis(x, k)),
    "roll": lambda x, y, k: x.roll(k, axis(x, k)),
    "pad": lambda x, y, k: torch.nn.functional.pad(x, (k % 3, 1), value=0.5),
    "repeat": lambda x, y, k: x.repeat(*[1] * (x.ndim - 1), 2),
    "tril": lambda x, y, k: x.tril(k % 3 - 1),
    "column sum": lambda x, y, k: x.tanh().sum(axis(x, k), keepdim=bool(k % 2)),
    "total": lambda x, y, k: y + x.mean(),
    "cumsum": lambda x, y, k: x.tanh().cumsum(axis(x, k)),
    "index": lambda x, y, k: x[(torch.arange(3) * k) % x.shape[0]],
    "pool": lambda x, y, k: torch.max_pool2d(x[None], 2 + k % 2, 1 + k % 3, 1, ceil_mode=k > 5),
    "wide pool": lambda x, y, k: torch.nn.functional.avg_pool2d(
        x[None], 9 + k, 9, k % 5, True, k > 5
    ),
    "opaque": lambda x, y, k: torch.special.spherical_bessel_j0(x.detach()) + x,
    "product": lambda x, y, k: x.tanh() @ torch.eye(x.shape[-1]),
}
WRITES = {
    "mul_": lambda x, y, k: x.mul_(0.5),
    "add_": lambda x, y, k: x.add_(y.sin()),
    "copy_": lambda x, y, k: x.copy_(y * 2),
}
STEPS = PURE | WRITES

INPUTS = [
    lambda shape: torch.randn(shape),
    lambda shape: torch.randn(shape[::-1]).permute(2, 1, 0),
    lambda shape: torch.randn(*shape[:2], 2 * shape[2] + 1)[..., 1::2],
    lambda shape: torch.randn(shape[-1]),
    lambda shape: torch.randn(shape[0], 1, 1),
    lambda shape: torch.randn(shape[0], shape[2], shape[1]).mT,
]


@st.composite
def programs(draw, steps):
    """A function and its inputs. Steps that eager refuses are left out."""
    torch.manual_seed(0)
    shape = draw(st.tuples(*[st.sampled_from([2, 4, 1, 3, 6])] * 2, st.sampled_from([4, 6, 1, 19])))
    inputs = [
        make(shape) for make in draw(st.lists(st.sampled_from(INPUTS), min_size=1, max_size=3))
    ]
    values, program = twins(inputs), []
    numbers = st.integers(0, 11)
    step = st.tuples(
        st.sampled_from(list(steps)), st.sampled_from([1, 1, 1, 2, 3, 5]), numbers, numbers
    )
    for name, x, y, k in draw(st.lists(step, min_size=6, max_size=16)):
        x, y = -x % len(values), -y % len(values)
        if name in WRITES and _overlaps(values[x]):
            continue
        try:
            value = STEPS[name](values[x], values[y], k)
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue
        if 0 < value.numel() < 4096:
            values.append(value)
            program.append((name, x, y, k))
    outputs = [-1, *draw(st.lists(st.integers(0, len(values) - 1), max_size=2))]
    return inputs, program, outputs


def _overlaps(x):
    positions = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return positions.unique().numel() < math.prod(x.shape)


def as_function(program, outputs):
    def function(*inputs):
        values = list(inputs)
        for name, x, y, k in program:
            values.append(STEPS[name](values[x], values[y], k))
        return tuple(values[index] for index in outputs)

    return function


def assert_kernels_ran(fusion):
    """Only a write may send a region back to eager, or an op back to torch."""
    for region in fusion.regions:
        assert region.kernels or region.fallbacks or set(region.ops) <= {"contiguous"}
        assert all("writes to" in reason for reason in region.fallbacks)
    excuses = ("writes to", "alone", "is empty")
    for _, op, reason in fusion.unfused:
        assert op in ("special_spherical_bessel_j0", "eye", "squeeze_") or any(
            word in reason for word in excuses
        )


@given(programs(STEPS))
def test_inference(case):
    inputs, program, outputs = case
    function = as_function(program, outputs)
    reference = make_fx(function, tracing_mode="fake")(*twins(inputs))
    for name in SETTINGS:
        traced, fusion = make_fx(function, tracing_mode="fake")(*twins(inputs)), Fusion()
        with thresholds(name):
            fused = fusion.fuse(traced)
            # An op that stands alone is left to torch, so some programs launch nothing.
            assert_like_eager(fused, reference, *inputs, slack=5, launches=None)
        assert_kernels_ran(fusion)


@settings(max_examples=settings().max_examples // 2)
@given(programs(PURE))
def test_gradients(case):
    inputs, program, outputs = case
    function, results = as_function(program, outputs), []
    fusion = Fusion()
    for run in (
        aot_function(function, lambda graph, _: make_boxed_func(fusion.fuse(graph))),
        function,
    ):
        leaves = [x.requires_grad_() for x in twins(inputs)]
        values = run(*leaves)
        loss = sum(value.sin().sum() for value in values)
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        results.append([x.detach().flatten().clone() for x in (*values, *gradients)])
    assert_same(*results, slack=50)
    assert_kernels_ran(fusion)
