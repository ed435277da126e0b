"""PyTorch's and SciPy's names for what NumPy lacks."""

from __future__ import annotations

from gpu_vectorize._internal import FORMULA_NAMES, functions


def clamp(x: float, min: float | None = None, max: float | None = None) -> float:
    """It is never called: the front end compiles it."""
    if min is not None:
        x = min if x < min else x
    if max is not None:
        x = max if x > max else x
    return x


# A name that `math` or NumPy has keeps its meaning there.
_RECORDS = {**functions.FUNCTIONS, **functions.named_in("scipy")}
ACTIVATIONS: dict[str, object] = {
    **{name: function for name, function in _RECORDS.items() if name not in FORMULA_NAMES},
    **functions.named_in("formula"),
    "clamp": clamp,
}
