"""Quantising a module. Its code stays as it is, and its weights become `QuantizedWeight`s."""

from __future__ import annotations

import copy
from collections.abc import Iterator

from torch import nn

from irloom._torch.quantization.rounding import round_layers
from irloom._torch.quantization.weights import QuantizedWeight

_PROJECTIONS = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"


def quantized_module(model: nn.Module, bits: int) -> nn.Module:
    """A copy, of which no parameter takes a gradient."""
    layers = {x: is_transposed for each in model.modules() for x, is_transposed in _weights(each)}
    tables = {x.weight.shape for x in model.modules() if isinstance(x, nn.Embedding)}
    matrices = {x: x.T if is_transposed else x for x, is_transposed in layers.items()}
    rounded = round_layers(matrices, bits, tables)

    replaced = {
        id(x): QuantizedWeight(*parts, x.shape, x.dtype, layers[x]).as_parameter()
        for x, parts in rounded.items()
    }
    return copy.deepcopy(model, replaced).requires_grad_(False)


def _weights(module: nn.Module) -> Iterator[tuple[nn.Parameter, bool]]:
    """A linear layer's own, and whether each is (inputs, outputs), as in GPT-2's `Conv1D`."""
    is_transposed = type(module).__name__ == "Conv1D"
    for name, x in module.named_parameters(recurse=False):
        if isinstance(module, nn.MultiheadAttention) and name in _PROJECTIONS:
            yield x, False
        elif (isinstance(module, nn.Linear) or is_transposed) and name == "weight" and x.ndim == 2:
            yield x, is_transposed
