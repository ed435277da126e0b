"""Choosing the graph for each call of a fused model, or running the original and saying why."""

from __future__ import annotations

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from graph_protocol import InputError
from irloom._torch.aten import Unsupported
from irloom._torch.capture import exclusion
from irloom._torch.capture.exporting import Snapshot, export
from irloom._torch.capture.program import CapturedGraph, ProgramSignature
from irloom._torch.capture.shapes import ShapeHistory, given_shapes
from irloom._torch.capture.structure import Flattener, unflatten
from irloom._torch.regions import guards
from irloom._torch.regions.rewrite import Fuser, Fusion

# A module that needs more graphs than this would spend longer exporting than running.
_MOST_EXPORTS = 32
_UNLIKE = "the inputs are unlike those that were exported"

_Args = tuple[Any, ...]
_Kwargs = Mapping[str, Any]


class Dispatcher(ABC):
    """`fusion` is the record of the latest graph. `fallbacks` is an ordered set of reasons."""

    def __init__(self, original: nn.Module, freeze: bool) -> None:
        self.original, self.freeze = original, freeze
        self.fuser, self.fusion = Fuser(), Fusion()
        self.fallbacks: dict[str, None] = {}

    @abstractmethod
    def call(self, args: _Args, kwargs: _Kwargs) -> Any: ...

    def _capture(self, unlifted: nn.Module, owner: nn.Module, *, exact: bool) -> CapturedGraph:
        graph = CapturedGraph(unlifted, owner, self.fuser, exact=exact, freeze=self.freeze)
        self.fusion = graph.fusion
        return graph

    def _note(self, reason: str) -> None:
        if reason not in self.fallbacks:
            self.fallbacks[reason] = None
            warnings.warn(f"irloom ran this call unfused: {reason}", RuntimeWarning, stacklevel=2)

    def _obstacle(self, leaves: list[Any]) -> str | None:
        return guards.obstacle([*leaves, *self.original.parameters(), *self.original.buffers()])


class ProgramDispatcher(Dispatcher):
    """For an exported program, which has one graph."""

    def __init__(self, program: ExportedProgram, freeze: bool) -> None:
        super().__init__(program.module(), freeze)
        # A deep copy shares a function, and cannot copy a program.
        self._program: Callable[[], ExportedProgram] = lambda: program
        self._signature = ProgramSignature(self.original)
        self._graph = self._capture(self.original, self.original, exact=False)

    @property
    def program(self) -> ExportedProgram:
        return self._program()

    def call(self, args: _Args, kwargs: _Kwargs) -> Any:
        leaves = self._signature.flatten(args, kwargs)
        if leaves is not None and (weights := self._graph.admit(leaves, args, kwargs)) is not None:
            return self._signature.pack(self._graph.forward(*weights, *leaves))
        self._note(self._obstacle(list(leaves or ())) or _UNLIKE)
        return self.original(*args, **kwargs)


class _Export(NamedTuple):
    """`results` is the skeleton of what the call returns, and of the caches after it."""

    snapshot: Snapshot
    graph: CapturedGraph
    results: Any


class _Reentry(threading.local):
    """Whether this thread is inside the original, whose `forward` may now be ours."""

    is_active = False

    def __deepcopy__(self, memo: dict[int, Any]) -> _Reentry:
        return _Reentry()


class ModuleDispatcher(Dispatcher):
    """For a module, which is exported again for each new kind of call."""

    def __init__(self, module: nn.Module, freeze: bool) -> None:
        super().__init__(module, freeze)
        self._forward, self._reentry = module.forward, _Reentry()
        self._exports: dict[Hashable, list[_Export]] = {}  # by the skeleton of the arguments
        self._refusals: dict[Hashable, str] = {}  # why exporting such a call again would not help
        self._exports_left, self._history = _MOST_EXPORTS, ShapeHistory()

    def prepare(self, args: _Args, kwargs: _Kwargs, dynamic_shapes: Any) -> None:
        """Export the example call. Raises `InputError` if it cannot be traced."""
        flat = Flattener()
        try:
            skeleton = _flattened(flat, args, kwargs)
        except Unsupported as reason:
            name = type(self.original).__name__
            raise InputError(f"torch.export cannot trace {name}: {reason}") from None
        shapes = self._history.dynamic_shapes((args, dict(kwargs)), flat)
        if dynamic_shapes is not None:
            shapes = given_shapes(dynamic_shapes, self.original, args, kwargs, flat)
        with exclusion.exclusively():
            self._export(skeleton, flat, shapes)
        self.fallbacks.update(dict.fromkeys(self._refusals.values()))

    def call(self, args: _Args, kwargs: _Kwargs) -> Any:
        if self._reentry.is_active:
            return self._forward(*args, **kwargs)
        flat = Flattener()
        try:
            skeleton = _flattened(flat, args, kwargs)
        except Unsupported as reason:
            return self._unfused(str(reason), args, kwargs)
        found = self._find(skeleton, flat) or self._miss(skeleton, flat, args, kwargs)
        if isinstance(found, str):
            return self._unfused(found, args, kwargs)
        (_, graph, results), weights = found
        leaves = graph.forward(*weights, *flat.leaves)
        return unflatten(results, leaves, dict(enumerate(flat.objects)))[0]

    def _find(self, skeleton: Hashable, flat: Flattener) -> tuple[_Export, list[Any]] | None:
        for each in self._exports.get(skeleton, ()):
            if (
                each.snapshot.is_current()
                and (weights := each.graph.admit(flat.leaves)) is not None
            ):
                return each, weights
        return None

    def _miss(
        self, skeleton: Hashable, flat: Flattener, args: _Args, kwargs: _Kwargs
    ) -> tuple[_Export, list[Any]] | str:
        """Export again if that could help, and otherwise give the reason why not."""
        snapshots = [each.snapshot for known in self._exports.values() for each in known]
        if snapshots and not any(snapshot.same_hooks() for snapshot in snapshots):
            return "a hook was added or removed"  # an export would show it only fake tensors
        if reason := self._obstacle(flat.leaves) or self._refusal(skeleton, flat):
            return reason
        with exclusion.exclusively():
            if found := self._find(skeleton, flat):  # another thread has exported it
                return found
            try:
                self._export(
                    skeleton, flat, self._history.dynamic_shapes((args, dict(kwargs)), flat)
                )
            except InputError as error:
                self._refusals[_kind(skeleton, flat)] = str(error)
            return self._find(skeleton, flat) or self._refusals.setdefault(
                _kind(skeleton, flat), _UNLIKE
            )

    def _refusal(self, skeleton: Hashable, flat: Flattener) -> str | None:
        if reason := self._refusals.get(None) or self._refusals.get(_kind(skeleton, flat)):
            return reason
        return None if self._exports_left else f"the module has been exported {_MOST_EXPORTS} times"

    def _export(self, skeleton: Hashable, flat: Flattener, shapes: list[Any]) -> None:
        self._exports_left -= 1
        self._reentry.is_active = True
        try:
            program, owner, results = export(self.original, skeleton, flat, shapes)
        except Unsupported as reason:
            # The graphs so far hold the old values of what such a call goes on to change.
            self._exports.clear()
            self._refusals[None] = str(reason)
            return
        finally:
            self._reentry.is_active = False
        graph = self._capture(program.module(), owner, exact=True)
        self._exports.setdefault(skeleton, []).insert(
            0, _Export(Snapshot(self.original), graph, results)
        )

    def _unfused(self, reason: str, args: _Args, kwargs: _Kwargs) -> Any:
        self._note(reason)
        self._reentry.is_active = True
        try:
            return self.original(*args, **kwargs)
        finally:
            self._reentry.is_active = False


def _flattened(flat: Flattener, args: _Args, kwargs: _Kwargs) -> Hashable:
    skeleton: Hashable = flat.flatten((args, dict(sorted(kwargs.items()))) if kwargs else (args,))
    return skeleton


def _kind(skeleton: Hashable, flat: Flattener) -> Hashable:
    """Calls of one kind are taken to fail to export alike. Only sizes of 0 and 1 are special."""
    tensors = (x for x in flat.leaves if isinstance(x, torch.Tensor))
    return skeleton, tuple((x.dtype, *(min(size, 2) for size in x.shape)) for x in tensors)
