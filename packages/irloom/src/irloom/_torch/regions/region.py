"""The module that stands in a graph for a region, and picks a plan for each call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import fx, nn

from gpu_vectorize._internal import ShapeError
from irloom._torch.aten import Spec, Unsupported, trace
from irloom._torch.regions import devices, guards
from irloom._torch.regions.binding import BoundPlan, PreparedArrays
from irloom._torch.regions.examples import described, example, tensors_in
from irloom._torch.regions.kernels import Kernel

# A server may see any number of shapes.
_MOST_PLANS = 1024

_Run = Callable[[Sequence[Any]], Any]


class Planner:
    """The plans of one region. Regions with equal graphs share it, as a model's layers do.

    `dead` are the arguments that nothing reads after the region, and `frozen` those that never
    change. `kernels` and `fallbacks`, the reasons why calls ran eagerly, are ordered sets.
    """

    def __init__(
        self,
        eager: fx.GraphModule,
        dead: Collection[int],
        frozen: Collection[int] = (),
        prepared: PreparedArrays | None = None,
    ) -> None:
        self.eager = eager
        self.kernels: dict[Kernel, None] = {}
        self.fallbacks: dict[str, None] = {}
        self._dead, self._frozen, self._prepared = (
            tuple(dead),
            frozen,
            PreparedArrays() if prepared is None else prepared,
        )
        self._plans: dict[Hashable, _Run] = {}
        examples = (x for node in eager.graph.nodes for x in tensors_in(example(node)))
        self._device = next((x.device for x in examples), torch.device("cpu"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Planner:
        return self  # it holds no weights

    def plan(self, arguments: Sequence[Any]) -> _Run:
        """What runs the region on arguments like these, which meet no obstacle."""
        places = {x.device for x in arguments if isinstance(x, torch.Tensor)} or {self._device}
        if len(places) > 1:
            return self.eagerly("its tensors are on different devices")
        specs = [
            Spec(x.dtype, tuple(x.shape), x.stride()) if isinstance(x, torch.Tensor) else x
            for x in arguments
        ]
        return self._plan(specs, *places)

    def prepare(self) -> None:
        """Compile for the shapes that the graph was traced with, where they are known."""
        if not self._plans:
            specs = [described(example(x)) for x in self.eager.graph.find_nodes(op="placeholder")]
            if all(spec is not None for spec in specs):
                with torch.no_grad():
                    self._plan(specs, self._device)

    def eagerly(self, reason: str) -> _Run:
        def run(arguments: Sequence[Any]) -> Any:
            self.fallbacks[reason] = None
            return self.eager.forward(*arguments)

        return run

    def _plan(self, specs: Sequence[Any], device: torch.device) -> _Run:
        # While gradients are recorded, an earlier op may have saved a tensor that seems dead.
        dead = () if torch.is_grad_enabled() else self._dead
        signature = tuple([x if isinstance(x, Spec) else repr(x) for x in specs])
        key = dead, device, torch.get_default_dtype(), signature
        if (run := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            run = self._plans[key] = self._make(specs, dead, device)
        return run

    def _make(self, specs: Sequence[Any], dead: Collection[int], device: torch.device) -> _Run:
        if reason := devices.refusal(device):
            return self.eagerly(reason)
        try:
            traced = trace(self.eager.graph, specs, device, self._frozen)
        except (Unsupported, ShapeError) as error:
            return self.eagerly(str(error))
        plan = BoundPlan(traced, dead, device, self._prepared)
        self.kernels.update(dict.fromkeys(plan.kernels))
        if not plan.writes_inputs:
            return plan

        def run(arguments: Sequence[Any]) -> Any:
            reason = plan.obstacle(arguments)
            return (self.eagerly(reason) if reason else plan)(arguments)

        return run


class FusedRegion(nn.Module):
    """Computes what `planner.eager` computes, through kernels wherever they apply."""

    def __init__(self, planner: Planner) -> None:
        super().__init__()
        self.planner = planner
        # One attribute, so that no thread sees the guard of one plan with the code of another.
        self._last: tuple[guards.Guard, _Run] = guards.never, list

    def forward(self, *arguments: Any) -> Any:
        accepts, run = self._last
        if accepts(arguments):
            return run(arguments)
        if reason := guards.obstacle(arguments):
            return self.planner.eagerly(reason)(arguments)
        run = self.planner.plan(arguments)
        vars(self)["_last"] = guards.guard(arguments), run
        return run(arguments)

    # A region has no hooks, and looking for them costs as much as a small kernel.
    __call__ = forward
