"""Showing the code of a function at each stage of its compilation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, format_kernel
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._vectorize.calls.libraries import NUMPY
from gpu_vectorize._vectorize.calls.options import parse_type
from gpu_vectorize._vectorize.calls.specializer import Argument, Elements, Specializer, describe

_STAGES = ("ir", "llvm", "asm", "ptx")


def inspect_stage(specializer: Specializer, dtypes: Sequence[Any], stage: str, arch: str) -> str:
    if stage not in _STAGES:
        raise ValueError(f"there is no stage {stage!r}; choose one of {', '.join(_STAGES)}")
    dims = specializer.core_dims([dtype is None for dtype in dtypes], ())
    excluded = specializer.excludes(len(dtypes), ())
    arguments = list(map(_argument, dtypes, excluded, map(len, dims)))
    kernel = specializer.routine(arguments, ()).kernel
    if stage == "ir":
        return format_kernel(simplify(kernel))
    if stage == "ptx":
        from gpu_vectorize._targets.cuda import (
            ptx_target,  # here, so that a CPU call does not load it
        )

        return ptx_target(arch).compile(kernel).inspect(stage)
    return NUMPY.target.compile(kernel).inspect(stage)


def _argument(dtype: Any, excluded: bool, core_ndim: int) -> Argument:
    """A dtype stands for an array: one with a single axis, if it is excluded."""
    if isinstance(dtype, Type | np.dtype | type | str) or type(dtype).__name__ == "dtype":
        return Elements(parse_type(dtype), 1 if excluded else core_ndim)
    return describe(dtype, excluded)
