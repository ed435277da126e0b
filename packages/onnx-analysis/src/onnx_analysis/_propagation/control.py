"""If, Loop, Scan and SequenceMap. Each sets its step's `results` and `nested`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnx_analysis import _sizes
from onnx_analysis._graph import node_label
from onnx_analysis._propagation import facts, origins, rules
from onnx_analysis._propagation.facts import Dim, Fact, Origin
from onnx_analysis._propagation.run import Fault, Nested, Run, Step

if TYPE_CHECKING:
    from onnx_analysis._propagation.interpreter import Interpreter

BRANCHES = ("then_branch", "else_branch")


def arity_problems(step: Step) -> Iterator[str]:
    """How a control operator's operands and results disagree in number with its graphs'."""
    operands, results = len(step.operands), len(step.node.outputs)
    for key in BRANCHES if step.op == "If" else ("body",):
        if key not in step.bodies:
            yield f"{step.op} has no {key}"
            continue
        graph = step.bodies[key].scope.graph
        takes, gives = _expected_arity(step)
        # Before IR version 4, a graph's initializers had to follow its inputs.
        extra = graph.inputs[takes:]
        if len(graph.inputs) < takes or any(value.const_value is None for value in extra):
            yield f"{key} takes {len(graph.inputs)} inputs, but {step.op} passes it {takes}"
        if len(graph.outputs) != gives:
            yield f"{key} returns {len(graph.outputs)} values, but {step.op} needs {gives}"
    if step.op == "If" and (operands != 1 or not step.has(0)):
        yield "If must have exactly one operand, its condition"
    if step.op == "Scan" and not _is_count(step.attribute("num_scan_inputs"), body_operands(step)):
        yield f"num_scan_inputs must be between 1 and {len(body_operands(step))}"
    elif step.op == "SequenceMap" and not operands:
        yield "SequenceMap has no operands"
    elif results < (carried := carried_count(step)):
        yield f"{step.op} carries {carried} values, but has only {results} results"


def is_well_formed(step: Step) -> bool:
    return next(arity_problems(step), None) is None


def carried_count(step: Step) -> int:
    """How many values a loop passes from each iteration to the next."""
    scanned = step.attribute("num_scan_inputs") if step.op == "Scan" else 0
    return len(body_operands(step)) - scanned if step.op in ("Loop", "Scan") else 0


def _is_count(count: object, things: Sequence[object]) -> bool:
    return isinstance(count, int) and 1 <= count <= len(things)


def _expected_arity(step: Step) -> tuple[int, int]:
    extra = 1 if step.op == "Loop" else 0
    return len(body_operands(step)) + 2 * extra, len(step.node.outputs) + extra


def _is_batched(step: Step) -> bool:
    """Whether this is the first version of Scan, with lengths first and a batch axis."""
    return step.op == "Scan" and step.opsets.get("", 9) < 9


def body_operands(step: Step) -> list[Fact]:
    skipped = {"If": len(step.operands), "Loop": 2}.get(step.op, int(_is_batched(step)))
    return [fact or Fact() for fact in step.operands[skipped:]]


def _if(step: Step, interpreter: Interpreter) -> None:
    condition = step.operand(0)
    runs = {key: interpreter.run(step.bodies[key], ()) for key in BRANCHES}
    cause = origins.describe(condition)
    if condition.scalar is not None:
        taken = BRANCHES[0] if condition.scalar else BRANCHES[1]
        step.nested = Nested("branch", runs, [taken], taken=taken, note=f"decided by {cause}")
    else:
        possible = [key for key in BRANCHES if not runs[key].fails()]
        if not possible:
            possible = list(BRANCHES)
            step.fault = Fault("shape-mismatch", "these shapes in either branch")
        note = f"undecided: depends on {cause}"
        if len(possible) == 1:
            note += f"; only {possible[0]} can take these shapes"
        step.nested = Nested("branch", runs, possible, note=note)

    reason = f"the branches of {node_label(step.node)} differ in shape, and it depends on {cause}"
    results = []
    for sides in zip(*(runs[key].results() for key in step.nested.possible), strict=True):
        fact = facts.join(*sides) if len(sides) == 2 else sides[0]
        causes = Origin(condition.origin.causes, condition.origin.inputs)
        results.append(
            fact.with_origin(facts.merge_origins([fact.origin, causes])).unknown_because(reason)
        )
    step.results = results


def _loop(step: Step, interpreter: Interpreter) -> None:
    loop = _Loop(step, interpreter)
    run, initial = loop.general, loop.initial
    step.nested = Nested("loop", {"body": run}, ["body"], iterations=loop.trips)
    if (passes := loop.unroll()) is not None:
        step.nested.iterations, step.nested.passes = len(passes), passes
    count = step.nested.iterations
    step.nested.note = f"the trip count follows from {origins.describe(loop.control())}"
    if count is None:
        step.nested.unknown = loop.why_uncounted()
        step.nested.symbolic_iterations = loop.symbolic_trips()

    outputs = [each.results()[1:] for each in passes or [run]]
    carried = outputs[-1][: len(initial)]
    if not count:
        carried = initial if count == 0 else list(map(facts.join, initial, carried))
    length = step.nested.symbolic_iterations or count
    scanned = [_stack(each, length, 0) for each in list(zip(*outputs, strict=True))[len(initial) :]]
    _finish(step, [*carried, *scanned], loop.control())


class _Loop:
    """A Loop's run for all iterations at once, and its trip count if that alone shows it."""

    def __init__(self, step: Step, interpreter: Interpreter) -> None:
        self._step, self._interpreter = step, interpreter
        self._limit: int | None = _whole(step.operand(0).scalar) if step.has(0) else None
        self._start = step.operand(1).scalar if step.has(1) else True
        self._out_of_budget = False
        self.initial = body_operands(step)
        self.general, self._widened = _settle(
            step, interpreter, self.initial, lambda carried: self._pass(None, carried), first=1
        )
        self._never_breaks = bool(self.general.results()[0].scalar)
        self.trips: int | None = None
        if self._limit == 0 or (self._start is not None and not self._start):
            self.trips = 0
        elif self._start and self._never_breaks:
            self.trips = self._limit

    def unroll(self) -> list[Run] | None:
        """Every iteration's own run, if that tells more than the general one and is affordable."""
        if self.trips == 0 or not self._start or (self._step.has(0) and self._limit is None):
            return None
        if self._never_breaks:
            if self.trips is None or (self.general.exact and not self._widened):
                return None
            if self.trips * len(self.general.steps) > self._interpreter.unroll_budget:
                return None
        passes: list[Run] = []
        carried = self.initial
        for index in itertools.count():
            if self._interpreter.unroll_budget <= 0:
                self._out_of_budget = True
                break
            with self._interpreter.unrolling():
                passes.append(self._pass(index, carried))
            condition, *results = passes[-1].results()
            if index + 1 == self._limit or (condition.scalar is not None and not condition.scalar):
                return passes
            if condition.scalar is None:
                break
            carried = results[: len(carried)]
        return None

    def symbolic_trips(self) -> Dim:
        """The trip count, if it is a formula in the named dimensions."""
        limit = self._step.operand(0).partial if self._step.has(0) else None
        if not (limit and self._start and self._never_breaks):
            return None
        return _sizes.dim(_sizes.maximum(_sizes.size(limit[0]), 0))

    def control(self) -> Fact:
        """A fact whose origin is all that the trip count follows from."""
        parts = [*filter(None, self._step.operands[:2]), self.general.results()[0]]
        return Fact(origin=facts.merge_origins(part.origin for part in parts))

    def why_uncounted(self) -> str:
        label = node_label(self._step.node)
        if self._out_of_budget:
            return f"{label} has too many iterations to follow"
        if self._never_breaks and self._start and not self._step.has(0):
            return f"{label} never ends"
        bound = "" if self._limit in (None, 2**63 - 1) else f" (at most {self._limit:,})"
        return f"the trip count of {label}{bound} depends on {origins.describe(self.control())}"

    def _pass(self, index: int | None, carried: Sequence[Fact]) -> Run:
        body = self._step.bodies["body"]
        # Either may be declared as a vector of one element.
        shapes = [(1,) * len(value.shape or ()) for value in body.scope.graph.inputs[:2]]
        data = None if index is None else np.full(shapes[0], index, np.int64)
        origin = Origin((f"the iteration number of {node_label(self._step.node)}",))
        counter = Fact(ir.DataType.INT64, shapes[0], data, origin=origin)
        going = facts.of_array(np.full(shapes[1], True))
        return self._interpreter.run(body, [counter, going, *carried])


def _whole(limit: object) -> int | None:
    return max(limit, 0) if isinstance(limit, int) else None


def _scan(step: Step, interpreter: Interpreter) -> None:
    operands, states = body_operands(step), carried_count(step)
    batch: Dim = 1
    if _is_batched(step):
        batch = _extent(operands[-1], 0)
        operands = [_unstack(fact, 0) for fact in operands]
    scanned = list(zip(operands[states:], _axes(step, "scan_input_axes"), strict=False))
    slices = [_unstack(fact, axis) for fact, axis in scanned]
    extents = [_extent(fact, axis) for fact, axis in scanned]
    length = next((extent for extent in extents if isinstance(extent, int)), extents[0])

    def one_pass(carried: Sequence[Fact]) -> Run:
        return interpreter.run(step.bodies["body"], [*carried, *slices])

    run, _ = _settle(step, interpreter, operands[:states], one_pass, first=0)
    control = Fact(origin=facts.merge_origins(fact.origin for fact, _ in scanned))
    step.nested = Nested("loop", {"body": run}, ["body"])
    if isinstance(length, int) and isinstance(batch, int):
        step.nested.iterations = batch * length
    else:
        step.nested.unknown = control.origin.reason_unknown or "the scanned length is not known"
        step.nested.symbolic_iterations = _sizes.dim(_sizes.size(batch) * _sizes.size(length))

    outputs = run.results()
    stacked = zip(outputs[states:], _axes(step, "scan_output_axes"), strict=False)
    results = [*map(facts.join, operands[:states], outputs)]
    results += [_stack([fact], length, axis) for fact, axis in stacked]
    _finish(
        step, [_stack([f], batch, 0) for f in results] if _is_batched(step) else results, control
    )


def _sequence_map(step: Step, interpreter: Interpreter) -> None:
    operands, body = body_operands(step), step.bodies["body"]
    elements = [replace(f, wrappers=(), items=None) if f.wrappers else f for f in operands]
    run = interpreter.run(body, elements)
    step.nested = Nested("loop", {"body": run}, ["body"])
    step.results = [Fact(f.dtype, f.shape, wrappers=("sequence",)) for f in run.results()]
    if (items := operands[0].items) is None:
        step.nested.unknown = (
            operands[0].origin.reason_unknown or "the sequence's length is not known"
        )
    else:
        step.nested.iterations = len(items)
        columns = [f.items or [e] * len(items) for f, e in zip(operands, elements, strict=True)]
        if items and len(items) * len(run.steps) <= interpreter.unroll_budget:
            with interpreter.unrolling():
                passes = [interpreter.run(body, row) for row in zip(*columns, strict=False)]
            results = zip(*(each.results() for each in passes), strict=True)
            step.nested.passes = passes
            step.results = [rules.sequence_of(column, column[0]) for column in results]
    _finish(step, step.results, operands[0])


def _settle(
    step: Step,
    interpreter: Interpreter,
    initial: Sequence[Fact],
    one_pass: Callable[[Sequence[Fact]], Run],
    *,
    first: int,
) -> tuple[Run, bool]:
    """A run that holds for every iteration, and whether that took weaker facts than `initial`.

    The carried values are the body's results from `first` on. Each round forgets whatever an
    iteration changes, so this ends.
    """
    reason = f"a shape changes from one iteration of {node_label(step.node)} to the next"
    carried = list(initial)
    for round_ in itertools.count():
        if interpreter.is_over_budget:
            reason = f"{node_label(step.node)} is among too many nested loops to follow"
            return one_pass([fact.type_only().unknown_because(reason) for fact in carried]), True
        run = one_pass(carried)
        joined = [
            f.unknown_because(reason) for f in map(facts.join, carried, run.results()[first:])
        ]
        # No iteration follows a first one that fails.
        if round_ == 0 and run.fails():
            return run, False
        if all(old.key() == new.key() for old, new in zip(carried, joined, strict=True)):
            return run, round_ > 0
        carried = joined
    raise AssertionError


def _finish(step: Step, results: Sequence[Fact], control: Fact) -> None:
    assert step.nested is not None
    causes = Origin(control.origin.causes, control.origin.inputs)
    reason = step.nested.unknown or f"the iterations of {node_label(step.node)} differ in shape"
    step.results = [
        fact.with_origin(facts.merge_origins([fact.origin, causes])).unknown_because(reason)
        for fact in results
    ]


def _axes(step: Step, name: str) -> Iterator[int]:
    axes = step.attribute(name)
    is_given = name in step.attributes and step.attributes[name].type == ir.AttributeType.INTS
    return itertools.chain(axes if is_given else (), itertools.repeat(0))


def _extent(fact: Fact, axis: int) -> Dim:
    return fact.shape[axis] if fact.shape and -len(fact.shape) <= axis < len(fact.shape) else None


def _unstack(fact: Fact, axis: int) -> Fact:
    if not fact.shape:
        return fact.type_only()
    axis %= len(fact.shape)
    sliced = Fact(fact.dtype, fact.shape[:axis] + fact.shape[axis + 1 :])
    return sliced.with_origin(
        fact.origin._replace(reason_unknown=None) if sliced.is_static else fact.origin
    )


def _stack(slices: Sequence[Fact], count: Dim, axis: int) -> Fact:
    shape = facts.common_shape([fact.shape for fact in slices])
    if shape is not None:
        axis %= len(shape) + 1
        shape = (*shape[:axis], count, *shape[axis:])
    return Fact(slices[0].dtype, shape, origin=slices[-1].origin)


OPERATORS: dict[str, Callable[[Step, Interpreter], None]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
