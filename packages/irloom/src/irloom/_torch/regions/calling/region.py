"""The module that stands in a graph for a region, and the executable that it runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from gpu_vectorize._internal import (
    BoundPlan,
    Executable,
    Program,
    ShapeError,
    Signature,
    Size,
    Traced,
    Weights,
    Work,
)
from graph_protocol._support import collector_paused, progress
from irloom._torch.aten import Spec, Unsupported, trace
from irloom._torch.regions import devices
from irloom._torch.regions.calling import guards
from irloom._torch.regions.calling.binding import Interface, RegionCall, program_of
from irloom._torch.regions.calling.caches import NO_SLOTS, CacheSlots
from irloom._torch.regions.calling.kernels import Kernel
from irloom._torch.regions.calling.signatures import Parameters, describe
from irloom._torch.regions.examples import described, example, tensors_in

_Run = Callable[[Sequence[Any]], Any]
_CPU = torch.device("cpu")


class _Fixed:
    """The arguments that have no symbolic size, such as a model's weights. They are hashed once."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.specs: tuple[Any, ...] = tuple(map(describe, arguments))
        self.devices = {x.device for x in arguments if isinstance(x, torch.Tensor)}
        self._hash = hash(self.specs)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self.specs == other.specs

    def __reduce__(self) -> tuple[Any, ...]:
        return _Fixed, (self.specs,)  # a hash holds only in one process


class _Context(NamedTuple):
    fixed: _Fixed
    records_gradients: bool
    default_dtype: torch.dtype


_Key = tuple[_Context, tuple[Spec | int | str, ...]]


class Planner:
    """The plans of one region. Regions with equal graphs share it, as a model's layers may.

    `dead` are the arguments that nothing reads after the region, and `frozen` those that never
    change. One that `is_training` keeps no memory between calls. `fallbacks`, the reasons why calls
    ran eagerly, is an ordered set.
    """

    def __init__(
        self,
        eager: fx.GraphModule,
        dead: Collection[int],
        frozen: Collection[int] = (),
        weights: Weights | None = None,
        slots: CacheSlots = NO_SLOTS,
        *,
        is_training: bool = False,
    ) -> None:
        self.is_training = is_training
        self.eager, self.dead, self.frozen, self.weights = eager, dead, frozen, weights
        self.slots, self.parameters = slots, Parameters(eager.graph, slots.arguments)
        self.fallbacks: dict[str, None] = {}
        self.executables: dict[torch.device, _RegionExecutable] = {}
        examples = (x for node in eager.graph.nodes for x in tensors_in(example(node)))
        self._device = next((x.device for x in examples), _CPU)
        self._examples = [described(example(x)) for x in eager.graph.find_nodes(op="placeholder")]
        self._saved: tuple[str, bytes] | None = None  # the plans of another process

    def __getstate__(self) -> dict[str, Any]:
        """Of its plans, it keeps those for the CPU."""
        saved = self.executables[_CPU].save() if _CPU in self.executables else self._saved
        return vars(self) | {"executables": {}, "fallbacks": {}, "_saved": saved}

    def __deepcopy__(self, memo: dict[int, Any]) -> Planner:
        return self  # it holds no weights

    @property
    def kernels(self) -> list[Kernel]:
        pairs = self.executables.items()
        return [Kernel(kernel, device) for device, each in pairs for kernel in each.kernels]

    def plan(self, fixed: _Fixed, varying: Sequence[Any]) -> _Run:
        """What runs the region on arguments like these, which meet no obstacle."""
        places = fixed.devices.union(x.device for x in varying if isinstance(x, torch.Tensor))
        if len(places) > 1:
            return self.eagerly("its tensors are on different devices")
        device = next(iter(places), self._device)
        if device not in self.executables:
            if reason := devices.refusal(device):
                return self.eagerly(reason)
            executable = _RegionExecutable(self, device)
            if self._saved:
                with collector_paused():
                    executable.restore(*self._saved)
            self.executables.setdefault(device, executable)
        context = _Context(fixed, torch.is_grad_enabled(), torch.get_default_dtype())
        return self.executables[device].find((context, tuple(map(describe, varying))))

    def prepare(self) -> None:
        """Compile for the shapes that the graph was traced with, where they are known."""
        specs = self._examples
        if not self.executables and all(spec is not None for spec in specs):
            fixed = _Fixed([specs[n] for n in self.parameters.fixed])
            with torch.no_grad():
                self.plan(fixed, [specs[n] for n in self.parameters.varying])

    def preview(self, arguments: Sequence[Any]) -> Sequence[Work]:
        """What a call would launch, given a `Spec` or a number for each argument."""
        if reason := devices.refusal(self._device):
            raise Unsupported(reason)
        fixed = _Fixed([arguments[n] for n in self.parameters.fixed])
        varying = tuple(describe(arguments[n]) for n in self.parameters.varying)
        key = _Context(fixed, False, torch.get_default_dtype()), varying
        work, interface = _RegionExecutable(self, self._device).preview(key)
        if isinstance(interface, str):
            raise Unsupported(interface)
        return work

    def eagerly(self, reason: str) -> _Run:
        def run(arguments: Sequence[Any]) -> Any:
            self.fallbacks[reason] = None
            return self.eager.forward(*arguments)

        return run


class _RegionExecutable(Executable[_Key, _Run]):
    """A class that kernels cannot take has an empty plan, and the reason as its interface."""

    def __init__(self, planner: Planner, device: torch.device) -> None:
        arenas = devices.arenas(device, is_training=planner.is_training)
        super().__init__(devices.compiler_for(device), planner.weights, arenas)
        self._planner, self._device, self.is_broad = planner, device, planner.is_training
        self._allocate = devices.allocator(device, is_training=planner.is_training)

    def signature(self, key: _Key) -> Signature:
        return self._planner.parameters.signature(*key)

    def trace(self, kind: Any, sizes: Sequence[Size]) -> Traced:
        planner, (context, patterns) = self._planner, kind
        arguments = planner.parameters.arguments(context.fixed.specs, patterns, sizes)
        try:
            traced = trace(planner.eager.graph, arguments, self._device, planner.frozen)
        except (Unsupported, ShapeError) as error:
            reason = str(error)
            return Traced(Program([], []), lambda _: reason)
        # While gradients are recorded, an earlier op may have saved a tensor that seems dead.
        if context.records_gradients:
            return program_of(traced, (), NO_SLOTS)
        return program_of(traced, planner.dead, planner.slots)

    def _compile(self, signature: Signature, speculate: bool) -> Any:
        with progress("Compiling kernels"), collector_paused():
            return super()._compile(signature, speculate)

    def wrap(self, plan: BoundPlan, interface: Interface | str) -> _Run:
        eagerly = self._planner.eagerly
        if isinstance(interface, str):
            return eagerly(interface)
        call = RegionCall(plan, interface, self._allocate)
        if not interface.written:
            return call

        def run(arguments: Sequence[Any]) -> Any:
            reason = call.obstacle(arguments)
            return (eagerly(reason) if reason else call)(arguments)

        return run


class _Last(NamedTuple):
    """One attribute holds it all, so that no thread sees one plan's guard with another's code."""

    same_fixed: guards.Guard
    fixed: _Fixed
    same_kinds: guards.Guard  # of the varying arguments, at any sizes
    same_varying: guards.Guard
    run: _Run


class FusedRegion(nn.Module):
    """Computes what `planner.eager` computes, through kernels wherever they apply."""

    def __init__(self, planner: Planner) -> None:
        super().__init__()
        self.planner = planner
        self._fixed, self._varying = planner.parameters.fixed, planner.parameters.varying
        self._last = _Last(guards.never, _Fixed([]), guards.never, guards.never, list)

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedRegion, (self.planner,)

    def forward(self, *arguments: Any) -> Any:
        same_fixed, known, same_kinds, same_varying, run = self._last
        if not self._varying:
            if is_alike := same_fixed(arguments):
                return run(arguments)
            fixed: Sequence[Any] = arguments
            varying = []
        else:
            fixed, varying = (
                [arguments[n] for n in self._fixed],
                [arguments[n] for n in self._varying],
            )
            if (is_alike := same_fixed(fixed)) and same_varying(varying):
                return run(arguments)
        # In a step of decoding only the sizes are new, and they make no obstacle.
        if not (is_alike and same_kinds(varying)):
            if reason := guards.obstacle(varying if is_alike else arguments):
                return self.planner.eagerly(reason)(arguments)
            same_kinds = guards.guard(varying, any_sizes=True)
        if not is_alike:
            same_fixed, known = guards.guard(fixed), _Fixed(fixed)
        run = self.planner.plan(known, varying)
        # A cache is longer in each call, so a guard for its sizes would be wasted.
        same_varying = guards.never if self.planner.slots.arguments else guards.guard(varying)
        vars(self)["_last"] = _Last(same_fixed, known, same_kinds, same_varying, run)
        return run(arguments)

    # A region has no hooks, and looking for them costs as much as a small kernel.
    __call__ = forward
