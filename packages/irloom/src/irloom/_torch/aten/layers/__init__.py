"""The layers of neural networks, and their gradients."""

from irloom._torch.aten.layers import (
    convolutions,
    gradients,
    losses,
    normalization,
    pooling,
    products,
    quantized,
    recurrent,
    resampling,
)

__all__ = [
    "convolutions",
    "gradients",
    "losses",
    "normalization",
    "pooling",
    "products",
    "quantized",
    "recurrent",
    "resampling",
]
