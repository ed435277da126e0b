"""From a scheduled task to a command: a kernel, a layout, and the places of its operands."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from gpu_vectorize._tensor.ir.launches import Command, Immediate, LoopLaunch, Place
from gpu_vectorize._tensor.ir.layout import CoreDims, Layout
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Element,
    Iota,
    Node,
    Repeat,
    Scalar,
    Scatter,
    TargetOp,
)
from gpu_vectorize._tensor.ir.sizes import Shape, Size
from gpu_vectorize._tensor.schedule.codegen import Compiler, FusedKernel, op_names
from gpu_vectorize._tensor.schedule.nests import Nest


class CommandWriter:
    """`kernels` is the ordered set of those that its commands name."""

    def __init__(self, compiler: Compiler, places: Mapping[Node, Place]) -> None:
        self._compiler, self._places = compiler, places
        self.kernels: dict[FusedKernel, None] = {}

    def command(self, work: Nest | Node) -> Command:
        if isinstance(work, Nest):
            return self._nest(work)
        if isinstance(work, Scatter):
            return self._scatter(work)
        if isinstance(work, Repeat):
            self.kernels.update(dict.fromkeys(work.body.kernels))
            elements = [Element(work.operands[n].node, at, (by,)) for n, at, by in work.arguments]
            return self._launch(None, (work.count,), elements, (), LoopLaunch(work.body.commands))
        assert isinstance(work, TargetOp), f"the target has not lowered {work}"
        loops, operands, operation, code = work.launch()
        kernel = None if code is None else self._compiler.kernel(code, op_names([work]))
        return self._launch(kernel, loops, operands, (), operation)

    def _nest(self, nest: Nest) -> Command:
        kernel, loads = self._compiler.nest_kernel(nest)
        order = sorted(range(len(nest.loops)), key=lambda loop: loop == nest.row)
        elements: Sequence[Element] = [
            x._replace(strides=tuple([x.strides[loop] for loop in order]))
            for x in (*loads, *nest.stores)
        ]
        loops, operation = tuple(nest.loops[loop] for loop in order), None
        if nest.tiled:
            own = [x.node for x in loads].index(nest.tiled)
            loops, elements, operation, _ = nest.tiled.with_epilogue(loops, elements, own)
        cores = tuple(x.node.reach for x in loads if isinstance(x.node, Address))
        return self._launch(kernel, loops, elements, cores, operation)

    def _scatter(self, node: Scatter) -> Command:
        views = node.operands[1:]
        elements = [Element(x.node, x.offset, x.strides[:-2]) for x in views]
        cores = tuple(
            CoreDims(x.shape[-2:], tuple(n * x.type.itemsize for n in x.strides[-2:]))
            for x in views
        )
        kernel = self._compiler.kernel(node.kernel, op_names([node]))
        return self._launch(kernel, views[0].shape[:-2], elements, cores)

    def _launch(
        self,
        kernel: FusedKernel | None,
        loops: Shape,
        elements: Sequence[Element],
        cores: tuple[CoreDims, ...],
        operation: Hashable = None,
    ) -> Command:
        if kernel:
            self.kernels[kernel] = None
        layout = Layout(loops, tuple(map(_byte_strides, elements)), cores, operation)
        operands = tuple(map(self._operand, elements))
        return Command(kernel.compiled if kernel else None, layout, operands)

    def _operand(self, element: Element) -> Place | np.generic | Immediate | Size:
        node, offset, _ = element
        if isinstance(node, Scalar):
            return node.value if isinstance(node.value, np.generic) else Immediate(node.value)
        if isinstance(node, Iota):
            return offset
        argument, start = self._places[node.operands[0].node if isinstance(node, Address) else node]
        return Place(argument, start + offset * node.type.itemsize)


def _byte_strides(x: Element) -> Shape | None:
    if isinstance(x.node, Scalar):
        return None
    unit = 1 if isinstance(x.node, Iota) else x.node.type.itemsize
    return tuple([stride * unit for stride in x.strides])
