"""From the joint graph of a training step to its forward and its backward graph."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from fx_analysis._internal import bind
from irloom._torch.aten.layers import gradients
from irloom._torch.private import min_cut_partition
from irloom._torch.regions.choosing.dropout import split_dropouts
from irloom._torch.regions.examples import example, hint
from irloom._torch.training.layouts import keep_channels_last
from irloom._torch.training.pooling import forget_pooled_relus

aten = torch.ops.aten


def partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward graph gives so many results of its own, and then the tensors that it saves."""
    _recompute_attention(joint.graph)
    forget_pooled_relus(joint.graph)
    forward, backward = min_cut_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    split_dropouts(forward.graph)
    keep_channels_last(forward.graph, backward.graph, num_fwd_outputs)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _recompute_attention(graph: fx.Graph) -> None:
    """Take gradients of attention that need only its operands, and none of its results."""
    fused = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    for node in graph.find_nodes(op="call_function", target=fused):
        given = bind(fused, node.args, node.kwargs)
        query, key = example(given["query"]), example(given["key"])
        scores = [hint(size) for size in (*query.shape[:-1], key.shape[-2])]
        fits = None not in scores and math.prod(scores) <= gradients.MOST_SCORES
        if fits and query.dtype == torch.float32 and not given["dropout_p"]:
            names = "grad_out", "query", "key", "value", "attn_mask", "is_causal", "scale"
            node.target = gradients.attention_backward
            node.args, node.kwargs = tuple(given[name] for name in names), {}
