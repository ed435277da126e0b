"""A loop nest: what one launch loads, computes and stores in each step of its loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from gpu_vectorize._tensor.ir.nodes import Address, Element, Iota, Node, Scalar, TiledOp
from gpu_vectorize._tensor.ir.sizes import Shape, Size
from gpu_vectorize._tensor.ir.strides import merged_axes
from gpu_vectorize._tensor.ir.tensor import replaced


@dataclass(eq=False)
class Nest:
    """`body` has the operands of each element that is computed. Any other element is loaded.

    The loops are in memory order, from the outermost. Reductions and scans run along loop `row`.
    A nest with a `tiled` op computes that first, and has a loop for each of its axes, or several
    for its rows.
    """

    loops: Shape
    stores: list[Element]
    row: int | None = None
    body: dict[Element, tuple[Element, ...]] = field(default_factory=dict)
    tiled: TiledOp | None = None

    @property
    def size(self) -> Size:
        return math.prod(self.loops)

    def loads(self) -> Iterator[Element]:
        """The elements that are not computed. One may repeat."""
        return (x for operands in self.body.values() for x in operands if x not in self.body)

    def reads(self) -> set[Node]:
        factors = self.tiled.operands if self.tiled else ()
        return arrays_of(self.loads()).union(x.node for x in factors)

    def elements(self) -> set[Element]:
        return {*self.body, *self.loads()}

    def with_loops(self, loops: Shape, row: int | None, move: Callable[[Element], Element]) -> Nest:
        """The same computation in other loops. `move` says where an element is in those."""
        new = {element: move(element) for element in (*self.stores, *self.elements())}
        body = {new[x]: tuple([new[y] for y in operands]) for x, operands in self.body.items()}
        return Nest(loops, [new[x] for x in self.stores], row, body, self.tiled)

    def split(self, loop: int, factor: Size) -> Nest:
        """With one loop as two, of which the inner has `factor` steps."""

        def move(x: Element) -> Element:
            step = x.strides[loop]
            return Element(x.node, x.offset, replaced(x.strides, loop, step * factor, step))

        row = self.row + 1 if self.row is not None and self.row > loop else self.row
        loops = replaced(self.loops, loop, self.loops[loop] // factor, factor)
        return self.with_loops(loops, row, move)

    def part(self, loop: int, start: Size, stop: Size) -> Nest:
        """With only some steps of one loop."""

        def move(x: Element) -> Element:
            strides = x.strides if stop - start > 1 else replaced(x.strides, loop, 0)
            return Element(x.node, x.offset + start * x.strides[loop], strides)

        return self.with_loops(replaced(self.loops, loop, stop - start), self.row, move)

    def coalesced(self) -> Nest:
        """With as few loops as its elements allow, and none of one step."""
        if self.tiled:
            return self
        layouts = [*{x.strides for x in self.elements()}]
        if self.row is not None:  # a layout in which the row merges with no neighbour
            layouts.append(tuple(int(loop == self.row) for loop in range(len(self.loops))))
        runs = merged_axes(self.loops, layouts)
        kept, sizes = [loop for loop, _ in runs], [size for _, size in runs]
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
