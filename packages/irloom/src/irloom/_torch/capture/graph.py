"""An exported graph, fused, and the checks on the tensors that it is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

import fx_analysis as fa
from gpu_vectorize._internal import planning_lock
from graph_protocol._support import collector_paused, progress
from irloom._torch import private
from irloom._torch.regions.calling import guards
from irloom._torch.regions.rewrite import FROZEN, Fuser, Fusion, copied

_address = torch.Tensor.data_ptr


class CapturedGraph:
    """A graph that takes the weights, and then the other inputs. `frozen` are placeholders.

    It is fused when it is first needed.
    """

    def __init__(self, module: fx.GraphModule, fuser: Fuser, frozen: Collection[fx.Node]) -> None:
        self._module, self._is_fused = module, False
        self._fuser, self._fusion = fuser, Fusion(fuser)
        for node in set(frozen) - written_inputs(module.graph) if frozen else ():
            node.meta[FROZEN] = True
        self.forward: Callable[..., Any] = self._fuse_and_run

    def __deepcopy__(self, memo: dict[int, Any]) -> CapturedGraph:
        return self  # it holds no weights

    def __getstate__(self) -> dict[str, Any]:
        self.fuse()
        return vars(self) | {"forward": self._fuse_and_run}

    def fuse(self) -> None:
        if self._is_fused:
            return
        with planning_lock(), progress("Choosing the regions to fuse"), collector_paused():
            if not self._is_fused:  # unless another thread has done it
                # A timeout may strike at any line, and must leave the graph for the next call.
                fusion = Fusion(self._fuser)
                fused = fusion.fuse(copied(self._module))
                self._module, self._fusion, self._is_fused = fused, fusion, True

    def compile(self) -> Fusion:
        """Have kernels for the sizes that were traced, unless a call has brought others."""
        self.fuse()
        for planner in self._fusion.planners:
            planner.prepare()
        return self._fusion

    def _fuse_and_run(self, *inputs: Any) -> Any:
        self.fuse()
        private.write_code(self._module)
        self.forward = self._module.forward
        return self.forward(*inputs)


def written_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The placeholders that a graph may write to, through any view."""
    inputs_of = {node: {node} for node in graph.find_nodes(op="placeholder")}
    written: set[fx.Node] = set()
    for node in graph.nodes:
        effects = fa.effects(node)
        for operand in effects.writes:
            written.update(inputs_of.get(operand, ()))
        for operand in effects.aliases:
            inputs_of.setdefault(node, set()).update(inputs_of.get(operand, ()))
    return written


def obstacle(values: Sequence[Any]) -> str | None:
    """Why torch must run a call that has these inputs and weights."""
    if reason := guards.obstacle(values):
        return reason
    if any(isinstance(x, torch.Tensor) and _is_freed(x) for x in values):
        return "the memory of a tensor has been freed"
    return None


def _is_freed(x: torch.Tensor) -> bool:
    if not x.numel():
        return False
    last = x.storage_offset() + sum(
        (n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)
    )
    return x.untyped_storage().nbytes() <= last * x.element_size()


class Recognizer:
    """Tells quickly whether tensors are like the last that met no obstacle, in the same modes.

    With `any_sizes` they may have other sizes and strides, and are expected at new addresses.
    """

    def __init__(self, *, any_sizes: bool) -> None:
        self._any_sizes = any_sizes
        # One attribute, so that no thread sees half of it.
        self._last: tuple[Callable[..., bool], bool, list[int]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def knows(self, tensors: Sequence[torch.Tensor]) -> bool:
        if self._last is None:
            return False
        check, is_grad_enabled, addresses = self._last
        if not check(*tensors) or torch.is_grad_enabled() is not is_grad_enabled:
            return False
        if private.count_dispatch_modes() or private.is_forward_mode():
            return False
        # Freeing a tensor's memory changes nothing but its address.
        if self._any_sizes:
            return all(map(_address, tensors)) or not any(map(_is_freed, tensors))
        return list(map(_address, tensors)) == addresses

    def learn(self, tensors: Sequence[torch.Tensor]) -> None:
        likeness = private.likeness_but_for_sizes if self._any_sizes else private.likeness
        self._last = likeness(*tensors), torch.is_grad_enabled(), list(map(_address, tensors))
