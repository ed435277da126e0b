"""The module that stands in a graph for a region, and picks a plan for each call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import fx, nn

from irloom._torch.regions import guards
from irloom._torch.regions.examples import sample
from irloom._torch.regions.kernels import Kernel
from irloom._torch.regions.plan import Plan, make_plan
from irloom._torch.regions.tensors import Unfusable
from irloom._torch.regions.tracing import trace

# A plan is a few kilobytes, and a server may see any number of shapes.
_MOST_PLANS = 4096


class Planner:
    """The plans of one region. Regions with equal graphs share it, as a model's layers do.

    `dead` are the arguments that nothing reads after the region. `kernels` and `fallbacks`, the
    reasons why calls ran eagerly, are ordered sets.
    """

    def __init__(self, eager: fx.GraphModule, dead: Collection[int]) -> None:
        self.eager = eager
        self.kernels: dict[Kernel, None] = {}
        self.fallbacks: dict[str, None] = {}
        self._dead = tuple(dead)
        self._plans: dict[Hashable, Plan] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Planner:
        return self  # it holds no weights

    def plan(self, arguments: Sequence[Any]) -> Plan | None:
        """The plan for these arguments, or None if they must run eagerly this once."""
        if reason := guards.obstacle(arguments):
            self.fallbacks[reason] = None
            return None
        # While gradients are recorded, an earlier op may have saved a tensor that seems dead.
        dead = () if torch.is_grad_enabled() else self._dead
        key = dead, guards.signature(arguments)
        plan = self._plans.get(key) or self._make(arguments, dead)
        if plan:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
            self.kernels.update(dict.fromkeys(plan.kernels))
        return plan

    def prepare(self) -> None:
        """Compile for the shapes that the graph was traced with, where they are known."""
        if not self._plans:
            samples = list(map(sample, self.eager.graph.find_nodes(op="placeholder")))
            if all(value is not None for value in samples):
                with torch.no_grad():
                    self.plan(samples)

    def _make(self, arguments: Sequence[Any], dead: Collection[int]) -> Plan | None:
        try:
            try:
                watched = trace(self.eager.graph, arguments)
            except (RuntimeError, IndexError, OverflowError, TypeError, ValueError):
                return None  # eager refuses these arguments, and will say why itself
            return make_plan(watched, dead, self.eager.forward)
        except Unfusable as reason:
            self.fallbacks[str(reason)] = None
        except RecursionError:
            self.fallbacks["its ops nest too deeply for Python's stack"] = None
        return Plan(self.eager.forward)


class FusedRegion(nn.Module):
    """Computes what `planner.eager` computes, through kernels wherever they apply."""

    def __init__(self, planner: Planner) -> None:
        super().__init__()
        self.planner = planner
        # One attribute, so that no thread sees the guard of one plan with the code of another.
        self._last: tuple[guards.Guard, Callable[..., Any]] = guards.never, planner.eager.forward

    def forward(self, *arguments: Any) -> Any:
        accepts, run = self._last
        if accepts(arguments):
            return run(*arguments)
        plan = self.planner.plan(arguments)
        if plan is None:
            return self.planner.eager.forward(*arguments)
        vars(self)["_last"] = guards.guard(arguments), plan.run
        return plan.run(*arguments)

    # A region has no hooks, and looking for them costs as much as a small kernel.
    __call__ = forward
