"""PyTorch's names for what NumPy lacks."""

from __future__ import annotations

from gpu_vectorize._internal import functions


def clamp(x: float, min: float | None = None, max: float | None = None) -> float:
    """It is never called: the front end compiles it."""
    if min is not None:
        x = min if x < min else x
    if max is not None:
        x = max if x > max else x
    return x


ACTIVATIONS: dict[str, object] = {**functions.named_in("formula"), "clamp": clamp}
