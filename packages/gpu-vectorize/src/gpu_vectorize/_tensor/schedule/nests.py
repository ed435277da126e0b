"""A loop nest: what one launch loads, computes and stores in each step of its loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_vectorize._tensor.ir.layout import Ints
from gpu_vectorize._tensor.ir.nodes import Address, Contract, Iota, Node, Scalar
from gpu_vectorize._tensor.ir.tensor import replaced


class Element(NamedTuple):
    """The element of a node at position `offset + sum(strides * loop counters)`.

    A loop of one step has stride 0, so that equal elements compare equal.
    """

    node: Node
    offset: int
    strides: Ints


@dataclass(eq=False)
class Nest:
    """`body` has the operands of each element that is computed. Any other element is loaded.

    The loops are in memory order, from the outermost. Reductions and scans run along loop `row`.
    A nest with a `product` computes that first, and has a loop for each of its axes, or several
    for its rows.
    """

    loops: Ints
    stores: list[Element]
    row: int | None = None
    body: dict[Element, tuple[Element, ...]] = field(default_factory=dict)
    product: Contract | None = None

    @property
    def size(self) -> int:
        return math.prod(self.loops)

    def loads(self) -> Iterator[Element]:
        """The elements that are not computed. One may repeat."""
        return (x for operands in self.body.values() for x in operands if x not in self.body)

    def reads(self) -> set[Node]:
        factors = self.product.operands if self.product else ()
        return arrays_of(self.loads()).union(x.node for x in factors)

    def elements(self) -> set[Element]:
        return {*self.body, *self.loads()}

    def with_loops(self, loops: Ints, row: int | None, move: Callable[[Element], Element]) -> Nest:
        """The same computation in other loops. `move` says where an element is in those."""
        new = {element: move(element) for element in (*self.stores, *self.elements())}
        body = {new[x]: tuple([new[y] for y in operands]) for x, operands in self.body.items()}
        return Nest(loops, [new[x] for x in self.stores], row, body, self.product)

    def split(self, loop: int, factor: int) -> Nest:
        """With one loop as two, of which the inner has `factor` steps."""

        def move(x: Element) -> Element:
            step = x.strides[loop]
            return Element(x.node, x.offset, replaced(x.strides, loop, step * factor, step))

        row = self.row + 1 if self.row is not None and self.row > loop else self.row
        loops = replaced(self.loops, loop, self.loops[loop] // factor, factor)
        return self.with_loops(loops, row, move)

    def part(self, loop: int, start: int, stop: int) -> Nest:
        """With only some steps of one loop."""

        def move(x: Element) -> Element:
            strides = x.strides if stop - start > 1 else replaced(x.strides, loop, 0)
            return Element(x.node, x.offset + start * x.strides[loop], strides)

        return self.with_loops(replaced(self.loops, loop, stop - start), self.row, move)

    def coalesced(self) -> Nest:
        """With as few loops as its elements allow, and none of one step."""
        if self.product:
            return self
        all_strides = {x.strides for x in self.elements()}
        kept: list[int] = []  # the innermost old loop of each new one
        sizes: list[int] = []
        for loop, size in enumerate(self.loops):
            if size == 1:
                continue
            is_free = kept and self.row not in (loop, kept[-1])
            if is_free and all(each[kept[-1]] == each[loop] * size for each in all_strides):
                kept[-1], sizes[-1] = loop, sizes[-1] * size
            else:
                kept.append(loop)
                sizes.append(size)
        if len(kept) == len(self.loops):
            return self
        return self.with_loops(
            tuple(sizes),
            None if self.row is None else kept.index(self.row),
            lambda x: Element(x.node, x.offset, tuple([x.strides[loop] for loop in kept])),
        )


def arrays_of(elements: Iterable[Element]) -> set[Node]:
    """The nodes whose memory these loads read."""
    return {
        node.operands[0].node if isinstance(node, Address) else node
        for node, _, _ in elements
        if not isinstance(node, Iota | Scalar)
    }
