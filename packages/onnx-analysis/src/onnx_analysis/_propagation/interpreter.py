"""Running a model on facts in place of tensors.

A fact is a type and a shape, and for a small tensor its elements. Sizes may be symbols:

    x                          float[N, 6]
    s = Shape(x)               int64[2], with the elements N and 6
    n = Slice(s, [0], [1])     int64[1], with the element N
    k = Concat(n, [2, 3])      int64[3], with the elements N, 2 and 3
    y = Reshape(x, k)          float[N, 2, 3]
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import onnx_ir as ir

from onnx_analysis._calls import (
    MAX_DEPTH,
    MAX_INLINED,
    bind_attributes,
    bind_operands,
    resolve_attributes,
    too_deep,
    too_many_calls,
)
from onnx_analysis._graph import OnnxGraph, default_attributes, graphs_of, node_label, operator_name
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation import contrib, control, facts, origins, rules
from onnx_analysis._propagation.facts import Fact
from onnx_analysis._propagation.operators import Operators, attempt, schema
from onnx_analysis._propagation.pins import Pins
from onnx_analysis._propagation.run import MALFORMED, Call, Closure, Nested, Run, Step, Unknown
from onnx_analysis._sizes import Mismatch

# The most nodes that are visited to follow loops one iteration at a time.
UNROLL_BUDGET = 50_000
# The most nodes that calls add before one that repeats an earlier call takes over its run.
CALL_BUDGET = 20_000


def propagate(program: ModelIndex, pins: Pins | None = None) -> Run:
    """The run of the main graph. An invalid model gives gaps and faults, not an exception."""
    pins = pins or Pins(program)
    inputs = [pins.input_fact(value) for value in program.main.graph.inputs]
    return Interpreter(program, pins).run(Closure(program.main, None), inputs)


class Interpreter:
    def __init__(self, program: ModelIndex, pins: Pins) -> None:
        self._program = program
        self._pins = pins
        self._operators = Operators()
        self._recursive = set(program.recursive)
        self._depth = 0
        self._visits = 0
        self._unrolling = 0
        # Nested loops multiply their passes, so at some point they must settle for less.
        written = sum(len(scope.nodes()) for scope in program.scopes)
        followed = min(program.expanded_size(inlining=False), written + CALL_BUDGET)
        self._visit_budget = 4 * followed + 2 * UNROLL_BUDGET
        self._call_budget = written + CALL_BUDGET
        self._calls: dict[Hashable, Run] = {}
        self.unroll_budget = UNROLL_BUDGET

    @property
    def is_over_budget(self) -> bool:
        return self._visits > self._visit_budget

    @contextmanager
    def unrolling(self) -> Iterator[None]:
        """Charge the nodes visited in this block to `unroll_budget`."""
        self._unrolling += 1
        yield
        self._unrolling -= 1

    def run(self, body: Closure, arguments: Sequence[Fact | None], call: Call | None = None) -> Run:
        """One pass over `body`. With `call`, it is a function, whose arguments may be omitted."""
        scope, outer = body
        self._enter(scope)
        run = Run(scope, call if outer is None else outer.call, {})
        self._bind(run, outer, arguments, is_function=call is not None)
        opsets = self._program.opsets(scope)
        for node in self._program.order(scope):
            step = self._prepare(node, run, opsets)
            self._perform(step, run)
            self._record(step, run)
        self._depth -= 1
        return run

    def declared(self, value: ir.Value) -> Fact:
        return facts.substitute(facts.declared(value), self._pins.symbols)

    def _enter(self, scope: OnnxGraph) -> None:
        cost = len(scope.nodes()) + 1
        self._depth += 1
        self._visits += cost
        self.unroll_budget -= cost if self._unrolling else 0
        if self._depth > MAX_DEPTH:
            raise too_deep()
        if self._visits > 2 * self._visit_budget + MAX_INLINED:
            raise too_many_calls()

    def _bind(
        self, run: Run, outer: Run | None, arguments: Sequence[Fact | None], *, is_function: bool
    ) -> None:
        graph = run.scope.graph
        if outer is not None:
            captures = self._program.captures[run.scope]
            run.facts.update({value: outer.fact(value) for value in captures})
            run.omitted = outer.omitted
        for value in graph.initializers.values():
            if value.const_value is not None:
                run.facts[value] = facts.of_tensor(value.const_value)
        for value, fact in bind_operands(graph.inputs, arguments).items():
            if fact is None and is_function:
                run.omitted.add(value)
            elif fact is not None and fact.dtype != facts.UNDEFINED:
                run.facts[value] = fact
            elif fact is not None or value not in run.facts:
                fact = facts.fill(fact or Fact(), self.declared(value))
                run.facts[value] = fact.unknown_because(
                    f"the shape of {value.name!r} is not declared"
                )

    def _prepare(self, node: ir.Node, run: Run, opsets: Mapping[str, int]) -> Step:
        attributes: dict[str, ir.Attr] = {}
        bodies: dict[str, Closure] = {}
        own: Mapping[str, Closure] = {
            key: Closure(body, run) for key, body in run.scope.bodies.get(node, {}).items()
        }
        arguments = resolve_attributes(node.attributes.values(), own, run.call or {})
        for name, (given, closures) in arguments.items():
            if given.value is None:
                continue
            attributes[name] = (
                given if given.name == name else ir.Attr(name, given.type, given.value)
            )
            for key, _ in graphs_of(given):
                bodies[name + key.removeprefix(given.name)] = closures[key]
        operands = [None if v is None or v in run.omitted else run.fact(v) for v in node.inputs]
        return Step(node, operator_name(node), opsets, attributes, bodies, operands)

    def _perform(self, step: Step, run: Run) -> None:
        function = self._program.callee(step.node)
        if function is not None and function not in self._recursive:
            self._call(step, function)
        elif step.op in control.OPERATORS and control.is_well_formed(step):
            control.OPERATORS[step.op](step, self)
        else:
            self._compute(step)
            step.results = origins.trace(step, run, self._operators)
            if step.bodies:
                runs = {key: self.run(body, ()) for key, body in step.bodies.items()}
                unknown = f"how often {node_label(step.node)} runs its graphs is not known"
                step.nested = Nested("graph", runs, list(runs), unknown=unknown)

    def _call(self, step: Step, function: ir.Function) -> None:
        graphs: Mapping[str, Closure] = {
            key: Closure(graph, None) for key, graph in self._program.defaults[function].items()
        }
        given = resolve_attributes(step.attributes.values(), step.bodies, None)
        call = bind_attributes(default_attributes(function), graphs, given)
        body, operands = Closure(self._program.functions[function], None), step.operands
        if self._call_budget < -CALL_BUDGET:
            # The calls all differ. With less known of their operands, they begin to repeat.
            reason = f"{node_label(step.node)} is among too many calls to follow"
            operands = [fact and fact.type_only().unknown_because(reason) for fact in operands]
        key = (
            function,
            *(fact and (fact.key(), fact.origin) for fact in operands),
            *((name, id(attribute.value)) for name, attribute in step.attributes.items()),
            *step.bodies.items(),
        )
        if self._call_budget < 0 and key in self._calls:
            run, note = self._calls[key], "repeats an earlier call"
            step.nested = Nested("function", {}, [], passes=[run], note=note)
        else:
            self._call_budget -= len(body.scope.nodes())
            run = self._calls[key] = self.run(body, operands, call)
            step.nested = Nested("function", {function.name: run}, [function.name])
        step.results = run.results()

    def _compute(self, step: Step) -> None:
        count = len(step.node.outputs)
        if step.op == "Constant" and (fact := rules.constant(step)):
            step.results = [fact]
        elif schema(step) is None or step.op in control.OPERATORS:
            rule = contrib.RULES.get(step.op)
            step.fault = contrib.attribute_fault(step) if rule else None
            try:
                step.results = attempt(rule, step) if rule and not step.fault else ()
            except Mismatch as error:
                step.fault = step.mismatch(error)
            step.results = [*step.results, *[Fact()] * count][:count]
        else:
            step.results, step.fault = self._operators.apply(step)
            if step.op in rules.RULES and not step.fault:
                with suppress(Unknown, *MALFORMED):
                    step.results = [rules.RULES[step.op](step, step.results[0])]

    def _record(self, step: Step, run: Run) -> None:
        node = step.node
        results = [*step.results, *[Fact()] * len(node.outputs)][: len(node.outputs)]
        for index, value in enumerate(node.outputs):
            if not value.name:
                continue
            fact = results[index]
            if fact.dtype == facts.UNDEFINED or not fact.is_static:
                fact = self._fall_back(step, value, fact)
            if value in self._pins and run.scope == self._program.main:
                fact = self._pins.apply(value, fact)
            run.facts[value] = results[index] = fact
            run.exact = run.exact and fact.is_static
        step.results = results
        run.steps[node] = step
        if step.fault:
            run.faults.append(step)
        if step.nested:
            run.nested[node] = step.nested
            run.exact = run.exact and step.nested.is_exact()

    def _fall_back(self, step: Step, value: ir.Value, fact: Fact) -> Fact:
        """Use what the model declares, where inference has nothing to go on.

        Declared sizes are often left over from the exporter's example input, so they never stand in
        for a size that is open only because an operand's is.
        """
        declared = self.declared(value)
        is_stuck = not step.nested and not any(f and f.origin.reason_unknown for f in step.operands)
        if step.fault or not (is_stuck or fact.dtype == facts.UNDEFINED):
            declared = declared.type_only()
        elif self._pins.is_cautious and declared.shape is not None:
            declared = replace(declared, shape=(None,) * len(declared.shape))
        fact = facts.fill(fact, declared)
        if fact.is_static:
            return fact.with_origin(fact.origin._replace(reason_unknown=None))
        return fact.unknown_because(f"the shape of {value.name!r} is not known")
