"""Effects, devices, costs and partitioning for torch.fx graphs."""

from fx_analysis._analyze.report import analyze
from fx_analysis._calls import Effects
from fx_analysis._check import check
from fx_analysis._devices import Transfer, device_type, devices, transfers
from fx_analysis._effects import effects
from fx_analysis._graph import FxGraph, dead_nodes, find_cycle, sort, topological_order
from fx_analysis._load import load
from fx_analysis._nodes import flat_args, unique_flat_args
from fx_analysis._outline import outline
from fx_analysis._regions import partition, repeated_regions

__all__ = [
    "Effects",
    "FxGraph",
    "Transfer",
    "analyze",
    "check",
    "dead_nodes",
    "device_type",
    "devices",
    "effects",
    "find_cycle",
    "flat_args",
    "load",
    "outline",
    "partition",
    "repeated_regions",
    "sort",
    "topological_order",
    "transfers",
    "unique_flat_args",
]
