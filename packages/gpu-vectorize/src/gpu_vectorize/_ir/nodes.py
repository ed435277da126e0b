"""Ops, blocks and kernels. A block is a `graph_protocol.Graph` of ops and values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_vectorize._ir.opcodes import OPCODES, RARE, ROW_OPS, Effect
from gpu_vectorize._ir.values import Value

# A loop's trip count is unknown, so its cost is a guess.
_ASSUMED_TRIPS = 16
# A branch of up to this many integer or boolean ops costs less than deciding whether to run it.
_TRIVIAL_COST = 4


@dataclass(frozen=True)
class Failure:
    """What the call raises when a `check` does not hold."""

    exception: type[Exception]
    message: str

    def __repr__(self) -> str:
        return f"{self.exception.__name__}({self.message!r})"


@dataclass(frozen=True)
class Exact:
    """What an `exact` op computes, and what the call raises if the result does not fit."""

    opcode: str
    failure: Failure

    def __repr__(self) -> str:
        return f"{self.opcode} or {self.failure}"


@dataclass(frozen=True)
class Subroutine:
    """What a `call` runs: a kernel without effects, known by its name and built only if need be."""

    name: str
    build: Callable[[], Kernel] = field(compare=False)
    cost: int = 0

    def __repr__(self) -> str:
        return f"@{self.name}"


@dataclass(eq=False, slots=True)
class Op:
    """One operation. `effect` and `cost` include those of its blocks."""

    opcode: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attribute: Any = None
    blocks: tuple[Block, ...] = ()
    effect: Effect = field(init=False)
    cost: int = field(init=False)

    def __post_init__(self) -> None:
        row = OPCODES[self.opcode]
        self.effect, self.cost = row.effect, row.cost
        if self.opcode == "call":
            self.cost += self.attribute.cost
        elif self.blocks:
            trips = _ASSUMED_TRIPS if self.opcode == "while" else 1
            self.effect = max(row.effect, *(block.effect for block in self.blocks))
            self.cost += trips * sum(block.cost for block in self.usual_blocks)

    @property
    def usual_blocks(self) -> tuple[Block, ...]:
        """The blocks, less one that seldom runs."""
        return self.blocks[1:] if self.attribute == RARE else self.blocks

    @property
    def arithmetic(self) -> str:
        """The opcode, or for an `exact` op that of the arithmetic which it does."""
        return self.attribute.opcode if isinstance(self.attribute, Exact) else self.opcode

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only


@dataclass(eq=False)
class Block:
    """Ops that run in order, from arguments to results. They may use values of enclosing blocks."""

    arguments: list[Value] = field(default_factory=list)
    results: tuple[Value, ...] = ()
    ops: list[Op] = field(default_factory=list, init=False)
    _last_effect: Op | None = field(default=None, init=False, repr=False)
    _effect_before: dict[Op, Op] = field(default_factory=dict, init=False, repr=False)

    def append(self, op: Op) -> None:
        self.ops.append(op)
        if op.effect:
            if self._last_effect:
                self._effect_before[op] = self._last_effect
            self._last_effect = op

    @property
    def effect(self) -> Effect:
        return max((op.effect for op in self.ops), default=Effect.NONE)

    @property
    def cost(self) -> int:
        return sum(op.cost for op in self.ops)

    @property
    def is_trivial(self) -> bool:
        """Whether, as one side of a branch, it is better run in any case.

        Float arithmetic stays in its branch, so that an infinity there cannot spoil a gradient.
        """
        return self.cost <= _TRIVIAL_COST and all(
            not (op.effect or op.blocks)
            and (op.opcode == "const" or op.result.type.kind != "float")
            for op in self.ops
        )

    def walk(self) -> Iterator[Op]:
        """Every op at every depth, each before those that it holds."""
        pending = self.ops[::-1]
        while pending:
            op = pending.pop()
            yield op
            for block in reversed(op.blocks):
                pending += reversed(block.ops)

    def definitions(self) -> dict[Value, Op]:
        """The op that gives each result, at every depth."""
        return {value: op for op in self.walk() for value in op.results}

    def nodes(self) -> Sequence[Op]:
        return self.ops

    def inputs(self) -> Sequence[Value]:
        return self.arguments

    def outputs(self) -> Sequence[Value]:
        return self.results

    def reads(self, node: Op, /) -> Sequence[Value]:
        return node.operands

    def defines(self, node: Op, /) -> Sequence[Value]:
        return node.results

    def subgraphs(self, node: Op, /) -> Sequence[Block]:
        return node.blocks

    def after(self, node: Op, /) -> Sequence[Op]:
        return [self._effect_before[node]] if node in self._effect_before else []


@dataclass(eq=False)
class Kernel(Block):
    """What to compute for one element. A launch runs it on every element of its operands.

    `name` may be any text; a code generator makes its own symbol of it.
    """

    name: str = "kernel"

    @property
    def operands(self) -> tuple[Value, ...]:
        """The parameters and then the results: the order in which a launch takes its arrays."""
        return (*self.arguments, *self.results)

    @property
    def failures(self) -> tuple[Failure, ...]:
        """The distinct failures. Compiled code reports one by its position, counted from 1."""
        return tuple(dict.fromkeys(op.attribute for op in self.walk() if op.opcode == "check"))

    @property
    def has_rows(self) -> bool:
        """Whether the last axis of a launch is a row that the kernel looks along."""
        return any(op.opcode in ROW_OPS for op in self.ops)
