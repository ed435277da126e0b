"""The schedules of a kernel whose elements do not depend on each other."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from gpu_vectorize._ir import Value
from gpu_vectorize._targets.cuda import threads
from gpu_vectorize._targets.cuda.emitter import DeviceEmitter
from gpu_vectorize._targets.cuda.plan import TILE, Access
from gpu_vectorize._targets.cuda.sharing import BLOCK
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import ArrayRef

_PITCH = TILE + 1  # so that the elements of a tile's row fall in different banks


class ElementEmitter(DeviceEmitter):
    """Each thread takes a pack at a time, and then one of the elements that fill no pack."""

    def loops(self) -> None:
        b, lanes, count = self.builder, self._variant.lanes, self._given["count"]
        thread, everyone = threads.place_in_grid(b, self._index)
        axes = 1 if self._variant.is_flat else self._variant.axes
        with threads.loop(b, thread, count, everyone) as number:
            *outer, pack = self._coordinates(number, axes)
            self._produce(number, outer, b.mul(pack, self._index(lanes)), lanes)
        if lanes > 1 and self._variant.is_flat:
            index = b.add(b.mul(count, self._index(lanes)), thread)
            with b.if_then(b.icmp_unsigned("<", index, self._given["length"]), likely=False):
                self._produce(index, [], index, 1)

    def _produce(
        self, number: ll.Value, outer: Sequence[ll.Value], index: ll.Value, lanes: int
    ) -> None:
        (sweep,) = self._sweeps
        self._enter(number, outer)
        self.ops(sweep.before)
        pack = [dict(self.bound) for _ in range(lanes)]
        self._load(pack, sweep, index)
        self._compute(pack, sweep.ops)
        self._store(pack, index)


class TileEmitter(ElementEmitter):
    """Each block takes a square of the last two axes at a time. `x` counts along the last."""

    def loops(self) -> None:
        b, index, given, lanes = self.builder, self._index, self._given, self._variant.lanes
        thread, block, blocks = (threads.special(b, x, index) for x in ("tid", "ctaid", "nctaid"))
        with threads.loop(b, block, given["count"], blocks) as number:
            *outer, down, across = self._coordinates(number, self._variant.axes)
            top, left = b.mul(down, index(TILE)), b.mul(across, index(TILE))
            self._stage(outer, top, left, thread)
            threads.barrier(b)
            first = b.mul(thread, index(lanes))
            with threads.loop(b, first, index(TILE * TILE), index(BLOCK * lanes)) as place:
                self._y = b.udiv(place, index(TILE))
                y, x = b.add(top, self._y), b.add(left, b.urem(place, index(TILE)))
                is_inside = b.and_(
                    b.icmp_unsigned("<", y, given["height"]),
                    b.icmp_unsigned("<", x, given["length"]),
                )
                with b.if_then(is_inside):
                    self._produce(number, [*outer, y], x, lanes)
            threads.barrier(b)  # the next square takes the same memory

    def _stage(
        self, outer: Sequence[ll.Value], top: ll.Value, left: ll.Value, thread: ll.Value
    ) -> None:
        """Copy the square, a warp to a column. Past the array's edge, the edge repeats."""
        b, index = self.builder, self._index

        def clamped(coordinate: ll.Value, size: str) -> ll.Value:
            return values.intrinsic(b, "umin", coordinate, b.sub(self._given[size], index(1)))

        y, copies = b.urem(thread, index(TILE)), []
        coordinates = [*outer, clamped(b.add(top, y), "height")]
        for position in (n for n, access in enumerate(self._accesses) if access == Access.TILED):
            type_, nbytes = (
                self._kernel.operands[position].type,
                self._offset(position, coordinates),
            )
            self._starts[position] = values.offset(b, self._given[f"operand{position}"], nbytes)
            for first in range(0, TILE, BLOCK // TILE):
                x = b.add(b.udiv(thread, index(TILE)), index(first))
                address = self._address(position, clamped(b.add(left, x), "length"))
                copies.append((self.read(address, type_), self._slot(position, y, x), type_))
        for copy in copies:
            self.write(*copy)

    def _fetch(self, value: Value, index: ll.Value, lanes: int) -> list[ll.Value | ArrayRef]:
        b, position = self.builder, self._positions[value]
        if self._accesses[position] != Access.TILED:
            return super()._fetch(value, index, lanes)
        xs = (b.add(b.urem(index, self._index(TILE)), self._index(lane)) for lane in range(lanes))
        return [self.read(self._slot(position, self._y, x), value.type) for x in xs]

    def _slot(self, position: int, y: ll.Value, x: ll.Value) -> ll.Value:
        b, type_ = self.builder, self._kernel.operands[position].type
        place = b.add(b.mul(x, self._index(_PITCH)), y)
        return threads.shared_slot(b, f"tile{position}", TILE * _PITCH, type_, place)
