"""Every row of the op table, alone in a kernel, against eager."""

import math
import operator
import re

import pytest
import torch
from torch import fx

from fuser_checks import assert_fuses, assert_like_eager, assert_same, fuse, twins
from irloom._torch import aten as table
from irloom._torch.regions.calling.region import FusedRegion, Planner

aten = torch.ops.aten
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.3, 2.5, -3.0, 3.5, 7.0, 25.0, -30.0, 1e-3]
SPECIALS = [math.inf, -math.inf, math.nan]
INTEGERS = [1, -1, 2, -2, 3, 5, -7, 31, 32, 100, -128, 127]

# Arguments that the schema does not settle, by name.
BY_NAME = {
    "alpha": 2, "min": -1, "max": 2, "min_val": -1, "max_val": 2, "rounding_mode": "floor",
    "eps": 1e-3, "n": 1, "scale": 2, "is_result": False, "self_is_result": False,
}  # fmt: skip
POINTWISE = [name for name, rule in table.RULES.items() if "pointwise" in repr(rule.lower)]
# Ops that have no row, since torch's own definitions of them hold.
DECOMPOSED = [
    "celu.default",
    "elu.default",
    "selu.default",
    "relu6.default",
    "softshrink.default",
    "leaky_relu_backward.default",
    "deg2rad.default",
    "square.default",
    "hardsigmoid_backward.default",
    "where.ScalarOther",
]
# torch's own have ten digits, lose some NaNs, and are finite at the poles of polygamma.
ROUGH = re.compile("igamma|gammainc|polygamma")
# That gradient must be given the buffer of its own forward op, so OpInfo tests it.
ROWS = [name for name in POINTWISE + DECOMPOSED if name != "log_sigmoid_backward.default"]
# These take a time in proportion to their second operand, or only wide floats.
POLYNOMIALS = [name for name in ROWS if "polynomial" in name]
ROWS = [name for name in ROWS if name not in (*POLYNOMIALS, "nextafter.default")]


def overload(name):
    namespace, _, own = name.rpartition("::")
    packet, _, which = own.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), which)


def grid(dtype, turn=0, *, finite=False):
    """Awkward values. Those of turns 0 and 1 meet in every pair."""
    values = FLOATS + ([4.0] * 3 if finite else SPECIALS)
    values = values if dtype.is_floating_point else (INTEGERS * 2)[:16]
    row = torch.tensor(values, dtype=torch.float64 if dtype.is_floating_point else torch.int64)
    row = row > 1 if dtype == torch.bool else row.to(dtype)
    square = row.expand(16, 16).roll(turn // 2, 1)
    return (square.t() if turn % 2 else square).contiguous()


def arguments_for(op, dtype):
    arguments = {}
    for turn, parameter in enumerate(op._schema.arguments):
        name, kind = parameter.name, str(parameter.type)
        tensor = grid(dtype, turn, finite=bool(ROUGH.search(op.name())))
        tensor = tensor.abs() if "polygamma" in op.name() and dtype.is_signed else tensor
        if name in ("mask", "condition"):
            arguments[name] = grid(torch.bool, 3)
        elif "Tensor" in kind:
            arguments[name] = tensor[0, 4].clone() if name == "value" else tensor
        elif name in BY_NAME:
            arguments[name] = BY_NAME[name]
        elif kind == "number":
            arguments[name] = 0.3 if dtype.is_floating_point else 3
    return arguments


def run_fused(op, *args, **kwargs):
    """Call an op through a kernel."""
    graph, inputs = fx.Graph(), []

    def lifted(argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        inputs.append(argument)
        return graph.placeholder(f"x{len(inputs)}")

    call = graph.call_function(op, *fx.node.map_aggregate((args, kwargs), lifted))
    count = len(op._schema.returns)
    items = [graph.call_function(operator.getitem, (call, i)) for i in range(count * (count > 1))]
    graph.output(tuple(items or [call]))
    planner = Planner(fx.GraphModule(torch.nn.Module(), graph), ())
    results = FusedRegion(planner)(*inputs)
    assert planner.kernels
    assert not planner.fallbacks
    return tuple(results)


def check(op, *args, **kwargs):
    (our_args, our_kwargs), (args, kwargs) = twins((args, kwargs)), twins((args, kwargs))
    actual = run_fused(op, *our_args, **our_kwargs)
    # On AVX-512, oneDNN's gelu(inf) is NaN. torch's own kernel is right.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = op(*args, **kwargs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    assert_same((actual, our_args), (expected[: len(actual)], args))


def test_every_row_names_an_op():
    assert all(isinstance(overload(name), torch._ops.OpOverload) for name in table.RULES)


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_a_polynomial(name):
    x = torch.tensor([-3, -1, -0.7, 0, 0.2, 0.5, 0.9, 1, 1.5, *SPECIALS], dtype=torch.float64)
    degrees = torch.tensor([-2, -0.5, 0, 1, 2, 3.7, 8, 9, 40, 600, math.nan], dtype=torch.float64)
    (actual,) = run_fused(overload(name), x[:, None], degrees)
    torch.testing.assert_close(actual, overload(name)(x[:, None], degrees), equal_nan=True)


def test_nextafter():
    x, toward = grid(torch.float32), grid(torch.float32, 1)
    (actual,) = run_fused(torch.ops.aten.nextafter.default, x, toward)
    torch.testing.assert_close(actual, x.nextafter(toward), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ROWS)
def test_row(name):
    op, tried = overload(name), 0
    # Every row meets float32 or int32. The rarer types take turns, to save compiling.
    rare = [torch.bfloat16, torch.float64, torch.bool, torch.float16, torch.uint8]
    if ROUGH.search(name):
        rare.remove(torch.float64)
    for dtype in (torch.float32, torch.int32, rare[ROWS.index(name) % len(rare)]):
        arguments = arguments_for(op, dtype)
        args = [arguments.pop("self")] if op._schema.arguments[0].name == "self" else []
        if "self" in arguments:
            names = [parameter.name for parameter in op._schema.arguments]
            args = [arguments.pop(name) for name in names[: names.index("self") + 1]]
        try:
            op(*args, **arguments)
        except RuntimeError:
            continue
        check(op, *args, **arguments)
        tried += 1
    assert tried


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7, 4])
def test_powers_follow_torch_at_zero_and_infinity(exponent):
    check(aten.pow.Tensor_Scalar, grid(torch.float32), exponent)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("mode", [None, "trunc", "floor"])
def test_rounding_modes(dtype, mode):
    check(aten.div.Tensor_mode, grid(dtype), grid(dtype, 1), rounding_mode=mode)


@pytest.mark.parametrize("op", [aten.floor_divide.default, aten.remainder.Tensor, aten.fmod.Tensor])
def test_integer_division_by_zero_raises_from_the_kernel(op):
    module = fx.symbolic_trace(lambda a, b: (op(a, b),))
    planner = Planner(module, ())
    region = FusedRegion(planner)
    numbers = torch.arange(1, 9)
    region(numbers, numbers)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        region(numbers, numbers - 4)
    assert planner.kernels
    assert not planner.fallbacks


@pytest.mark.parametrize(
    ("op", "left", "right"),
    [
        (aten.add.Tensor, grid(torch.int32), grid(torch.float16, 1)),
        (aten.add.Tensor, grid(torch.int8), grid(torch.uint8, 1)),
        (aten.add.Tensor, grid(torch.bool), grid(torch.bool, 1)),
        (aten.add.Tensor, grid(torch.int64), 0.5),
        (aten.mul.Tensor, grid(torch.float32), torch.tensor(0.1, dtype=torch.float64)),
        (aten.mul.Tensor, grid(torch.bfloat16), grid(torch.float16, 1)),
        (aten.mul.Tensor, grid(torch.float16), torch.tensor([100_000])),
        (aten.eq.Scalar, torch.tensor([2**53, 2**53 + 1]), 2**53 + 1),
        (aten.eq.Scalar, grid(torch.bfloat16), -0.3),
        (aten.eq.Scalar, grid(torch.uint8), 259),
        (aten.lt.Scalar, grid(torch.int32), 2.5),
        (aten.ge.Tensor, grid(torch.float32), torch.tensor(-0.3, dtype=torch.float64)),
        (aten.logical_and.default, grid(torch.float32), grid(torch.int32, 1)),
        (aten.add_.Tensor, grid(torch.bfloat16), grid(torch.float64, 1)),
        (aten.pow_.Scalar, grid(torch.float32), 2),
        (aten.__iand__.Tensor, grid(torch.int32), grid(torch.int8, 1)),
        (aten.gt_.Scalar, grid(torch.float32), 1),
        (aten.copy_.default, grid(torch.bool), grid(torch.float32)[0]),
    ],
)
def test_promotion(op, left, right):
    check(op, left, right)


@pytest.mark.parametrize(
    "op", [aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.rsub.Scalar]
)
def test_bfloat16_and_a_number_give_the_bits_of_eager(op):
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(run_fused(op, x, 0.3137)[0], op(x, 0.3137))


@pytest.mark.parametrize("index", [0, 2, -1])
def test_select_backward(index):
    check(aten.select_backward.default, grid(torch.float32), [16, 4, 16], 1, index)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_gather_from_one_address_or_from_one_in_each_lane(dtype, axis):
    places = torch.arange(256).view(16, 16) * 7 % 13
    check(aten.gather.default, (places.T % 3).to(dtype).contiguous(), axis, places)


def test_a_copy_into_a_tensor_with_gaps():
    check(aten.copy_.default, grid(torch.float32)[:, 1::2], grid(torch.int32)[0, :8])


def test_the_tanh_form_of_gelu():
    x, grad = grid(torch.float32), grid(torch.float32, 1, finite=True)
    check(aten.gelu.default, x, approximate="tanh")
    check(aten.gelu_backward.default, grad, x, approximate="tanh")


@pytest.mark.parametrize(
    "op",
    [
        aten.softmax.int,
        aten._safe_softmax.default,
        aten.log_softmax.int,
        aten.logsumexp.default,
        aten.amax.default,
    ],
)
def test_rows_that_hold_infinities_and_nans(op):
    x = torch.tensor([[1.0, 2.0, special] for special in SPECIALS] + [[-math.inf] * 3, [1e30] * 3])
    check(op, x, [-1] if "List" in str(op._schema.arguments[1].type) else -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_sums_are_accurate(dtype):
    x = torch.full((2, 1 << 21), 0.1, dtype=dtype)
    (total,) = run_fused(aten.sum.dim_IntList, x, [-1])
    torch.testing.assert_close(total, x.double().sum(-1).to(dtype), rtol=1e-6, atol=0)


def test_variance_does_not_cancel_beside_a_large_mean():
    x = torch.randn(4, 4096, generator=torch.Generator().manual_seed(0)) + 1e4
    (variance,) = run_fused(aten.var.correction, x, [-1])
    torch.testing.assert_close(variance, x.double().var(-1).float(), rtol=1e-4, atol=0)


CONSTANT_ROWS = (torch.arange(1, 201) * 0.1)[:, None].repeat(1, 768)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e12])
def test_a_constant_row_has_no_spread(scale):
    x = CONSTANT_ROWS * scale
    assert not run_fused(aten.layer_norm.default, x, [768], eps=1e-12)[0].any()
    assert not run_fused(aten.std.correction, x, [-1])[0].any()
    assert not run_fused(aten.group_norm.default, x.view(200, 4, -1), 2, eps=1e-12)[0].any()


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_the_deviation_does_not_overflow_or_vanish(size):
    x = torch.tensor([size, -size]).repeat(4, 8)
    torch.testing.assert_close(
        run_fused(aten.std.correction, x, [-1])[0], x.std(-1), atol=0, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("op", "args", "kwargs"),
    [
        (aten.any.dims, (grid(torch.float32), []), {}),
        (aten.sum.dim_IntList, (torch.ones(4, 256, dtype=torch.bool), [1]), {"dtype": torch.bool}),
        (aten.pow.Tensor_Scalar, (grid(torch.float16), -0.5), {}),
        (aten.argmax.default, (grid(torch.float32), 1), {}),
        (aten.argmin.default, (grid(torch.float32, finite=True).abs(), None), {}),
        (aten.max_pool2d_with_indices.default, (grid(torch.float32, 2)[None], [3], [2], [1]), {}),
    ],
)
def test_corners(op, args, kwargs):
    check(op, *args, **kwargs)


def test_half_types_round_where_eager_does():
    one, tenth = torch.ones(32).bfloat16(), torch.full((32,), 0.1).bfloat16()
    assert run_fused(aten.div.Tensor_mode, one, tenth, rounding_mode="trunc")[0].eq(10).all()
    assert torch.equal(run_fused(aten.threshold.default, tenth, 0.1, 5.0)[0], tenth)


def test_a_fill_value_that_overflows_raises():
    x = torch.ones(8).half()
    with pytest.raises(RuntimeError, match="overflow"):
        run_fused(aten.masked_fill.Tensor, x, x > 0, torch.tensor(-1e9))


@pytest.mark.parametrize(
    "scatter",
    [
        lambda x, y: torch.slice_scatter(x, y[:2].sin(), 0, 2, 4),
        lambda x, y: torch.select_scatter(x, y[0].sin(), 0, 2),
        lambda x, y: torch.diagonal_scatter(x, y[0].sin()),
    ],
)
def test_a_scatter_into_a_tensor_with_gaps_keeps_them(scatter):
    inputs = torch.randn(4, 8)[:, ::2], torch.randn(3, 4)
    assert_like_eager(fuse(scatter, *inputs), scatter, *inputs)


def test_a_window_larger_than_the_image_costs_what_the_image_does():
    fused = assert_fuses(torch.nn.AvgPool2d(1280, ceil_mode=True), torch.randn(1, 16, 7, 7))
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        fused(torch.randn(1, 16, 7, 7))
    assert max(event.cpu_memory_usage for event in profile.events()) < 1 << 16


def test_ties_keep_eagers_order():
    x = torch.randint(0, 3, (4, 200)).float()
    check(torch.ops.aten.sort.stable, x, stable=True, dim=1, descending=True)

    def ranked(x):
        return (x + 1).sort()[1] * 2, (x + 1).topk(50)[1] * 2

    assert_like_eager(fuse(ranked, x), ranked, x, launches=None)
