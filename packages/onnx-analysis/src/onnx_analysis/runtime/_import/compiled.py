"""A compiled partition: a graph of executables, grown as calls bring new deciding values.

Most partitions are one executable. A trace may need a value that only a run can give, such as a
branch's condition or a computed shape. If that follows from scalar inputs, those are part of a
call's key, and the trace starts again with their values. Otherwise the plan ends there, and the
rest is another executable. So it does at a loop that the host must run.

A deciding integer is one more symbol of the plans that follow. Any other value picks among them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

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
    TensorGraph,
    Traced,
    Work,
    ops,
    sizes,
    strides,
)
from graph_protocol._support import collector_paused
from onnx_analysis.runtime._import import loops
from onnx_analysis.runtime._import.caches import Buffers, Grown, InPlace, dense, grown_results
from onnx_analysis.runtime._import.handover import Handover, is_fixed, objects
from onnx_analysis.runtime._import.instructions import Body, Instruction, Slot
from onnx_analysis.runtime._import.tracer import Context, Tracer
from onnx_analysis.runtime._import.values import DTYPES, Array, Term, Value, from_elements, type_of

_MOST_SYMBOLS = 16  # of one deciding array

# The outputs of a call that may be stored in place.
_Uses: TypeAlias = tuple[tuple[Slot, InPlace], ...]


class _Rest(NamedTuple):
    """The segment that follows a plan, with its numbers and the positions of its arrays."""

    segment: _Continuation
    numbers: Shape
    arrays: Sequence[int]


class _Interface(NamedTuple):
    """The results to allocate, the positions of those that kernels fill, and the constant ones.

    Each of the `draws` gives a seed, which is one more input. `overwritten` has the input that
    each of some results is written over.
    """

    results: Sequence[tuple[Shape, np.dtype[Any]] | None]
    computed: Sequence[int]
    constants: Sequence[tuple[int, Array]]
    draws: Sequence[Callable[[], Array]]
    rest: _Rest | None
    overwritten: Mapping[int, int]
    grown: Sequence[Grown]


class _Call:
    """A plan that is bound to some sizes. It gives new arrays, or fills the caller's."""

    def __init__(self, plan: BoundPlan, interface: _Interface) -> None:
        self.plan, self.rest, self._interface = plan, interface.rest, interface
        self._is_plain = len(interface.computed) == len(interface.results)
        self.pasts = {each.past for each in interface.grown}

    def __call__(self, arrays: list[Array], bound: Mapping[int, Array] = {}) -> list[Any]:
        """A result is written into the `bound` array of its position, if that fits it."""
        new, computed, constants, draws, _, overwritten, grown = self._interface
        results: list[Any] = [each and np.empty(*each) for each in new]
        for position, array in bound.items():
            if (array.shape, array.dtype) == new[position]:
                results[position] = array
        for position, source in overwritten.items():
            results[position] = arrays[source]
        operands = arrays + [draw() for draw in draws] if draws else [*arrays]
        operands += results if self._is_plain else [results[n] for n in computed]
        for each in grown:
            results[each.position] = roomy = each.allocate(arrays[each.past])
            operands[each.past] = roomy.memory
            operands.append(roomy.memory)
        self.plan(operands)
        for position, array in constants:
            results[position][...] = array
        return results


class _Undecided(Exception):
    """A trace needs the values of the inputs at these `positions`."""

    def __init__(self, positions: Sequence[int]) -> None:
        self.positions = positions


class CompiledPartition:
    """Computes the `outputs` of some instructions from contiguous arrays for their `inputs`.

    The body of a loop also reads `constants` from outside it.
    """

    def __init__(
        self,
        context: Context,
        body: Body,
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        constants: Mapping[Slot, Value] = {},
    ) -> None:
        self.context, self.inputs, self.outputs = context, inputs, outputs
        self.body, self.constants = body, constants
        self.kernels: dict[FusedKernel, None] = {}
        self.continuations: WeakValueDictionary[Hashable, _Continuation] = WeakValueDictionary()
        self._positions = {name: position for position, name in enumerate(outputs)}
        self._starts: dict[_Uses, _Start] = {}

    def __call__(self, arrays: list[Array], buffers: Buffers | None = None) -> list[Array]:
        """An input may be a `Roomy` only if some output is `InPlace`."""
        bound, uses = {}, []
        for name, buffer in buffers.items() if buffers else ():
            if isinstance(buffer, InPlace):
                uses.append((name, buffer))
            elif name in self._positions:
                bound[self._positions[name]] = buffer
        call = self._first_call(arrays, tuple(uses))
        if uses:
            arrays = [x if n in call.pasts else dense(x) for n, x in enumerate(arrays)]
        while (rest := call.rest) is not None:
            arrays = arrays + call(arrays)
            call, arrays = rest.segment.enter(rest.numbers, [arrays[n] for n in rest.arrays])
        return call(arrays, bound)

    def _first_call(self, arrays: list[Array], uses: _Uses) -> _Call:
        while True:
            start = self._starts.get(uses) or self._starts.setdefault(uses, _Start(self, uses))
            try:
                return start.find(start.key(arrays))
            except _Undecided as undecided:
                self._starts[uses] = _Start(self, uses, [*start.deciding, *undecided.positions])

    def preview(self, arrays: Sequence[Array], known: Sequence[int]) -> tuple[Sequence[Work], bool]:
        """The work of the first plan for arrays like these, and whether no other plan follows.

        Only the arrays at the positions `known` are read.
        """
        start = _Start(self, values={n: arrays[n] for n in known})
        work, interface = start.preview(start.key(arrays))
        return work, interface.rest is None


class _Segment(Executable[tuple[Any, ...], _Call]):
    """The instructions that are `pending`, as far as they can be traced.

    `positions` says which of the call's arrays each live slot has.
    """

    _uses: _Uses = ()  # only a plan that is the whole partition works in place

    def __init__(
        self, partition: CompiledPartition, pending: Body, positions: Mapping[Slot, int]
    ) -> None:
        super().__init__(partition.context.compiler, partition.context.prepared)
        self._partition, self._pending, self._positions = partition, pending, positions
        self.kernels = partition.kernels

    def wrap(self, plan: BoundPlan, interface: _Interface) -> _Call:
        return _Call(plan, interface)

    def stopped(self, inputs: Sequence[Tensor], needed: Sequence[Term]) -> None:
        """Called when a trace ends early, for want of some values."""

    @collector_paused()
    def traced(
        self, inputs: Sequence[Tensor], values: Mapping[int, Array], known: Mapping[Slot, Value]
    ) -> Traced:
        """Some of the call's arrays have `values`. `known` are the live slots with no array."""
        partition, tracer = self._partition, Tracer(self._partition.context, self._pending)
        given = [
            tracer.term(from_elements(values[n], x.type) if n in values else x)
            for n, x in enumerate(inputs)
        ]
        tracer.terms.update({slot: tracer.term(value) for slot, value in known.items()})
        for slot, position in self._positions.items():
            tracer.terms[slot] = given[position]
            if isinstance(slot, str) and slot in partition.context.index.input_types:
                given[position].name = slot

        for _, use in self._uses:
            if use.input in self._positions:
                given[self._positions[use.input]].is_overwritten = True

        needed, rest = tracer.run(), None
        if tracer.pending:
            self.stopped(inputs, [tracer.terms[slot] for slot in needed])
            rest, results = self._rest(tracer, given, needed)
        else:
            results = [tracer.terms[slot] for slot in partition.outputs]
        return self._program(inputs, tracer, results, rest)

    def _program(
        self, inputs: Sequence[Tensor], tracer: Tracer, results: Sequence[Term], rest: _Rest | None
    ) -> Traced:
        constants = [(n, x.constant) for n, x in enumerate(results) if x.constant is not None]
        stored = {n: x.stored for n, x in enumerate(results) if x.constant is None and all(x.shape)}
        uses = {} if rest else {self._partition.outputs.index(x): use for x, use in self._uses}
        overwritten = {}
        for n in stored.keys() & uses:
            source = self._positions.get(uses[n].input)
            if source is not None and _are_alike(inputs[source], stored[n]):
                overwritten[n] = source
        hidden = [n for n, use in uses.items() if use.input is None]
        grown = [
            x for x in grown_results(inputs, stored, hidden) if x.past not in overwritten.values()
        ]
        in_place = {*overwritten, *(each.position for each in grown)}
        computed = [n for n in stored if n not in in_place]

        new = [None if n in in_place else (x.shape, x.dtype) for n, x in enumerate(results)]
        draws = list(tracer.seeds.values())
        interface = _Interface(new, computed, constants, draws, rest, overwritten, grown)
        outputs = [(stored[n], strides.row_major(stored[n].shape)) for n in computed]
        outputs += ((stored[x.position], strides.row_major(x.roomy)) for x in grown)
        program = Program(
            [x.node for x in (*inputs, *tracer.seeds)],
            outputs,
            updates={inputs[source].node: stored[n] for n, source in overwritten.items()},
            prefilled=range(len(computed), len(outputs)),
        )
        return Traced(program, lambda _: interface)

    def _rest(
        self, tracer: Tracer, given: Sequence[Term], needed: Sequence[Slot]
    ) -> tuple[_Rest, list[Term]]:
        """What follows a trace that has stopped, and the terms that its plan must store."""
        partition, pending = self._partition, tracer.pending
        live = tracer.live_terms(partition.outputs)
        if needed:
            handover = Handover(live, needed)
        else:
            loop, frozen = pending[-1], FrozenNodes()
            varying = [slot for slot in loop.captures() if not is_fixed(live[slot], frozen)]
            handover = Handover(live, {*loop.inputs, *varying})
        key = tuple(pending), tuple(needed), handover.key
        if (segment := partition.continuations.get(key)) is None:
            if needed:
                segment = _AfterValues(partition, pending, handover, needed)
            else:
                segment = _AfterLoop(partition, pending[:-1], handover, pending[-1])
            partition.continuations[key] = segment
        numbers = {term: n for n, term in enumerate(given)}
        arrays = [numbers.setdefault(term, len(numbers)) for term in handover.arrays]
        return _Rest(segment, handover.symbols, arrays), list(numbers)[len(given) :]


class _Start(_Segment):
    """A key has each input's dtype and shape, and then the bytes of the `deciding` ones.

    The dimensions that the model leaves open vary. A report's plan is given `values` for all the
    inputs that it may read.
    """

    def __init__(
        self,
        partition: CompiledPartition,
        uses: _Uses = (),
        deciding: Sequence[int] = (),
        values: Mapping[int, Array] | None = None,
    ) -> None:
        positions = {slot: n for n, slot in enumerate(partition.inputs)}
        super().__init__(partition, partition.body[::-1], positions)
        self._uses, self.deciding, self._values = uses, deciding, values
        self._declared = list(map(partition.context.declared_shape, partition.inputs))

    def key(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        key: list[Any] = [(array.dtype, array.shape) for array in arrays]
        for position in self.deciding:
            array = arrays[position]
            key.append(array.tobytes() if array.size == 1 else None)
        return tuple(key)

    def signature(self, key: tuple[Any, ...]) -> Signature:
        inputs, numbers, names = [], [], []
        for declared, (dtype, shape) in zip(self._declared, key, strict=False):
            fits = declared is not None and len(declared) == len(shape)
            fixed = list(shape)
            for axis, dim in enumerate(declared if declared and fits else [None] * len(shape)):
                if dim != shape[axis]:
                    numbers.append(shape[axis])
                    names.append(dim if isinstance(dim, str) else None)
                    fixed[axis] = None
            inputs.append((dtype, tuple(fixed)))
        pairs = zip(self.deciding, key[len(inputs) :], strict=True)
        decided = [(n, _decision(data, key[n][0], numbers)) for n, data in pairs if data]
        return Signature((tuple(inputs), tuple(decided)), tuple(numbers), tuple(names))

    def trace(self, kind: Any, numbers: Sequence[Size]) -> Traced:
        (arrays, decided), symbols = kind, iter(numbers)
        shapes = (tuple([next(symbols) if n is None else n for n in x]) for _, x in arrays)
        types = (type_of(np.empty(0, dtype)) for dtype, _ in arrays)
        inputs = list(map(ops.placeholder, types, shapes))
        values = {n: _decided(decision, inputs[n], symbols) for n, decision in decided}
        return self.traced(inputs, self._values or values, self._partition.constants)

    def stopped(self, inputs: Sequence[Tensor], needed: Sequence[Term]) -> None:
        """Raise `_Undecided` if all that is needed is a little arithmetic on scalar inputs."""
        graph = TensorGraph(term.tensor for term in needed)
        for node in (*graph.inputs(), *graph.nodes()):
            is_small = sizes.is_static(*node.shape) and node.size <= _MOST_SYMBOLS
            if not is_small or node.type.kind == "float":
                return
        positions = [n for n, x in enumerate(inputs) if x.node in graph.inputs()]
        if positions and self._values is None and all(inputs[n].size == 1 for n in positions):
            raise _Undecided(positions)


class _Continuation(_Segment):
    """What follows a trace that has stopped. Its first numbers are the handover's."""

    def __init__(
        self,
        partition: CompiledPartition,
        pending: Body,
        handover: Handover,
        positions: Mapping[Slot, int],
    ) -> None:
        super().__init__(partition, pending, positions)
        self._handover = handover

    def enter(self, numbers: Shape, arrays: list[Array]) -> tuple[_Call, list[Array]]:
        """The plan that goes on from the handover's arrays, and its inputs."""
        raise NotImplementedError


class _AfterValues(_Continuation):
    """A key has the numbers, and then the bytes of each array that was `needed`."""

    def __init__(
        self,
        partition: CompiledPartition,
        pending: Body,
        handover: Handover,
        needed: Sequence[Slot],
    ) -> None:
        super().__init__(partition, pending, handover, handover.positions)
        self._deciding = list(dict.fromkeys(handover.positions[slot] for slot in needed))

    def enter(self, numbers: Shape, arrays: list[Array]) -> tuple[_Call, list[Array]]:
        return self.find((numbers, *[arrays[n].tobytes() for n in self._deciding])), arrays

    def signature(self, key: tuple[Any, ...]) -> Signature:
        numbers, types = list(key[0]), self._handover.types
        pairs = zip(self._deciding, key[1:], strict=True)
        kind = tuple([_decision(data, DTYPES[types[n]], numbers) for n, data in pairs])
        return Signature(kind, tuple(numbers))

    def trace(self, kind: Any, numbers: Sequence[Size]) -> Traced:
        inputs, known = self._handover.received(numbers)
        symbols = iter(numbers[len(self._handover.symbols) :])
        pairs = zip(self._deciding, kind, strict=True)
        return self.traced(inputs, {n: _decided(x, inputs[n], symbols) for n, x in pairs}, known)


class _AfterLoop(_Continuation):
    """The host runs the `loop` first. A key has the numbers, and each result's dtype and shape."""

    def __init__(
        self, partition: CompiledPartition, pending: Body, handover: Handover, loop: Instruction
    ) -> None:
        results = {slot: n for n, slot in enumerate(loop.outputs, len(handover.types))}
        super().__init__(partition, pending, handover, {**handover.positions, **results})
        captured = [slot for slot in loop.captures() if slot in handover.positions]
        inputs = [*loop.parameters, *captured]
        constants = {slot: handover.constants[slot] for slot in {*loop.captures()} - {*captured}}
        body = CompiledPartition(
            partition.context, loop.branches["body"], inputs, loop.results, constants
        )
        body.kernels = partition.kernels
        self._loop = loops.HostLoop(loop, body, partition.context.index.main.place(loop.source))
        self._operands = [handover.positions.get(slot) for slot in loop.inputs]
        self._captured = [handover.positions[slot] for slot in captured]

    def enter(self, numbers: Shape, arrays: list[Array]) -> tuple[_Call, list[Array]]:
        operands = [None if n is None else arrays[n] for n in self._operands]
        results = self._loop(operands, [arrays[n] for n in self._captured])
        return self.find((numbers, *[(x.dtype, x.shape) for x in results])), arrays + results

    def signature(self, key: tuple[Any, ...]) -> Signature:
        numbers, *results = key
        kind = tuple([(dtype, len(shape)) for dtype, shape in results])
        return Signature(kind, (*numbers, *[size for _, shape in results for size in shape]))

    def trace(self, kind: Any, numbers: Sequence[Size]) -> Traced:
        inputs, known = self._handover.received(numbers)
        symbols = iter(numbers[len(self._handover.symbols) :])
        for dtype, rank in kind:
            shape = tuple(itertools.islice(symbols, rank))
            inputs.append(ops.placeholder(type_of(np.empty(0, dtype)), shape))
        return self.traced(inputs, {}, known)


def _are_alike(x: Tensor, y: Tensor) -> bool:
    return (x.type, x.shape) == (y.type, y.shape)


def _decision(data: bytes, dtype: np.dtype[Any], numbers: list[int]) -> int | bytes:
    """What a plan depends on of a deciding array: how many `numbers` it adds, or its bytes."""
    array = np.frombuffer(data, dtype)
    if array.dtype not in (np.int32, np.int64) or array.size > _MOST_SYMBOLS:
        return data
    numbers += array.tolist()
    return array.size


def _decided(decision: int | bytes, x: Tensor, symbols: Iterator[Size]) -> Array:
    """The elements of a deciding array in a trace."""
    if isinstance(decision, bytes):
        array = np.frombuffer(decision, DTYPES[x.type])
    else:
        array = objects(list(itertools.islice(symbols, decision)))
    return array.reshape(tuple(map(int, x.shape)))
