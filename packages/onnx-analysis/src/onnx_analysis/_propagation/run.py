"""The record that propagation leaves: one `Run` per pass over a graph, one `Step` per node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import onnx_ir as ir

from onnx_analysis._graph import OnnxGraph
from onnx_analysis._propagation.facts import Fact

# What a rule may raise on a node with the wrong number or kind of operands or attributes.
MALFORMED = (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError)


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

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes[name].value if name in self.attributes else default

    def has(self, index: int) -> bool:
        """Whether the operand is given."""
        return index < len(self.operands) and self.operands[index] is not None

    def operand(self, index: int) -> Fact:
        """The operand's fact. Raises `Unknown` if it is omitted."""
        if index >= len(self.operands) or (fact := self.operands[index]) is None:
            raise Unknown(f"{self.op} lacks operand {index}")
        return fact

    def shape(self, index: int) -> tuple[int, ...]:
        """The operand's sizes. Raises `Unknown` unless all are known."""
        return _sizes(self.operand(index))

    def result_shape(self, index: int = 0) -> tuple[int, ...]:
        """The result's sizes. Raises `Unknown` unless all are known."""
        return _sizes(self.results[index])


@dataclass(eq=False)
class Nested:
    """The runs of the graphs that a node holds or calls, by attribute or function name.

    A loop's run holds for every iteration. If its iterations were also followed one by one, these
    are the `passes`. `possible` names the runs that may happen.
    """

    kind: Literal["graph", "branch", "loop", "function"]
    runs: dict[str, Run]
    possible: Sequence[str]
    taken: str | None = None
    iterations: int | None = None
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

    `call` is the step whose attributes the graph's references stand for, and `omitted` are the
    parameters that it leaves out. `exact` says that every size, branch and trip count is known.
    """

    scope: OnnxGraph
    call: Step | None
    facts: dict[ir.Value, Fact]
    steps: dict[ir.Node, Step] = field(default_factory=dict)
    nested: dict[ir.Node, Nested] = field(default_factory=dict)
    faults: list[Step] = field(default_factory=list)
    omitted: set[ir.Value] = field(default_factory=set)
    exact: bool = True

    def fact(self, value: ir.Value) -> Fact:
        if value not in self.facts:
            return Fact().doubted(f"{value.name!r} is not defined")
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
        stack = [self]
        while stack:
            run = stack.pop()
            yield run
            stack += reversed([r for nested in run.nested.values() for r in nested.certain()])

    def fails(self) -> bool:
        """Whether the run is sure to meet a node that cannot take its operands."""
        return any(run.faults for run in self.certain())


def _sizes(fact: Fact) -> tuple[int, ...]:
    if (sizes := fact.sizes) is None:
        raise Unknown(fact.origin.doubt or "a shape is not known")
    return sizes
