"""Making each counted loop one command, whose body is a plan of its own.

The passes have seen the body as part of the graph. Here it is cut out. Its plan updates the states
in place, writes one element of each stack, and takes all that it reads from outside as inputs.

    before                              after
    h = carried h0                      state = copy h0
    y = tanh(h @ w + sliced x)          stack, arena = empty, empty
    loop h, y                           done = repeat<body> state, x, w, stack, arena
    ys = stacked loop, y                ys = overwritten stack, done
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpu_vectorize._ir import u8
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Carried,
    Element,
    Empty,
    Final,
    Input,
    Iterations,
    Loop,
    Node,
    Overwritten,
    Repeat,
    Scatter,
    Sliced,
    Stacked,
)
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.schedule.plan import Plan, Program


@dataclass(eq=False)
class _Body:
    """`inputs` has a placeholder for each node whose memory the body is given."""

    inputs: dict[Node, Node] = field(default_factory=dict)
    copies: dict[Node, Node] = field(default_factory=dict)

    def view(self, x: Tensor) -> Tensor:
        """The same elements inside the body."""
        node = x.node
        if node not in self.copies and node not in self.inputs:
            if isinstance(node, Address):
                self.copy(node)
            elif _takes_no_memory(node):
                self.copies[node] = node
            else:
                self.inputs[node] = ops.placeholder(node.type, node.shape, node.strides).node
        return Tensor(self.copies.get(node) or self.inputs[node], x.shape, x.strides, x.offset)

    def copy(self, node: Node) -> None:
        self.copies[node] = node.with_operands(tuple(map(self.view, node.operands)))


def _takes_no_memory(node: Node) -> bool:
    """A number, an index or a fill."""
    return not (node.operands or isinstance(node, Input | Empty))


def outline_loops(graph: TensorGraph, schedule: Callable[[Program], Plan]) -> TensorGraph:
    """Replace each `Loop` by a `Repeat`. An inner loop comes first, and so becomes plain nodes."""
    if not any(isinstance(node, Loop) for node in graph.nodes()):
        return graph
    stacks: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes():
        if isinstance(node, Stacked):
            stacks[node.operands[0].node].append(node)
    buffers: dict[Node, Node] = {}  # of each state and each stack

    def rule(node: Node, translate: Translate) -> Tensor | None:
        if isinstance(node, Loop):
            for stack in stacks[node]:
                buffers[stack] = Empty(stack.type, stack.shape, stack.strides, ())
            written = [(buffers[x], translate(x.operands[1])) for x in stacks[node]]
            operands = list(map(translate, node.operands))
            updates = {x.node: y for x, y in zip(operands[::2], operands[1::2], strict=True)}
            buffers.update({x: ops.copy(x.operands[0], x.strides).node for x in updates})
            return _repeat(node.iterations, updates, written, buffers, schedule).whole
        if isinstance(node, Final | Stacked):
            loop, value = map(translate, node.operands)
            buffer = buffers[value.node if isinstance(node, Final) else node]
            return Overwritten(node.type, node.shape, node.strides, (buffer.whole, loop)).whole
        return None

    return rewrite(graph, rule)


def _repeat(
    iterations: Iterations,
    updates: dict[Node, Tensor],
    written: Sequence[tuple[Node, Tensor]],
    buffers: dict[Node, Node],
    schedule: Callable[[Program], Plan],
) -> Repeat:
    """`updates` has each state's next value, and `written` each stack with its element."""
    body = _Body()
    for state in updates:
        body.view(state.whole)
    for node in _varying(TensorGraph([*updates.values(), *(x for _, x in written)]), iterations):
        body.copy(node)
    outputs = [(body.view(x), stack.strides[1:]) for stack, x in written]
    contents = {body.inputs[state]: body.view(x) for state, x in updates.items()}
    plan = schedule(Program(list(body.inputs.values()), outputs, contents))

    arguments = []
    for node in body.inputs:
        if isinstance(node, Sliced) and node.iterations is iterations:
            (x,) = node.operands
            arguments.append(Element(x.node, x.offset, x.strides[:1]))
        else:
            arguments.append(Element(buffers[node] if node in updates else node, 0, (0,)))
    arguments += (Element(stack, 0, stack.strides[:1]) for stack, _ in written)
    arguments.append(Element(Empty(u8, (plan.arena_bytes + 1,), (1,), ()), 0, (0,)))
    overwritten = [*(buffers[x] for x in updates), *(x for x, _ in written), arguments[-1].node]
    operands = tuple(x.whole for x in dict.fromkeys([*overwritten, *(x.node for x in arguments)]))
    numbers = {x.node: n for n, x in enumerate(operands)}
    accesses = [(numbers[x.node], x.offset, x.strides[0]) for x in arguments]
    return Repeat(u8, (), (), operands, iterations.count, len(overwritten), accesses, plan)


def _varying(graph: TensorGraph, iterations: Iterations) -> list[Node]:
    """The nodes that each iteration computes. What one of them overwrites must be made anew too."""
    sources = {
        node
        for node in graph.nodes()
        if isinstance(node, Carried | Sliced) and node.iterations is iterations
    }
    found = set[Node](sources)
    for node in graph.nodes():
        if any(x.node in found for x in node.operands):
            found.add(node)
            count = node.overwrites if isinstance(node, Repeat) else isinstance(node, Scatter)
            found.update(x.node for x in node.operands[:count])
    return [node for node in graph.nodes() if node in found and node not in sources]
