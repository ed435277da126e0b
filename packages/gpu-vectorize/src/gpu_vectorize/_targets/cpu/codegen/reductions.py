"""Reductions and scans along the lanes of a vector."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from gpu_vectorize._ir import Op, combiner, f32, f64
from gpu_vectorize._targets.cpu.codegen.simd import SimdEmitter
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Variable
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.reductions import combine, identity
from gpu_vectorize._targets.llvm.values import I1, I32


class _State:
    """A local variable for each part of a combiner's state."""

    def __init__(self, f: NativeFunction, initial: Sequence[ll.Value]) -> None:
        self._parts = [Variable(f, part) for part in initial]

    def get(self) -> list[ll.Value]:
        return [part.get() for part in self._parts]

    def set(self, parts: Sequence[ll.Value]) -> None:
        for variable, part in zip(self._parts, parts, strict=True):
            variable.set(part)


class Total:
    """A reduction under way: a vector of states for the span, and one state for the row.

    A float32 sum is carried from span to span in float64.
    """

    def __init__(self, f: NativeFunction, emitter: SimdEmitter, reduction: Op) -> None:
        self._b, self._emitter, self._op = f.builder, emitter, reduction
        self._combiner = reduction.attribute
        self._widened = self._combiner is combiner("add", f32)
        self._row_combiner = combiner("add", f64) if self._widened else self._combiner
        self._empty = identity(self._combiner, emitter.lanes)
        self._span, self._row = _State(f, self._empty), _State(f, identity(self._row_combiner))

    def begin_span(self) -> None:
        self._span.set(self._empty)

    def add(self) -> None:
        parts = list(map(self._emitter.vector, self._op.operands))
        self._span.set(combine(self._b, self._combiner, self._span.get(), parts))

    def end_span(self, is_real: ll.Value) -> None:
        """Combine the lanes that held real elements into the row's state."""
        b = self._b
        parts = [
            b.select(is_real, *pair) for pair in zip(self._span.get(), self._empty, strict=True)
        ]
        while values.lanes_of(parts[0]) > 2:
            low, high = zip(*(values.halves(b, part) for part in parts), strict=True)
            parts = combine(b, self._combiner, low, high)
        low, high = (tuple(b.extract_element(x, I32(lane)) for x in parts) for lane in (0, 1))
        parts = combine(b, self._combiner, low, high)
        if self._widened:
            parts = [b.fpext(parts[0], ll.DoubleType())]
        self._row.set(combine(b, self._row_combiner, self._row.get(), parts))

    def finish(self) -> None:
        parts = self._row.get()
        if self._widened:
            parts = [self._b.fptrunc(parts[0], ll.FloatType())]
        self._emitter.bound.update(zip(self._op.results, parts, strict=True))


class Prefix:
    """A scan under way. Calling it on a vector gives the running states.

    Within the vector it uses Sklansky's network. For each width 1, 2, 4 and so on, the upper half
    of every block of twice that width takes in the last lane of the lower half.
    """

    def __init__(self, f: NativeFunction, scan: Op, lanes: int) -> None:
        self._b, self._combiner, self._lanes = f.builder, scan.attribute, range(lanes)
        self._carry = _State(f, identity(self._combiner, lanes))

    def __call__(self, parts: Sequence[ll.Value]) -> list[ll.Value]:
        b, lanes = self._b, self._lanes
        for width in (1 << level for level in range(len(lanes).bit_length() - 1)):
            last_below = [lane & -2 * width | width - 1 for lane in lanes]
            is_upper = ll.Constant(ll.VectorType(I1, len(lanes)), [bool(n & width) for n in lanes])
            below = [values.shuffle(b, part, part, last_below) for part in parts]
            both = combine(b, self._combiner, below, parts)
            parts = [b.select(is_upper, *pair) for pair in zip(both, parts, strict=True)]
        running = combine(b, self._combiner, self._carry.get(), parts)
        self._carry.set([values.shuffle(b, x, x, [lanes[-1]] * len(lanes)) for x in running])
        return running
