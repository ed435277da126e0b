"""One graph protocol for compiler IRs, with its algorithms, findings and reports."""

from graph_protocol._dominators import dominators, post_dominators
from graph_protocol._edges import dependencies
from graph_protocol._findings import Finding, InputError
from graph_protocol._mapping import DependencyGraph
from graph_protocol._memory import MemoryProfile, live_ranges, memory_profile
from graph_protocol._nesting import captures, flatten, walk
from graph_protocol._order import (
    CycleError,
    find_cycle,
    strongly_connected_components,
    topological_order,
)
from graph_protocol._partition import partition
from graph_protocol._protocol import Graph
from graph_protocol._reach import Slice, ancestors, backward_slice, dead_nodes, descendants
from graph_protocol._report import EdgeRow, NodeRow, RegionRow, Report, ScopeRow, TensorRow

__all__ = [
    "CycleError",
    "DependencyGraph",
    "EdgeRow",
    "Finding",
    "Graph",
    "InputError",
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
    "strongly_connected_components",
    "topological_order",
    "walk",
]
