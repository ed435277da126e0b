"""Fusing a program and running it beside eager, for the commands."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from graph_protocol import InputError
from irloom._fuser.module import FusedModule, fuse

_TIMING_SECONDS = 1.5
_FEWEST_ROUNDS = 3
# By a float's size in bytes: the error that rounding explains, against a tensor's largest value.
_TOLERANCES = {1: 0.25, 2: 0.05, 4: 1e-3, 8: 1e-9}


class _Figures(NamedTuple):
    compile_seconds: float
    eager_seconds: float
    fused_seconds: float
    largest_error: float
    matches: bool


def report(program: ExportedProgram, name: str, *, as_json: bool) -> int:
    """Print how a program fares when fused, and return the exit status."""
    if program.example_inputs is None:
        raise InputError(f"{name}: the program was saved without example inputs")
    with torch.no_grad():
        fused, figures = _measure(program, name)
    print(_json(fused, figures) if as_json else _text(name, fused, figures))
    return 0 if figures.matches else 1


def _measure(program: ExportedProgram, name: str) -> tuple[FusedModule, _Figures]:
    eager, inputs = program.module(), program.example_inputs
    try:
        expected = _observe(eager, inputs)
    except Exception as error:  # the program may hold any op, which may raise anything
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{name}: the program fails on its example inputs: {cause}") from error
    start = time.perf_counter()
    fused = fuse(program)
    compile_seconds = time.perf_counter() - start
    errors = list(map(_error, _observe(fused, inputs), expected))
    args, kwargs = inputs
    before, after = _race(lambda: eager(*args, **kwargs), lambda: fused(*args, **kwargs))
    largest = max((error for error, _ in errors), default=0.0)
    return fused, _Figures(compile_seconds, before, after, largest, all(fine for _, fine in errors))


def _observe(module: nn.Module, inputs: Any) -> list[Any]:
    """All that a call returns or may write. Every call starts from the same state."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
    buffers = [buffer for _, buffer in sorted(module.named_buffers())]
    saved = [buffer.clone() for buffer in buffers]
    torch.manual_seed(0)
    leaves = pytree.tree_leaves((module(*args, **kwargs), args, kwargs, buffers))
    observed: list[Any] = pytree.tree_map_only(torch.Tensor, torch.clone, leaves)
    for buffer, value in zip(buffers, saved, strict=True):
        buffer.copy_(value)
    return observed


def _error(actual: Any, expected: Any) -> tuple[float, bool]:
    """The largest difference, and whether rounding explains it."""
    actual, expected = (
        torch.as_tensor(0 if x is None else x).to_dense() for x in (actual, expected)
    )
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf, False
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0, True
    wide = torch.complex128 if expected.is_complex() else torch.float64
    gaps = (actual[~same].to(wide) - expected[~same].to(wide)).abs()
    error = gaps.nan_to_num(math.inf, math.inf).max().item()
    if not (expected.is_floating_point() or expected.is_complex()):
        return error, False
    scale = expected.abs().nan_to_num(0, 0).max().item()
    return error, error <= _TOLERANCES[expected.real.element_size()] * max(scale, 1e-3)


def _race(*calls: Callable[[], object]) -> list[float]:
    """The best time of each call. They take turns, so that drift falls on all alike."""
    best, rounds = [math.inf] * len(calls), 0
    deadline = time.perf_counter() + _TIMING_SECONDS
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def _text(name: str, fused: FusedModule, figures: _Figures) -> str:
    speedup = figures.eager_seconds / figures.fused_seconds
    verdict = "matches eager" if figures.matches else "DOES NOT MATCH eager"
    return (
        f"{name}\n{fused.explain()}\n\n"
        f"compile time   {figures.compile_seconds:.2f} s\n"
        f"eager          {figures.eager_seconds * 1e3:.3f} ms\n"
        f"fused          {figures.fused_seconds * 1e3:.3f} ms ({speedup:.2f}x)\n"
        f"largest error  {figures.largest_error:.2g} ({verdict})"
    )


def _json(fused: FusedModule, figures: _Figures) -> str:
    kernels = fused.kernels
    record = {
        **figures._asdict(),
        "kernels": [{"name": kernel.name, "ops": kernel.ops} for kernel in kernels],
        "regions": [
            {**region._asdict(), "kernels": list(map(kernels.index, region.kernels))}
            for region in fused.regions
        ],
        "unfused": [entry._asdict() for entry in fused.unfused],
    }
    if math.isinf(figures.largest_error):
        record["largest_error"] = None  # JSON has no infinity
    return json.dumps(record, indent=2)
