"""The loaders that pickles name. They stay here, so that the private modules are free to move."""

from __future__ import annotations

import importlib
from typing import Any

VERSION = 1


def load_fused_model(version: int, model: Any, *others: Any) -> Any:
    """Version 1 has a module, or a saved program and its state dict; `freeze`; and the programs."""
    _require_known("fused model", version)
    # It imports this module, and torch.
    capture = importlib.import_module("irloom._torch.capture.module")
    return (capture._load_program if isinstance(model, bytes) else capture._wrap)(model, *others)


def load_quantized_weight(version: int, is_parameter: bool, *fields: Any) -> Any:
    """Version 1 has the codes, the scales, the shape, the dtype, and whether it is transposed."""
    _require_known("quantised weight", version)
    weight = importlib.import_module("irloom._torch.quantization.weights").QuantizedWeight(*fields)
    return weight.as_parameter() if is_parameter else weight


def _require_known(kind: str, version: int) -> None:
    if version > VERSION:
        raise ValueError(f"this {kind} was saved by a newer irloom, in format {version}")
