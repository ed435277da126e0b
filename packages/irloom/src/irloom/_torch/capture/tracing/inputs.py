"""The values that a trace starts from, which are as few and as plain as they can be.

The layers of a cache grow together, so export is shown one, and the others share its symbols.

A cache may be a view of a longer buffer, with gaps between its heads. Concatenation and attention
give the same result whatever the gaps, so a tensor that meets nothing else may have any.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from irloom._torch.capture.conditions import is_row_major
from irloom._torch.capture.shapes import Dynamism
from irloom._torch.capture.structure import Flattener
from irloom._torch.capture.tracing.replay import Replay
from irloom._torch.capture.tracing.shortcuts import Retrace, Shortcuts
from irloom._torch.capture.tracing.tape import Tape


class Inputs:
    """The leaves of a call, and then the attributes that are inputs.

    `traced` are their stand-ins, once the trace has begun, and `nodes` their placeholders.
    `any_gaps` has the positions of the tensors whose gaps have made no difference so far.
    """

    def __init__(self, flat: Flattener, dynamism: Dynamism, shortcuts: Shortcuts) -> None:
        self._shortcuts = shortcuts
        self._reals: list[Any] = [*flat.leaves, *dynamism.attributes.values()]
        self._specs = [*dynamism.leaves, *[torch.export.Dim.AUTO] * len(dynamism.attributes)]
        self.traced = list(self._reals)
        self.nodes: list[fx.Node] = []
        self.any_gaps = {n for n, x in enumerate(self._reals) if _may_have_gaps(x)}
        self._closed = {n for n in self.any_gaps if not self._reals[n].is_contiguous()}
        if not shortcuts.closes_gaps:
            self._closed.clear()
        self._positions: dict[int, int] = {}

        firsts: dict[Hashable, int] = {}
        self._firsts = list(range(len(self._reals)))  # for each value, the first that is like it
        if shortcuts.copies_fakes:
            for n, role in flat.cached.items():
                key = role, _likeness(self._reals[n], flat.paths[n]), repr(self._specs[n])
                self._firsts[n] = firsts.setdefault(key, n)
        self._shown = [n for n, first in enumerate(self._firsts) if n == first]

    def examples(self) -> tuple[tuple[Any, ...], Any]:
        """The arguments for `torch.export.export`, and its `dynamic_shapes`."""
        pairs = [_example(self._reals[n], self._specs[n], n in self._closed) for n in self._shown]
        specs = tuple(spec for _, spec in pairs)
        return tuple(example for example, _ in pairs), (specs,) if any(specs) else None

    def begin(self, given: Sequence[Any], tape: Tape, replay: Replay) -> None:
        """`given` are what export has made of the examples."""
        shown = dict(zip(self._shown, zip(given, tape.given, strict=True), strict=True))
        for n, first in enumerate(self._firsts):
            value, node = shown[first]
            if n != first and isinstance(value, torch.Tensor):
                node = tape.add_input(value := replay.copy(value), "cached")
            elif n != first:
                node = tape.add_input(value, "cached")
            if type(self._reals[n]) is float and isinstance(value, torch.Tensor):
                value = value.item()
            self.traced[n] = value
            self.nodes.append(node)
        self._positions = {id(self.traced[n]): n for n in self.any_gaps}

    def depend_on_gaps(self, operands: Sequence[Any]) -> None:
        """Note that the trace is about to use these in a way to which their gaps may matter."""
        for x in operands:
            if (position := self._positions.pop(id(x), None)) is not None:
                self.any_gaps.remove(position)
                if position in self._closed:
                    self._shortcuts.closes_gaps = False
                    raise Retrace


def _may_have_gaps(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.ndim > 2 and is_row_major(x.shape, x.stride())


def _likeness(x: Any, path: str) -> Hashable:
    """Equal for values in one role that are taken to stay equal."""
    if isinstance(x, torch.Tensor):
        return x.dtype, x.device, x.requires_grad, x.shape, x.stride(), x.storage_offset()
    return (x, path.rpartition(".")[2]) if type(x) is int else path


def _example(value: Any, spec: Any, closes_gaps: bool) -> tuple[Any, Any]:
    """Export marks the tensors that it is given, and takes a symbolic float only in a tensor."""
    if type(value) is float:
        is_symbolic = spec is not None
        return torch.tensor(
            value, dtype=torch.float64, device="cpu"
        ) if is_symbolic else value, None
    if not isinstance(value, torch.Tensor):
        return value, spec
    example = value.new_empty(value.shape) if closes_gaps else value
    # An axis of size 1 may have any stride, from which torch cannot tell what a longer one has.
    if spec and 1 in value.shape:
        if example.is_contiguous():
            example = example.flatten().view(value.shape)
        elif isinstance(spec, dict):
            spec = {axis: x for axis, x in spec.items() if value.shape[axis] != 1} or None
    return example.detach().requires_grad_(value.requires_grad), spec
