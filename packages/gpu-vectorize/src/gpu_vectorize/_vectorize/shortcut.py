"""Repeating a call on NumPy arrays in about a microsecond.

The general path decides nearly everything from the dtypes, shapes and strides of the operands. So
what it decided once is written out as a few lines of Python, for the next call that has the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

from gpu_vectorize._ir import ArrayType
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.execute import Outcome
from gpu_vectorize._vectorize.calls.libraries import NUMPY
from gpu_vectorize._vectorize.calls.routine import Routine
from gpu_vectorize._vectorize.calls.specializer import WEAK_SCALARS

# Takes the arguments and then the outs. It returns None, having done nothing, if it does not apply.
Shortcut: TypeAlias = Callable[..., Any]

_TEMPLATE = """
def shortcut({operands}):
    if {conditions}:
        {allocations}
        launch({launched})
        return {returned}
"""
_IN_C_ORDER = "{0} = empty({0}_shape, {0}_dtype)"
_IN_ANY_ORDER = "{0} = ndarray({0}_shape, {0}_dtype, None, 0, {0}_strides)"
_NAMES = {"ndarray": np.ndarray, "empty": np.empty, "overlap": np.may_share_memory} | {
    f"from_{weak.__name__}": strong for weak, strong in WEAK_SCALARS.items()
}


def make_shortcut(call: Call, outcome: Outcome) -> Shortcut | None:
    """A function that repeats a call on exact `ndarray`s and scalars, unless it took a copy."""
    routine, plan = outcome.routine, outcome.plan
    arrays = [x for x in (*call.values, *call.outs) if type(x) is np.ndarray]
    is_converted = any(NUMPY.adopt(array) is not array for array in arrays)
    if outcome.copied or is_converted or len(call.values) != len(routine.dims):
        return None

    scope: dict[str, Any] = {**_NAMES, "is_current": routine.is_current, "launch": plan.launch}
    arguments = {f"a{i}": type(value) for i, value in enumerate(call.values)}
    output_buffers = [f"r{i}" for i in range(len(routine.output_buffers))]
    outs, allocations = output_buffers[: len(call.outs)], []
    for i in range(len(outs), len(output_buffers)):
        (shape, strides), dtype = plan.output_buffers[i], routine.output_buffers[i].type.dtype
        scope |= {f"r{i}_shape": shape, f"r{i}_strides": strides, f"r{i}_dtype": dtype}
        is_c_order = list(strides) == sorted(strides, reverse=True)
        allocations.append((_IN_C_ORDER if is_c_order else _IN_ANY_ORDER).format(output_buffers[i]))
    launched = [
        f"from_{kind.__name__}({name})" if kind in WEAK_SCALARS else name
        for name, kind in arguments.items()
    ]
    returned = [
        name if outs or geometry.shape else f"{name}[()]"
        for name, geometry in zip(
            output_buffers[: routine.output_count], plan.output_buffers, strict=False
        )
    ]
    source = _TEMPLATE.format(
        operands=", ".join([*arguments, *outs]),
        conditions=" and ".join(_conditions(routine, arguments, outs)),
        allocations="; ".join(allocations),
        launched=", ".join(
            launched + [output_buffers[position] for position in routine.launch_order]
        ),
        returned=", ".join(returned) + "," * routine.is_tuple,
    )
    exec(_compile(source), scope)
    shortcut: Shortcut = scope["shortcut"]
    return shortcut


def _conditions(routine: Routine, arguments: dict[str, type], outs: Sequence[str]) -> Iterator[str]:
    """What the general path looks at besides dtypes, shapes and strides."""
    yield "is_current()"
    yield from (f"-2**63 <= {name} < 2**63" for name, kind in arguments.items() if kind is int)
    yield from (f"{name}.flags.aligned" for name, kind in arguments.items() if kind is np.ndarray)
    for position, (out, output_buffer) in enumerate(
        zip(outs, routine.output_buffers, strict=False)
    ):
        yield f"{out}.flags.behaved"  # aligned and writable
        yield from (f"not overlap({out}, {other})" for other in outs[:position])
        for (name, kind), parameter in zip(arguments.items(), routine.parameters, strict=True):
            if kind is np.ndarray:
                apart = f"not overlap({name}, {out})"
                is_indexed = output_buffer.buffer or isinstance(parameter.declared, ArrayType)
                yield apart if is_indexed else f"({name} is {out} or {apart})"


@functools.lru_cache(256)
def _compile(source: str) -> CodeType:
    """Sizes are names in the source, so one piece of code serves calls of every shape."""
    return compile(source, "<shortcut>", "exec")
