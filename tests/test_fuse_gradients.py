"""Gradients against eager in float64, over generated shapes, strides, groups and masks."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import randn
from torch._functorch.aot_autograd import aot_function
from torch.nn import functional as F

from fuser_checks import assert_same_layouts, fuse
from irloom._torch.regions.rewrite import Fusion
from irloom._torch.training.partition import partition
from product_checks import (
    MASKS,
    SIZES,
    SMALL,
    draw_convolution,
    draw_memory,
    draw_processor,
    guarded,
)

pytestmark = pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
few = settings(max_examples=settings().max_examples // 6)


def trainable(function, record, **options):
    """As the backend compiles it, but without Dynamo."""
    return aot_function(
        function, lambda graph, _: record.fuse(graph), partition_fn=partition, **options
    )


def with_gradients(function, inputs):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*leaves)
    seed = torch.arange(result.numel()).sin().view(result.shape).to(result.dtype)
    wanted = [x for x in leaves if x.requires_grad]
    return result.detach(), torch.autograd.grad(result, wanted, seed, materialize_grads=True)


def check(data, function, *inputs):
    """Both passes run wholly on kernels, and give float64's values."""
    inputs, record = draw_memory(data, inputs), Fusion(is_training=True)
    compiled = trainable(function, record)
    with draw_processor(data):
        actual = with_gradients(compiled, inputs)
    assert not [entry for entry in record.unfused if "alone" not in entry.reason]
    assert not any(region.fallbacks for region in record.regions)
    assert record.fuser.kernels
    exact = with_gradients(function, [x.double() if x.is_floating_point() else x for x in inputs])
    torch.testing.assert_close(actual, exact, rtol=1e-4, atol=5e-4, check_dtype=False)


@few
@given(st.data())
def test_convolution(data):
    function, *inputs = draw_convolution(data)
    check(data, lambda *x: function(*x).sin(), *inputs)


@few
@given(st.data(), st.sampled_from([130, 5, 300, 2500]), SIZES, SIZES)
def test_linear(data, rows, depth, columns):
    check(data, F.linear, randn(rows, depth), randn(columns, depth), randn(columns))


@few
@given(st.data(), SMALL, SMALL, SMALL, SIZES, SIZES, st.sampled_from(list(MASKS)))
def test_attention(data, batch, heads, group, queries, keys, mask):
    size = data.draw(st.sampled_from([16, 5, 40]))
    inputs = randn(batch, heads * group, queries, size), *randn(2, batch, heads, keys, size)
    options = {"is_causal": mask == "causal", "enable_gqa": group > 1}
    masks = [MASKS[mask](batch, heads, queries, keys)] if MASKS[mask] else []

    def function(query, key, value, *masks):
        operands = (x.contiguous() for x in (query, key, value))  # as torch's fused op wants them
        return F.scaled_dot_product_attention(*operands, *map(torch.detach, masks), **options)

    check(data, function, *inputs, *masks)


@pytest.mark.parametrize("shape", [(2, 130, 13, 18), (9, 128, 5, 6)], ids=["F(4,3)", "F(2,3)"])
def test_winograds_gradients_are_about_as_accurate_as_eagers(shape):
    function, record = partial(F.conv2d, padding=(1, 2)), Fusion()
    compiled = trainable(function, record)
    inputs = [guarded(randn(shape)), guarded(randn(135, shape[1], 3, 3))]
    actual = with_gradients(compiled, inputs)
    exact = with_gradients(function, [x.double() for x in inputs])
    for got, want in zip((actual[0], *actual[1]), (exact[0], *exact[1]), strict=True):
        assert (got - want).norm() < 2e-6 * want.norm()
    assert sum("Misspeculation" in x.inspect("ir") for x in record.fuser.kernels) >= 2
    inputs[0][0, 0, 2, 2] = math.inf
    expected = function(*(x.double() for x in inputs)).float()
    torch.testing.assert_close(with_gradients(compiled, inputs)[0], expected, rtol=1e-4, atol=1e-3)


LOOKUPS = [
    lambda table, rows: F.embedding(rows, table.flatten(1), padding_idx=1),
    lambda table, rows: table[rows],
    lambda table, rows: table.gather(0, rows[:, None, None].expand(-1, *table.shape[1:])),
    lambda table, rows: table.index_add(0, rows, table.index_select(0, rows.flip(0)).sin()),
    lambda table, rows: table.mT.index_select(2, rows % table.shape[1]),
]


@few
@given(st.data(), SMALL, st.sampled_from([64, 1, 7, 48]), SIZES, st.sampled_from(LOOKUPS))
def test_lookups(data, heads, size, count, function):
    inputs = randn(9, heads, size), torch.randint(9, (count * 10,))
    check(data, lambda *x: function(*x).cos(), *inputs)


@pytest.mark.parametrize("poison", [None, math.inf, math.nan])
@pytest.mark.parametrize("function", [torch.mm, lambda g, x: g.T @ x], ids=["input", "weight"])
def test_the_zeros_of_padding_are_skipped_without_a_trace(function, poison):
    gradient, other = randn(2, 300, 300)
    gradient[:7] = gradient[100:230] = gradient[299] = 0
    gradient[150, -1] = 1
    if poison:
        other[101, 3] = poison
    fused = fuse(function, gradient, other)
    expected = function(gradient.double(), other.double()).float()
    torch.testing.assert_close(fused(gradient, other), expected, rtol=0, atol=1e-4, equal_nan=True)
    assert fused.kernels


def test_images_keep_their_channels_last_only_where_nothing_can_tell():
    def function(x, weight):
        y = F.conv2d(x, weight, padding=1).relu()
        z = F.conv2d(F.max_pool2d(y, 2), weight)
        return F.conv2d(y, weight)[:, 1:], z.view(2, -1) + torch.rand_like(z).view(2, -1)

    outcomes, saved = [], []
    x, weight = randn(2, 4, 8, 8, requires_grad=True), randn(4, 4, 3, 3, requires_grad=True)
    compiled = trainable(function, Fusion())
    keeping = partial(torch.autograd.graph.saved_tensors_hooks, lambda x: saved.append(x) or x)
    for run in function, compiled:
        torch.manual_seed(0)
        saved.clear()
        with keeping(lambda x: x):
            results = run(x, weight)
        outcomes.append([*results, *torch.autograd.grad(sum(map(torch.sum, results)), (x, weight))])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-3)
    assert_same_layouts(*outcomes)
    assert any(each.shape == x.shape and each.stride(1) == 1 for each in saved)


def test_a_relu_before_a_max_pool_is_not_saved():
    def function(x):
        return F.max_pool2d(x.relu(), 3, 2, 1).sin()

    x, saved = randn(3, 4, 9, 8) - 1, []
    x[0, 0, 0, 0] = math.nan
    compiled = trainable(function, Fusion(), dynamic=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        actual = with_gradients(compiled, [x])
    torch.testing.assert_close(actual, with_gradients(function, [x]), equal_nan=True)
    assert all(each.shape != x.shape for each in saved)
