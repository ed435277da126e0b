"""Effects across a graph: which nodes share memory, and which must keep their order.

v = x.view(-1)      `v` and `x` are one place
a = x + 1
v.zero_()           follows `a`, which reads the place, though it does not use `a`
b = x * 2           follows the write
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from torch import fx

from fx_analysis._calls import NOTHING, Effects, call_effects, has_hooks, unknown_effects
from fx_analysis._nodes import CALLS, attribute, bodies, holds_graph, op_name

# A set of values that may share memory goes by one of its nodes, or by `OUTSIDE`. The generator and
# the world that assertions act on are ordered as if they were memory.
Place: TypeAlias = fx.Node | str
OUTSIDE, _GENERATOR, _WORLD = "outside", "generator", "world"

# Run no times, these return their operands.
_LOOPS = frozenset({"scan", "while_loop", "while_loop_stack_output"})
# Operators that do nothing but run their bodies.
_TRANSPARENT = _LOOPS | {
    "associative_scan",
    "cond",
    "flex_attention",
    "invoke_subgraph",
    "map_impl",
    "tag_activation_checkpoint",
    "wrap",
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
}


def effects(node: fx.Node) -> Effects:
    """What `node` may do besides computing its result, including all that its bodies do."""
    if node.op not in CALLS:
        return NOTHING
    held = [Memory(body) for body in bodies(node).values()]
    if not held:
        return call_effects(node)
    inner = [found for memory in held for found in memory.effects.values()]
    is_module = node.op == "call_module"
    opaque = has_hooks(attribute(node)) if is_module else op_name(node) not in _TRANSPARENT
    if opaque or any(found.unknown for found in inner) or any(map(_may_return_state, held)):
        return unknown_effects(node)
    operands = tuple(node.all_input_nodes)
    writes = any(OUTSIDE in memory.written(n) for memory in held for n in memory.effects)
    aliases = op_name(node) in _LOOPS or any(memory.returns_outside() for memory in held)
    return Effects(
        writes=operands if writes else (),
        aliases=operands if aliases else (),
        writes_state=writes and any(memory.has_state() for memory in held),
        random=any(found.random for found in inner),
        observable=any(found.observable for found in inner),
    )


def _may_return_state(memory: Memory) -> bool:
    attributes = memory.graph.find_nodes(op="get_attr")
    return memory.returns_outside() and not all(map(holds_graph, attributes))


class Memory:
    """The effects of one graph's calls, and the places in memory that they touch.

    A caller may pass one tensor twice, or a view of a parameter. So all inputs and attributes are
    one place, `OUTSIDE`, along with anything that an unknown call has seen.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.effects = {node: effects(node) for node in graph.nodes if node.op in CALLS}
        self._leader: dict[Place, Place] = {
            node: OUTSIDE
            for node in graph.nodes
            if node.op not in CALLS or self.effects[node].unknown
        }
        for node, found in self.effects.items():
            for operand in found.aliases:
                self._join(node, operand)

    def place(self, value: Place) -> Place:
        path = []
        while value in self._leader:
            path.append(value)
            value = self._leader[value]
        self._leader.update(dict.fromkeys(path, value))
        return value

    def read(self, node: fx.Node) -> list[Place]:
        places = [self.place(operand) for operand in node.all_input_nodes]
        return [*places, OUTSIDE] if node.op == "call_module" else places

    def written(self, node: fx.Node) -> list[Place]:
        found = self.effects.get(node, NOTHING)
        flags = {OUTSIDE: found.writes_state, _GENERATOR: found.random, _WORLD: found.observable}
        return [*map(self.place, found.writes), *(place for place in flags if flags[place])]

    def escapes(self, node: fx.Node) -> bool:
        """Whether the node changes anything that outlasts the graph's own values."""
        return any(isinstance(place, str) for place in self.written(node))

    def returns_outside(self) -> bool:
        return any(OUTSIDE in self.read(node) for node in self.graph.find_nodes(op="output"))

    def has_state(self) -> bool:
        return any(node.op in ("get_attr", "call_module") for node in self.graph.nodes)

    def last_writes(self) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
        """Each node, with the latest earlier write to each place that it reads."""
        writer: dict[Place, fx.Node] = {}
        for node in self.graph.nodes:
            yield node, [writer[place] for place in self.read(node) if place in writer]
            writer.update(dict.fromkeys(self.written(node), node))

    def ordering_edges(self, order: Iterable[fx.Node]) -> dict[fx.Node, tuple[fx.Node, ...]]:
        """The earlier calls that each must follow, for any schedule to behave as `order` does.

        A read follows the last write to its place, and a write also follows the reads since then.
        Every node reads the place None, and an unknown call writes it, so nothing moves across one.
        """
        if all(found.pure for found in self.effects.values()):
            return {}
        writer: dict[Place | None, fx.Node] = {}
        readers: defaultdict[Place | None, list[fx.Node]] = defaultdict(list)
        edges = {}
        for node in order:
            found = self.effects[node]
            read: list[Place | None] = [*self.read(node), None]
            written = [] if found.pure else [*self.written(node), *[None] * found.unknown]
            earlier = [writer[place] for place in (*read, *written) if place in writer]
            for place in written:
                earlier += readers.pop(place, ())
                writer[place] = node
            for place in read:
                readers[place].append(node)
            if earlier:
                edges[node] = tuple(dict.fromkeys(earlier))
        return edges

    def _join(self, a: Place, b: Place) -> None:
        a, b = self.place(a), self.place(b)
        if a != b:
            child, leader = (b, a) if a == OUTSIDE else (a, b)
            self._leader[child] = leader
