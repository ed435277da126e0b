"""One graph protocol for compiler IRs, with its algorithms, findings and reports."""

import typing as _typing

from graph_protocol._graph.dominators import dominators, post_dominators
from graph_protocol._graph.edges import dependencies
from graph_protocol._graph.mapping import DependencyGraph
from graph_protocol._graph.memory import MemoryProfile, live_ranges, memory_profile
from graph_protocol._graph.nesting import captures, flatten, walk
from graph_protocol._graph.order import (
    CycleError,
    find_cycle,
    strongly_connected_components,
    topological_order,
)
from graph_protocol._graph.partition import partition
from graph_protocol._graph.protocol import Graph
from graph_protocol._graph.reach import Slice, ancestors, backward_slice, dead_nodes, descendants
from graph_protocol._graph.repeats import repeated_regions
from graph_protocol._support.findings import Finding, InputError

if _typing.TYPE_CHECKING:
    from graph_protocol._report.rows import (
        Compilation,
        EdgeRow,
        KernelRow,
        NodeRow,
        RegionRow,
        Report,
        ScopeRow,
        TensorRow,
    )

__all__ = [
    "Compilation",
    "CycleError",
    "DependencyGraph",
    "EdgeRow",
    "Finding",
    "Graph",
    "InputError",
    "KernelRow",
    "MemoryProfile",
    "NodeRow",
    "RegionRow",
    "Report",
    "ScopeRow",
    "Slice",
    "TensorRow",
    "ancestors",
    "backward_slice",
    "captures",
    "dead_nodes",
    "dependencies",
    "descendants",
    "dominators",
    "find_cycle",
    "flatten",
    "live_ranges",
    "memory_profile",
    "partition",
    "post_dominators",
    "repeated_regions",
    "strongly_connected_components",
    "topological_order",
    "walk",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Reports load on first use: they take half of the import, and a compiler needs none."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from graph_protocol._report import rows

        return getattr(rows, name)
