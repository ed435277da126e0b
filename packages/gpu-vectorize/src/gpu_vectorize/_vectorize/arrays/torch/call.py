"""A call on tensors: a bare launch if nobody is watching, and otherwise one that torch can see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpu_vectorize._vectorize.arrays.torch.autograd import Eager, Launcher, apply, needs_gradient
from gpu_vectorize._vectorize.arrays.torch.library import Tensors, device_of, real_tensors
from gpu_vectorize._vectorize.arrays.torch.private import has_tracer, is_transformed
from gpu_vectorize._vectorize.arrays.torch.templates import CLASSES
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.execute import adopt_mask, cast_for, list_outs
from gpu_vectorize._vectorize.calls.routine import Routine
from gpu_vectorize._vectorize.calls.specializer import Specializer, classify
from gpu_vectorize._vectorize.calls.streams import with_streams
from gpu_vectorize._vectorize.calls.templates import ARRAY_CLASSES

# What stands for each kind of symbolic number while the function is translated.
_EXAMPLES = {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}

ARRAY_CLASSES.update(CLASSES)


def handle(function: object, specializer: Specializer, call: Call) -> Any:
    everything = call.operands
    device, is_recorded = device_of(everything), has_tracer() or any(map(_is_abstract, everything))
    if is_recorded or is_transformed() or needs_gradient(everything):
        return _call_visibly(specializer, call, Tensors(device), is_recorded)
    outcome = call.execute(specializer, real_tensors(device))
    return _pack(outcome.routine, outcome.outputs)


def _call_visibly(specializer: Specializer, call: Call, library: Tensors, is_recorded: bool) -> Any:
    """Compute new tensors, and write any `out` with torch's operators, which it can follow."""
    launcher: Launcher
    if is_recorded:
        launcher, version, operands = _record(specializer, library, call)
    else:
        routine, operands = specializer.prepare(library, call.values, call.names)
        launcher, version = Eager(routine), None
    outs = list_outs(launcher.routine, library, call.out)
    cast_for(launcher.routine, library, outs)
    mask = None
    if call.where is not True:
        mask = _as_tensor(adopt_mask(library, call.where), library.device)
    operands = [*with_streams(launcher.routine, operands, outs, True if mask is None else mask)]
    if mask is not None:
        launcher, operands = (
            launcher.derive(Routine.masked, (False,) * len(outs)),
            [*operands, mask],
        )
    if not any(map(library.owns, operands)):  # then only `out` names the device
        operands = [_as_tensor(operand, library.device) for operand in operands]
    results = apply(launcher, version, operands)
    return _pack(
        launcher.routine, [_assign(*pair, mask) for pair in zip(outs, results, strict=True)]
    )


def _pack(routine: Routine, outputs: Sequence[torch.Tensor]) -> Any:
    return tuple(outputs) if routine.is_tuple else outputs[0]


def _is_abstract(value: Any) -> bool:
    """Whether this is a tensor that may have no memory to launch on."""
    return isinstance(value, torch.Tensor) and (
        value.is_meta or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def _record(
    specializer: Specializer, library: Tensors, call: Call
) -> tuple[Launcher, torch.Tensor | None, list[Any]]:
    """The launcher, its version and its operands. The operator takes tensors alone."""
    from gpu_vectorize._vectorize.arrays.torch.recording import record

    arguments, operands = [], []
    excludes = specializer.excludes(len(call.values), call.names)
    for value, excluded in zip(call.values, excludes, strict=True):
        argument, operand = classify(library, _EXAMPLES.get(type(value), value), excluded)
        arguments.append(argument)
        if operand is not None:
            operands.append(
                _as_tensor(value if type(value) in _EXAMPLES else operand, library.device)
            )

    def translate() -> Routine:
        return specializer.routine(arguments, call.names)

    if (routine := translate()).draws:
        raise NotImplementedError(
            f"{specializer.function.name} draws random numbers, so a graph cannot hold it; call it "
            "from a function under torch.compiler.disable"
        )
    launcher = record(routine, translate)
    return launcher, launcher.version() if needs_gradient(operands) else None, operands


def _as_tensor(operand: Any, device: torch.device) -> Any:
    if isinstance(operand, np.generic):
        return torch.full(
            (), operand.item(), dtype=getattr(torch, operand.dtype.name), device=device
        )
    if type(operand) in _EXAMPLES:
        # torch recompiles for each value of a float, unless it meets a tensor in plain arithmetic.
        dtype = getattr(torch, np.asarray(_EXAMPLES[type(operand)]).dtype.name)
        return torch.ones((), dtype=dtype, device=device) * operand
    return operand


def _assign(out: torch.Tensor | None, result: torch.Tensor, mask: Any) -> torch.Tensor:
    if out is None:
        return result
    return out.copy_(result if mask is None else torch.where(mask, result.to(out.dtype), out))
