"""Choosing the dynamic sizes of an exported program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

from fx_analysis._nodes import example
from graph_protocol import InputError

Shapes: TypeAlias = Mapping[str, int | Sequence[int | None]]
# The value of each of SymPy's symbols.
Sizes: TypeAlias = dict[Any, int]

# Export assumes a dynamic size to be at least this, but the program also takes smaller ones.
_TRACED_MINIMUM = 2
_MOST_ELEMENTS = 1 << 56


def bind_sizes(program: ExportedProgram, shapes: Shapes) -> Sizes:
    """A value for each symbol in the inputs' shapes: what `shapes` implies, or else the example's.

    `shapes` has the shape of an input, in which None leaves a size open, or the size of a symbol.
    Raises `InputError` if the program was not exported for them.
    """
    inputs = _tensor_inputs(program)
    sizes: Sizes = {}
    causes: dict[Any, str] = {}
    for place, traced, wanted in _demands(inputs, shapes):
        if isinstance(traced, int):
            if traced != wanted:
                raise InputError(
                    f"{place} was exported with the fixed size {traced}, not {wanted}; "
                    "export the model with dynamic_shapes to change it"
                )
            continue
        symbol, value = _solve(traced, wanted, place)
        if sizes.setdefault(symbol, value) != value:
            other = f"{causes[symbol]} makes it {traced.subs(sizes)}"
            raise InputError(f"{place} cannot be {wanted}, since {other}")
        causes.setdefault(symbol, place)
        _require_in_range(program, sizes, f"{place} cannot be {wanted}")
    for name, tensor in inputs.items():
        for size in tensor.shape:
            if not isinstance(traced := _expression(size), int) and size.node.hint is not None:
                sizes.setdefault(*_solve(traced, size.node.hint, name))
        if (size_at(tensor.numel(), sizes) or 0) > _MOST_ELEMENTS:
            raise InputError(f"{name} would have over {_MOST_ELEMENTS:,} elements")
    return sizes


def size_at(size: Any, sizes: Sizes) -> Any:
    """A number's value at `sizes`, or else in the example. None if it depends on the data."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    if not (sizes and size.node.expr.free_symbols <= sizes.keys()):
        return size.node.hint
    return size.node.pytype(size.node.expr.subs(sizes))


def _tensor_inputs(program: ExportedProgram) -> dict[str, Any]:
    names = set(program.graph_signature.user_inputs)
    values = {node.name: example(node) for node in program.graph.find_nodes(op="placeholder")}
    return {k: x for k, x in values.items() if k in names and isinstance(x, torch.Tensor)}


def _expression(size: int | torch.SymInt) -> Any:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def _demands(inputs: Mapping[str, Any], shapes: Shapes) -> Iterator[tuple[str, Any, int]]:
    """Each size that is asked for: where it is, what export recorded there, and the size."""
    traced = {name: list(map(_expression, tensor.shape)) for name, tensor in inputs.items()}
    dynamic = (size for shape in traced.values() for size in shape if not isinstance(size, int))
    symbols = {str(symbol): symbol for size in dynamic for symbol in size.free_symbols}
    for name, given in shapes.items():
        wanted = [given] if isinstance(given, int) else list(given)
        recorded = traced.get(name, [symbols.get(name)])
        if name not in traced and name not in symbols:
            listed = ", ".join(f"{each} {shape}" for each, shape in traced.items()) or "no tensors"
            raise InputError(f"there is no input or dimension {name!r}; the program takes {listed}")
        if len(wanted) != len(recorded) or any(size is not None and size < 0 for size in wanted):
            raise InputError(f"{name} has the shape {recorded}, which cannot be {wanted}")
        for axis, (old, new) in enumerate(zip(recorded, wanted, strict=True)):
            if new is not None:
                yield f"axis {axis} of {name}" if name in traced else name, old, new


def _solve(traced: Any, wanted: int, place: str) -> tuple[Any, int]:
    """The symbol in a size such as `2*s0 + 1`, and the value at which that is `wanted`."""
    symbol = min(traced.free_symbols, key=str)
    start, step = traced.subs(symbol, 0), traced.diff(symbol)
    if not (start.is_Integer and step.is_Integer):
        raise InputError(f"{place} is {traced}, so it follows from other sizes; leave it open")
    value, rest = divmod(wanted - int(start), int(step))
    if rest or value < 0:
        raise InputError(f"{place} was exported as {traced}, which cannot be {wanted}")
    return symbol, value


def _require_in_range(program: ExportedProgram, sizes: Sizes, complaint: str) -> None:
    for size, bounds in program.range_constraints.items():
        if size.free_symbols <= sizes.keys():
            value = size.subs(sizes)
            if value > bounds.upper or value < bounds.lower > _TRACED_MINIMUM:
                limit = (
                    f"at most {bounds.upper}"
                    if value > bounds.upper
                    else f"at least {bounds.lower}"
                )
                raise InputError(f"{complaint}: the program was exported for {size} {limit}")
