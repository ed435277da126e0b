"""Running a routine on the arrays of any library, with `out=` and `where=`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from operator import is_not
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._ir import ArrayType
from gpu_vectorize._python.errors import Outgrown
from gpu_vectorize._python.kinds import describe
from gpu_vectorize._vectorize.calls.geometry import Geometry, Span, coincide, may_overlap
from gpu_vectorize._vectorize.calls.libraries import Library
from gpu_vectorize._vectorize.calls.routine import CallPlan, Geometries, Routine
from gpu_vectorize._vectorize.calls.streams import Streams, with_streams
from gpu_vectorize._vectorize.calls.transforms import is_same_kind


class Outcome(NamedTuple):
    """The outputs of a call, how they were made, and whether `out` forced a copy."""

    outputs: list[Any]
    routine: Routine
    operands: Sequence[Any]
    plan: CallPlan
    copied: bool


def execute(
    routine: Routine, library: Library, operands: Sequence[Any], out: Any = None, where: Any = True
) -> Outcome:
    """Run the routine. An output is the caller's own array where `out` has one."""
    outs = stand_ins = list_outs(routine, library, out)
    if out is not None:
        for given in outs:
            if given is not None:
                library.claim(given)
        stand_ins = [None if given is None else library.adopt(given) for given in outs]
        routine = cast_for(routine, library, stand_ins)
    mask = True if where is True else adopt_mask(library, where)
    operands = with_streams(routine, operands, stand_ins, mask)
    if where is not True:
        routine = routine.masked(tuple(given is not None for given in outs))
        operands = [*operands, mask, *(given for given in stand_ins if given is not None)]
    safe = operands
    if out is not None:
        _require_disjoint(library, stand_ins)
        safe = _apart_from(stand_ins, routine, library, operands)

    outputs, plan = launch(routine, library, safe, stand_ins)
    copied = any(map(is_not, safe, operands))
    for position, given in enumerate(outs):
        if given is not None and given is not outputs[position]:
            if library.address(given) != library.address(outputs[position]):
                given[...], copied = outputs[position], True
            outputs[position] = given
    return Outcome(outputs, routine, operands, plan, copied)


def launch(
    routine: Routine, library: Library, operands: Sequence[Any], outs: Sequence[Any] = ()
) -> tuple[list[Any], CallPlan]:
    """Allocate the outputs that `outs` lacks, and run. The outs must overlap nothing."""
    layouts = library.target, geometries(library, operands), geometries(library, outs)
    plan = routine.plan(*layouts)
    # A launch that is cut short may have written to an out that the next one will read.
    saved = [(out, library.copy(out)) for out in outs if routine.can_outgrow and out is not None]
    while True:
        try:
            return _launch(routine, plan, library, operands, outs), plan
        except Outgrown as axis:
            plan = routine.replan(*layouts, (*plan.outgrown, str(axis)))
        for out, before in saved:
            out[...] = before


def _launch(
    routine: Routine, plan: CallPlan, library: Library, operands: Sequence[Any], outs: Sequence[Any]
) -> list[Any]:
    arrays = [*outs, *[None] * (len(plan.output_buffers) - len(outs))]
    for position, geometry in enumerate(plan.output_buffers):
        if arrays[position] is None:
            arrays[position] = library.empty(routine.output_buffers[position].type, geometry)
    plan.launch(
        *[_launched(library, x) for x in operands],
        *[library.address(arrays[position]) for position in routine.launch_order],
    )
    return arrays[: routine.output_count]


def _launched(library: Library, operand: Any) -> Any:
    """A number goes by value, and an array by its address."""
    if isinstance(operand, Streams):
        return operand.seed
    return operand if isinstance(operand, np.generic) else library.address(operand)


def geometries(library: Library, operands: Sequence[Any]) -> Geometries:
    return tuple([_geometry(library, x) for x in operands])


def _geometry(library: Library, operand: Any) -> Geometry | None:
    if isinstance(operand, Streams):
        return operand.geometry
    return None if operand is None or isinstance(operand, np.generic) else library.geometry(operand)


def list_outs(routine: Routine, library: Library, out: Any) -> list[Any]:
    """An array or None for each output."""
    if out is None:
        return [None] * routine.output_count
    outs = list(out) if isinstance(out, tuple) else [out]
    if len(outs) != routine.output_count:
        raise ValueError(f"out must be a tuple with an entry per output, of {routine.output_count}")
    for given in outs:
        if given is not None and not library.owns(given):
            if hasattr(given, "__array__"):
                library.adopt(given)  # an array on another device has an error of its own
            raise TypeError(f"out must be an array like the arguments, not {type(given).__name__}")
    return outs


def cast_for(routine: Routine, library: Library, outs: Sequence[Any]) -> Routine:
    """The routine that stores the types of these arrays."""
    own = tuple(output.type for output in routine.outputs)
    types = tuple(
        t if out is None else library.type_of(out) for t, out in zip(own, outs, strict=True)
    )
    for source, to in zip(own, types, strict=True):
        if not is_same_kind(source, to):
            raise TypeError(
                f"cannot cast the result from {describe(source)} to out's {describe(to)} under the "
                "'same_kind' rule; convert it in the function, or with otypes"
            )
    return routine if types == own else routine.casting(types)


def adopt_mask(library: Library, where: Any) -> Any:
    mask = np.bool_(where) if isinstance(where, int | np.bool_) else library.adopt(where)
    if str(mask.dtype) not in ("bool", "torch.bool"):
        raise TypeError(f"where must be boolean, not {mask.dtype}")
    return mask


def _require_disjoint(library: Library, outs: Sequence[Any]) -> None:
    spans = [_span(library, out) for out in outs if out is not None]
    if any(may_overlap(*pair) for pair in combinations(spans, 2)):
        raise ValueError("the arrays of out share memory")


def _apart_from(
    outs: Sequence[Any], routine: Routine, library: Library, operands: Sequence[Any]
) -> list[Any]:
    """The operands, with a copy of each that writing the outs would change before it is read."""
    written = [
        (_span(library, out), output.buffer is None)
        for out, output in zip(outs, routine.outputs, strict=True)
        if out is not None
    ]

    def is_endangered(operand: Any, is_element: bool) -> bool:
        read = _span(library, operand)
        return any(
            not (is_element and by_element and coincide(read, span)) and may_overlap(read, span)
            for span, by_element in written
        )

    return [
        library.copy(operand)
        if library.owns(operand)
        and is_endangered(operand, not isinstance(parameter.declared, ArrayType))
        else operand
        for operand, parameter in zip(operands, routine.parameters, strict=True)
    ]


def _span(library: Library, array: Any) -> Span:
    return Span(library.address(array), array.itemsize, library.geometry(array))
