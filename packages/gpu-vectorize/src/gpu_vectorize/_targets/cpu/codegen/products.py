"""The call by which scalar code has a matmul done, for sizes and strides that only the run knows.

`matmul(pool, threads, scratch, product)` gives 0, or 1 after Ctrl-C.
"""

from __future__ import annotations

from typing import NamedTuple

from gpu_vectorize._ir import Type


class Product(NamedTuple):
    """`out = left @ right`. Each is an address, and the bytes between rows and between columns."""

    rows: int
    columns: int
    depth: int
    left: int
    left_down: int
    left_across: int
    right: int
    right_down: int
    right_across: int
    out: int
    out_down: int
    out_across: int
    scratch: int


def matmul_symbol(type_: Type) -> str:
    return f"gpu_vectorize.matmul.{type_}"
