"""Showing the code of a function at each stage of its compilation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, format_kernel
from gpu_vectorize._passes.bounds import remove_proven_checks
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._vectorize.calls.execute import geometries
from gpu_vectorize._vectorize.calls.libraries import NUMPY
from gpu_vectorize._vectorize.calls.options import parse_type
from gpu_vectorize._vectorize.calls.specializer import (
    Argument,
    Elements,
    Specializer,
    describe,
    is_array,
)
from gpu_vectorize._vectorize.calls.streams import seeded, with_streams

_STAGES = ("ir", "llvm", "asm", "ptx", "plan")


def inspect_stage(specializer: Specializer, given: Sequence[Any], stage: str, arch: str) -> str:
    if stage not in _STAGES:
        raise ValueError(f"there is no stage {stage!r}; choose one of {', '.join(_STAGES)}")
    if stage != "ptx" and not any(map(_is_dtype, given)) and all(map(_is_on_host, given)):
        return _inspect_call(specializer, given, stage)
    if stage == "plan":
        raise TypeError("how a call runs depends on its shapes; give NumPy arrays, and not dtypes")

    dims = specializer.core_dims([dtype is None for dtype in given], ())
    excluded = specializer.excludes(len(given), ())
    arguments = list(map(_argument, given, excluded, map(len, dims)))
    kernel = remove_proven_checks(specializer.routine(arguments, ()).kernel)
    if stage == "ir":
        return format_kernel(simplify(kernel))
    if stage == "ptx":
        from gpu_vectorize._targets.cuda import ptx_target  # which a CPU call never loads

        return ptx_target(arch).compile(kernel).inspect(stage)
    return NUMPY.target.compile(kernel).inspect(stage)


def _inspect_call(specializer: Specializer, arguments: Sequence[Any], stage: str) -> str:
    routine, operands = specializer.prepare(NUMPY, arguments, ())
    with seeded(0):  # which leaves NumPy's global state alone
        layouts = geometries(NUMPY, with_streams(routine, operands))
    if stage in ("llvm", "asm"):
        return routine.inspect(NUMPY.target, layouts, stage)
    way, *reasons = routine.explain(NUMPY.target, layouts)
    lines = [f"{specializer.function.name} runs as {way}", *(f"- {reason}" for reason in reasons)]
    if stage == "plan":
        return "\n".join(lines) + "\n"
    code = format_kernel(simplify(remove_proven_checks(routine.kernel)))
    return "".join(f"# {line}\n" for line in lines) + code


def _is_dtype(x: Any) -> bool:
    return isinstance(x, Type | np.dtype | type | str) or type(x).__name__ == "dtype"


def _is_on_host(x: Any) -> bool:
    """Whether NumPy can take an argument as it is."""
    return isinstance(x, np.ndarray | Sequence) or not is_array(x, excluded=False)


def _argument(dtype: Any, excluded: bool, core_ndim: int) -> Argument:
    """A dtype stands for an array: one with a single axis, if it is excluded."""
    if _is_dtype(dtype):
        return Elements(parse_type(dtype), 1 if excluded else core_ndim)
    return describe(dtype, excluded)
