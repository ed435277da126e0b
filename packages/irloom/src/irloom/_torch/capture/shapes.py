"""Choosing which sizes and numbers an export leaves symbolic."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim

from graph_protocol import InputError
from irloom._torch.capture.structure import Flattener


class Dynamism(NamedTuple):
    """What is symbolic in one export.

    `leaves` has an entry of `torch.export`'s `dynamic_shapes` for each leaf. `attributes` has the
    present value of each number in the module's state that is to be an input, by its name.
    """

    leaves: list[Any]
    attributes: Mapping[str, int | float]
    sizes_may_be_one: bool = False


class History:
    """The sizes and numbers that have changed between the calls of a module."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, int], tuple[Any, ...]] = {}
        self._varied: set[tuple[str, int, int]] = set()
        self.fixed: set[str] = set()  # numbers with which an export has failed

    def note(self, flat: Flattener) -> None:
        """Remember a call that was exported. What has changed once stays symbolic."""
        self._varied |= self._changes(flat)
        for path, x in zip(flat.paths, flat.leaves, strict=True):
            self._first.setdefault(*_measure(path, x))

    def attempts(self, flat: Flattener, attributes: Mapping[str, int | float]) -> list[Dynamism]:
        """The ways to export a call, from the one that would serve the most calls to the static."""
        varied = self._varied | self._changes(flat)
        cached = [flat.leaves[n] for n in flat.cached]
        is_decoding = any(isinstance(x, torch.Tensor) and x.ndim > 2 for x in cached)
        texts = {x.shape for x in flat.leaves if _is_text(x)}

        def entry(n: int, least_size: int, with_numbers: bool) -> Any:
            x, path = flat.leaves[n], flat.paths[n]
            if not isinstance(x, torch.Tensor):
                is_count = n in flat.cached and type(x) is int and not path.endswith("window")
                counts_tokens = is_decoding and is_count
                is_free = with_numbers and (path, -1, 0) in varied and self._may_vary(path, x)
                return Dim.AUTO if counts_tokens or is_free else None
            axes = {axis for axis in range(x.ndim) if (path, x.ndim, axis) in varied}
            if n in flat.cached and x.ndim > 2:
                axes = {0, x.ndim - 2}
            elif _is_text(x):
                # Tokens and their masks come in all sizes, but a step of decoding has one token.
                axes = {0} if is_decoding and x.shape[1] == 1 else {0, 1}
            elif x.ndim > 2 and x.shape[:2] in texts:
                # Such as an encoder's output, beside its mask.
                axes |= {0, 1}
            return {axis: Dim.AUTO for axis in sorted(axes) if x.shape[axis] >= least_size} or None

        def dynamism(least_size: int, with_numbers: bool) -> Dynamism:
            leaves = [entry(n, least_size, with_numbers) for n in range(len(flat.leaves))]
            free = {k: x for k, x in attributes.items() if with_numbers and self._may_vary(k, x)}
            has_sizes = any(isinstance(each, dict) for each in leaves)
            return Dynamism(leaves, free, least_size == 1 and has_sizes)

        static = Dynamism([None] * len(flat.leaves), {})
        attempts = [dynamism(1, True), dynamism(1, False), dynamism(2, False), static]
        return [each for n, each in enumerate(attempts) if each not in attempts[:n]]

    def fix(self, flat: Flattener, wanted: Dynamism, used: Dynamism) -> None:
        """Give up on the numbers that an export had to do without."""
        self.fixed |= wanted.attributes.keys() - used.attributes.keys()
        for n, x in enumerate(flat.leaves):
            if not isinstance(x, torch.Tensor) and wanted.leaves[n] and not used.leaves[n]:
                self.fixed.add(flat.paths[n])

    def _may_vary(self, name: str, number: int | float) -> bool:
        return name not in self.fixed and (type(number) is float or abs(number) < 2**63)

    def _changes(self, flat: Flattener) -> set[tuple[str, int, int]]:
        changes = set()
        for path, x in zip(flat.paths, flat.leaves, strict=True):
            key, sizes = _measure(path, x)
            for axis, first in enumerate(self._first.get(key, ())):
                if sizes[axis] != first:
                    changes.add((*key, axis))
        return changes


def _is_text(x: Any) -> bool:
    is_matrix = isinstance(x, torch.Tensor) and x.ndim == 2
    return is_matrix and not (x.is_floating_point() or x.is_complex())


def _measure(path: str, x: Any) -> tuple[tuple[str, int], tuple[Any, ...]]:
    """A leaf's path and rank, and its sizes. A number has the rank -1, and is its own size."""
    if isinstance(x, torch.Tensor):
        return (path, x.ndim), tuple(x.shape)
    return (path, -1), (x,)


def given_shapes(
    dynamic_shapes: Any,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    flat: Flattener,
) -> Dynamism:
    """The user's `dynamic_shapes`, which follow the arguments of `forward`, for each leaf."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # one of torch's builders
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    entries = dict(_entries(arguments, dynamic_shapes))
    return Dynamism([entries.get(id(x)) for x in flat.leaves], {})


def _entries(value: Any, spec: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(value, torch.Tensor):
        yield id(value), spec
    elif isinstance(value, Mapping) and isinstance(spec, Mapping):
        if unknown := spec.keys() - value.keys():
            raise InputError(f"dynamic_shapes names {min(unknown)!r}, which is not an argument")
        for key, part in spec.items():
            yield from _entries(value[key], part)
    elif isinstance(value, Mapping | list | tuple) and spec is not None:
        items = list(value.values() if isinstance(value, Mapping) else value)
        if len(items) != len(spec):
            raise InputError(f"dynamic_shapes has {len(spec)} entries for {len(items)} arguments")
        for item, part in zip(items, spec, strict=True):
            yield from _entries(item, part)
