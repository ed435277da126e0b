"""Vector loads and stores of array parameters: shared tables, and a row for each lane."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import Op, Value
from gpu_vectorize._targets.cpu.codegen import tables
from gpu_vectorize._targets.cpu.codegen.simd import SimdEmitter
from gpu_vectorize._targets.cpu.codegen.tables import IndexRange
from gpu_vectorize._targets.cpu.native.words import CACHE_LINE, Word, prefetch
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import SELDOM, ArrayRef
from gpu_vectorize._targets.llvm.values import I32, I64


class ArrayAccess(NamedTuple):
    """How to reach an array. Where each lane has its own, they lie side by side."""

    reach: IndexRange = IndexRange.ANY
    registers: ll.Value | None = None  # a table that is small enough to be held
    moves: bool = True  # on from vector to vector, as all but scratch does
    is_padded: bool = True  # with room for spare lanes
    lead: Word | None = None  # how many bytes to prefetch ahead, in memory that is used in place


class ArrayEmitter(SimdEmitter):
    """The tile function fills `arrays`, and emits each vector inside `own_arrays`."""

    _edge: ll.Value  # whether the vector has spare lanes
    _real_lanes: ll.Value

    @functools.cached_property
    def arrays(self) -> dict[Value, ArrayAccess]:
        return {}

    @contextmanager
    def own_arrays(
        self, firsts: Mapping[Value, ArrayRef], column: Word, is_edge: ll.Value, is_real: ll.Value
    ) -> Iterator[None]:
        """Emit one vector, whose lanes each have these arrays. `firsts` are the first column's."""
        for array, first in firsts.items():
            ahead = column * (array.type.itemsize * self.arrays[array].moves)
            self.bound[array] = first._replace(
                base=values.offset(self.builder, first.base, ahead.value)
            )
        with self._masked(self.held(is_real) if firsts else self._mask):
            self._edge, self._real_lanes = is_edge, self._mask
            yield
        self.bound.update(firsts)

    def emit_load(self, op: Op) -> Sequence[ll.Value]:
        if op not in self._varying:
            return super().emit_load(op)
        (array, *indices), type_ = op.operands, op.result.type
        if not self._varying.isdisjoint(indices):
            return [self._from_raw(self._look_up(array, indices), type_)]
        b, raw, address = self.builder, self._raw(type_), self._side_by_side(array, indices)

        def load(*mask: ll.Value) -> list[ll.Value]:
            if mask:
                return [values.masked_load(b, address, raw, *mask)]
            return [b.load(address, typ=raw, align=1)]

        return [self._from_raw(self._within_edge(array, load)[0], type_)]

    def emit_store(self, op: Op) -> Sequence[ll.Value]:
        if op not in self._varying:
            return super().emit_store(op)
        b, (array, *indices, value) = self.builder, op.operands
        raw, address = self._raw(value.type), self._side_by_side(array, indices)
        new = b.bitcast(values.to_memory(b, self.vector(value), value.type), raw)

        def store(*mask: ll.Value) -> list[ll.Value]:
            if mask:
                name = f"llvm.masked.store.{values.suffix(raw)}.p0"
                values.call(b, name, ll.VoidType(), new, address, I32(1), *mask)
            elif self._mask is self._real_lanes:
                b.store(new, address, align=1)
            else:
                old = b.load(address, typ=raw, align=1)
                b.store(b.select(self.flags(self._mask), new, old), address, align=1)
            return []

        return self._within_edge(array, store)

    def _side_by_side(self, array: Value, indices: Sequence[Value]) -> ll.Value:
        """The address of one element of the first lane's array. The other lanes' follow it."""
        b, (address, _, strides) = self.builder, self.bound[array]
        for index, stride in zip(indices, strides, strict=True):
            address = values.offset(b, address, b.mul(self.bound[index], stride))
        if lead := self.arrays[array].lead:
            for line in range(0, self.lanes * array.type.itemsize, CACHE_LINE):
                prefetch(self._routine.address(address) + lead + line)
        return address

    def _within_edge(self, array: Value, move: Callable[..., list[ll.Value]]) -> Sequence[ll.Value]:
        """Emit `move()`, or `move(mask)` where a whole vector would reach past the array."""
        if self.arrays[array].is_padded:
            return move()
        b = self.builder
        edge, whole, end = map(b.append_basic_block, ("edge", "whole", "moved"))
        b.cbranch(self._edge, edge, whole).set_weights(SELDOM)
        b.position_at_end(edge)
        masked = self.jump(end, move(self.flags(self._mask)))
        b.position_at_end(whole)
        plain = self.jump(end, move())
        b.position_at_end(end)
        phis = self.phis(*masked)
        self.join(phis, *plain)
        return phis

    def _look_up(self, array: Value, indices: Sequence[Value]) -> ll.Value:
        """The bits of the element that each lane's indices name."""
        b, (base, _, strides), size = self.builder, self.bound[array], array.type.itemsize
        reach, registers = self.arrays[array].reach, self.arrays[array].registers
        if registers:
            return tables.permute(b, registers, self._index(indices[0]), self.processor)
        kind = ll.VectorType(I64 if reach is IndexRange.ANY else I32, self.lanes)
        is_shared_line = reach is IndexRange.LINE and array not in self._varying
        if is_shared_line and self.lanes >= 8 and not tables.has_fast_gathers(self.processor):
            index = self._index(indices[0])
            index = b.trunc(index, kind) if index.type.element == I64 else index
            index = b.select(self.flags(self._mask), index, values.like(index, 0))
            return tables.load_each(b, base, index, size)
        zero = values.constant(kind, 0)
        own = values.integers(kind.element, (lane * size for lane in range(self.lanes)))
        offsets = own if array in self._varying else zero
        for index, stride in zip(indices, strides, strict=True):
            step = values.splat(b, b.trunc(stride, kind.element), self.lanes)
            offsets = b.add(offsets, b.mul(values.resize(b, self._index(index), kind), step))
        # The other lanes read the first element, which exists because some lane's index is valid.
        return self._gather(base, b.select(self.flags(self._mask), offsets, zero), size)
