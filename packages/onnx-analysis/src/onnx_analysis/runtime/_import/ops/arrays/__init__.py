"""Operators that any array library has."""

from onnx_analysis.runtime._import.ops.arrays import (
    indexing,
    movement,
    pointwise,
    random,
    reductions,
    selection,
    signals,
)

__all__ = ["indexing", "movement", "pointwise", "random", "reductions", "selection", "signals"]
