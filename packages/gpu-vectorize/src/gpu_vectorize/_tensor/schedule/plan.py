"""What the pipeline takes and gives. A plan is data: it has no closure and no absolute address."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gpu_vectorize._tensor.ir.launches import Command
from gpu_vectorize._tensor.ir.nodes import Node
from gpu_vectorize._tensor.ir.sizes import Shape, Size
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.schedule.codegen import FusedKernel
from gpu_vectorize._tensor.schedule.work import Work


class Program(NamedTuple):
    """`inputs` are placeholders. Each output comes with the strides to store it with.

    `updates` has new contents for some inputs, which must overlap no other. The memory of the
    `donated` inputs may be given to outputs. The `prefilled` outputs have a `Growth`, and their
    past is in its place when the plan is called.
    """

    inputs: Sequence[Node]
    outputs: Sequence[tuple[Tensor, Shape]]
    updates: Mapping[Node, Tensor] = {}
    donated: Collection[Node] = ()
    prefilled: Collection[int] = ()


class Preparation(NamedTuple):
    """An array of `nbytes` that `program` computes from frozen weights, once.

    Each of its `sources` is the number of one of the plan's inputs, or a constant. Preparations of
    equal `key` give the same array from the same sources, in any plan.
    """

    key: Hashable
    program: Program
    sources: Sequence[int | NDArray[Any]]
    nbytes: int


class Plan(NamedTuple):
    """Its arguments are the inputs, the outputs, the constants, the prepared arrays and an arena.

    `donors` maps the number of an output to that of an input whose memory it must be given. `work`
    describes each command.
    """

    arguments: int
    commands: Sequence[Command]
    kernels: Sequence[FusedKernel]
    constants: Sequence[NDArray[Any]]
    preparations: Sequence[Preparation]
    arena_bytes: Size
    donors: Mapping[int, int]
    work: Sequence[Work]
