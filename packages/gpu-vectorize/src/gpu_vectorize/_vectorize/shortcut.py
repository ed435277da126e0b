"""Repeating a call in a microsecond or a few.

The general path decides nearly everything from the dtypes, shapes and strides of the operands. So
what it decided once is written out as a few lines of Python, for the next call that has the same.
For `f(x, 2.0)` on a CuPy array:

    def shortcut(a0, a1):
        if is_current() and guard():
            r0 = allocate_r0()
            launch(a0.data.ptr, from_float(a1), r0.data.ptr)
            return r0
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

from gpu_vectorize._ir import ArrayType, Type
from gpu_vectorize._python.errors import Outgrown
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.execute import Outcome
from gpu_vectorize._vectorize.calls.geometry import Geometry, Span, bounds
from gpu_vectorize._vectorize.calls.libraries import NUMPY
from gpu_vectorize._vectorize.calls.specializer import SCALARS, WEAK_SCALARS
from gpu_vectorize._vectorize.calls.templates import ARRAY_CLASSES, Templates

# Takes the arguments and then the outs. It returns None, having done nothing, if it does not apply.
Shortcut: TypeAlias = Callable[..., Any]

_TEMPLATE = """
def shortcut({operands}):
    if {conditions}:
        {allocations}
        try:
            launch({launched})
        except Outgrown:
            return None
        return {returned}
"""
_NAMES = {"overlap": np.may_share_memory, "Outgrown": Outgrown} | {
    f"from_{weak.__name__}": strong for weak, strong in WEAK_SCALARS.items()
}


def _numpy_allocator(type_: Type, geometry: Geometry) -> Callable[[], Any]:
    shape, strides = geometry
    if list(strides) == sorted(strides, reverse=True):
        return functools.partial(np.empty, shape, type_.dtype)
    return functools.partial[Any](np.ndarray, shape, type_.dtype, None, 0, strides)


_NUMPY = Templates(NUMPY, "{0}", _numpy_allocator, ("{0}.flags.aligned",), ("{0}.flags.behaved",))


def templates_of(call: Call) -> Templates | None:
    """The templates of a call on scalars, `ndarray`s and `ARRAY_CLASSES`, unless it mixes them."""
    classes = {ARRAY_CLASSES.get(type(x)) for x in call.operands if type(x) not in SCALARS}
    if classes <= {None}:
        return _NUMPY
    found = classes.pop()
    return found.templates(call) if found and not classes else None


def make_shortcut(call: Call, outcome: Outcome, templates: Templates) -> Shortcut | None:
    """A function that repeats a call, unless the call took a copy or needs a new seed."""
    routine, library = outcome.routine, templates.library
    arguments = {f"a{i}": value for i, value in enumerate(call.values)}
    outs = {f"r{i}": out for i, out in enumerate(call.outs)}
    arrays = {name: x for name, x in (arguments | outs).items() if library.owns(x)}
    is_converted = any(library.adopt(array) is not array for array in arrays.values())
    if outcome.copied or routine.draws or is_converted:
        return None
    if routine.can_outgrow and outs:  # which a launch that is cut short would spoil
        return None
    if len(arguments) != len(routine.dims):
        return None

    scope: dict[str, Any] = {**_NAMES, "is_current": routine.is_current, "guard": templates.guard}
    scope["launch"], geometries, _ = outcome.plan
    buffers = [f"r{i}" for i in range(len(geometries))]
    for name, buffer, geometry in zip(buffers, routine.output_buffers, geometries, strict=True):
        scope[f"allocate_{name}"] = templates.allocator(buffer.type, geometry)

    def strong(name: str) -> str:
        kind = type(arguments.get(name))
        return f"from_{kind.__name__}({name})" if kind in WEAK_SCALARS else name

    def launched(name: str) -> str:
        is_scalar = type(arguments.get(name)) in SCALARS
        return strong(name) if is_scalar else templates.operand.format(name)

    def apart(name: str, out: str) -> str:
        if templates is _NUMPY:
            return f"not overlap({name}, {out})"
        (low, high), (out_low, out_high) = (
            bounds(Span(0, arrays[x].itemsize, library.geometry(arrays[x]))) for x in (name, out)
        )
        scope[f"clash_{name}_{out}"] = range(out_low - high + 1, out_high - low)
        return f"{launched(name)} - {launched(out)} not in clash_{name}_{out}"

    def conditions() -> Iterator[str]:
        """What the general path looks at besides dtypes, shapes and strides."""
        yield "is_current()"
        if templates.guard:
            yield "guard()"
        yield from (f"-2**63 <= {name} < 2**63" for name, x in arguments.items() if type(x) is int)
        for name, array in arrays.items():
            if templates.likeness:
                scope[f"is_like_{name}"] = templates.likeness(array)
                yield f"is_like_{name}({name})"
            texts = templates.out_conditions if name in outs else templates.conditions
            yield from (text.format(name) for text in texts)
        for position, (out, buffer) in enumerate(zip(outs, routine.output_buffers, strict=False)):
            yield from (apart(other, out) for other in buffers[:position])
            for name, parameter in zip(arguments, routine.parameters, strict=True):
                if name in arrays:
                    is_indexed = buffer.buffer or isinstance(parameter.declared, ArrayType)
                    may_be_same = "" if is_indexed else f"{name} is {out} or "
                    yield f"({may_be_same}{apart(name, out)})"

    # NumPy gives a scalar in the place of a new array with no axes.
    returned = ", ".join(
        f"{name}[()]" if templates is _NUMPY and not (outs or geometry.shape) else name
        for name, geometry in zip(buffers[: routine.output_count], geometries, strict=False)
    )
    if templates.attach:
        scope["attach"] = functools.partial(templates.attach, routine)
        returned = f"attach([{', '.join(map(strong, arguments))}], [{returned}])"
    elif routine.is_tuple:
        returned += ","
    source = _TEMPLATE.format(
        operands=", ".join([*arguments, *outs]),
        conditions=" and ".join(conditions()),
        allocations="; ".join(f"{name} = allocate_{name}()" for name in buffers[len(outs) :]),
        launched=", ".join(
            map(launched, [*arguments, *(buffers[n] for n in routine.launch_order)])
        ),
        returned=returned,
    )
    exec(_compile(source), scope)
    shortcut: Shortcut = scope["shortcut"]
    return shortcut


@functools.lru_cache(256)
def _compile(source: str) -> CodeType:
    """Sizes are names in the source, so one piece of code serves calls of every shape."""
    return compile(source, "<shortcut>", "exec")
