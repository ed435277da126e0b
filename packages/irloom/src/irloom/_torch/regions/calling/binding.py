"""A plan's results as torch's tensors: their allocation, one native call, and views."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from gpu_vectorize._internal import (
    BoundPlan,
    Growth,
    Plan,
    Program,
    Shape,
    Size,
    Tensor,
    Traced,
    Work,
    growth_of,
    replaced,
    sizes,
    strides,
)
from irloom._torch.aten import Alias, Spec, Storage, Trace, layouts
from irloom._torch.private import is_profiling, reinterpret
from irloom._torch.regions.calling.caches import CacheSlots, Grown
from irloom._torch.regions.devices import Allocate

_address = torch.Tensor.data_ptr


class _New(NamedTuple):
    """A tensor to allocate, or to lay over the memory of the argument `donor`."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    donor: int | None = None


class _View(NamedTuple):
    """A result that is a view of one of the call's tensors, by its number."""

    base: int
    spec: Spec
    offset: Size
    is_detached: bool


class Interface(NamedTuple):
    """A call's tensors are numbered: its arguments, then `new`, `grown`, `empty` and `views`."""

    picks: Sequence[int] | None  # the arguments that are tensors, unless all are
    written: Sequence[int]
    spans: Sequence[Size]  # the bytes of each tensor argument, if any is written
    new: Sequence[_New]
    grown: Sequence[Grown]
    empty: Sequence[_New]
    views: Sequence[_View]
    results: Sequence[int]


def program_of(trace: Trace, dead: Collection[int], slots: CacheSlots) -> Traced:
    """The memory of the `dead` arguments may be reused."""
    inputs = [alias for alias in trace.inputs if alias]
    returned: defaultdict[Storage, dict[Alias, None]] = defaultdict(dict)
    for alias in trace.outputs:
        returned[alias.storage][alias] = None
    owners = [_owner(storage, [*each]) for storage, each in returned.items() if not storage.input]
    growths = _growths(trace, owners, returned, slots)
    new = [alias for alias in owners if alias.layout.size and alias not in growths]
    stored = [*new, *growths]
    empty = [alias for alias in owners if not alias.layout.size]
    nodes = {alias: alias.storage.input.node for alias in inputs if alias.storage.input}
    written = [alias for alias in inputs if alias.storage.version]
    spare = [x for n, x in enumerate(trace.inputs) if x and n in dead and x.storage not in returned]
    program = Program(
        list(nodes.values()),
        [(alias.read(), growths.get(alias, alias.layout).strides) for alias in stored],
        {nodes[alias]: alias.read() for alias in written},
        [nodes[alias] for alias in spare if alias not in written],
        range(len(new), len(stored)),
    )

    numbers = {alias: n for n, alias in enumerate([*inputs, *stored, *empty])}
    bases, views = {alias.storage: n for alias, n in numbers.items()}, []
    for alias in trace.outputs:
        if alias not in numbers:
            numbers[alias] = len(numbers)
            base, spec = bases[alias.storage], alias.spec
            if growth := growths.get(alias.storage.root):
                spec = spec._replace(strides=growth.strides)
            views.append(_View(base, spec, alias.layout.offset, alias.is_detached))
    positions = {node: numbers[alias] for alias, node in nodes.items()}

    def interface(plan: Plan) -> Interface:
        return Interface(
            picks=None if all(trace.inputs) else [n for n, x in enumerate(trace.inputs) if x],
            written=[numbers[alias] for alias in written],
            spans=[_span(alias.layout) for alias in inputs] if written else [],
            new=[_new(alias, plan.donors.get(n)) for n, alias in enumerate(new)],
            grown=[_grown(alias, x, positions[x.past]) for alias, x in growths.items()],
            empty=list(map(partial(_new, donor=None), empty)),
            views=views,
            results=[numbers[alias] for alias in trace.outputs],
        )

    return Traced(program, interface)


def _growths(
    trace: Trace,
    owners: Sequence[Alias],
    returned: Mapping[Storage, Iterable[Alias]],
    slots: CacheSlots,
) -> dict[Alias, Growth]:
    """The results that may grow in the memory of a cache's tensor. Each such tensor has one."""
    given = (trace.inputs[n] for n in slots.arguments)
    pasts = {
        x.storage.input.node
        for x in given
        if x and x.storage.input and not x.storage.version and x.storage not in returned
    }
    others = {x for n, x in enumerate(trace.outputs) if n not in slots.results}
    growths = {}
    for alias in owners:
        growth = growth_of(alias.read()) if pasts and layouts.is_contiguous(alias.layout) else None
        views = returned[alias.storage]
        if not (growth and growth.past in pasts and others.isdisjoint(views)):
            continue
        if all(_is_stretch(x.layout, alias.layout, growth.axis) for x in views):
            growths[alias] = growth
            pasts.remove(growth.past)
    return growths


def _is_stretch(part: Tensor, whole: Tensor, axis: int) -> bool:
    """Whether a view takes some steps along one axis, as a sliding window does."""
    return (
        sizes.same_sizes(replaced(part.shape, axis), replaced(whole.shape, axis))
        and strides.same_layout(part.shape, part.strides, whole.strides)
        and part.offset + part.shape[axis] * whole.strides[axis] <= math.prod(whole.shape[axis:])
    )


def _grown(alias: Alias, growth: Growth, past: int) -> Grown:
    shape, steps = alias.layout.shape, growth.strides
    return Grown(past, shape, steps, strides.extent(shape, steps), growth.roomy, growth.axis)


def _owner(storage: Storage, returned: Sequence[Alias]) -> Alias:
    """The tensor to allocate for a storage: its only result if that spans it all, or its root."""
    layout = returned[0].layout
    spans = len(returned) == 1 and layout.size == storage.root.layout.size and not layout.offset
    return returned[0] if spans and strides.is_dense(layout.shape, layout.strides) else storage.root


def _new(alias: Alias, donor: int | None) -> _New:
    dtype, shape, steps = alias.spec
    return _New(shape, steps, dtype, donor)


def _span(x: Tensor) -> Size:
    return strides.extent(x.shape, x.strides) * x.type.itemsize if x.size else 0


class RegionCall:
    """Runs a plan on arguments of the shapes that it is bound to."""

    def __init__(self, plan: BoundPlan, interface: Interface, allocate: Allocate) -> None:
        self._plan, self._interface, self._allocate = plan, interface, allocate
        self._picks, self._new = interface.picks, interface.new
        self._apart: list[int] = []  # the last addresses at which nothing overlapped
        # The usual case, which is worth a microsecond: the results are just the new tensors.
        first = plan.plan.arguments - 1 - len(plan.plan.preparations) - len(self._new)
        is_plain = not (interface.written or interface.grown) and interface.results == [
            *range(first, first + len(self._new))
        ]
        self._first_result = first if is_plain else None

    def __call__(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        tensors = [*arguments] if self._picks is None else [arguments[n] for n in self._picks]
        for shape, steps, dtype, donor in self._new:
            if donor is None:
                tensors.append(self._allocate(shape, steps, dtype))
            else:
                tensors.append(reinterpret(tensors[donor], shape, steps, 0))
        for each in self._interface.grown:
            tensors.append(each.allocate(tensors[each.past]))
        self._plan([*map(_address, tensors)], tensors, _recorded if is_profiling() else None)
        if self._first_result is not None:
            return tensors[self._first_result :]
        _, written, _, _, grown, empty, views, results = self._interface
        first_grown = len(tensors) - len(grown)
        if written:
            torch.autograd.graph.increment_version([tensors[number] for number in written])
        tensors += (self._allocate(*each[:3]) for each in empty)
        for base, (_, shape, steps), offset, is_detached in views:
            if first_grown <= base < first_grown + len(grown):  # a view would keep its base alive
                tensors.append(reinterpret(tensors[base], shape, steps, offset))
                continue
            view = tensors[base].as_strided(shape, steps, tensors[base].storage_offset() + offset)
            tensors.append(view.detach() if is_detached else view)
        return [tensors[number] for number in results]

    def obstacle(self, arguments: Sequence[Any]) -> str | None:
        """Why the writes cannot be made as planned. No signature shows these."""
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        written = set(self._interface.written)
        if not torch.is_inference_mode_enabled() and any(
            tensors[n].is_inference() for n in written
        ):
            return "it writes to an inference tensor"
        starts = list(map(_address, tensors))
        if starts == self._apart:
            return None
        # In the order of their addresses, a tensor overlaps those that have not ended yet.
        end = written_end = 0
        for start, size, number in sorted(zip(starts, self._interface.spans, count())):
            if size and start < (end if number in written else written_end):
                return "a tensor that it writes to overlaps another"
            end = max(end, start + size)
            written_end = end if number in written else written_end
        self._apart = starts
        return None


def _recorded(work: Work) -> profiler.record_function:
    return profiler.record_function(f"irloom::{work.name}")
