"""One graph protocol for compiler IRs, with its algorithms, findings and reports."""

import importlib as _importlib
import typing as _typing

from graph_protocol._support.findings import Finding, InputError

if _typing.TYPE_CHECKING:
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
    from graph_protocol._graph.reach import (
        Slice,
        ancestors,
        backward_slice,
        dead_nodes,
        descendants,
    )
    from graph_protocol._graph.repeats import repeated_regions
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

# Each loads on first use, since a program that only compiles a function needs none of them.
_HOMES = {
    "_graph.dominators": "dominators post_dominators",
    "_graph.edges": "dependencies",
    "_graph.mapping": "DependencyGraph",
    "_graph.memory": "MemoryProfile live_ranges memory_profile",
    "_graph.nesting": "captures flatten walk",
    "_graph.order": "CycleError find_cycle strongly_connected_components topological_order",
    "_graph.partition": "partition",
    "_graph.protocol": "Graph",
    "_graph.reach": "Slice ancestors backward_slice dead_nodes descendants",
    "_graph.repeats": "repeated_regions",
    "_report.rows": "Compilation EdgeRow KernelRow NodeRow RegionRow Report ScopeRow TensorRow",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
