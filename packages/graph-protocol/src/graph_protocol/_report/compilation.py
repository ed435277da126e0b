"""Adding to a report what a compiler made of the model.

The compiler names the nodes that each launch computes. The rest follows from the report's graph,
whatever the format. In `matmul -> transpose -> relu`, one launch names `matmul` and `relu`. It gets
the transpose too, which became its index arithmetic, and the MACs of `matmul`. As it never stores
the product, the region saves a write and a read of that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from graph_protocol._report.rows import Compilation, KernelRow, NodeRow, RegionRow, Report


class Launch(NamedTuple):
    """A kernel, with the nodes whose results it `stored`. A copy does none of their work."""

    row: KernelRow
    stored: Collection[int] = ()
    role: Literal["copy", "loop", "product"] = "loop"


def uncompiled(report: Report, reason: str) -> Report:
    return replace(report, regions=(), compilation=Compilation(unknown=reason))


def compiled(
    report: Report,
    regions: Iterable[Collection[int]],
    fallbacks: Mapping[int, str],
    launches: Sequence[Launch],
    *,
    seconds: float | None = None,
    unknown: str | None = None,
) -> Report:
    """`report` with these regions in place of its own. `unknown` says why launches are missing."""
    members = [tuple(sorted(region)) for region in regions if region]
    homes = _homes(report, launches, {node for region in members for node in region})
    kernels = tuple(_kernels(report, launches, homes))
    computed = {node for launch in launches for node in launch.row.nodes}
    unstored = computed.difference(*(launch.stored for launch in launches))

    def saving(region: Sequence[int]) -> int | None:
        if unknown and computed.isdisjoint(region):
            return None
        return 2 * sum(_result_bytes(report.nodes[n]) for n in region if n in unstored)

    nodes = [
        replace(node, kernel=homes.get(n), fallback=fallbacks.get(n))
        for n, node in enumerate(report.nodes)
    ]
    report = replace(
        report,
        nodes=tuple(nodes),
        regions=tuple(RegionRow(nodes=region, saved_bytes=saving(region)) for region in members),
        compilation=Compilation(kernels=kernels, seconds=seconds, unknown=unknown),
    )
    return report if seconds is None else _with_times(report, kernels)


def operator_launch(report: Report, nodes: Sequence[int], runner: str) -> KernelRow:
    """Nodes that another library runs. Each is taken to read its inputs and write its results."""
    rows = [report.nodes[node] for node in nodes]
    sizes = [t.nbytes for row in rows for t in (*row.inputs, *row.outputs) if t.name]
    return KernelRow(
        name="_".join(dict.fromkeys(row.op for row in rows)),
        nodes=tuple(nodes),
        runner=runner,
        nbytes=_total(sizes),
    )


def _homes(report: Report, launches: Sequence[Launch], inside: set[int]) -> dict[int, int]:
    """The launch that does most of each node's work, by position.

    A node that none names, such as a view or part of a pattern, joins its first reader's.
    """
    homes: dict[int, int] = {}
    by_work = sorted(
        enumerate(launches), key=lambda x: (x[1].role == "product", x[1].row.nbytes or 0)
    )
    for position, launch in by_work:
        if launch.role != "copy":
            homes |= dict.fromkeys(launch.row.nodes, position)
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for edge in report.edges:
        if edge.kind != "order" and edge.target in inside:
            readers[edge.source].append(edge.target)
    owners = {scope.owner for scope in report.scopes}
    for node in sorted((_varying(report) & inside) - homes.keys() - owners, reverse=True):
        if found := [homes[reader] for reader in readers[node] if reader in homes]:
            homes[node] = min(found)
    return homes


def _varying(report: Report) -> set[int]:
    """The nodes that depend on the contents of an input. The others are folded away."""
    values, nodes = {tensor.id for tensor in report.inputs}, set()
    returned = {t.id: scope.owner for scope in report.scopes for t in scope.outputs}
    for index, node in enumerate(report.nodes):
        is_known = all(tensor.contents is not None for tensor in node.outputs)
        if not is_known and any(t.id in values for t in node.inputs if t.id is not None):
            nodes.add(index)
            holder: int | None = index
            while holder is not None:
                results = [tensor.id for tensor in report.nodes[holder].outputs]
                values.update(results)
                holder = next((returned[x] for x in results if x in returned), None)
    return nodes


def _kernels(
    report: Report, launches: Sequence[Launch], homes: Mapping[int, int]
) -> Iterator[KernelRow]:
    residents: defaultdict[int, list[int]] = defaultdict(list)
    for node, home in homes.items():
        residents[home].append(node)
    for position, (row, _, _) in enumerate(launches):
        macs = _total(report.nodes[node].macs for node in residents[position])
        if row.runner != "irloom" and not row.nodes:
            macs = None
        own = sorted(residents[position] or row.nodes, reverse=True)
        # The costliest, or else the last that the compiler named.
        main = max(own, key=lambda n: (report.nodes[n].macs or 0, n in row.nodes), default=None)
        yield replace(row, nodes=tuple(sorted({*row.nodes, *own})), main_node=main, macs=macs)


def _with_times(report: Report, kernels: Iterable[KernelRow]) -> Report:
    """Each kernel's time goes to its main node, and to the scopes around that."""
    nodes: defaultdict[int, float] = defaultdict(float)
    for kernel in kernels:
        if kernel.main_node is not None:
            nodes[kernel.main_node] += kernel.seconds or 0
    scopes = [0.0] * len(report.scopes)
    for node, seconds in nodes.items():
        scopes[report.nodes[node].scope] += seconds
    for index, scope in reversed(list(enumerate(report.scopes))):
        if scope.parent is not None:
            scopes[scope.parent] += scopes[index]
    return replace(
        report,
        nodes=tuple(replace(row, seconds=nodes.get(n)) for n, row in enumerate(report.nodes)),
        scopes=tuple(replace(row, seconds=scopes[n]) for n, row in enumerate(report.scopes)),
    )


def _result_bytes(node: NodeRow) -> int:
    return sum(tensor.nbytes or 0 for tensor in node.outputs[:1])


def _total(counts: Iterable[int | None]) -> int | None:
    terms = list(counts)
    return None if None in terms else sum(filter(None, terms))
