"""Leaving out the last keys of attention where a mask hides them from all of a tile's queries.

Under a causal mask that is half of the work. Those keys would add only zeros to each sum, so no
result depends on where a tile ends.
"""

from __future__ import annotations

from typing import Any

from gpu_vectorize._ir import u32
from gpu_vectorize._targets.cpu.codegen.tile import MOST_LANES
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Variable, Word
from gpu_vectorize._targets.llvm import values

_MAGNITUDE, _INFINITY = 0x7FFF_FFFF, 0x7F80_0000


def emit_needed_keys(
    f: NativeFunction,
    reaches: Word,
    rows: Word,
    keys: Word,
    panels: Word,
    attention: Any,
    lanes: int,
) -> Word:
    """How many keys a tile must take. `reaches` has that for each row, and `panels` the values.

    It is whole vectors of the softmax, which then adds in the same order as over all the keys.
    """
    needed = f.variable(1)
    with f.for_(0, rows) as row:
        needed.now = f.greatest(needed.now, (reaches + row * attention.reach_stride)[0])
    count = f.least(needed.now + (MOST_LANES - 1) & -MOST_LANES, keys)

    # A value that is not finite gives NaN even with a weight of zero.
    b, line = f.builder, attention.value_width * WORD_BYTES
    largest = Variable(f, values.constant(values.register_type(u32, lanes), 0))
    with f.for_(0, attention.value_size, attention.value_width) as column:
        panel = panels + column * keys * WORD_BYTES
        with f.for_(panel + count * line, panel + keys * line, lanes * WORD_BYTES) as address:
            bits = values.load(b, address.pointer, u32, lanes)
            magnitude = b.and_(bits, values.like(bits, _MAGNITUDE))
            largest.set(values.intrinsic(b, "umax", largest.get(), magnitude))
    peak = largest.get()
    name = f"llvm.vector.reduce.umax.{values.suffix(peak.type)}"
    peak = values.call(b, name, values.I32, peak)
    return f.choose(b.icmp_unsigned("<", peak, values.I32(_INFINITY)), count, keys)
