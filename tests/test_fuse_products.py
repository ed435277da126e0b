"""Products, convolutions and attention against eager in float64, with operands at guard pages."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, randn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import irloom
from fuser_checks import assert_fuses, assert_like_eager, assert_same_layouts, fuse
from gpu_vectorize._internal import host
from gpu_vectorize._runtime.profiling import time_parts
from gpu_vectorize._targets.cpu.lowering import nodes, winograd
from irloom._torch.regions.rewrite import FROZEN, Fusion
from product_checks import (
    MASKS,
    SIZES,
    SMALL,
    draw_convolution,
    draw_memory,
    draw_processor,
    guarded,
)


def check(data, function, *inputs, frozen=()):
    """The function runs wholly on kernels, with eager's layout and float64's values."""
    inputs = draw_memory(data, inputs)
    graph = make_fx(function, tracing_mode="fake", pre_dispatch=True)(*inputs)
    for number in frozen:
        graph.graph.find_nodes(op="placeholder")[number].meta[FROZEN] = data.draw(st.booleans())
    record = Fusion()
    with draw_processor(data):
        actual = record.fuse(graph)(*inputs)
    assert not [entry for entry in record.unfused if "alone" not in entry.reason]
    assert record.fuser.kernels or record.unfused  # with a depth of 1, einsum is a lone `mul`
    assert not any(region.fallbacks for region in record.regions)
    exact = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    tolerance = 1e-4 if actual.dtype == torch.float32 else 0.05
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=tolerance)
    return actual, function(*inputs)


EPILOGUES = [
    lambda y, other: y,
    lambda y, other: F.gelu(y),
    lambda y, other: F.silu(y) * other + other[..., :1],
    lambda y, other: y.softmax(-1),
    lambda y, other: (y + other).mT.contiguous(),
]


@given(st.data(), SMALL, SIZES, SIZES, SIZES, st.sampled_from(EPILOGUES))
def test_linear(data, batch, rows, depth, columns, epilogue):
    inputs = randn(batch, rows, depth), randn(columns, depth), randn(columns), randn(rows, columns)
    results = check(data, lambda x, w, b, y: epilogue(F.linear(x, w, b), y), *inputs, frozen=[1])
    assert_same_layouts(*results)


PRODUCTS = [
    lambda a, b: a @ b,
    lambda a, b: a[0] @ b,
    lambda a, b: a[0, 0] @ b[0],
    lambda a, b: a @ b[0],
    lambda a, b: torch.einsum("bik,bkj->jbi", a, b),
    lambda a, b: torch.baddbmm(b[:, :1], a, b, beta=0.5, alpha=2),
    lambda a, b: a[:, None] @ b[None],
    lambda a, b: a.bfloat16().to(a.dtype) @ (b * 2).tanh(),
]


@given(st.data(), SMALL, SIZES, SIZES, SIZES, st.sampled_from(PRODUCTS))
def test_matmul(data, batch, rows, depth, columns, function):
    inputs = randn(batch, rows, depth), randn(batch, depth, columns)
    assert_same_layouts(*check(data, function, *inputs, frozen=[0, 1]))


@pytest.mark.skipif(host().has_bf16_products, reason="torch multiplies bfloat16 here")
@settings(max_examples=settings().max_examples // 5)
@given(st.data(), SIZES, SIZES, SIZES)
def test_bfloat16_is_summed_in_float32(data, rows, depth, columns):
    inputs = randn(rows, depth).bfloat16(), randn(columns, depth).bfloat16()
    actual, _ = check(data, F.linear, *inputs, frozen=[1])
    exact = F.linear(*(x.double() for x in inputs))
    torch.testing.assert_close(actual.double(), exact, rtol=2**-8, atol=1e-4)


@given(st.data())
def test_convolution(data):
    function, *inputs = draw_convolution(data)
    check(data, lambda *x: function(*x).relu(), *inputs, frozen=[1])


def test_small_groups_keep_an_infinity_to_themselves():
    model, x = nn.Conv2d(24, 24, 3, groups=6), randn(2, 24, 5, 6)
    fused = irloom.fuse(model, (x,))
    assert_like_eager(fused, model, x)
    x[0, 5, 2, 2] = math.inf
    assert_like_eager(fused, model, x)


def test_a_transposed_convolution_spreads_a_nan_no_further_than_its_taps():
    model, x = nn.ConvTranspose2d(4, 8, 3, 2, 1), randn(1, 4, 5, 6)
    x[0, 0, 2, 2] = math.nan
    assert_like_eager(irloom.fuse(model, (x,)), model, x)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_convolution_stores_into_the_padded_input_of_the_next(batch):
    model = nn.Sequential(
        *(nn.Conv2d(3, 20, 3), nn.ReLU(), nn.Conv2d(20, 70, 1), nn.Tanh()),
        nn.Conv2d(70, 8, 3, padding=(1, 2)),
    )
    x = guarded(randn(batch, 3, 7, 61))
    fused = irloom.fuse(model, (x,), freeze=True)
    assert_like_eager(fused, model, x)
    with mock.patch.object(nodes, "_FEWEST_TILE_ROWS", 60):
        apart = irloom.fuse(model, (x,), freeze=True)
    assert launches(fused, x) == launches(apart, x) - 1


def launches(module, x):
    with torch.no_grad(), torch.profiler.profile(acc_events=True) as profile:
        module(x)
    return sum(event.name.startswith("irloom::") for event in profile.events())


@pytest.mark.parametrize(
    ("shape", "padding"), [((1, 128, 8, 6), 1), ((2, 130, 7, 9), (0, 2)), ((40, 128, 3, 3), 0)]
)
def test_winograds_convolution_rounds_no_worse_than_the_direct_sum(shape, padding):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(shape[1], 135, 3, padding=padding), nn.ReLU())
    x = guarded(randn(shape))
    with mock.patch.object(winograd, "convolve", wraps=winograd.convolve) as convolve:
        fused = irloom.fuse(model, (x,), freeze=True)
        assert_like_eager(fused, model, x)
    assert convolve.called
    assert len(fused.kernels) <= 5  # the weights are transformed once, in a plan of their own
    with torch.no_grad():
        ours, direct = fused(x), irloom.fuse(model, (x,))(x)
        exact = model.double()(x.double())
    assert (ours - exact).norm() < (direct - exact).norm()


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("images", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_has_the_layout_of_eager(images, weights):
    model = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 7, groups=8))
    x = randn(2, 4, 9, 9).contiguous(memory_format=images)
    fused = irloom.fuse(model.to(memory_format=weights), (x,))
    assert_like_eager(fused, model, x)
    assert not fused.unfused


@given(st.data(), SMALL, SMALL, SMALL, SIZES, SIZES, st.sampled_from(list(MASKS)))
def test_attention(data, batch, heads, group, queries, keys, mask):
    size, value_size = data.draw(st.sampled_from([(16, 16), (5, 5), (40, 40), (8, 24), (1, 1)]))
    inputs = [
        randn(batch, heads * group, queries, size),
        randn(batch, heads, keys, size),
        randn(batch, heads, keys, value_size),
        *([MASKS[mask](batch, heads, queries, keys)] if MASKS[mask] else []),
    ]
    options = {"is_causal": mask == "causal", "enable_gqa": group > 1}
    assert_same_layouts(
        *check(data, lambda *x: F.scaled_dot_product_attention(*x, **options), *inputs)
    )


def repeated_heads(query, key, value, *mask):
    """As transformers does it."""
    key, value = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, *mask)


def scaled_keys(query, key, value, *mask):
    """As torch's ONNX exporter writes it."""
    scores = (query * 0.5) @ (key.repeat_interleave(2, 1).mT * 0.5)
    return sum(mask, scores).softmax(-1) @ value.repeat_interleave(2, 1)


@given(
    st.data(),
    st.sampled_from([repeated_heads, scaled_keys]),
    st.sampled_from([1, 3, 13]),
    st.sampled_from([2, 5, 9, 16, 131]),
    st.sampled_from([(64, 64), (5, 9), (80, 136), (17, 1)]),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
)
@settings(max_examples=settings().max_examples // 2)
def test_attention_of_one_query(data, function, heads, keys, sizes, dtype):
    shapes = (2 * heads, 1, sizes[0]), *((heads, keys, size) for size in sizes)
    inputs = [(randn(1, *shape) / 2).to(dtype) for shape in shapes]
    if data.draw(st.booleans()):  # it leaves whole chunks without a key
        inputs.append(torch.zeros(1, keys, dtype=dtype))
        inputs[-1][:, : keys - 2] = -math.inf
    check(data, function, *inputs)


@pytest.mark.parametrize("function", [repeated_heads, scaled_keys])
def test_one_query_reads_the_cache_where_it_lies(function):
    inputs = randn(1, 4, 1, 16), randn(1, 2, 300, 16), randn(1, 2, 300, 16)
    fused = fuse(function, *inputs)
    assert_like_eager(fused, function, *inputs)
    with torch.no_grad():
        moved = sum(work.nbytes for work in time_parts(lambda: fused(*inputs)))
    assert moved < 1.1 * (inputs[1].nbytes + inputs[2].nbytes)


def test_one_query_with_logits_far_apart_or_not_finite():
    query, key, value = randn(7, 1, 1, 16), *randn(2, 7, 1, 70, 16)
    mask = torch.zeros(7, 70)
    mask[1, 3], mask[2, 69], mask[3], mask[4, 5] = math.nan, math.nan, -math.inf, math.inf
    mask[5, 1:], mask[6] = -3e38, torch.linspace(0, -200, 70)
    inputs = query, key, value, mask[:, None, None]
    fused = fuse(F.scaled_dot_product_attention, *inputs)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_like_eager(fused, F.scaled_dot_product_attention, *inputs)


@pytest.mark.parametrize("is_causal", [False, True])
def test_keys_that_a_mask_hides_are_skipped_with_no_other_result(is_causal):
    def attend(query, key, value, mask):
        mask = None if is_causal else mask
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)

    mask = torch.arange(300) < torch.tensor([0, 70, 128, 299]).view(4, 1, 1, 1)
    inputs = *randn(3, 4, 2, 300, 24), mask
    inputs[2][1, 1, 290, 23] = math.inf
    fused = fuse(attend, *inputs)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_like_eager(fused, attend, *inputs)
    # A mask that is added hides nothing from the kernel.
    added = torch.where(torch.ones(300, 300).tril() > 0 if is_causal else mask, 0, -math.inf)
    unskipped = fuse(F.scaled_dot_product_attention, *inputs[:3], added)
    torch.testing.assert_close(
        fused(*inputs), unskipped(*inputs[:3], added), rtol=0, atol=0, equal_nan=True
    )


def test_attention_with_logits_far_apart_or_not_finite():
    query, key, value = randn(3, 1, 1, 70, 16).unbind()
    mask = torch.zeros(70, 70)
    mask[1, 3], mask[2, 69], mask[3], mask[4, 5] = math.nan, math.nan, -math.inf, math.inf
    mask[5, 1:], mask[6] = -3e38, torch.linspace(0, -200, 70)
    inputs = query * torch.linspace(1, 8, 70)[:, None], key, value, mask
    fused = fuse(F.scaled_dot_product_attention, *inputs)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_like_eager(fused, F.scaled_dot_product_attention, *inputs)
    assert [kernel.name for kernel in fused.kernels] == ["attention"]


def test_many_tiles_on_many_threads():
    model = nn.Sequential(nn.Linear(300, 1100), nn.GELU(), nn.Linear(1100, 130)).eval()
    for freeze in (False, True):
        fused = irloom.fuse(model, (randn(601, 300),), freeze=freeze)
        assert_like_eager(fused, model, randn(601, 300))
        assert "unfused" not in fused.explain()


def test_every_change_to_a_weight_is_seen_unless_it_is_frozen():
    model, x = nn.Linear(40, 40), randn(20, 40)
    shared, frozen = (irloom.fuse(model, (x,), freeze=freeze) for freeze in (False, True))
    with torch.no_grad():
        before = frozen(x)
        model.weight.data.mul_(2)
        assert torch.equal(frozen(x), before)
    assert_like_eager(shared, model, x)
    model.weight = nn.Parameter(randn(40, 40))
    assert_like_eager(frozen, model, x)


def test_a_product_with_no_share_in_the_result_is_ignored():
    operands = torch.ones(8), torch.full((8, 8), torch.nan), torch.ones(8, 8)
    assert_fuses(lambda c, a, b: torch.addmm(c, a, b, alpha=0).exp(), *operands)


@pytest.mark.parametrize("size", [512, 513])
def test_one_query_with_the_longest_heads_that_are_unrolled_and_beyond(size):
    inputs = randn(1, 2, 1, size), *randn(2, 1, 2, 9, size)
    attend = F.scaled_dot_product_attention
    assert_like_eager(fuse(attend, *inputs), attend, *inputs)


def test_one_row_through_more_than_a_slab_of_weights_and_the_widest_tiles():
    model = nn.Sequential(nn.Linear(500, 17_000), nn.Linear(17_000, 8), nn.Linear(8, 40))
    x = randn(1, 500)
    assert_like_eager(irloom.fuse(model, (x,), freeze=True), model, x, slack=10)
