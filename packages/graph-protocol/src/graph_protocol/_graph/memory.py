"""When each value is alive, and how much memory that takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic

from graph_protocol._graph.edges import Edges
from graph_protocol._graph.order import sorted_numbers
from graph_protocol._graph.protocol import Graph, N, V


@dataclass(frozen=True)
class MemoryProfile(Generic[N, V]):
    """The memory that one run of a graph takes.

    `timeline` gives the bytes in use while each node runs, in running order. An entry is None if it
    includes an unknown size; so then is `peak_bytes`, and `unknown` lists the values of that kind.
    `peak_values` own the memory in use at `peak_node`, the first node where the known sizes peak.
    """

    timeline: dict[N, int | None]
    peak_bytes: int | None
    peak_node: N | None
    peak_values: tuple[V, ...]
    unknown: tuple[V, ...]


def live_ranges(
    graph: Graph[N, V],
    *,
    aliases: Callable[[V], Iterable[V]] | None = None,
    free_inputs: bool = False,
) -> dict[V, range]:
    """The steps of `topological_order(graph)` during which each of its own values must exist.

    A value lives from its definition to its last use, captures included, and an output to the end.
    So does an input, which the caller holds, unless `free_inputs`. `aliases(value)` gives earlier
    values whose memory `value` shares; they live as long as it does. A graph without nodes counts
    as one step.
    """
    edges = Edges(graph)
    return _ranges(edges.graph, edges.named(sorted_numbers(edges)), aliases, free_inputs)


def memory_profile(
    graph: Graph[N, V],
    size: Callable[[V], int | None],
    *,
    aliases: Callable[[V], Iterable[V]] | None = None,
    extra: Callable[[N], int | None] | None = None,
    free_inputs: bool = False,
) -> MemoryProfile[N, V]:
    """The memory in use at each step of `live_ranges`, and its peak.

    `size(value)` is in bytes, or None if unknown. A value that has aliases takes no memory of its
    own, and neither does one captured from outside `graph`. `extra(node)` is what a node needs only
    while it runs, such as the peak of the graphs that it holds.
    """
    edges = Edges(graph)
    order = edges.named(sorted_numbers(edges))
    ranges = _ranges(edges.graph, order, aliases, free_inputs)
    sizes = {v: size(v) for v in ranges if ranges[v] and not (aliases and tuple(aliases(v)))}
    blocks = [(ranges[value], nbytes) for value, nbytes in sizes.items()]
    if extra:
        blocks += [(range(step, step + 1), extra(node)) for step, node in enumerate(order)]

    steps = len(order) or 1
    known = _totals(steps, ((span, nbytes) for span, nbytes in blocks if nbytes))
    unknown = _totals(steps, ((span, 1) for span, nbytes in blocks if nbytes is None))
    peak = known.index(max(known))
    return MemoryProfile(
        timeline={node: None if unknown[i] else known[i] for i, node in enumerate(order)},
        peak_bytes=None if any(unknown) else known[peak],
        peak_node=order[peak] if order else None,
        peak_values=tuple(v for v, nbytes in sizes.items() if nbytes != 0 and peak in ranges[v]),
        unknown=tuple(value for value, nbytes in sizes.items() if nbytes is None),
    )


def _ranges(
    flat: Graph[N, V],
    order: list[N],
    aliases: Callable[[V], Iterable[V]] | None,
    free_inputs: bool,
) -> dict[V, range]:
    end = len(order) or 1
    start = dict.fromkeys(flat.inputs(), 0)
    stop = dict.fromkeys(start, 0)
    for step, node in enumerate(order):
        for value in flat.reads(node):
            stop[value] = step + 1
        for value in flat.defines(node):
            start[value], stop[value] = step, step + 1
    stop.update(dict.fromkeys(flat.outputs(), end))
    if not free_inputs:
        stop.update(dict.fromkeys(flat.inputs(), end))
    if aliases:
        # Latest first, so that a view of a view reaches the owner in one sweep.
        for value in reversed(start):
            for base in aliases(value):
                stop[base] = max(stop.get(base, 0), stop[value])
    return {value: range(first, stop[value]) for value, first in start.items()}


def _totals(steps: int, blocks: Iterable[tuple[range, int]]) -> list[int]:
    change = [0] * (steps + 1)
    for span, amount in blocks:
        change[span.start] += amount
        change[span.stop] -= amount
    return list(accumulate(change[:steps]))
