"""A plan bound to torch: it allocates the results, makes one native call, and returns tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from gpu_vectorize._internal import Preparation, Tensor, compile_plan, profiling, strides
from irloom._torch.aten import Alias, Spec, Storage, Trace
from irloom._torch.private import is_profiling, reinterpret
from irloom._torch.regions import devices
from irloom._torch.regions.kernels import Kernel

_address = torch.Tensor.data_ptr
_current_stopwatch = profiling.Stopwatch.current.get


class _View(NamedTuple):
    """A result that is a view of one of the call's tensors, by its number."""

    base: int
    spec: Spec
    offset: int
    is_detached: bool


class PreparedArrays:
    """The packed copies of frozen weights, which the plans for all shapes share."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}

    def __len__(self) -> int:
        return len(self._arrays)

    def get(self, preparation: Preparation, weight: torch.Tensor) -> torch.Tensor:
        key = weight.data_ptr(), weight.dtype, preparation.key
        if key not in self._arrays:
            plan = preparation.compile()
            made = [
                weight.new_empty(n, dtype=torch.uint8)
                for n in (preparation.nbytes, plan.arena_bytes)
            ]
            plan.run([weight.data_ptr(), *map(_address, made)])
            # The weight's memory is kept, so that no other weight can take its address.
            self._arrays.setdefault(key, (made[0], weight.detach()))
        return self._arrays[key][0]


class BoundPlan:
    """Runs a trace. The memory of the `dead` arguments may be reused.

    A call's tensors are numbered: the arguments, the new memory, the arena, and then the views.
    """

    def __init__(
        self, trace: Trace, dead: Collection[int], device: torch.device, prepared: PreparedArrays
    ) -> None:
        inputs = [alias for alias in trace.inputs if alias]
        returned: defaultdict[Storage, dict[Alias, None]] = defaultdict(dict)
        for alias in trace.outputs:
            returned[alias.storage][alias] = None
        owners = [
            _owner(storage, [*each]) for storage, each in returned.items() if not storage.input
        ]
        owners.sort(key=lambda alias: not alias.layout.size)
        nodes = {alias: alias.storage.input.node for alias in inputs if alias.storage.input}
        written = [alias for alias in inputs if alias.storage.version]
        spare = [
            x for n, x in enumerate(trace.inputs) if x and n in dead and x.storage not in returned
        ]
        stored = [alias for alias in owners if alias.layout.size]
        self.plan = plan = compile_plan(
            devices.compiler_for(device),
            [node.whole for node in nodes.values()],
            [(alias.read(), alias.layout.strides) for alias in stored],
            {nodes[alias]: alias.read() for alias in written},
            [nodes[alias] for alias in spare if alias not in written],
        )
        self.kernels = tuple(Kernel(kernel, device) for kernel in plan.kernels)
        self._allocate = devices.allocator(device)
        self._picks = None if all(trace.inputs) else [n for n, x in enumerate(trace.inputs) if x]
        self._written = [inputs.index(alias) for alias in written]
        self._bytes = [_bytes(alias.layout) for alias in inputs]
        self._new = [(*x.spec[1:], x.spec.dtype, plan.donors.get(n)) for n, x in enumerate(stored)]
        if plan.arena_bytes:
            self._new.append(((plan.arena_bytes,), (1,), torch.uint8, None))
        self._no_arena = [] if plan.arena_bytes else [0]
        self._empty = [(*x.spec[1:], x.spec.dtype) for x in owners[len(stored) :]]

        made = [*inputs, *stored, *[None] * bool(plan.arena_bytes), *owners[len(stored) :]]
        numbers = {alias: n for n, alias in enumerate(made) if alias}
        bases = {alias.storage: n for alias, n in numbers.items()}
        self._views: list[_View] = []
        for alias in trace.outputs:
            if alias not in numbers:
                numbers[alias] = len(made) + len(self._views)
                view = _View(
                    bases[alias.storage], alias.spec, alias.layout.offset, alias.is_detached
                )
                self._views.append(view)
        self._results = [numbers[alias] for alias in trace.outputs]
        self._prepared, self._frozen = prepared, [each.input for each in plan.preparations]
        self._known_panels: dict[tuple[int, ...], list[int]] = {}
        self.writes_inputs = bool(written)
        # The usual case, which is worth a microsecond: the results are just the new tensors.
        is_native = len(plan.segments) == 1 and callable(plan.segments[0])
        self._launch: Any = plan.segments[0] if is_native else None
        self._is_plain = (
            not written and self._results == [*range(len(inputs), len(inputs) + len(stored))] != []
        )

    def __call__(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        tensors = [*arguments] if self._picks is None else [arguments[n] for n in self._picks]
        for shape, steps, dtype, donor in self._new:
            if donor is None:
                tensors.append(self._allocate(shape, steps, dtype))
            else:
                tensors.append(reinterpret(tensors[donor], shape, steps, 0))
        addresses = [*map(_address, tensors), *self._no_arena]
        if self._frozen:
            addresses[len(self._bytes) : len(self._bytes)] = self._panels(tensors, addresses)
        if is_profiling():
            for name, step in self.plan.steps:
                with profiler.record_function(f"irloom::{name}"):
                    step.run(addresses, tensors)
        elif stopwatch := _current_stopwatch():
            stopwatch.run(self.plan, addresses, tensors)
        elif self._launch:
            self._launch(*addresses)
        else:
            self.plan.run(addresses, tensors)
        if self._is_plain:
            return tensors[self._results[0] : self._results[-1] + 1]
        for number in self._written:
            torch.autograd.graph.increment_version(tensors[number])
        for empty in self._empty:
            tensors.append(self._allocate(*empty))
        for base, (_, shape, steps), offset, is_detached in self._views:
            view = tensors[base].as_strided(shape, steps, tensors[base].storage_offset() + offset)
            tensors.append(view.detach() if is_detached else view)
        return [tensors[number] for number in self._results]

    def _panels(self, tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> list[int]:
        """The addresses of the packed weights. Layers that share this plan each have their own."""
        weights = tuple([addresses[number] for number in self._frozen])
        if (panels := self._known_panels.get(weights)) is None:
            made = (self._prepared.get(x, tensors[x.input]) for x in self.plan.preparations)
            panels = self._known_panels[weights] = list(map(_address, made))
        return panels

    def obstacle(self, arguments: Sequence[Any]) -> str | None:
        """Why the writes cannot be made as planned. No signature shows these."""
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        starts = list(map(_address, tensors))
        for own in self._written:
            if tensors[own].is_inference() and not torch.is_inference_mode_enabled():
                return "it writes to an inference tensor"
            start, end = starts[own], starts[own] + self._bytes[own]
            for other, (first, size) in enumerate(zip(starts, self._bytes, strict=True)):
                if first < end and start < first + size and other != own:
                    return "a tensor that it writes to overlaps another"
        return None


def _owner(storage: Storage, returned: Sequence[Alias]) -> Alias:
    """The tensor to allocate for a storage: its only result if that spans it all, or its root."""
    layout = returned[0].layout
    spans = layout.size == storage.root.layout.size and not layout.offset
    is_dense = strides.is_dense(layout.shape, layout.strides)
    return returned[0] if len(returned) == 1 and spans and is_dense else storage.root


def _bytes(x: Tensor) -> int:
    return strides.extent(x.shape, x.strides) * x.type.itemsize if x.size else 0
