"""Fusing a graph: each region becomes a `FusedRegion`, here and in the bodies of control flow."""

from __future__ import annotations

from collections.abc import Collection, Hashable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx
from torch.fx.node import map_arg

import fx_analysis as fa
from gpu_vectorize._internal import Weights
from irloom._torch.aten import op_name
from irloom._torch.private import lazy_module
from irloom._torch.regions.calling.caches import CacheSlots, cache_slots
from irloom._torch.regions.calling.frozen import FrozenTensors
from irloom._torch.regions.calling.kernels import Kernel
from irloom._torch.regions.calling.region import FusedRegion, Planner
from irloom._torch.regions.calling.signatures import Parameters
from irloom._torch.regions.choosing.cleanup import drop_idle_nodes
from irloom._torch.regions.choosing.dropout import split_dropouts
from irloom._torch.regions.choosing.reuse import dead_arguments
from irloom._torch.regions.choosing.selection import Unfused, select
from irloom._torch.regions.choosing.support import does_work
from irloom._torch.regions.examples import example

# The key in a placeholder's `meta` which says that its tensor never changes.
FROZEN = "irloom_frozen"


class Region(NamedTuple):
    """Regions that are alike: their ops, how many there are, and the kernels that they run.

    `fallbacks` has the reason for each kind of call that ran eagerly.
    """

    ops: tuple[str, ...]
    copies: int
    kernels: tuple[Kernel, ...]
    fallbacks: tuple[str, ...]


@dataclass
class Fuser:
    """What a model's graphs share: a planner for each kind of region, and packed weights.

    Without `shares_plans`, each region has a planner of its own, whose plans name its own nodes.
    """

    prepared: Weights = field(default_factory=lambda: Weights(FrozenTensors()))
    planners: MutableMapping[Hashable, Planner] = field(default_factory=dict)
    shares_plans: bool = True

    def __deepcopy__(self, memo: dict[int, Any]) -> Fuser:
        return self  # it tells weights apart by their identity

    @property
    def kernels(self) -> list[Kernel]:
        return list({k: None for planner in self.planners.values() for k in planner.kernels})


@dataclass
class Fusion:
    """Fuses a graph, and keeps the record of what it did.

    For a graph that `is_training`, regions are kept short, so that inputs die as soon as they do in
    eager. Their plans serve all sizes, and keep no memory between calls.
    """

    fuser: Fuser = field(default_factory=Fuser)
    is_training: bool = False
    unfused: list[Unfused] = field(default_factory=list)
    planners: dict[Planner, int] = field(default_factory=dict)  # with the number of its regions

    def fuse(self, module: fx.GraphModule) -> fx.GraphModule:
        """A module that computes the same. It takes over the graph of `module`."""
        split_dropouts(module.graph)
        drop_idle_nodes(module.graph)
        regions, unfused = select(module.graph, is_training=self.is_training)
        self.unfused += unfused
        fused = fa.outline(module, regions)
        bodies = {}
        for name, child in list(fused.named_children()):
            if isinstance(child, fx.GraphModule) and hasattr(module, name):
                setattr(fused, name, self.fuse(copied(child)))
            elif isinstance(child, fx.GraphModule):
                bodies[name] = child
        graphs = {name: body.graph for name, body in bodies.items()}
        for call, dead in dead_arguments(fused.graph, graphs).items():
            name = str(call.target)
            frozen = [n for n, x in enumerate(call.all_input_nodes) if x.meta.get(FROZEN)]
            planner = self._planner(bodies[name], dead, frozen, cache_slots(call))
            setattr(fused, name, region := FusedRegion(planner))
            vars(fused)[name] = region  # saves each call the microsecond of `Module.__getattr__`
        return fused

    @property
    def regions(self) -> list[Region]:
        return [
            Region(
                _ops(planner.eager.graph), count, tuple(planner.kernels), tuple(planner.fallbacks)
            )
            for planner, count in self.planners.items()
        ]

    def _planner(
        self,
        body: fx.GraphModule,
        dead: Collection[int],
        frozen: Collection[int],
        slots: CacheSlots,
    ) -> Planner:
        kind = _structure(body.graph) if self.fuser.shares_plans else body
        dims = Parameters(body.graph).dims
        key = kind, dims, tuple(dead), tuple(frozen), slots, self.is_training
        if (planner := self.fuser.planners.get(key)) is None:
            planner = Planner(
                body, dead, frozen, self.fuser.prepared, slots, is_training=self.is_training
            )
            self.fuser.planners[key] = planner
        self.planners[planner] = self.planners.get(planner, 0) + 1
        return planner


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """A module with a graph of its own, for a pass to change."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return lazy_module(module, graph)


def _ops(graph: fx.Graph) -> tuple[str, ...]:
    return tuple(op_name(n.target) for n in graph.nodes if n.op == "call_function" and does_work(n))


def _structure(graph: fx.Graph) -> Hashable:
    """Equal for graphs that differ only in names and sizes."""
    labels = {node: slice(number) for number, node in enumerate(graph.nodes)}  # like no argument
    return tuple(
        getattr(example(node), "dtype", None)
        if node.op == "placeholder"
        else (node.target, repr(map_arg((node.args, node.kwargs), labels.__getitem__)))
        for node in graph.nodes
    )
