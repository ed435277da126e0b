"""The nodes of the tensor IR. The kernel IR says what to compute; these say for which elements.

A node never changes once a graph holds it, so graphs share their nodes. Until a target lowers a
graph, no node in it names a processor, a panel or a tile.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpu_vectorize._ir import Combiner, Kernel, Type
from gpu_vectorize._tensor.ir.layout import CoreDims
from gpu_vectorize._tensor.ir.sizes import Ints, Shape, Size
from gpu_vectorize._tensor.ir.tensor import Tensor

# Which rows of a softmax give zeros and not NaNs: those of nothing but minus infinity, or all.
MaskedRows: TypeAlias = Literal["none", "empty", "all"]

_serials = itertools.count()


@dataclass(eq=False)
class Origin:
    """The front end's operation that some nodes came from. Kernels are named after these.

    `source` is the front end's own handle on it, by which a profile refers to it.
    """

    name: str
    source: Hashable = None
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False, repr=False)
class Node:
    """An array. `strides` give each element a position: its place, if the array is ever stored."""

    type: Type
    shape: Shape
    strides: Shape
    operands: tuple[Tensor, ...]
    origin: Origin | None = field(default=None, init=False)
    serial: int = field(default_factory=_serials.__next__, init=False)  # the order of creation

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def whole(self) -> Tensor:
        return Tensor(self, self.shape, self.strides)

    @property
    def attributes(self) -> dict[str, Any]:
        """What sets the node apart from others of its kind on the same operands."""
        return {name: getattr(self, name) for name in _attribute_names(type(self))}  # type: ignore[arg-type]

    def with_operands(self, operands: tuple[Tensor, ...]) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), operands=operands, serial=next(_serials))
        return copy

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.type}{list(self.shape)}>"


@functools.cache
def _attribute_names(kind: type[Node]) -> list[str]:
    own = dataclasses.fields(kind)[len(dataclasses.fields(Node)) :]
    return [each.name for each in own if each.compare]


@dataclass(eq=False, repr=False)
class Input(Node):
    """An array that the caller passes. A frozen one is the same in every call."""

    is_frozen: bool


@dataclass(eq=False, repr=False)
class Constant(Input):
    """An array that the program holds. `memory` has an element for each position.

    A frozen one is a weight or follows from weights, and so is the same in all of a model's plans.
    """

    memory: NDArray[Any] = field(compare=False)


@dataclass(eq=False, repr=False)
class Scalar(Node):
    """A number that reaches kernels as data, so that its value is not part of their code."""

    value: np.generic | Size  # only an int64 is a symbolic size


class Iota(Node):
    """Each element is its own position, even outside the node's shape. It takes no memory."""


@dataclass(eq=False, repr=False)
class Address(Node):
    """Each element is a pointer to the same position of the operand's node.

    A gather is a map over one. `reach` has the axes along which it reads from there.
    """

    reach: CoreDims


@dataclass(eq=False, repr=False)
class Map(Node):
    """A kernel of one result, over operands of the node's shape.

    The operands at the positions `stored` are read so often that they must not be inlined.
    `unrounded` says that the node only rounds its operand, and that readers may use that instead.
    """

    kernel: Kernel
    stored: Ints = ()
    unrounded: bool = field(default=False, compare=False)


def is_copy(node: Node) -> bool:
    return isinstance(node, Map) and len(node.operands) == 1 and not node.kernel.ops


@dataclass(eq=False, repr=False)
class Dequantize(Map):
    """The map `(q - zero) * scale` in float32, or `q - zero` in int32. Each `q` has `bits`."""

    bits: int = 8


@dataclass(eq=False, repr=False)
class Quantize(Map):
    """The map of `x`, `zero` and `scale` that is `rint(x / scale) + zero`, within `limits`."""

    limits: tuple[int, int] = (0, 255)


@dataclass(eq=False, repr=False)
class Concat(Node):
    """The operands end to end along an axis. None is empty."""

    axis: int


class Append(Concat):
    """An output whose memory holds the first operand before the plan runs. It may have gaps."""


@dataclass(eq=False, repr=False)
class Reduction(Node):
    """The operands are the parts of a combiner's state. The node is one `part` of the outcome."""

    combiner: Combiner
    axes: Ints
    part: int


class Reduce(Reduction):
    """The reduction of all elements along `axes`, which keep a size of 1."""


class Scan(Reduction):
    """The reduction of the elements up to each one, along the only one of `axes`."""


@dataclass(eq=False, repr=False)
class Scatter(Node):
    """The first operand with some elements updated, in that operand's own memory.

    `kernel` takes the last two axes of each other operand as an array, and writes to the first of
    them, which is a view of that same memory.
    """

    kernel: Kernel


@dataclass(eq=False, repr=False)
class Softmax(Node):
    """The softmax along `axes`. It stays whole until patterns have been matched."""

    axes: Ints
    masked_rows: MaskedRows


class MatMul(Node):
    """The matrix product over the last two axes. The operands' other axes are the node's.

    It is of float32, or of int32 if both operands are a `Dequantize` of 8 bits. So is a `Conv`.
    """


class GroupedMatMul(Node):
    """Groups of the rows of (M, K), each times its own one of (groups, K, N).

    The third operand has the row at which each group ends. Rows after the last give zeros.
    """


class Window(NamedTuple):
    """`count` windows along one axis. The first starts `before` elements ahead of the axis."""

    size: Size
    step: Size
    dilation: int
    before: Size
    count: Size  # type: ignore[assignment]

    @property
    def reach(self) -> Size:
        """The length of the padded axis that the windows cover."""
        return (self.count - 1) * self.step + (self.size - 1) * self.dilation + 1


@dataclass(eq=False, repr=False)
class Conv(Node):
    """The cross-correlation of (batch, channels, *space) with (filters, channels, *taps)."""

    windows: tuple[Window, ...]
    groups: int


@dataclass(eq=False, repr=False)
class FilterGradient(Node):
    """The gradient of a `Conv`'s filters, from its image and the gradient of its result."""

    windows: tuple[Window, ...]
    groups: int


@dataclass(eq=False, repr=False)
class Attention(Node):
    """`softmax(modifier(query @ key.T, ...)) @ value`, over the last two axes of those three.

    The score modifier's other operands follow them, each in the shape of the scores.
    """

    modifier: Kernel
    masked_rows: MaskedRows


@dataclass(frozen=True, eq=False)
class Iterations:
    """Those of one counted loop. There are at least two."""

    count: Size


@dataclass(eq=False, repr=False)
class Varying(Node):
    """What differs between the iterations of a loop. Its body is all that depends on these."""

    iterations: Iterations


@dataclass(eq=False, repr=False)
class Carried(Varying):
    """A loop's state of this `number`, as an iteration finds it. The operand is its first value."""

    number: int


class Sliced(Varying):
    """An iteration's own element along the operand's first axis, where that lies in memory."""


@dataclass(eq=False, repr=False)
class Loop(Node):
    """The operands are pairs: a `Carried` state, and its value for the next iteration.

    Only `Final` and `Stacked` read it.
    """

    iterations: Iterations


class Final(Node):
    """The second operand, which is a state, after the first, which is its loop."""


class Stacked(Node):
    """The second operand in each iteration of the first, along a new first axis."""


@dataclass(eq=False, repr=False)
class Repeat(Node):
    """A loop whose body has been scheduled. It `overwrites` so many of its first operands.

    Each of the body's `arguments` is an operand's number, an offset, and a step for each iteration.
    """

    count: Size
    overwrites: int
    arguments: Sequence[tuple[int, Size, Size]] = field(compare=False)
    body: Any = field(compare=False)  # a `Plan`


class Empty(Node):
    """Memory for a `Repeat` to write."""


class Overwritten(Node):
    """The first operand, in its own memory, after the second has written to it."""


class Element(NamedTuple):
    """The element of a node at position `offset + sum(strides * loop counters)`.

    A loop of one step has stride 0, so that equal elements compare equal.
    """

    node: Node
    offset: Size
    strides: Shape


class TargetLaunch(NamedTuple):
    """Loops, the operands in them, and a description of the work that only the target reads."""

    loops: Shape
    elements: Sequence[Element]
    operation: Hashable
    kernel: Kernel | None = None


class TargetOp(Node):
    """What a target's lowering has made. It is a launch of its own, on operands in memory."""

    is_copy: ClassVar[bool] = False  # it only rearranges its operand

    def launch(self) -> TargetLaunch:
        raise NotImplementedError


class TiledOp(TargetOp):
    """A target's op whose tiles of rows and columns go through a pointwise epilogue."""

    def with_epilogue(self, loops: Shape, elements: Sequence[Element], own: int) -> TargetLaunch:
        """`elements` are the epilogue's operands, and number `own` of them is this node."""
        raise NotImplementedError

    def may_split_rows(self, length: Size) -> bool:
        """Whether it pays to take the rows in several loops, the innermost of this length."""
        raise NotImplementedError
