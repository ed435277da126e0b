"""One exported program, fused, behind the checks that say which calls it is right for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from irloom._torch.regions import guards
from irloom._torch.regions.examples import example, hint
from irloom._torch.regions.rewrite import FROZEN, Fusion

_GUARDS = "_guards_fn"


class CapturedGraph:
    """Runs `unlifted`, the module of an exported program, on the weights that `owner` has now.

    With `exact`, it takes only inputs for which tracing `owner` would give the same graph.
    """

    def __init__(
        self, unlifted: Any, owner: nn.Module, fusion: Fusion, *, exact: bool, freeze: bool
    ) -> None:
        self._unlifted, self._exact = unlifted, exact
        self._default_dtype = torch.get_default_dtype()
        graph, names = _lift_state(unlifted)
        for node in graph.find_nodes(op="placeholder")[: len(names)]:
            node.meta[FROZEN] = freeze
        self._slots = [_slot(name, owner, unlifted) for name in names]
        self._examples = [example(node) for node in graph.find_nodes(op="placeholder")]
        self._in_spec = unlifted._in_spec
        positional, named = self._in_spec.children()
        self._keywords = named.context
        is_flat = not self._keywords and all(child.is_leaf() for child in positional.children())
        self._arity = positional.num_children if is_flat else None
        self._pack = _packer(unlifted._out_spec)
        self._accepts: guards.Guard = guards.never
        self.graph_module = fusion.fuse(fx.GraphModule(unlifted, graph))
        self._forward = self.graph_module.forward

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_examples": _Shared(self._examples)}

    def inputs(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any] | None:
        """The graph's inputs for a call, or None if the graph is not right for it."""
        leaves = args if len(args) == self._arity and not kwargs else self._flatten(args, kwargs)
        if leaves is None:
            return None
        try:
            inputs = [table[name] for table, name in self._slots]
        except KeyError:  # a weight is gone, as after a parametrization
            return None
        inputs += leaves
        if not self._accepts(inputs):
            if guards.obstacle(inputs) or not self._fits(inputs, args, kwargs):
                return None
            self._accepts = guards.guard(inputs)
        return inputs

    def run(self, inputs: Sequence[Any]) -> Any:
        return self._pack(self._forward(*inputs))

    def _flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any] | None:
        if kwargs.keys() != set(self._keywords):
            return None
        leaves, spec = pytree.tree_flatten((args, {key: kwargs[key] for key in self._keywords}))
        return leaves if spec == self._in_spec else None

    def _fits(self, inputs: list[Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        if torch.get_default_dtype() != self._default_dtype:
            return False  # a cast that was dropped as idle may no longer be
        if not all(map(self._is_like, inputs, self._examples)):
            return False
        try:
            for hook in self._unlifted._forward_pre_hooks.values():
                hook(self._unlifted, args, kwargs)
            if hasattr(self._unlifted, _GUARDS):
                getattr(self._unlifted, _GUARDS).forward(*inputs[len(self._slots) :])
        except (AssertionError, RuntimeError, ValueError):
            return False
        return True

    def _is_like(self, given: Any, traced: Any) -> bool:
        if isinstance(traced, torch.SymInt):
            return type(given) is int
        if not isinstance(traced, torch.Tensor):
            return not isinstance(given, torch.Tensor) and (
                not self._exact or repr(given) == repr(traced)
            )
        kind = attrgetter("dtype", "device", "ndim")
        if not isinstance(given, torch.Tensor) or kind(given) != kind(traced):
            return False
        for size, known in zip(given.shape, traced.shape, strict=True):
            # Tracing takes a dynamic size to be at least 2.
            if size != known if isinstance(known, int) else self._exact and size < 2:
                return False
        return not self._exact or _arrangement(given) == _arrangement(traced)


class _Shared(list[Any]):
    """A list whose copies hold the same items. Fake tensors cannot be copied."""

    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return list(self)


def _packer(spec: pytree.TreeSpec) -> Callable[[Sequence[Any]], Any]:
    """`spec.unflatten`, without its microseconds for a tensor or a plain tuple."""
    if spec.is_leaf():
        return itemgetter(0)
    is_flat = spec.type is tuple and all(child.is_leaf() for child in spec.children())
    return tuple if is_flat else spec.unflatten


def _arrangement(tensor: torch.Tensor) -> list[tuple[int, bool]]:
    """The axes from the fastest, and whether each follows the last without a gap.

    Tracing settles `contiguous()` and its kin by this.
    """
    axes = zip(map(hint, tensor.stride()), map(hint, tensor.shape), range(tensor.ndim), strict=True)
    arrangement, expected = [], 1
    for stride, size, axis in sorted(axes):
        if size != 1:
            arrangement.append((axis, stride == expected))
            expected = stride * size
    return arrangement


def _lift_state(unlifted: fx.GraphModule) -> tuple[fx.Graph, list[str]]:
    """A flat graph, without checks, that takes the weights first; and the weights' names."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    names = []
    for node in unlifted.graph.find_nodes(op="get_attr"):
        if node.users and isinstance(attrgetter(node.target)(unlifted), torch.Tensor):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
            names.append(node.target)
    for node in unlifted.graph.find_nodes(op="placeholder"):
        copies[node] = graph.placeholder(f"{node.name}_")
        copies[node].meta = dict(node.meta)
    for node in unlifted.graph.nodes:
        is_idle = node.op == "get_attr" and not node.users
        if node not in copies and node.target != _GUARDS and not is_idle:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph, names


def _slot(name: str, *roots: nn.Module) -> tuple[Mapping[str, Any], str]:
    """The dictionary that holds a tensor and its key there, so that replacing it is noticed."""
    path, _, key = name.rpartition(".")
    for root in roots:
        try:
            module = root.get_submodule(path)
        except AttributeError:
            continue
        for table in (module._parameters, module._buffers, vars(module)):
            if key in table:
                return table, key
    raise AssertionError(f"the program has no tensor {name}")
