"""One graph protocol for compiler IRs, with its algorithms, findings and reports."""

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
from graph_protocol._support.findings import Finding, InputError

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
