"""Grouping lazy tensors into as few launches as possible.

At first only a region's results are stored, each by a launch that computes all that it needs.
A tensor that does not fit those loops is stored too. Launches that share work are then merged.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import graph_protocol as gp
from irloom._torch.regions.indexing import Access
from irloom._torch.regions.loops import Misfit, NeedsCut, NeedsRows, Nest, build_nest
from irloom._torch.regions.tensors import Compute, Concat, Source, Unfusable, View

# More streams of stores than this thrash the cache's ways and spill registers.
_MOST_STORES = 8
# Nested concatenations multiply the pieces of a result, and each is a launch.
_MOST_PIECES = 16


def schedule(results: Iterable[Source]) -> list[Nest]:
    """Launches that store all of `results` when they run in order."""
    stored = dict.fromkeys(results)
    order = _dependencies_first(stored)
    while True:
        try:
            nests = [
                nest for source in order if source in stored for nest in _pieces(source, stored)
            ]
            return _merged(nests, stored)
        except Misfit as misfit:
            if misfit.source in stored:
                raise Unfusable("no strides describe its rows") from None
            stored[misfit.source] = None


def _dependencies_first(results: Iterable[Source]) -> list[Source]:
    reads: dict[Source, list[Source]] = {}
    pending = list(results)
    for source in pending:
        if source not in reads:
            views = source.operands if isinstance(source, Compute) else ()
            views = source.parts if isinstance(source, Concat) else views
            reads[source] = [view.source for view in views]
            pending += reads[source]
    return list(gp.topological_order(gp.DependencyGraph(reads)))


def _pieces(source: Source, stored: dict[Source, None]) -> Iterator[Nest]:
    """Launches that store one tensor: one for each box that lies within one part of every `cat`."""
    pending, count = [View.whole(source)], 1
    while pending:
        try:
            yield _alone(pending.pop(), stored)
        except NeedsCut as cut:
            count += 1
            if count > _MOST_PIECES:
                raise Misfit(cut.source) from None
            pending += reversed(_halves(source, cut))


def _halves(source: Source, cut: NeedsCut) -> list[View]:
    offset, strides = cut.nest.writes[0].access
    loops, at = cut.nest.loops, cut.loop
    if cut.nest.has_rows and not strides[-1]:
        loops, strides = loops[:-1], strides[:-1]
    return [
        View(
            source,
            (*loops[:at], size, *loops[at + 1 :]),
            Access(offset + start * strides[at], strides),
        )
        for start, size in ((0, cut.position), (cut.position, loops[at] - cut.position))
    ]


def _alone(store: View, stored: dict[Source, None]) -> Nest:
    try:
        return build_nest([store], store.shape or (1,), False, stored)
    except NeedsRows as need:
        cause, per_row = need.source, need.per_row
    size = math.prod(store.shape)
    if not per_row and size % cause.row:
        raise Misfit(cause)
    try:
        return build_nest(
            [store], (size if per_row else size // cause.row, cause.row), True, stored
        )
    except Misfit as misfit:
        # The store itself fits any loops but those that the rows impose.
        raise Misfit(cause if misfit.source is store.source else misfit.source) from None


def _merged(nests: list[Nest], stored: dict[Source, None]) -> list[Nest]:
    """Move each launch into an earlier one that shares work with it, where its inputs are ready."""
    merged: list[Nest] = []
    for nest in nests:
        needs = {load.source for load in nest.loads}
        for index in reversed(range(len(merged))):
            if both := _joined(merged[index], nest, stored):
                merged[index] = both
                break
            if any(write.source in needs for write in merged[index].writes):
                merged.append(nest)
                break
        else:
            merged.append(nest)
    return merged


def _joined(first: Nest, second: Nest, stored: dict[Source, None]) -> Nest | None:
    stores = first.stores + second.stores
    touched = {element.source for element in (*first.loads, *first.writes)}
    if len(stores) > _MOST_STORES or touched.isdisjoint(load.source for load in second.loads):
        return None
    lead = second if second.has_rows and not first.has_rows else first
    sizes = {math.prod(lead.loops), math.prod(lead.loops[: -1 if lead.has_rows else None])}
    if any(math.prod(store.shape) not in sizes for store in stores):
        return None
    try:
        both = build_nest(stores, lead.loops, lead.has_rows, stored)
    except (Misfit, NeedsCut, NeedsRows):
        return None
    return both if len(both.terms) < len(first.terms) + len(second.terms) else None
