"""A compiled partition: a tree of executables, grown as calls bring new deciding values.

Most partitions are one executable. Where a trace needs a value that only a run can give, such as a
branch's condition or a computed shape, the plan ends there, and the rest is another executable. A
deciding integer is one more symbol of that rest. Any other deciding value picks among its plans.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_vectorize._internal import (
    BoundPlan,
    Executable,
    FrozenNodes,
    FusedKernel,
    Program,
    Shape,
    Signature,
    Size,
    Tensor,
    Traced,
    Work,
    ops,
    sizes,
    strides,
    template,
)
from graph_protocol._support import collector_paused
from onnx_analysis.runtime._import.instructions import Body, Slot
from onnx_analysis.runtime._import.tracer import Context, Tracer
from onnx_analysis.runtime._import.values import DTYPES, Array, Term, Value, from_elements, type_of

_MOST_SYMBOLS = 16  # of one deciding array

# By an output's name, contiguous memory for it that no input or other output shares.
Buffers: TypeAlias = Mapping[str, Array]
_Names: TypeAlias = tuple[str | None, ...]


class _Interface(NamedTuple):
    """The results to allocate, the positions of those that kernels fill, and the constant ones."""

    results: Sequence[tuple[Shape, np.dtype[Any]]]
    computed: Sequence[int]
    constants: Sequence[tuple[int, Array]]
    rest: _Continuation | None


class _Call:
    """A plan that is bound to some sizes. It gives new arrays, or fills the caller's."""

    def __init__(self, plan: BoundPlan, interface: _Interface) -> None:
        self.plan, self.rest, self._interface = plan, interface.rest, interface
        self._is_plain = len(interface.computed) == len(interface.results)

    def __call__(self, arrays: list[Array], bound: Mapping[int, Array] = {}) -> list[Array]:
        """A result is written into the `bound` array of its position, if that fits it."""
        new, computed, constants, _ = self._interface
        results = [np.empty(shape, dtype) for shape, dtype in new]
        for position, array in bound.items():
            if (array.shape, array.dtype) == (results[position].shape, results[position].dtype):
                results[position] = array
        self.plan([*arrays, *(results if self._is_plain else [results[n] for n in computed])])
        for position, array in constants:
            results[position][...] = array
        return results


class CompiledPartition:
    """Computes the `outputs` of some instructions from contiguous arrays for their `inputs`."""

    def __init__(
        self, context: Context, body: Body, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self.context, self.inputs, self.outputs = context, inputs, outputs
        self.kernels: dict[FusedKernel, None] = {}
        self._positions = {name: position for position, name in enumerate(outputs)}
        self._body, self.start = body, _Start(self, body[::-1])

    def __call__(self, arrays: list[Array], buffers: Buffers | None = None) -> list[Array]:
        call = self.start.find(tuple([(array.dtype, array.shape) for array in arrays]))
        while (rest := call.rest) is not None:
            arrays = arrays + call(arrays)
            call = rest.find((call.plan.numbers, *[arrays[n].tobytes() for n in rest.deciding]))
        if not buffers:
            return call(arrays)
        return call(arrays, {n: buffers[x] for x, n in self._positions.items() if x in buffers})

    def preview(self, arrays: Sequence[Array], known: Sequence[int]) -> tuple[Sequence[Work], bool]:
        """The work of the first plan for arrays like these, and whether no other plan follows.

        Only the arrays at the positions `known` are read.
        """
        start = _Start(self, self._body[::-1], {n: arrays[n] for n in known})
        work, interface = start.preview(tuple((array.dtype, array.shape) for array in arrays))
        return work, interface.rest is None


class _Segment(Executable[tuple[Any, ...], _Call]):
    """The instructions that are `pending`, as far as they can be traced.

    `positions` says which of the call's arrays each live slot has.
    """

    def __init__(
        self, partition: CompiledPartition, pending: Body, positions: Mapping[Slot, int]
    ) -> None:
        super().__init__(partition.context.compiler, partition.context.prepared)
        self._partition, self._pending, self._positions = partition, pending, positions
        self.kernels = partition.kernels

    def wrap(self, plan: BoundPlan, interface: _Interface) -> _Call:
        return _Call(plan, interface)

    @collector_paused()
    def traced(
        self,
        inputs: Sequence[Tensor],
        values: Mapping[int, Array],
        names: _Names,
        known: Mapping[Slot, Value] = {},
    ) -> Traced:
        """Some of the call's arrays have `values`. `known` are the live slots with no array."""
        partition, tracer = self._partition, Tracer(self._partition.context, self._pending)
        given = [
            tracer.term(from_elements(values[n], x.type) if n in values else x)
            for n, x in enumerate(inputs)
        ]
        for term, name in zip(given, partition.inputs, strict=False):
            term.name = name if name in partition.context.index.input_types else None
        tracer.terms.update({slot: tracer.term(value) for slot, value in known.items()})
        tracer.terms.update({slot: given[n] for slot, n in self._positions.items()})

        rest = None
        if needed := tracer.run():
            rest = _Continuation(partition, tracer, given, needed, names)
        results = rest.stored if rest else [tracer.terms[slot] for slot in partition.outputs]
        constants = [(n, x.constant) for n, x in enumerate(results) if x.constant is not None]
        computed = [n for n, x in enumerate(results) if x.constant is None and all(x.shape)]
        interface = _Interface([(x.shape, x.dtype) for x in results], computed, constants, rest)
        outputs = [(results[n].stored, strides.row_major(results[n].shape)) for n in computed]
        return Traced(Program([x.node for x in inputs], outputs), lambda _: interface)


class _Start(_Segment):
    """A key has each input's dtype and shape. The dimensions that the model leaves open vary."""

    def __init__(
        self, partition: CompiledPartition, pending: Body, values: Mapping[int, Array] = {}
    ) -> None:
        super().__init__(partition, pending, {slot: n for n, slot in enumerate(partition.inputs)})
        self._values = values
        self._declared = list(map(partition.context.declared_shape, partition.inputs))

    def signature(self, key: tuple[Any, ...]) -> Signature:
        inputs, numbers, names = [], [], []
        for declared, (dtype, shape) in zip(self._declared, key, strict=True):
            fits = declared is not None and len(declared) == len(shape)
            fixed = list(shape)
            for axis, dim in enumerate(declared if declared and fits else [None] * len(shape)):
                if dim != shape[axis]:
                    numbers.append(shape[axis])
                    names.append(dim if isinstance(dim, str) else None)
                    fixed[axis] = None
            inputs.append((dtype, tuple(fixed)))
        return Signature((tuple(inputs), tuple(names)), tuple(numbers), tuple(names))

    def trace(self, kind: Any, numbers: Sequence[Size]) -> Traced:
        (inputs, names), symbols = kind, iter(numbers)
        shapes = (tuple([next(symbols) if n is None else n for n in x]) for _, x in inputs)
        types = (type_of(np.empty(0, dtype)) for dtype, _ in inputs)
        return self.traced(list(map(ops.placeholder, types, shapes)), self._values, names)


class _Continuation(_Segment):
    """What follows a trace that has stopped, for want of the values of the slots that are `needed`.

    A key has the numbers of the call so far, and then the bytes of each `deciding` array. The
    segment before must have `stored` the live values that are not known without a run.
    """

    def __init__(
        self,
        partition: CompiledPartition,
        tracer: Tracer,
        given: Sequence[Term],
        needed: Sequence[Slot],
        names: _Names,
    ) -> None:
        live = {slot for each in tracer.pending for inner in each.walk() for slot in inner.inputs}
        live.update(partition.outputs)
        numbers, frozen = {term: n for n, term in enumerate(given)}, FrozenNodes()
        self._constants: dict[Slot, Value] = {}
        positions, known = {}, {}
        for slot, term in tracer.terms.items():
            if slot is None or slot not in live:
                continue
            if term.constant is not None:
                self._constants[slot] = term.constant
            elif slot not in needed and _is_fixed(term.stored, frozen):
                self._constants[slot] = term.sub_byte or term.tensor
            elif (array := term.array) is not None:
                known[slot] = term.tensor.type, array.shape, array.ravel().tolist()
            else:
                positions[slot] = numbers.setdefault(term, len(numbers))
        super().__init__(partition, tracer.pending, positions)
        self.stored = list(numbers)[len(given) :]
        self.deciding = list(dict.fromkeys(positions[slot] for slot in needed))
        self._types, self._names = [term.tensor.type for term in numbers], names
        # The sizes here are in the symbols of the trace before, and each trace has its own.
        self._translate = template(([term.shape for term in numbers], known), symbolic=True)

    def signature(self, key: tuple[Any, ...]) -> Signature:
        numbers, kind = list(key[0]), list[int | bytes]()
        for position, data in zip(self.deciding, key[1:], strict=True):
            array = np.frombuffer(data, DTYPES[self._types[position]])
            is_symbolic = array.dtype in (np.int32, np.int64) and array.size <= _MOST_SYMBOLS
            numbers += array.tolist() if is_symbolic else []
            kind.append(array.size if is_symbolic else data)
        names = self._names + (None,) * (len(numbers) - len(self._names))
        return Signature(tuple(kind), tuple(numbers), names)

    def trace(self, kind: Any, numbers: Sequence[Size]) -> Traced:
        shapes, lists = self._translate(numbers)
        values, symbols = {}, iter(numbers[len(self._names) :])
        for position, each in zip(self.deciding, kind, strict=True):
            if isinstance(each, bytes):
                array = np.frombuffer(each, DTYPES[self._types[position]])
            else:
                array = _objects(list(itertools.islice(symbols, each)))
            values[position] = array.reshape(tuple(map(int, shapes[position])))
        known = self._constants | {
            slot: from_elements(_objects(elements).reshape(shape), type_)
            for slot, (type_, shape, elements) in lists.items()
        }
        inputs = list(map(ops.placeholder, self._types, shapes))
        return self.traced(
            inputs, values, self._names + (None,) * (len(numbers) - len(self._names)), known
        )


def _is_fixed(x: Tensor, frozen: FrozenNodes) -> bool:
    return frozen.weights(x.node) is not None and sizes.is_static(*x.shape, *x.strides, x.offset)


def _objects(elements: Sequence[Any]) -> Array:
    return np.fromiter(elements, object, len(elements))
