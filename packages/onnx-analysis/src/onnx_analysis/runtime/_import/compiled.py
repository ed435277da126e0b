"""A compiled partition: a tree of plans, grown as calls have new shapes and new deciding values."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from gpu_vectorize._internal import FusedKernel, Plan, ops
from onnx_analysis._collector import collector_paused
from onnx_analysis.runtime._import.binding import BoundPlan
from onnx_analysis.runtime._import.instructions import Body, Slot
from onnx_analysis.runtime._import.tracer import Context, Tracer
from onnx_analysis.runtime._import.values import Array, Term, type_of

# A server may see any number of shapes. Past either bound, the plans are dropped.
_MOST_PLANS = 1024
_MOST_CONSTANT_BYTES = 256 << 20


@dataclass
class _State:
    """Where a trace starts. A slot is `known`, or has a position among the call's arrays."""

    pending: Body
    positions: Mapping[Slot, int]
    known: Mapping[Slot, Term] = field(default_factory=dict)
    deciding: Sequence[int] = ()  # the positions of the arrays whose values the trace needs
    successors: dict[Hashable, _Segment] = field(default_factory=dict)


@dataclass
class _Segment:
    """A plan gives the partition's results, or else more of the call's arrays for `rest`."""

    plan: BoundPlan
    rest: _State | None


class CompiledPartition:
    """Computes the `outputs` of some instructions from contiguous arrays for their `inputs`."""

    def __init__(
        self,
        context: Context,
        body: Body,
        inputs: Mapping[ir.Value, str | None],
        outputs: Sequence[Slot],
    ) -> None:
        self._context, self._names, self._outputs = context, inputs, outputs
        self._start = _State(body[::-1], {slot: n for n, slot in enumerate(inputs)})
        self._lock = threading.Lock()
        self._plans = self._constant_bytes = 0
        self.kernels: dict[FusedKernel, None] = {}

    def __call__(self, arrays: list[Array]) -> list[Array]:
        state = self._start
        key: Hashable = tuple([array.shape for array in arrays])
        while True:
            segment = state.successors.get(key) or self._grow(state, key, arrays)
            if segment.rest is None:
                return segment.plan(arrays)
            state, arrays = segment.rest, arrays + segment.plan(arrays)
            key = tuple([arrays[position].tobytes() for position in state.deciding])

    def preview(self, arrays: Sequence[Array], known: Sequence[int]) -> tuple[Plan, bool]:
        """The first plan for arrays of these shapes, and whether it is the only one.

        Only the arrays at the positions `known` are read.
        """
        segment = self._trace(replace(self._start, deciding=known), arrays)
        return segment.plan.plan, segment.rest is None

    def _grow(self, state: _State, key: Hashable, arrays: Sequence[Array]) -> _Segment:
        with self._lock, collector_paused():
            if key not in state.successors:
                if self._plans >= _MOST_PLANS or self._constant_bytes > _MOST_CONSTANT_BYTES:
                    self._start.successors.clear()
                    self._plans = self._constant_bytes = 0
                segment = state.successors[key] = self._trace(state, arrays)
                self._plans += 1
                self._constant_bytes += segment.plan.nbytes
                self.kernels.update(dict.fromkeys(segment.plan.kernels))
            return state.successors[key]

    def _trace(self, state: _State, arrays: Sequence[Array]) -> _Segment:
        inputs = [ops.placeholder(type_of(array), array.shape) for array in arrays]
        given = [
            Term(array.copy()) if position in state.deciding or not array.size else Term(symbolic=x)
            for position, (array, x) in enumerate(zip(arrays, inputs, strict=True))
        ]
        for term, name in zip(given, self._names.values(), strict=False):
            term.name = name
        terms = {slot: _afresh(term) for slot, term in state.known.items()}
        terms |= {slot: given[position] for slot, position in state.positions.items()}
        tracer = Tracer(self._context, terms, state.pending)
        needed = tracer.run()
        if not needed:
            results = [tracer.terms[slot] for slot in self._outputs]
            outputs = [term.tensor if term.array is None else term.array for term in results]
            return _Segment(BoundPlan(inputs, outputs, self._context.resources), None)

        reads = {slot for each in tracer.pending for inner in each.walk() for slot in inner.inputs}
        reads.update(self._outputs)
        live = {slot: term for slot, term in tracer.terms.items() if slot in reads and slot}
        known = {slot: _afresh(term) for slot, term in live.items() if term.array is not None}
        order = dict.fromkeys([*given, *(term for term in live.values() if term.array is None)])
        numbers = {term: n for n, term in enumerate(order)}
        positions = {slot: numbers[term] for slot, term in live.items() if slot not in known}
        plan = BoundPlan(
            inputs, [term.tensor for term in order][len(given) :], self._context.resources
        )
        return _Segment(
            plan, _State(tracer.pending, positions, known, [positions[x] for x in needed])
        )


def _afresh(term: Term) -> Term:
    """A known term without its tensor, since a plan uses up its graph."""
    return Term(term.array, is_invariant=term.is_invariant)
