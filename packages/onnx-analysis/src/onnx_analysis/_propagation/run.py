"""The record that propagation leaves: one `Run` per pass over a graph, one `Step` per node."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_analysis import _sizes
from onnx_analysis._calls import Argument
from onnx_analysis._graph import OnnxGraph
from onnx_analysis._propagation.facts import SMALL, Fact, show_shape
from onnx_analysis._sizes import Dim, Mismatch, Size

# What a rule may raise on operands of the wrong rank, or attributes out of range. The attributes'
# types are checked before any rule runs, so a `TypeError` or `AttributeError` is the rule's fault.
MALFORMED = (IndexError, ValueError, ArithmeticError)


class Unknown(Exception):
    """A rule needs something that is not known. The message, if there is one, says why."""


class Fault(NamedTuple):
    """Why a node cannot run. Only a `shape-mismatch` depends on the model's inputs."""

    code: Literal["invalid-node", "type-mismatch", "shape-mismatch"]
    message: str


class Closure(NamedTuple):
    """A graph attribute, with the run in which it was written and from which it captures."""

    scope: OnnxGraph
    run: Run | None


# What a function's attribute references stand for. Each comes with the graphs of its node.
Call: TypeAlias = Mapping[str, Argument[ir.Attr, Mapping[str, Closure]]]


@dataclass(eq=False, slots=True)
class Step:
    """One node with what is known of its operands and results. This is what rules are given.

    References to a function's attributes are resolved in `attributes` and `bodies`. An omitted
    operand is None.
    """

    node: ir.Node
    op: str
    opsets: Mapping[str, int]
    attributes: Mapping[str, ir.Attr]
    bodies: Mapping[str, Closure]
    operands: Sequence[Fact | None]
    results: Sequence[Fact] = ()
    fault: Fault | None = None
    nested: Nested | None = None

    def mismatch(self, reason: object) -> Fault:
        shapes = ", ".join(show_shape(fact.shape) for fact in self.operands if fact)
        return Fault("shape-mismatch", f"{shapes}: {reason}")

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.attributes[name].value if name in self.attributes else default
        # onnx-ir leaves a string that is not UTF-8 as bytes.
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def required(self, name: str) -> Any:
        """An attribute that some opset lets a node omit. Raises `Unknown` if it does."""
        if name not in self.attributes:
            raise Unknown(f"{self.op} lacks the attribute {name!r}")
        return self.attribute(name)

    def has(self, index: int) -> bool:
        """Whether the operand is given."""
        return index < len(self.operands) and self.operands[index] is not None

    def operand(self, index: int) -> Fact:
        """The operand's fact. Raises `Unknown` if it is omitted."""
        if index >= len(self.operands) or (fact := self.operands[index]) is None:
            raise Unknown(f"{self.op} lacks operand {index}")
        return fact

    def shape(self, index: int, rank: int | None = None) -> tuple[Size, ...]:
        """The operand's sizes. Raises `Unknown` if its rank is not known, nor given as `rank`."""
        fact = self.operand(index)
        return _shape(Fact(shape=(None,) * rank) if rank and fact.shape is None else fact)

    def result_shape(self, index: int = 0) -> tuple[Size, ...]:
        """The result's sizes. Raises `Unknown` if its rank is not known."""
        return _shape(self.results[index])

    def sizes(self, index: int) -> tuple[int, ...]:
        """The operand's sizes. Raises `Unknown` unless all are numbers."""
        if (sizes := self.operand(index).sizes) is None:
            raise Unknown
        return sizes

    def elements(self, index: int, count: int | None = None) -> list[Size]:
        """The elements of a small integer operand. `count` is for one whose shape is not known."""
        fact = self.operand(index)
        if fact.dtype.is_floating_point():
            raise Unknown
        if fact.data is not None:
            return list(map(int, fact.data.flat))
        if count is None or fact.sizes is not None:
            count = math.prod(self.sizes(index))
        if count > SMALL:
            raise Unknown
        return list(map(_sizes.element, fact.partial or [None] * count))

    def integers(self, index: int) -> list[int]:
        """The operand's elements. Raises `Unknown` unless all are numbers."""
        if self.operand(index).data is None and self.operand(index).shape != (0,):
            raise Unknown
        return self.elements(index)

    def require(self, index: int, name: str, wanted: Sequence[Size]) -> None:
        """Raise `Mismatch` if the operand is given and has another shape. None fits any size."""
        if not self.has(index) or (shape := self.operand(index).shape) is None:
            return
        if len(shape) != len(wanted) or any(map(_sizes.differ, shape, wanted)):
            raise Mismatch(f"the {name} must be {show_shape(tuple(map(_sizes.dim, wanted)))}")


# The shapes of a step's results. It may raise `Unknown`, `Mismatch` or one of `MALFORMED`.
ShapeRule: TypeAlias = Callable[[Step], Sequence[Fact]]


@dataclass(eq=False)
class Nested:
    """The runs of the graphs that a node holds or calls, by attribute or function name.

    A loop's run holds for every iteration. If its iterations were also followed one by one, these
    are the `passes`. A call that repeats an earlier one may have no run of its own, but that one's
    as its only pass. `possible` names the runs that may happen.
    """

    kind: Literal["graph", "branch", "loop", "function"]
    runs: dict[str, Run]
    possible: Sequence[str]
    taken: str | None = None
    iterations: int | None = None
    symbolic_iterations: Dim = None
    passes: Sequence[Run] = ()
    note: str | None = None
    unknown: str | None = None

    def certain(self) -> Sequence[Run]:
        """The runs that happen whenever the node runs."""
        if self.taken is not None:
            return [self.runs[self.taken]]
        if self.kind == "function" or self.iterations:
            return self.passes or list(self.runs.values())
        return []

    def is_exact(self) -> bool:
        is_decided = self.iterations == 0 or bool(self.certain())
        return is_decided and all(run.exact for run in self.certain())


@dataclass(eq=False)
class Run:
    """One pass over a graph. `steps` is in running order, and `facts` includes the captures.

    A graph in a function has that function's `call`, and `omitted` are the parameters that it
    leaves out. `exact` says that every size, branch and trip count is known.
    """

    scope: OnnxGraph
    call: Call | None
    facts: dict[ir.Value, Fact]
    steps: dict[ir.Node, Step] = field(default_factory=dict)
    nested: dict[ir.Node, Nested] = field(default_factory=dict)
    faults: list[Step] = field(default_factory=list)
    omitted: set[ir.Value] = field(default_factory=set)
    exact: bool = True

    def fact(self, value: ir.Value) -> Fact:
        if value not in self.facts:
            return Fact().unknown_because(f"{value.name!r} is not defined")
        return self.facts[value]

    def results(self) -> list[Fact]:
        return [self.fact(value) for value in self.scope.outputs()]

    def children(self) -> Iterator[Run]:
        return (run for nested in self.nested.values() for run in nested.runs.values())

    def walk(self) -> Iterator[Run]:
        """This run and all below it, each before its children."""
        stack = [self]
        while stack:
            run = stack.pop()
            yield run
            stack += reversed(list(run.children()))

    def certain(self) -> Iterator[Run]:
        """This run and those below it that happen whenever it does."""
        stack, seen = [self], set()
        while stack:
            if (run := stack.pop()) not in seen:
                seen.add(run)
                yield run
                stack += reversed([r for nested in run.nested.values() for r in nested.certain()])

    def fails(self) -> bool:
        """Whether the run is sure to meet a node that cannot take its operands."""
        return any(run.faults for run in self.certain())


def _shape(fact: Fact) -> tuple[Size, ...]:
    if fact.shape is None:
        raise Unknown(fact.origin.reason_unknown or "a shape is not known")
    return tuple(map(_sizes.size, fact.shape))
