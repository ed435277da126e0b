"""The arithmetic of a `reduce`. How a row is spread over lanes or threads is up to the target."""

from __future__ import annotations

import math

import numpy as np
from llvmlite import ir as ll

from gpu_vectorize._ir import Number, Op
from gpu_vectorize._targets.llvm.instructions import INSTRUCTIONS


def identity(reduction: Op) -> Number:
    """The value that leaves a partial result as it is."""
    type_ = reduction.result.type
    if reduction.attribute == "add":
        return 0
    if type_.kind == "float":
        return math.inf if reduction.attribute == "minimum" else -math.inf
    limits = np.iinfo(type_.dtype)
    return limits.max if reduction.attribute == "minimum" else limits.min


def fold(builder: ll.IRBuilder, reduction: Op, x: ll.Value, y: ll.Value) -> ll.Value:
    """Combine two partial results."""
    step = Op(reduction.attribute, reduction.results * 2, reduction.results)
    return INSTRUCTIONS[step.opcode](builder, step, x, y)
