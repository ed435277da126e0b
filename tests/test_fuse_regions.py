"""What ends up in one kernel, and that it behaves as eager does."""

import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

from fuser_checks import assert_fuses, assert_like_eager, assert_same, fuse


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def interleaved_rotary(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def lstm_gates(x, h, cell):
    admit, forget, candidate, emit = (x + h).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def residual_norm(x, residual, weight, bias):
    total = x + residual
    return total, F.layer_norm(total, weight.shape, weight, bias)


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def spelled_out_norm(x):
    mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, unbiased=False)
    return (x - mean) / (variance + 1e-5).sqrt(), mean, variance.squeeze(-1)


def masked_softmax(x, mask):
    return (x * 0.125).masked_fill(mask > 0, -torch.inf).softmax(-1)


def adam(weight, grad, mean, square):
    mean.lerp_(grad, 0.1)
    square.abs_().mul_(0.999).addcmul_(grad, grad, value=0.001)
    weight.addcdiv_(mean, square.sqrt().add_(1e-8), value=-0.01)
    return weight


def write_between_reads(x):
    before = x + 1
    x.t().mul_(2)
    return before + (x + 1)


def views_of_one_result(x):
    y = x.exp() + 1
    return y[1:], y.t(), y, x[0]


ONE_KERNEL = {
    "rotary": (rotary, (2, 3, 5, 16), (5, 16), (5, 16)),
    "interleaved rotary": (interleaved_rotary, (2, 5, 16), (5, 8), (5, 8)),
    "lstm gates": (lstm_gates, (3, 40), (3, 40), (3, 10)),
    "residual and norm": (residual_norm, (2, 5, 37), (2, 5, 37), (37,), (37,)),
    "norm of two axes": (residual_norm, (2, 5, 6), (2, 5, 6), (5, 6), (5, 6)),
    "rms norm": (rms_norm, (3, 50), (50,)),
    "statistics as outputs": (spelled_out_norm, (2, 3, 19)),
    "masked softmax": (masked_softmax, (2, 3, 9, 9), (2, 1, 1, 9)),
    "swiglu": (lambda x: F.silu(x[:, :20]) * x[:, 20:], (3, 40)),
    "flattened broadcast": (lambda x, b: (x + b).view(-1).tanh(), (4, 6, 5), (6, 1)),
    "reshape that copies": (lambda x: (x + 1).transpose(0, 1).reshape(6, -1).relu(), (4, 6, 5)),
    "expand": (lambda x, y: (x + 1).expand(4, 7) * y, (1, 7), (4, 7)),
    "diagonal": (lambda x: (x * 2).diagonal() + 1, (6, 6)),
    "stencil": (lambda x: (x * x)[1:] - (x * x)[:-1], (30,)),
    "work after a sum": (lambda x, y: (x * y).sum(-1).sqrt() + 1, (5, 9), (9,)),
    "sum of everything": (lambda x: (x * x).sum(), (5, 9)),
    "largest of a row": (lambda x: x - x.max(-1, keepdim=True).values, (5, 9)),
    "norm of heads": (lambda x: F.rms_norm((x + 1).view(3, 4, 8), [8]).view(3, 32) * x, (3, 32)),
    "siblings": (lambda x, y: (x + y, x * y, x.amax(-1)), (4, 9), (4, 9)),
    "no axes": (lambda x, y: x * y + 1, (), ()),
    "optimiser step": (adam, (50,), (50,), (50,), (50,)),
    "views of one result": (views_of_one_result, (3, 4)),
}


@pytest.mark.parametrize("case", ONE_KERNEL)
def test_runs_as_one_kernel(case):
    function, *shapes = ONE_KERNEL[case]
    assert_fuses(function, *map(randn, shapes))


def swap(x, y):
    kept = x * 1
    x.copy_(y.t() + 1)
    y.copy_(kept.t())
    return x + 1


SEVERAL_KERNELS = {
    "costly work on a broadcast operand": (2, lambda x, w: x * w.exp(), (8, 9), (9,)),
    "sum of sums": (2, lambda x: (x * 2).sum(-1).amax(-1), (3, 4, 5)),
    "sum read across the rows": (2, lambda x: x - x.sum(-1), (6, 6)),
    "slice across rows": (2, lambda x, b: (x + b).flatten()[3:17] * 2, (4, 5), (5,)),
    "part of a softmax": (2, lambda x: x.softmax(-1)[:, 1:] + 1, (4, 5)),
    "norm of a concatenation": (
        3,
        lambda x, y: torch.cat((x * 2, -y), 1).softmax(1),
        (3, 4),
        (3, 5),
    ),
}


@pytest.mark.parametrize("case", SEVERAL_KERNELS)
def test_stores_what_does_not_fit_one_loop_nest(case):
    kernels, function, *shapes = SEVERAL_KERNELS[case]
    assert_fuses(function, *map(randn, shapes), kernels=kernels)


def test_a_write_between_reads():
    assert_like_eager(fuse(write_between_reads, randn(3, 4)), write_between_reads, randn(3, 4))


def test_a_write_waits_for_reads_of_the_old_values():
    def transpose_in_place(x):
        return x.copy_(x.t() * 2 + 1)

    x, y = randn(40, 40), randn(40, 40)
    assert_like_eager(fuse(transpose_in_place, x), transpose_in_place, x)
    assert_like_eager(fuse(swap, x, y), swap, x, y)


def test_a_write_to_part_of_a_tensor_is_left_to_torch():
    def function(x):
        y = x * 2 + 1
        y[:, :2].mul_(3)
        return y.tanh() + y

    fused = fuse(function, randn(3, 4))
    assert_like_eager(fused, function, randn(3, 4))
    assert [entry[1:] for entry in fused.unfused] == [("mul_", "it writes to part of a tensor")]


@pytest.mark.parametrize("pick", [lambda x: (x[:8], x[:8]), lambda x: (x[:8], x[4:12])])
def test_arguments_that_overlap_a_written_one(pick):
    def function(x, y):
        x.mul_(2).add_(1)
        return y + x

    fused = fuse(function, randn(8), randn(8))
    fused(randn(8), randn(8))
    assert_like_eager(
        lambda x: fused(*pick(x)), lambda x: function(*pick(x)), randn(12), launches=False
    )


def test_autograd_notices_a_kernel_that_overwrites_a_saved_tensor():
    fused = fuse(lambda x: x.mul_(2).add_(1), randn(4))
    x = randn(4)
    loss = (x * randn(4, requires_grad=True)).sum()
    fused(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bfloat16_rounds_after_each_op_as_eager_does():
    x, weight = randn(8, 64).bfloat16(), randn(64).bfloat16()
    assert_fuses(rms_norm, x, weight)
    chain = lambda x, w: (x * w + x) * 0.3 - w  # noqa: E731
    assert torch.equal(fuse(chain, x, weight)(x, weight), chain(x, weight))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_keeps_the_memory_format(memory_format):
    norm = nn.BatchNorm2d(16)
    norm(randn(4, 16, 5, 5) * 3 + 1)
    model = nn.Sequential(norm, nn.ReLU(inplace=True)).eval()
    x = randn(2, 16, 5, 5).contiguous(memory_format=memory_format)
    assert_fuses(model, x, kernels=2)


def test_random_ops_keep_their_stream():
    def function(x):
        return F.dropout(x * 2 + 1, 0.5) * torch.rand_like(x) + torch.randn(4).exp()

    x = randn(3, 4)
    fused, results = fuse(function, x), []
    for run in (fused, function):
        torch.manual_seed(1)
        results.append((run(x), torch.rand(2)))
    assert_same(*results)
    assert {entry.reason for entry in fused.unfused} == {"it draws from torch's random stream"}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + 1, "alone, it is as fast in torch"),
        (lambda x: x @ x, "torch's tuned library does it best"),
        (lambda x: x.mode().values, "there is no lowering for it"),
        (lambda x: x.det(), "there is no lowering for _linalg_det, which it calls"),
        (lambda x: x * 1j, "kernels take no complex numbers"),
        (lambda x: x[:0].exp(), "a tensor is empty"),
    ],
)
def test_what_is_left_to_torch_has_a_reason(function, reason):
    x = randn(4, 4).double()
    fused = fuse(function, x)
    assert_like_eager(fused, lambda x: function(x), x, launches=False)
    assert [entry.reason for entry in fused.unfused] == [reason]
    assert not fused.kernels
    assert reason in fused.explain()


class Spy(torch.overrides.TorchFunctionMode):
    """Keeps the result of each matrix product."""

    def __init__(self):
        super().__init__()
        self.products = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.matmul.default:
            self.products.append(result)
        return result


@pytest.mark.parametrize(
    ("function", "reuses"),
    [
        (lambda x: ((x @ x).view(-1) + 1).relu(), True),
        (lambda x: (x @ x + x).softmax(-1), True),
        (lambda x: ((y := x @ x).relu() + 1, y), False),
        (lambda x: ((y := x @ x).relu() + 1).mode(0).values + y[0].mode(0).values, False),
        (lambda x: (y := x @ x) * 2 + y.t(), False),
        (lambda x: ((x @ x)[1:] + 1).relu(), False),
    ],
)
def test_a_dead_buffer_is_reused_and_a_live_one_is_not(function, reuses):
    x = randn(32, 32).double() / 4  # torch multiplies these
    fused = fuse(function, x)
    assert_like_eager(fused, function, x)
    with torch.no_grad(), Spy() as spy:
        result = fused(x)
    first = result[0] if isinstance(result, tuple) else result
    assert (first.data_ptr() == spy.products[0].data_ptr()) == reuses


def test_repeated_work_is_merged_unless_that_could_show():
    def function(x):
        total = x.exp() @ x + x @ x.exp()
        x.add_(1)
        return total @ x.exp(), x.sin(), x.sin()

    fused = fuse(function, randn(4, 4))
    assert_like_eager(fused, function, randn(4, 4))
    assert sum(kernel.ops.count("exp") for kernel in fused.kernels) == 2


def test_branches_are_fused_too():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos() + 1, (x,))

    fused = fuse(function, randn(5))
    assert {kernel.name for kernel in fused.kernels} >= {"sin_mul", "cos_add"}
    assert_same(fused(torch.ones(5)), torch.ones(5).sin() * 2)
    assert_same(fused(-torch.ones(5)), torch.ones(5).cos() + 1)


def test_a_long_chain_is_cut_into_kernels_of_bounded_length():
    def function(x):
        for _ in range(150):
            x = x * 0.99 + 0.01
        return x

    fused = fuse(function, randn(9))
    assert_like_eager(fused, function, randn(9))
    assert max(len(kernel.ops) for kernel in fused.kernels) == 128


def test_batch_norm_in_training_is_not_merged_or_read_across():
    def function(x, mean, variance):
        before = (mean * 2).exp()
        twice = [F.batch_norm(x, mean, variance, training=True) for _ in range(2)]
        return before, twice[0] + twice[1], (mean * 2).exp()

    inputs = randn(3, 4), randn(4), torch.ones(4)
    assert_like_eager(fuse(function, *inputs), function, *inputs)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda x: x.max(-1, keepdim=True).values,
        lambda x: x.mean((-2, -1), keepdim=True),
        lambda x: torch.mul(*torch.std_mean(x, -1, keepdim=True)),
        lambda x: torch.sub(*torch.aminmax(x, dim=-1, keepdim=True)),
        lambda x: torch.linalg.norm(x, dim=(1, 2), keepdim=True),
        lambda x: x.norm(torch.inf, -1, keepdim=True),
        lambda x: torch.special.softmax(x.swapdims(0, 1).moveaxis(0, 1), -1),
        lambda x: torch.arctan(+x).ravel().view_as(x).divide(2),
    ],
)
def test_other_spellings_fuse(statistic):
    assert_fuses(lambda x: x - statistic(x), randn(2, 3, 8))


def test_a_matrix_norm_is_not_taken_for_a_vector_norm():
    def function(x):
        return x / torch.linalg.norm(x, 1, (1, 2), keepdim=True)

    assert_like_eager(fuse(function, randn(2, 3, 8)), function, randn(2, 3, 8))
