"""From a scheduled task to a command: a kernel, a layout, and the places of its operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._ir import Type, i64
from gpu_vectorize._tensor.ir.launches import Command, Place
from gpu_vectorize._tensor.ir.layout import Attention, CoreDims, Ints, Layout, Packing, Product
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Attend,
    Contract,
    Extern,
    Iota,
    Node,
    Pack,
    Scalar,
    Scatter,
)
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.schedule.codegen import Compiler, FusedKernel, op_names
from gpu_vectorize._tensor.schedule.nests import Element, Nest

_NOWHERE = Iota(i64, (), (), ())


class ArrayView(NamedTuple):
    """What an extern call is given. `offset` counts bytes into `owner`, and strides elements."""

    owner: Any
    offset: int
    type: Type
    shape: Ints
    strides: Ints


class ExternCall(NamedTuple):
    """In its views, each owner is the number of one of the plan's arguments."""

    function: Callable[..., object]
    views: tuple[ArrayView, ...]


class CommandWriter:
    """`kernels` is the ordered set of those that its commands name."""

    def __init__(self, compiler: Compiler, places: Mapping[Node, Place]) -> None:
        self._compiler, self._places = compiler, places
        self.kernels: dict[FusedKernel, None] = {}

    def command(self, work: Nest | Node) -> Command | ExternCall:
        match work:
            case Nest():
                return self._nest(work)
            case Scatter():
                return self._scatter(work)
            case Pack():
                return self._pack(work)
            case Attend():
                return self._attend(work)
        assert isinstance(work, Extern)
        views = (
            ArrayView(*self._place(x.node, x.offset), x.type, x.shape, x.strides)
            for x in (work.whole, *work.operands)
        )
        return ExternCall(work.function, tuple(views))

    def _nest(self, nest: Nest) -> Command:
        kernel, loads = self._compiler.nest_kernel(nest)
        order = sorted(range(len(nest.loops)), key=lambda loop: loop == nest.row)
        elements = [
            x._replace(strides=tuple([x.strides[loop] for loop in order]))
            for x in (*loads, *nest.stores)
        ]
        shape, product = tuple(nest.loops[loop] for loop in order), None
        if node := nest.product:
            batch = [axis for axis, size in enumerate(node.shape[:-2]) if size > 1]
            for size, at in (node.shape[-1], len(shape)), (node.shape[-2], len(batch)):
                if size == 1:  # a nest has no loop of one step, and a product needs both
                    shape = (*shape[:at], 1, *shape[at:])
                    elements = [_with_idle_loop(x, at) for x in elements]
            parameter = [x.node for x in loads].index(node)
            elements[parameter] = _in_buffer(len(shape))
            elements += (_by_batch(x, batch, len(shape)) for x in node.operands)
            product = _product(parameter, node, len(shape) - len(batch) - 1)
        cores = tuple(x.node.reach for x in loads if isinstance(x.node, Address))
        return self._launch(kernel, elements, Layout(shape, _strides(elements), cores, product))

    def _scatter(self, node: Scatter) -> Command:
        views = node.target, *node.operands[1:]
        elements = [Element(x.node, x.offset, x.strides[:-2]) for x in views]
        cores = tuple(_core(x, range(x.ndim - 2, x.ndim)) for x in views)
        kernel = self._compiler.kernel(node.kernel, op_names([node]))
        return self._launch(
            kernel, elements, Layout(views[0].shape[:-2], _strides(elements), cores)
        )

    def _pack(self, node: Pack) -> Command:
        (x,), (*batch, _, _, _), (depth, width) = node.operands, node.strides, node.shape[-2:]
        elements = [Element(x.node, x.offset, x.strides), Element(node, 0, (*batch, width, depth))]
        return self._launch(None, elements, Layout(x.shape, _strides(elements), (), Packing(width)))

    def _attend(self, node: Attend) -> Command:
        query, keys, values, *given = node.operands
        shape, batch = given[0].shape, range(query.ndim - 2)
        elements = [
            _in_buffer(len(shape)),
            *(Element(x.node, x.offset, x.strides) for x in given),
            _in_buffer(len(shape)),
            *(_by_batch(x, batch, len(shape)) for x in (query, keys, values)),
            Element(node, 0, (*node.strides[:-1], 0)),
        ]
        scores = Product(0, _core(query, [-2]), _core(query, [-1]), keys.shape[-1])
        layout = Layout(
            shape, _strides(elements), (), Attention(scores, values.shape[-1], node.shape[-1])
        )
        return self._launch(self._compiler.kernel(node.kernel, op_names([node])), elements, layout)

    def _launch(
        self, kernel: FusedKernel | None, elements: Sequence[Element], layout: Layout
    ) -> Command:
        if kernel:
            self.kernels[kernel] = None
        return Command(
            kernel.compiled if kernel else None, layout, tuple(map(self._operand, elements))
        )

    def _operand(self, element: Element) -> Place | np.generic | int:
        node, offset, _ = element
        if isinstance(node, Scalar):
            return node.value
        if isinstance(node, Iota):
            return offset
        return self._place(node.operands[0].node if isinstance(node, Address) else node, offset)

    def _place(self, node: Node, offset: int) -> Place:
        argument, start = self._places[node]
        return Place(argument, start + offset * node.type.itemsize)


def _with_idle_loop(x: Element, at: int) -> Element:
    return x._replace(strides=(*x.strides[:at], 0, *x.strides[at:]))


def _in_buffer(loops: int) -> Element:
    """A stand-in for an operand that the target keeps in a buffer of its own."""
    return Element(_NOWHERE, 0, (0,) * loops)


def _by_batch(x: Tensor, batch: Sequence[int], loops: int) -> Element:
    """An operand of a product. The launch finds its matrix, and the microkernel does the rest."""
    return Element(
        x.node, x.offset, (*(x.strides[axis] for axis in batch), *[0] * (loops - len(batch)))
    )


def _product(parameter: int, node: Contract, row_loops: int) -> Product:
    rows, panels = node.operands
    first, split = len(node.shape) - 2, rows.ndim - node.depth_axes
    depth = _merged(_core(rows, range(split, rows.ndim)))
    if depth.strides[-1] != rows.type.itemsize:  # runs of one element
        depth = CoreDims((*depth.shape, 1), (*depth.strides, rows.type.itemsize))
    return Product(
        parameter,
        _merged(_core(rows, range(first, split))),
        depth,
        panels.shape[-1],
        node.transposed,
        row_loops,
    )


def _core(x: Tensor, axes: Sequence[int]) -> CoreDims:
    return CoreDims(
        tuple(x.shape[a] for a in axes), tuple(x.strides[a] * x.type.itemsize for a in axes)
    )


def _merged(core: CoreDims) -> CoreDims:
    """The same elements in the same order, with the fewest axes and at least one."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(*core, strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    return CoreDims(*zip(*axes or [(1, 0)], strict=True))


def _strides(elements: Sequence[Element]) -> tuple[Ints | None, ...]:
    def in_bytes(node: Node, strides: Ints) -> Ints:
        unit = 1 if isinstance(node, Iota) else node.type.itemsize
        return tuple([stride * unit for stride in strides])

    return tuple(
        None if isinstance(x.node, Scalar) else in_bytes(x.node, x.strides) for x in elements
    )
