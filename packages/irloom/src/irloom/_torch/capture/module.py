"""`irloom.fuse` and the module that it returns."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from graph_protocol import InputError
from irloom._torch.aten import Unsupported
from irloom._torch.capture.exporting import Snapshot, export
from irloom._torch.capture.program import CapturedGraph
from irloom._torch.regions import guards
from irloom._torch.regions.explain import explain
from irloom._torch.regions.kernels import Kernel
from irloom._torch.regions.rewrite import Fusion, Region
from irloom._torch.regions.selection import Unfused

# A module that needs more graphs than this would spend longer exporting than running.
_MOST_EXPORTS = 8


def fuse(
    model: ExportedProgram | nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    freeze: bool = False,
) -> FusedModule:
    """Compile a model's pointwise work and row reductions into kernels, for inference.

    `model` is an exported program, or a module to export with the other arguments, which are
    those of `torch.export.export`. The result shares the model's weights. Kernels run when no
    gradient is being recorded, as under `torch.no_grad()`; other calls run as they did before.
    """
    has_examples = example_inputs is not None or example_kwargs is not None
    if isinstance(model, ExportedProgram):
        if has_examples or dynamic_shapes is not None:
            raise TypeError("an exported program takes no example inputs or dynamic shapes")
        return FusedModule(model, freeze=freeze)
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an ExportedProgram or an nn.Module, not {type(model).__name__}")
    if not has_examples:
        raise TypeError("fusing a module needs example inputs: fuse(module, (x,))")
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs or ()
    if not isinstance(args, tuple | list):
        raise TypeError(f"example_inputs must be a tuple, not {type(args).__name__}")
    fused = FusedModule(model, freeze=freeze)
    fused._example_sizes = _sizes((args, example_kwargs))
    fused._export(tuple(args), example_kwargs or {}, dynamic_shapes)
    return fused


class FusedModule(nn.Module):
    """A model that runs on fused kernels. `irloom.fuse` makes one."""

    def __init__(self, model: ExportedProgram | nn.Module, *, freeze: bool = False) -> None:
        super().__init__()
        self._freeze = freeze
        original = model if isinstance(model, nn.Module) else model.module()
        # Sharing the tables keeps the names of the weights, and lets `to` and `train` reach them.
        tables = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training")
        vars(self).update({name: vars(original)[name] for name in tables}, _original=original)
        self._original: nn.Module
        self._from_module = original is model
        self._exports_left = _MOST_EXPORTS if self._from_module else 0
        self._example_sizes: list[torch.Size] = []
        self._refusal: str | None = None  # why no further export would help
        self._fusion = Fusion()
        self._fallbacks: dict[str, None] = {}
        self._programs: list[tuple[Snapshot, CapturedGraph]] = []
        if not self._from_module:
            self._add(original)

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels compiled so far."""
        return list(dict.fromkeys(k for region in self.regions for k in region.kernels))

    @property
    def regions(self) -> list[Region]:
        """The distinct fused regions."""
        return self._fusion.regions

    @property
    def unfused(self) -> list[Unfused]:
        """The ops that are left to torch, each with the reason. Views are not listed."""
        return list(self._fusion.unfused)

    def explain(self) -> str:
        """What was fused, what was not, and why any calls so far ran eagerly."""
        return explain(self.regions, self.unfused, self._fallbacks)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._original(*args, **kwargs)
        for snapshot, program in self._programs:
            if snapshot.is_current() and (inputs := program.inputs(args, kwargs)) is not None:
                return program.run(inputs)
        return self._miss(args, kwargs)

    def train(self, mode: bool = True) -> Self:
        if self._from_module:
            self._original.train(mode)
        self.training = mode
        return self

    def _export(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Any
    ) -> CapturedGraph | None:
        self._exports_left -= 1
        try:
            exported = export(self._original, args, kwargs, shapes)
        except Unsupported as reason:
            # The graphs so far hold the old values of what such a call goes on to change.
            self._programs.clear()
            self._refusal = str(reason)
            self._fallbacks[self._refusal] = None
            return None
        return self._add(exported.module())

    def _add(self, unlifted: nn.Module) -> CapturedGraph:
        program = CapturedGraph(
            unlifted, self._original, self._fusion, exact=self._from_module, freeze=self._freeze
        )
        snapshot = Snapshot(self._original if self._from_module else None)
        self._programs.insert(0, (snapshot, program))
        for planner in self._fusion.planners:
            planner.prepare()
        return program

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Export again if that could help, and otherwise run the original."""
        reason = self._refusal or self._obstacle(pytree.tree_leaves((args, kwargs)))
        if reason is None and self._exports_left:
            program = None
            with contextlib.suppress(InputError):
                program = self._export(args, kwargs, self._varying(args, kwargs))
            if program and (inputs := program.inputs(args, kwargs)) is not None:
                return program.run(inputs)
        reason = reason or self._refusal or "the inputs are unlike those that were exported"
        self._fallbacks[reason] = None
        return self._original(*args, **kwargs)

    def _obstacle(self, arguments: list[Any]) -> str | None:
        if self._programs and not any(snapshot.same_hooks() for snapshot, _ in self._programs):
            return "a hook was added or removed"  # an export would show it only fake tensors
        return guards.obstacle([*arguments, *self.parameters(), *self.buffers()])

    def _varying(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dynamic shapes for each axis whose size is not the example's."""
        varying = torch.export.ShapesCollection()
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        for tensor, sizes in zip(tensors, self._example_sizes, strict=False):
            pairs = enumerate(zip(tensor.shape, sizes, strict=False))
            varying[tensor] = {axis: Dim.AUTO for axis, (now, old) in pairs if 1 < now != old}
        return varying


def _sizes(inputs: Any) -> list[torch.Size]:
    return [leaf.shape for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
