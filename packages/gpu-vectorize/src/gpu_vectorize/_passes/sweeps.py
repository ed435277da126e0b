"""Splitting a kernel into sweeps along a row.

A `reduce` must see the whole row before anything can use its result, so a kernel runs as one sweep
per level of reduction and a last one for the results. A kernel without reductions is the case of a
single sweep. Either way, what is the same along the row is computed once, ahead of the sweep.

Softmax takes three. The exponentials are `kept` for the last, or computed again if that is cheaper:

    sweep 0    peak = reduce(maximum, x)
    sweep 1    e = exp(x - peak); total = reduce(add, e)
    sweep 2    result = e / total
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpu_vectorize._ir import Effect, Kernel, Op, Value
from gpu_vectorize._passes.dataflow import varying
from graph_protocol import backward_slice, flatten

# Computing a value from two streams takes one more load than reading a kept one.
_LOAD_COST = 5


@dataclass
class Sweep:
    """Run `before` once. Then for each element, fetch `inputs`, run `ops`, and save `kept`.

    An input is a parameter or a value that an earlier sweep kept. `reductions` take in their
    operands along the way. The last sweep has none, and stores the results instead.
    """

    before: list[Op] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    kept: list[Value] = field(default_factory=list)
    reductions: list[Op] = field(default_factory=list)


@dataclass(frozen=True)
class SweepPlan:
    """The sweeps of a kernel, and the ops and values that vary along the row."""

    sweeps: list[Sweep]
    varying: set[Op | Value]


def plan_sweeps(
    kernel: Kernel, moving: Iterable[Value], *, keep_above: float = math.inf
) -> SweepPlan:
    """Plan the sweeps, given the parameters that move along the row.

    A value that two sweeps need is computed again if that costs at most `keep_above`.
    """
    varies = varying(kernel, moving)
    graph = flatten(kernel)[kernel]
    sweeps, has_rows = [Sweep()], kernel.has_rows
    level: dict[Op | Value, int] = dict.fromkeys(kernel.arguments, 0)
    cost: dict[Value, int] = {}
    per_element: dict[Op, None] = {}
    for op in kernel.ops:
        reads = list(graph.reads(op))
        sources: list[Op | Value] = [*reads, *graph.after(op)]
        depth = max((level[source] for source in sources), default=0)
        # Checks keep program order only in kernels without reductions.
        waits = not has_rows and any(earlier in per_element for earlier in graph.after(op))
        if op.opcode == "reduce":
            sweeps[depth].reductions.append(op)
            depth += 1
            if depth == len(sweeps):
                sweeps.append(Sweep())
        elif (
            waits or op.opcode == "scan" or any(value in varies or value in cost for value in reads)
        ):
            per_element[op] = None
            total = op.cost + max((cost.get(value, 0) for value in reads), default=0)
            total += _LOAD_COST * (len(varies.intersection(reads)) > 1)
            cost.update(dict.fromkeys(op.results, total))
        else:
            sweeps[depth].before.append(op)
        level.update(dict.fromkeys((op, *op.results), depth))

    effects = [op for op in per_element if op.effect == Effect.WRITES]
    keeper: dict[Value, Sweep] = {}
    for sweep in sweeps:
        wanted = [value for op in sweep.reductions for value in op.operands] or list(kernel.results)
        always = [] if sweep.reductions else effects
        wanted += (value for op in always for value in graph.reads(op))
        given = [v for op in kernel.ops for v in op.results if v not in cost or v in keeper]
        part = backward_slice(graph, wanted, stop=given)
        chosen = {*part.nodes, *always}
        sweep.ops = [op for op in per_element if op in chosen]
        sweep.inputs = [value for value in part.inputs if value in varies]
        for value in sweep.inputs:
            if value in keeper and value not in keeper[value].kept:
                keeper[value].kept.append(value)
        for op in sweep.ops:
            for value in op.results:
                if value in varies and cost[value] > keep_above:
                    keeper.setdefault(value, sweep)
    return SweepPlan(sweeps, varies)
