"""The formats that microkernels multiply in.

One operand, the *matrix*, is read where it lies. The other is in *panels* of a few columns. A panel
is a sequence of *lines*, and a line has a 32-bit word for each column. That word holds one float32,
or several narrower weights that are consecutive along K, with the first in its lowest bits. Only
the 4-bit weights are interleaved, so that one mask gives the first four as bytes:

    float16   | 0 1 |        8 bits   | 0 1 2 3 |        4 bits   | 0 4  1 5  2 6  3 7 |

K is divided into *runs*, along which the matrix is contiguous and a weight's scale is constant. A
panel may have a *header* for each run.

| kind    | matrix  | weights                   | sums    | header                         |
|---------|---------|---------------------------|---------|--------------------------------|
| floats  | float32 | float32, float16, bf16    | float32 |                                |
| floats  | float32 | 8 or 4 bits               | float32 | scales and zero points, if any |
| exact   | 8 bits  | 8 bits                    | int32   | a schedule, if pairs saturate  |
| blocks  | 8 bits  | 8 or 4 bits               | float32 | scales, and any zero points    |
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from gpu_vectorize._ir import Type, f32
from gpu_vectorize._targets.cpu.processor import Processor

WORD_BYTES = 4
FEW_ROWS = 3  # a matmul of no more rows is bound by memory


class Format(NamedTuple):
    """A weight is `(stored - zero) * scale`, and has `bits` of the type `stored`.

    A header has a line of `scale`s of that type, and then one of zero points if `zero` is None. In
    the format `blocks`, each `block` of a row of the matrix has a scale too.
    """

    kind: Literal["floats", "exact", "blocks"] = "floats"
    stored: Type = f32
    bits: int = 32
    scale: Type | None = None
    zero: int | None = 0
    block: int = 0

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def element_bytes(self) -> int:
        """Of the matrix."""
        return WORD_BYTES if self.kind == "floats" else 1

    def shift(self, position: int) -> int:
        """Where a word has the weight at this position."""
        return position % 4 * 8 + position // 4 * 4 if self.bits == 4 else position * self.bits

    def register_tiles(self, processor: Processor) -> dict[int, int]:
        """For each width of a panel, the most rows whose sums fit the registers."""
        lanes, has_32 = processor.float_lanes, processor.registers == 32
        if self.kind == "floats" or (self.kind == "exact" and processor.has_dot_products):
            # Arm needs more registers to spare, and a row takes an address register too.
            wide = {4 * lanes: 5 if processor.is_arm else 6} if has_32 else {}
            return {**wide, 2 * lanes: 8 if has_32 else 6, lanes: 8}
        return {2 * lanes: 8 if has_32 and self.kind == "exact" else 6 if has_32 else 5}

    def __str__(self) -> str:
        stored = f"{self.stored.name[0]}{self.bits}" if self.stored.is_integer else self.stored
        return f"{self.kind} of {stored}"


FLOAT32 = Format()
