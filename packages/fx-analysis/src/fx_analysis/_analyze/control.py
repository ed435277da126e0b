"""How each operator that holds graphs runs them. To add one, add a row to `_OPERATORS`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import fx

import graph_protocol as gp
from fx_analysis._analyze.amounts import Amount, Unknown, amount, excess, known
from fx_analysis._effects import effects
from fx_analysis._graph import FxGraph
from fx_analysis._nodes import attribute, bodies, example, nodes_in, op_name, tensors_in
from fx_analysis._private import disable_current_modes, pytree

Values: TypeAlias = dict[fx.Node, Any]

_MAX_ITERATIONS = 100_000
_MAX_COUNTER_ELEMENTS = 64
_DECIDED_BY_DATA = Unknown("the loop's iterations depend on the data")


@dataclass(frozen=True)
class Body:
    """A nested graph and its arguments. Those at the positions `sliced` lose their first axis."""

    name: str
    graph: fx.Graph
    kind: Literal["branch", "loop", "function"]
    operands: Sequence[Any]
    sliced: range = range(0)
    iterations: Amount = 1
    taken: bool | None = True


def bodies_run_by(node: fx.Node, values: Values) -> list[Body]:
    """The graphs that `node` runs, given its operands' values. Empty if that is not understood."""
    held = bodies(node)
    if node.op == "call_module":
        return [Body(name, graph, "function", node.args) for name, graph in held.items()]
    return _OPERATORS[op_name(node)](node, values) if held and op_name(node) in _OPERATORS else []


def _body(holder: Any, kind: Any, operands: Sequence[Any], **details: Any) -> Body:
    return Body(str(holder.target), attribute(holder).graph, kind, operands, **details)


def _cond(node: fx.Node, values: Values) -> list[Body]:
    predicate, if_true, if_false, operands = list[Any](node.args[:4])
    decided = _constant(fx.map_arg(predicate, values.__getitem__))
    taken = (None, None) if decided is None else (bool(decided), not decided)
    return [
        _body(if_true, "branch", operands, taken=taken[0]),
        _body(if_false, "branch", operands, taken=taken[1]),
    ]


def _while_loop(node: fx.Node, values: Values) -> list[Body]:
    test, step, carried, extra = list[Any](node.args[:4])
    operands = [*carried, *extra]
    start = [fx.map_arg(operand, values.__getitem__) for operand in operands]
    with disable_current_modes():
        count = _count_iterations(attribute(test).graph, attribute(step).graph, start)
    tests = count if isinstance(count, Unknown) else count + 1
    return [
        _body(test, "loop", operands, iterations=tests),
        _body(step, "loop", operands, iterations=count),
    ]


def _scan(node: fx.Node, values: Values) -> list[Body]:
    combine, initial, xs, extra = list[Any](node.args[:4])
    sliced = range(len(initial), len(initial) + len(xs))
    count = amount(values[xs[0]].shape[0])
    return [_body(combine, "loop", [*initial, *xs, *extra], sliced=sliced, iterations=count)]


def _associative_scan(node: fx.Node, values: Values) -> list[Body]:
    combine, xs, extra = list[Any](node.args[:3])
    count = excess(amount(values[xs[0]].shape[0]), 1)
    return [_body(combine, "loop", [*xs, *xs, *extra], sliced=range(2 * len(xs)), iterations=count)]


def _map(node: fx.Node, values: Values) -> list[Body]:
    function, xs, extra = list[Any](node.args[:3])
    count = amount(values[xs[0]].shape[0])
    return [_body(function, "loop", [*xs, *extra], sliced=range(len(xs)), iterations=count)]


def _call(position: int, settings: int = 0) -> Callable[[fx.Node, Values], list[Body]]:
    """An operator that calls its argument at `position` once, on all after it but `settings`."""
    first = position + 1 + settings
    return lambda node, values: [_body(node.args[position], "function", node.args[first:])]


_OPERATORS = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "associative_scan": _associative_scan,
    "map_impl": _map,
    "invoke_subgraph": _call(0, settings=1),
    "tag_activation_checkpoint": _call(0),
    "wrap": _call(0),
    "wrap_with_autocast": _call(4),
    "wrap_with_set_grad_enabled": _call(1),
}


def _constant(value: Any) -> Any:
    """The real value of a number or of a fake tensor made from constants, or None."""
    if isinstance(value, torch.Tensor):
        return getattr(value, "constant", None)
    return value if isinstance(value, int | float) else None


def _count_iterations(test: fx.Graph, step: fx.Graph, start: list[Any]) -> Amount:
    """Run, for real, only the scalar arithmetic that decides when a `while_loop` stops."""
    (condition,), updates = _results(test), _results(step)
    test_nodes, needed = _needs(test, [condition])
    while True:
        carried = [i for i in needed if i < len(updates)]
        step_nodes, more = _needs(step, [updates[i] for i in carried])
        if needed >= more:
            break
        needed |= more
    state = {i: _constant(start[i]) for i in needed}
    if any(v is None for v in state.values()) or not all(map(_is_cheap, test_nodes + step_nodes)):
        return _DECIDED_BY_DATA
    state = pytree.tree_map_only(torch.Tensor, torch.clone, state)
    for count in range(_MAX_ITERATIONS):
        if not _evaluate(test, test_nodes, state, condition):
            return count
        state |= _evaluate(step, step_nodes, state, {i: updates[i] for i in carried})
    return Unknown(f"the loop runs at least {_MAX_ITERATIONS:,} times")


def _results(graph: fx.Graph) -> list[Any]:
    return pytree.tree_leaves(graph.output_node().args)


def _needs(graph: fx.Graph, results: list[Any]) -> tuple[list[fx.Node], set[int]]:
    """The nodes that compute `results`, and the positions of the arguments that they read."""
    found = gp.backward_slice(FxGraph(graph), nodes_in(results))
    positions = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    attributes = [node for node in found.inputs if node not in positions]
    return [*attributes, *found.nodes], {positions[n] for n in found.inputs if n in positions}


def _is_cheap(node: fx.Node) -> bool:
    sizes = [known(amount(tensor.numel())) for tensor in tensors_in(example(node))]
    small = all(size is not None and size <= _MAX_COUNTER_ELEMENTS for size in sizes)
    found = effects(node)
    safe = not (found.random or found.observable or found.writes_state or bodies(node))
    return small and safe and node.op != "call_module"


def _evaluate(graph: fx.Graph, nodes: list[fx.Node], state: dict[int, Any], results: Any) -> Any:
    placeholders = graph.find_nodes(op="placeholder")
    values = {placeholders[i]: value for i, value in state.items()}
    for node in nodes:
        if node.op == "get_attr":
            values[node] = pytree.tree_map_only(torch.Tensor, torch.clone, attribute(node))
        else:
            values[node] = call(node, values)
    return fx.map_arg(results, values.__getitem__)


def call(node: fx.Node, values: Values) -> Any:
    """Run one call on its operands' values."""
    args, kwargs = list[Any](fx.map_arg((node.args, node.kwargs), values.__getitem__))
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    function: Any = attribute(node) if node.op == "call_module" else node.target
    return function(*args, **kwargs)
