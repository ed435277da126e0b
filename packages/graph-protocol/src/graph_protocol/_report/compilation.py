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
from typing import Any, Literal, NamedTuple

from graph_protocol._report.rows import Compilation, KernelRow, NodeRow, RegionRow, Report


class Launch(NamedTuple):
    """A kernel, with the nodes whose results it `stored`. A copy does none of their work."""

    row: KernelRow
    stored: Collection[int] = ()
    role: Literal["copy", "loop", "product"] = "loop"


class Reference(NamedTuple):
    """The times of the library that would run the model otherwise: for a call, and by node."""

    name: str
    seconds: float
    nodes: Mapping[int, float]


def uncompiled(report: Report, reason: str) -> Report:
    return replace(report, regions=(), compilation=Compilation(unknown=reason))


def compiled(
    report: Report,
    regions: Iterable[Collection[int]],
    fallbacks: Mapping[int, str],
    launches: Sequence[Launch],
    *,
    seconds: float | None = None,
    reference: Reference | None = None,
    unknown: str | None = None,
) -> Report:
    """`report` with these regions in place of its own. `unknown` says why launches are missing."""
    members = [tuple(sorted(region)) for region in regions if region]
    homes = _homes(report, launches, {node for region in members for node in region})
    kernels = tuple(_kernels(report, launches, homes, reference))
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
        compilation=Compilation(
            kernels=kernels,
            seconds=seconds,
            unknown=unknown,
            reference=reference.name if reference else None,
            reference_seconds=reference.seconds if reference else None,
        ),
    )
    if seconds is not None:
        times: defaultdict[int, float] = defaultdict(float)
        for kernel in kernels:
            if kernel.main_node is not None:
                times[kernel.main_node] += kernel.seconds or 0
        report = _with_times(report, "seconds", times)
    return _with_times(report, "reference_seconds", reference.nodes) if reference else report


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
    homes |= _multiplying(report, launches)
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for edge in report.edges:
        if edge.kind != "order" and edge.target in inside:
            readers[edge.source].append(edge.target)
    owners = {scope.owner for scope in report.scopes}
    for node in sorted((_varying(report) & inside) - homes.keys() - owners, reverse=True):
        if found := [homes[reader] for reader in readers[node] if reader in homes]:
            homes[node] = min(found)
    return homes


def _multiplying(report: Report, launches: Sequence[Launch]) -> dict[int, int]:
    """The launch that does the MACs of a node, where several products name it.

    A product may also add the bias of an earlier node, or quantise the input of a later one. But
    one that names a single node with MACs does that node's, which settles the others in turn.
    """
    named = {
        position: {node for node in launch.row.nodes if report.nodes[node].macs != 0}
        for position, launch in enumerate(launches)
        if launch.role == "product"
    }
    homes: dict[int, int] = {}
    while named:
        counts = {position: len(nodes - homes.keys()) for position, nodes in named.items()}
        singles = [position for position, count in counts.items() if count <= 1]
        for position in singles or [min(counts, key=counts.__getitem__)]:
            homes.update(dict.fromkeys(named.pop(position) - homes.keys(), position))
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
    report: Report,
    launches: Sequence[Launch],
    homes: Mapping[int, int],
    reference: Reference | None,
) -> Iterator[KernelRow]:
    residents: defaultdict[int, list[int]] = defaultdict(list)
    for node, home in homes.items():
        residents[home].append(node)
    theirs = _times_by_launch(report, homes, reference.nodes) if reference else {}
    for position, (row, _, _) in enumerate(launches):
        macs = _total(report.nodes[node].macs for node in residents[position])
        if row.runner != "irloom" and not row.nodes:
            macs = None
        own = sorted(residents[position] or row.nodes, reverse=True)
        # The costliest, or else the last that the compiler named.
        main = max(own, key=lambda n: (report.nodes[n].macs or 0, n in row.nodes), default=None)
        row = replace(row, nodes=tuple(sorted({*row.nodes, *own})), main_node=main, macs=macs)
        yield replace(row, reference_seconds=theirs.get(position))


def _times_by_launch(
    report: Report, homes: Mapping[int, int], times: Mapping[int, float]
) -> dict[int, float]:
    """A node with no launch of its own counts for that of the loop around it, if there is one."""
    owners: list[int | None] = []
    for scope in report.scopes:
        is_layer = scope.owner is None and scope.parent is not None
        owners.append(owners[scope.parent or 0] if is_layer else scope.owner)
    totals = dict.fromkeys(homes.values(), 0.0)
    for node, seconds in times.items():
        holder: int | None = node
        while holder is not None and holder not in homes:
            holder = owners[report.nodes[holder].scope]
        if holder is not None:
            totals[homes[holder]] += seconds
    return totals


def _with_times(report: Report, field: str, own: Mapping[int, float]) -> Report:
    """A node's time also counts for the scopes around it, and for the nodes that run those."""
    nodes, scopes = dict(own), [0.0] * len(report.scopes)
    for node, seconds in own.items():
        scopes[report.nodes[node].scope] += seconds
    for index, scope in reversed(list(enumerate(report.scopes))):
        if scope.parent is not None:
            scopes[scope.parent] += scopes[index]
        if scope.owner is not None and scopes[index]:
            nodes[scope.owner] = nodes.get(scope.owner, 0) + scopes[index]

    def timed(row: Any, seconds: float | None) -> Any:
        return replace(row, **{field: seconds})

    return replace(
        report,
        nodes=tuple(timed(row, nodes.get(n)) for n, row in enumerate(report.nodes)),
        scopes=tuple(map(timed, report.scopes, scopes)),
    )


def _result_bytes(node: NodeRow) -> int:
    return sum(tensor.nbytes or 0 for tensor in node.outputs[:1])


def _total(counts: Iterable[int | None]) -> int | None:
    terms = list(counts)
    return None if None in terms else sum(filter(None, terms))
