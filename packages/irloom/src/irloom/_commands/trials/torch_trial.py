"""Fusing a torch program and running it beside eager, for the commands."""

from __future__ import annotations

import functools
import math
import time
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.export import ExportedProgram

from graph_protocol import InputError
from irloom._commands.trials.racing import Figures, Quantization, is_rounding, race
from irloom._torch.capture.module import FusedModule, fuse
from irloom._torch.private import pytree

# Each tensor that a call changes, with its value beforehand.
_Written: TypeAlias = list[tuple[torch.Tensor, torch.Tensor]]


def report(program: ExportedProgram, name: str, *, as_json: bool, quantize: Any = None) -> int:
    """Print how a program fares when fused, and return the exit status."""
    with torch.no_grad():
        fused, figures = _measure(program, name, quantize)
    print(_json(fused, figures) if as_json else figures.text(name, fused.explain(), "eager"))
    return 0 if figures.matches else 1


def _measure(program: ExportedProgram, name: str, quantize: Any) -> tuple[FusedModule, Figures]:
    eager, inputs = program.module(), program.example_inputs
    try:
        written = _find_writes(eager, program)
        expected = _observe(eager, inputs, written)
    except Exception as error:  # the program may hold any op, which may raise anything
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{name}: the program fails on its inputs: {cause}") from error
    start = time.perf_counter()
    fused = fuse(program, quantize=quantize)
    compile_seconds = time.perf_counter() - start
    actual = _observe(fused, inputs, written)
    errors = list(map(_error, actual, expected))
    before, after = _race([eager, fused], inputs, written)
    largest = max((error for error, _ in errors), default=0.0)
    figures = Figures(compile_seconds, before, after, largest, all(fine for _, fine in errors))
    if quantize:
        cost = Quantization(_bytes(eager), _bytes(fused), _relative_error(actual, expected))
        figures = figures._replace(matches=math.isfinite(largest), quantization=cost)
    return fused, figures


def _bytes(module: nn.Module) -> int:
    tensors = {x.data_ptr(): x.nbytes for x in module.state_dict().values() if not x.is_sparse}
    return sum(tensors.values())


def _relative_error(actual: list[Any], expected: list[Any]) -> float:
    """The norm of the difference over the norm of eager's, in the float result that fares worst."""
    errors = [0.0]
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor) and theirs.is_floating_point():
            if ours.shape != theirs.shape:
                return math.inf
            is_finite = theirs.isfinite()
            ours, theirs = (x[is_finite].double() for x in (ours, theirs))
            errors.append(((ours - theirs).norm() / theirs.norm()).nan_to_num(0, math.inf).item())
    return max(errors)


def _find_writes(module: nn.Module, program: ExportedProgram) -> _Written:
    """Run once, to see which of the inputs and weights a call changes."""
    leaves = pytree.tree_leaves((program.example_inputs, program.state_dict, program.constants))
    saved = [(x, x._version, x.clone()) for x in leaves if isinstance(x, torch.Tensor)]
    args, kwargs = program.example_inputs
    module(*args, **kwargs)
    # Batch norm updates its statistics without counting a version.
    return [(x, old) for x, version, old in saved if x._version != version or _error(x, old)[0]]


def _restore(written: _Written) -> None:
    for tensor, old in written:
        tensor.copy_(old)


def _observe(module: nn.Module, inputs: Any, written: _Written) -> list[Any]:
    """All that a call returns or writes. Every call starts from the same state."""
    _restore(written)
    torch.manual_seed(0)
    args, kwargs = inputs
    leaves = pytree.tree_leaves((module(*args, **kwargs), [tensor for tensor, _ in written]))
    observed: list[Any] = pytree.tree_map_only(torch.Tensor, torch.clone, leaves)
    return observed


def _error(actual: Any, expected: Any) -> tuple[float, bool]:
    """The largest difference, and whether rounding explains it."""
    if not isinstance(expected, torch.Tensor | float):
        return (0.0, True) if actual == expected else (math.inf, False)
    actual, expected = (torch.as_tensor(x).to_dense() for x in (actual, expected))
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
    return error, is_rounding(error, scale, expected.real.element_size())


def _race(modules: list[nn.Module], inputs: Any, written: _Written) -> list[float]:
    args, kwargs = inputs

    def call(module: nn.Module) -> None:
        module(*args, **kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    calls = [functools.partial(call, module) for module in modules]
    return race(calls, before=lambda: _restore(written))


def _json(fused: FusedModule, figures: Figures) -> str:
    kernels = fused.kernels
    return figures.json(
        "eager",
        kernels=[{"name": kernel.name, "ops": kernel.ops} for kernel in kernels],
        regions=[
            {**region._asdict(), "kernels": list(map(kernels.index, region.kernels))}
            for region in fused.regions
        ],
        unfused=[entry._asdict() for entry in fused.unfused],
    )
