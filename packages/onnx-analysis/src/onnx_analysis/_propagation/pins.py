"""The shapes and values that the user gives."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from graph_protocol import Finding, InputError
from graph_protocol._support import did_you_mean
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation import facts, origins
from onnx_analysis._propagation.facts import Array, Dim, Fact, Shape, show_shape

Shapes: TypeAlias = Mapping[str, Sequence[int | None] | int]
Values: TypeAlias = Mapping[str, ArrayLike]


class Pins:
    """Shapes and values by name, checked against the model.

    A key of `shapes` may also name a symbolic dimension. With `assume`, a result in the main graph
    can be pinned, and an input that has a default keeps it; without, that input is still free.
    `cautious` is for results that must hold for every input that a runtime accepts: two dimensions
    of one name may differ, and a size that the model declares for a result may be out of date.
    """

    def __init__(
        self,
        program: ModelIndex,
        shapes: Shapes | None = None,
        values: Values | None = None,
        *,
        assume: bool = False,
        cautious: bool = False,
    ) -> None:
        self._main = program.main
        self.is_cautious = cautious
        self._defaults_hold = assume or program.model.ir_version < 4
        self._shapes = {name: _as_shape(name, shape) for name, shape in (shapes or {}).items()}
        self._values = dict(values or {})
        self.findings: list[Finding] = []

        inputs = self._main.graph.inputs
        dims = (dim for value in inputs for dim in facts.declared(value).shape or ())
        self.symbols: dict[str, Dim] = {dim: dim for dim in dims if isinstance(dim, str)}
        computed = (
            [value for node in self._main.nodes() for value in node.outputs] if assume else []
        )
        names = {str(value.name) for value in (*inputs, *computed)}
        self._refuse_unknown_names(names)
        for symbol in [name for name in self._shapes if name not in names]:
            self.symbols[symbol] = _as_size(symbol, self._shapes.pop(symbol))
        self._bind_symbols()
        if cautious:
            uses = Counter(dim for value in inputs for dim in facts.declared(value).shape or ())
            self.symbols |= {n: None for n, dim in self.symbols.items() if dim == n and uses[n] > 1}

    def __contains__(self, value: ir.Value) -> bool:
        return value.name in self._shapes or value.name in self._values

    def is_constant(self, value: ir.Value) -> bool:
        """Whether a main input's value is given."""
        return value.name in self._values

    def input_fact(self, value: ir.Value) -> Fact:
        if value.const_value is not None and value not in self and self._defaults_hold:
            fact = facts.of_tensor(value.const_value)
        else:
            fact = self.apply(value, facts.declared(value))
            fact = facts.substitute(fact, self.symbols)
        return origins.of_input(str(value.name), fact)

    def apply(self, value: ir.Value, fact: Fact) -> Fact:
        """`fact`, narrowed by what is given for `value`."""
        name = str(value.name)
        if name in self._shapes:
            fact = replace(fact, shape=_narrow(name, fact.shape, self._shapes[name]))
        if name in self._values:
            data = _as_array(name, self._values[name], fact)
            fact = replace(fact, shape=_narrow(name, fact.shape, data.shape), data=data)
        if fact.is_static and value in self:
            return fact.with_origin(fact.origin._replace(reason_unknown=None))
        return fact

    def _refuse_unknown_names(self, names: set[str]) -> None:
        unknown = [name for name in self._shapes if name not in names and name not in self.symbols]
        for name in [*unknown, *(name for name in self._values if name not in names)]:
            inputs = [str(v.name) for v in self._main.graph.inputs if v.const_value is None]
            listing = f"; its inputs are {', '.join(map(repr, inputs[:12])) or 'none'}"
            hint = did_you_mean(str(name), [*inputs, *self.symbols]) or listing
            raise InputError(f"the model has no input {name!r}{hint}")

    def _bind_symbols(self) -> None:
        """A size that is given for a named dimension holds wherever that name appears."""
        sizes = {symbol: {size} for symbol, size in self.symbols.items() if isinstance(size, int)}
        for value in filter(self.__contains__, self._main.graph.inputs):
            before = facts.declared(value)
            after = self.apply(value, before)
            for dim, size in zip(before.shape or (), after.shape or (), strict=False):
                if isinstance(dim, str) and isinstance(size, int):
                    sizes.setdefault(dim, set()).add(size)
        for symbol, found in sizes.items():
            self.symbols[symbol] = min(found) if len(found) == 1 else None
            if len(found) > 1:
                # Not an error: exporters reuse names loosely, and runtimes let them.
                message = f"the dimension {symbol!r} is given the sizes {sorted(found)}"
                remedy = "Give it one size, unless the model uses this name for different things."
                self.findings.append(
                    Finding("warning", "dimension-conflict", message, self._main.path(), remedy)
                )


def _as_shape(name: str, shape: Sequence[int | None] | int) -> Shape:
    dims = [shape] if isinstance(shape, int | np.integer) else shape
    try:
        sizes = tuple(None if dim is None else operator.index(dim) for dim in dims)
    except TypeError:
        raise InputError(f"the shape of {name!r} must be whole numbers, not {shape!r}") from None
    if any(size is not None and not 0 <= size < 2**63 for size in sizes):
        raise InputError(f"the shape {show_shape(sizes)} of {name!r} has a size out of range")
    return sizes


def _as_size(symbol: str, shape: Shape) -> Dim:
    if len(shape) != 1:
        raise InputError(f"{symbol!r} is a dimension and takes one size, not {show_shape(shape)}")
    return shape[0]


def _narrow(name: str, known: Shape | None, given: Shape) -> Shape:
    if known is None:
        return given
    pairs = list(zip(known, given, strict=False))
    if len(known) != len(given) or any(type(a) is int and b not in (a, None) for a, b in pairs):
        raise InputError(
            f"{name!r} has the shape {show_shape(known)}, which {show_shape(given)} does not fit"
        )
    return tuple(old if new is None else new for old, new in pairs)


def _as_array(name: str, value: ArrayLike, fact: Fact) -> Array:
    """`value` in the element type of `fact`. A number or flat list takes the shape that it must."""
    if fact.wrappers or fact.dtype in (facts.UNDEFINED, ir.DataType.STRING):
        raise InputError(f"{name!r} is not a numeric tensor, so it cannot be given a value")
    refusal = InputError(f"{name!r} holds {fact.type_name}, which {value!r:.60} is not")
    try:
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            data = given.astype(fact.dtype.numpy())
    except (TypeError, ValueError, OverflowError):
        raise refusal from None
    is_number = given.dtype.kind not in "OSU"
    if not (is_number and (fact.dtype.is_floating_point() or np.array_equal(data, given))):
        raise refusal
    if data.ndim <= 1 and fact.sizes is not None and math.prod(fact.sizes) == data.size:
        return data.reshape(fact.sizes)
    return data.reshape([1] * len(fact.shape)) if fact.shape and data.ndim == 0 else data
