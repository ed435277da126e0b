"""The nodes of the tensor IR. The kernel IR says what to compute; these say for which elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_vectorize._ir import Combiner, Kernel, Type
from gpu_vectorize._tensor.ir.layout import CoreDims, Ints
from gpu_vectorize._tensor.ir.tensor import Tensor

_serials = itertools.count()


@dataclass(eq=False)
class Origin:
    """The front end's operation that some nodes came from. Kernels are named after these.

    `source` is the front end's own handle on it, by which a profile refers to it.
    """

    name: str
    source: Hashable = None
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False)
class Node:
    """An array. `strides` give each element a position: its place, if the array is ever stored."""

    type: Type
    shape: Ints
    strides: Ints
    operands: tuple[Tensor, ...]
    origin: Origin | None = field(default=None, init=False)
    serial: int = field(default_factory=_serials.__next__, init=False)
    is_reused: bool = field(default=False, init=False)  # so often that it must be stored
    packings: dict[Hashable, Tensor] = field(default_factory=dict, init=False)  # of its views

    def renumber(self) -> None:
        """Move behind all other nodes in program order."""
        self.serial = next(_serials)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> Tensor:
        return Tensor(self, self.shape, self.strides)


@dataclass(eq=False)
class Input(Node):
    """An array that the caller passes. A frozen one is the same in every call.

    A constant has its `memory`, with an element for each position, while the graph is built.
    """

    is_frozen: bool = False
    memory: NDArray[Any] | None = None


@dataclass(eq=False)
class Scalar(Node):
    """A number that reaches kernels as data, so that its value is not part of their code."""

    value: np.generic


class Iota(Node):
    """Each element is its own position. It takes no memory."""


@dataclass(eq=False)
class Address(Node):
    """Each element is a pointer to the same position of the operand's node.

    A gather is a map over one. `reach` has the axes along which it reads from there.
    """

    reach: CoreDims


@dataclass(eq=False)
class Map(Node):
    """A kernel of one result, over operands of the node's shape.

    `unrounded` is the wider node that this one only rounds, if its readers may use that instead.
    """

    kernel: Kernel
    unrounded: Node | None = None


@dataclass(eq=False)
class Concat(Node):
    """The operands end to end along an axis. None is empty."""

    axis: int


@dataclass(eq=False)
class Reduction(Node):
    """The operands are the parts of a combiner's state. The node is one `part` of the outcome.

    With `may_grow`, the sizes along `axes` vary between calls, and one form must suit them all.
    """

    combiner: Combiner
    axes: Ints
    part: int
    may_grow: bool = False


class Reduce(Reduction):
    """The fold of all elements along `axes`, which keep a size of 1."""


class Scan(Reduction):
    """The fold of the elements up to each one, along the only one of `axes`."""


@dataclass(eq=False)
class Scatter(Node):
    """The first operand with some elements updated, in that operand's own memory.

    `kernel` takes the last two axes of the result and of the other operands as arrays.
    """

    kernel: Kernel
    target: Tensor  # the view of the first operand that the kernel takes


class Pack(Node):
    """The operand's last two axes, (depth, lanes), as (panels, depth, width)."""


@dataclass(eq=False)
class Contract(Node):
    """A matrix product, whose first operand has batch, row and depth axes, and second is packed.

    The rows and the lanes are the node's last two axes, or if `transposed` the other way round.
    """

    depth_axes: int
    transposed: bool


@dataclass(eq=False)
class Attend(Node):
    """`kernel(queries @ keys, ...) @ values`. The kernel's other operands follow those three."""

    kernel: Kernel


@dataclass(eq=False)
class Extern(Node):
    """A call of foreign code. `function` takes an `ArrayView` to fill, and one for each operand."""

    function: Callable[..., object]
