"""Bags of embeddings, scatters, resampling and a mixture's experts, at sizes that vary."""

import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.nn import functional as F

import irloom
from fuser_checks import Function, assert_like_eager, fuse
from gpu_vectorize._internal import host
from product_checks import guarded


def assert_fuses_wholly(function, *inputs):
    fused = fuse(function, *inputs)
    assert_like_eager(fused, function, *inputs)
    assert not fused.unfused
    return fused


@pytest.mark.parametrize(("mode", "last"), [("sum", False), ("mean", True), ("max", False)])
def test_embedding_bag(mode, last):
    def function(rows, table, offsets, weights):
        options = {"mode": mode, "include_last_offset": last, "padding_idx": -2}
        weights = weights if mode == "sum" else None
        return F.embedding_bag(rows, table, offsets, per_sample_weights=weights, **options)

    rows, table, weights = torch.randint(6, (40,)), guarded(randn(6, 37)), randn(40)
    fused = assert_fuses_wholly(function, rows, table, torch.tensor([0, 0, 1, 25, 40]), weights)
    for wrong in [0, 9, 3, 25, 40], [0, 0, 1, 25, 1 << 40], [0, -9, 1, 25, 40], [1, 1, 1, 1, 40]:
        with pytest.raises(RuntimeError, match="offsets"):
            fused(rows, table, torch.tensor(wrong), weights)
    with pytest.raises(RuntimeError, match="out of range"):
        fused(rows + 1, table, torch.tensor([0, 0, 1, 25, 40]), weights)


def test_a_graph_of_any_size_has_one_plan():
    def function(x, edges):
        messages = x[edges[0]].tanh()
        index = edges[1, :, None, None].expand_as(messages)
        return torch.zeros_like(x).scatter_reduce(0, index, messages, "amax", include_self=False)

    graphs = [(randn(n, 4, 16), torch.randint(n, (2, 7 * n))) for n in (300, 41)]
    fused = irloom.fuse(
        Function(function), graphs[0], dynamic_shapes=[({0: Dim.AUTO}, {1: Dim.AUTO})]
    )
    for graph in graphs:
        assert_like_eager(fused, function, *graph)
    assert not fused.unfused


@pytest.mark.parametrize(
    "layer",
    [
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Sequential(nn.Flatten(2), nn.AdaptiveAvgPool1d(1)),
    ],
    ids=["nearest", "bilinear", "pool"],
)
def test_images_of_any_size(layer):
    model, free = nn.Sequential(nn.Conv2d(3, 8, 1), layer), {2: Dim.AUTO, 3: Dim.AUTO}
    fused = fuse(model, randn(2, 3, 7, 9), dynamic_shapes=[free])
    for shape in (2, 3, 7, 9), (2, 3, 12, 5):
        assert_like_eager(fused, model, randn(shape))
    assert not fused.unfused
    assert not any(region.fallbacks for region in fused.regions)


@pytest.mark.parametrize("count", [1, 3])
def test_adaptive_pooling_with_the_channels_last(count):
    assert_fuses_wholly(lambda x: F.adaptive_avg_pool1d(x.mT, count), randn(2, 7, 8))
    assert_fuses_wholly(lambda x: F.adaptive_avg_pool2d(x.movedim(3, 1), count), randn(2, 7, 6, 8))


@pytest.mark.parametrize("ends", [[0, 1, 3, 6, 75], [40, 40, 40, 44, 75]])
def test_the_experts_of_a_mixture(ends):
    def function(x, weights, choices):
        ends = torch.histc(choices.float(), 5, 0, 4).cumsum(0, dtype=torch.int32)
        return F.silu(torch.ops.aten._grouped_mm(x, weights.mT, ends)).float()

    choices = torch.bucketize(torch.arange(75), torch.tensor(ends), right=True)
    inputs = guarded(randn(75, 56).bfloat16()), guarded(randn(5, 104, 56).bfloat16()), choices
    fused = fuse(function, *inputs)
    expected = F.silu(torch.einsum("rk,rnk->rn", inputs[0].float(), inputs[1][choices].float()))
    torch.testing.assert_close(fused(*inputs), expected, rtol=0.02, atol=0.02)
    assert not fused.unfused or host().has_bf16_products
