"""Steps that run at once, on tensors that have memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpu_vectorize._targets.protocol import Launch
from gpu_vectorize._vectorize.arrays.torch.library import DTYPES, device_of, real_tensors
from gpu_vectorize._vectorize.arrays.torch.private import dispatch_keys
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.execute import geometries, launch
from gpu_vectorize._vectorize.calls.routine import Routine
from gpu_vectorize._vectorize.calls.specializer import SCALARS, WEAK_SCALARS, Specializer, is_int64

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Eager(NamedTuple):
    """A launcher for operands of any layout."""

    routine: Routine

    def derive(self, method: Any, *arguments: Any) -> Eager:
        return Eager(method(self.routine, *arguments))

    def run(self, version: torch.Tensor | None, operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        library = real_tensors(device_of(operands))
        adopted = [x if isinstance(x, np.generic) else library.adopt(x) for x in operands]
        return launch(self.routine, library, adopted)[0]


class Bound(NamedTuple):
    """A launcher for operands of one layout. It costs a quarter as much, since all is decided."""

    routine: Routine
    launch: Launch
    device: torch.device
    output_buffers: Sequence[tuple[Sequence[int], Sequence[int], torch.dtype]]

    def derive(self, method: Any, *arguments: Any) -> Eager:
        return Eager(method(self.routine, *arguments))

    def run(self, version: torch.Tensor | None, operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        arrays = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            for shape, strides, dtype in self.output_buffers
        ]
        self.launch(
            *[x.data_ptr() if type(x) in _PLAIN else x for x in operands],
            *[arrays[position].data_ptr() for position in self.routine.launch_order],
        )
        return arrays[: self.routine.output_count]


def bind(specializer: Specializer, call: Call) -> tuple[Bound, list[Any]] | None:
    """The launcher and its operands, for scalars and tensors that need no conversion."""
    key = _describe(call)
    if key is None:
        return None
    launcher: Bound | None = specializer.tensor_steps.get(key)
    if launcher is None or not launcher.routine.is_current():
        library = real_tensors(device_of(call.values))
        routine, operands = specializer.prepare(library, call.values, call.names)
        if routine.can_outgrow or len(operands) != len(call.values):
            return None
        if any(library.owns(x) and x is not y for x, y in zip(call.values, operands, strict=True)):
            return None
        plan = routine.plan(library.target, geometries(library, operands), ())
        output_buffers = [
            (shape, [stride // each.type.itemsize for stride in strides], DTYPES[each.type])
            for (shape, strides), each in zip(
                plan.output_buffers, routine.output_buffers, strict=True
            )
        ]
        launcher = specializer.tensor_steps.keep(
            key, Bound(routine, plan.launch, library.device, output_buffers)
        )
    return launcher, [
        WEAK_SCALARS[type(x)](x) if type(x) in WEAK_SCALARS else x for x in call.values
    ]


def _describe(call: Call) -> Hashable | None:
    """All that the general path looks at. The dispatch keys tell of lazy views and of wrappers."""
    if call.out is not None or call.where is not True:
        return None
    key: list[Any] = [call.names]
    for x in call.values:
        if type(x) in _PLAIN:
            try:
                address, strides = x.data_ptr(), x.stride()
            except RuntimeError:  # it is sparse, nested or batched
                return None
            key += x.dtype, x.shape, strides, x.device, dispatch_keys(x), address % x.itemsize
            if not address:
                return None
        elif type(x) in SCALARS and (type(x) is not int or is_int64(x)):
            key.append(SCALARS[type(x)])
        else:
            return None
    return tuple(key)
