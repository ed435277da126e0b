"""What a target offers: it compiles a kernel, binds it to a layout, and launches it on memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpu_vectorize._ir import Kernel
from gpu_vectorize._tensor.ir.layout import Layout
from gpu_vectorize._tensor.ir.sizes import Size

if TYPE_CHECKING:
    from gpu_vectorize._tensor.ir.graph import TensorGraph

# Maps text that determines a piece of machine code to that code, building it if need be.
CodeCache: TypeAlias = Callable[[str, Callable[[], bytes]], bytes]


def no_cache(key: str, build: Callable[[], bytes]) -> bytes:
    """The cache that keeps nothing."""
    return build()


class Launch(Protocol):
    """A kernel bound to one layout. It may be called from several threads at once."""

    def __call__(self, *operands: Any) -> None:
        """Run on the parameters and then the results, and raise if a `check` fails.

        An operand is the address of its first element, aligned to its type; the CPU also takes
        the NumPy array itself. One passed by value is a NumPy scalar of the operand's `dtype`,
        and an index is its first value. A result may be the very memory of a parameter, but may
        not overlap one in any other way.
        """


class CompiledKernel(Hashable, Protocol):
    """A kernel on one target. Machine code is built as layouts first need it, and kept."""

    def bind(self, layout: Layout) -> Launch:
        """Plan a launch. Planning costs far more than launching, so callers keep the result."""

    def inspect(self, stage: str, layout: Layout | None = None) -> str:
        """The code, by default for contiguous operands: `llvm`, or the target's `asm` or `ptx`."""

    def explain(self, layout: Layout) -> list[str]:
        """For the user: how a launch runs, and then the reasons."""


class Place(NamedTuple):
    """An address: one of those that a linked plan is called with, plus some bytes."""

    argument: int
    offset: Size = 0


class Immediate(NamedTuple):
    """A symbolic size that a kernel takes by value, as an int64."""

    size: Size


class Command(NamedTuple):
    """One launch of a plan. An operand is in memory, a scalar passed by value, or a first index."""

    kernel: CompiledKernel | None
    layout: Layout
    operands: tuple[Place | np.generic | Immediate | Size, ...]


class LoopLaunch(NamedTuple):
    """The operation of a command that has no kernel, and runs a `body` of others many times.

    The layout has one loop. Each iteration's operands are the arguments of the body.
    """

    body: Sequence[Command]


# Linked commands. Given the numbers of a call in their class of sizes, it gives their launch.
Linked: TypeAlias = Callable[[Sequence[int]], Launch]


class Misspeculation(Exception):
    """A kernel has met values for which a shortcut that the target took is not right."""


class Target(Protocol):
    """A kind of processor."""

    @property
    def is_gpu(self) -> bool:
        """Whether a launch needs thousands of threads, and so hundreds of rows, to fill it."""

    def compile(self, kernel: Kernel, cache: CodeCache = no_cache) -> CompiledKernel:
        """Prepare a kernel. The target simplifies it, so front ends need not."""

    def lower(self, graph: TensorGraph, *, speculate: bool) -> TensorGraph:
        """Replace each `MatMul`, `Conv` and `Attention` by what the target can launch.

        With `speculate`, the result may raise `Misspeculation`.
        """

    def link(self, commands: Sequence[Command], arguments: int) -> Linked:
        """The launch takes this many addresses, and runs the commands in order until one fails."""
