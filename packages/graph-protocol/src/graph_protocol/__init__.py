"""One graph protocol for compiler IRs, with its algorithms, findings and reports."""

from graph_protocol._findings import Finding, InputError
from graph_protocol._protocol import Graph
from graph_protocol._report import EdgeRow, NodeRow, RegionRow, Report, ScopeRow, TensorRow

__all__ = [
    "EdgeRow",
    "Finding",
    "Graph",
    "InputError",
    "NodeRow",
    "RegionRow",
    "Report",
    "ScopeRow",
    "TensorRow",
]
