"""The loaders that pickles name. They stay here, so that the private modules are free to move."""

from __future__ import annotations

import importlib
from typing import Any

VERSION = 1


def load_fused_model(version: int, model: Any, *others: Any) -> Any:
    """Version 1 has a module and `freeze`, or a saved program, its state dict and `freeze`."""
    if version > VERSION:
        raise ValueError(f"this fused model was saved by a newer irloom, in format {version}")
    # It imports this module, and torch.
    capture = importlib.import_module("irloom._torch.capture.module")
    return (capture._load_program if isinstance(model, bytes) else capture._wrap)(model, *others)
