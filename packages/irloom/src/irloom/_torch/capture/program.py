"""One exported program, fused, behind the checks that say which calls it is right for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from irloom._torch.private import pytree
from irloom._torch.regions import guards
from irloom._torch.regions.examples import example, hint
from irloom._torch.regions.rewrite import FROZEN, Fuser, Fusion

_GUARDS = "_guards_fn"
_KIND = attrgetter("dtype", "device", "ndim")


class CapturedGraph:
    """Runs `unlifted`, the module of an exported program, on the weights that `owner` has now.

    With `exact`, it takes only inputs for which tracing `owner` would give the same graph.
    `forward` takes the weights and then the inputs' leaves.
    """

    def __init__(
        self, unlifted: Any, owner: nn.Module, fuser: Fuser, *, exact: bool, freeze: bool
    ) -> None:
        self._unlifted, self._exact = unlifted, exact
        self._default_dtype = torch.get_default_dtype()
        graph, names = lift_state(unlifted)
        placeholders = graph.find_nodes(op="placeholder")
        for node in placeholders[: len(names)]:
            node.meta[FROZEN] = freeze
        self._slots = [_slot(name, owner, unlifted) for name in names]
        patterns = [_pattern(example(node)) for node in placeholders]
        self._patterns = patterns[: len(names)], patterns[len(names) :]
        self._same_weights: guards.Guard = guards.never
        self._same_inputs: guards.Guard = guards.never
        self.fusion = Fusion(fuser)
        self.forward = self.fusion.fuse(fx.GraphModule(unlifted, graph)).forward
        for planner in self.fusion.planners:
            planner.prepare()

    def admit(self, leaves: Sequence[Any], *call: Any) -> list[Any] | None:
        """The weights for a call, or None if the graph is not right for it.

        `call` is the arguments and the keywords, unless the program takes just the leaves.
        """
        try:
            weights = [table[name] for table, name in self._slots]
        except KeyError:  # a weight is gone, as after a parametrization
            return None
        if weights and not self._same_weights(weights):
            if not self._are_like(weights, self._patterns[0]):
                return None
            self._same_weights = guards.guard(weights)
        if not self._same_inputs(leaves):
            if not (self._are_like(leaves, self._patterns[1]) and self._holds(leaves, call)):
                return None
            self._same_inputs = guards.guard(leaves)
        return weights

    def _are_like(self, given: Sequence[Any], patterns: Sequence[Any]) -> bool:
        if torch.get_default_dtype() != self._default_dtype:
            return False  # a cast that was dropped as idle may no longer be
        return not guards.obstacle(given) and all(map(self._is_like, given, patterns))

    def _holds(self, leaves: Sequence[Any], call: Sequence[Any]) -> bool:
        """Whether the conditions hold that export found between the sizes."""
        try:
            for hook in self._unlifted._forward_pre_hooks.values():
                hook(self._unlifted, *call or (tuple(leaves), {}))
            if hasattr(self._unlifted, _GUARDS):
                getattr(self._unlifted, _GUARDS).forward(*leaves)
        except (AssertionError, RuntimeError, ValueError):
            return False
        return True

    def _is_like(self, given: Any, traced: Any) -> bool:
        if traced is int:
            return type(given) is int
        if not isinstance(traced, _Pattern):
            is_same = not self._exact or repr(given) == repr(traced)
            return not isinstance(given, torch.Tensor) and is_same
        if not isinstance(given, torch.Tensor) or _KIND(given) != traced.kind:
            return False
        for size, known in zip(given.shape, traced.shape, strict=True):
            # Tracing takes a dynamic size to be at least 2.
            if self._exact and size < 2 if known is None else size != known:
                return False
        return not self._exact or _arrangement(given.shape, given.stride()) == traced.arrangement


class _Pattern(NamedTuple):
    """What a graph asks of a tensor. A dynamic size is None."""

    kind: tuple[torch.dtype, torch.device, int]
    shape: Sequence[int | None]
    arrangement: list[tuple[int, bool]]


def _pattern(traced: Any) -> Any:
    if not isinstance(traced, torch.Tensor):
        return int if isinstance(traced, torch.SymInt) else traced
    shape = [size if isinstance(size, int) else None for size in traced.shape]
    hints = (tuple(map(hint, each)) for each in (traced.shape, traced.stride()))
    return _Pattern(_KIND(traced), shape, _arrangement(*hints))


class ProgramSignature:
    """The structure of an exported program's arguments and results."""

    def __init__(self, unlifted: Any) -> None:
        self._in_spec, self.pack = unlifted._in_spec, _packer(unlifted._out_spec)
        positional, named = self._in_spec.children()
        self._keywords = named.context
        is_flat = not self._keywords and all(child.is_leaf() for child in positional.children())
        self._arity = positional.num_children if is_flat else None

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any] | None:
        """The leaves of a call, or None if it has another structure."""
        if len(args) == self._arity and not kwargs:
            return args
        if kwargs.keys() != set(self._keywords):
            return None
        leaves, spec = pytree.tree_flatten((args, {key: kwargs[key] for key in self._keywords}))
        return leaves if spec == self._in_spec else None


def _packer(spec: pytree.TreeSpec) -> Callable[[Sequence[Any]], Any]:
    """`spec.unflatten`, without its microseconds for a tensor or a plain tuple."""
    if spec.is_leaf():
        return itemgetter(0)
    is_flat = spec.type is tuple and all(child.is_leaf() for child in spec.children())
    return tuple if is_flat else spec.unflatten


@functools.lru_cache(1024)
def _arrangement(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, bool]]:
    """The axes from the fastest, and whether each follows the last without a gap.

    Tracing settles `contiguous()` and its kin by this.
    """
    axes = zip(strides, shape, range(len(shape)), strict=True)
    arrangement, expected = [], 1
    for stride, size, axis in sorted(axes):
        if size != 1:
            arrangement.append((axis, stride == expected))
            expected = stride * size
    return arrangement


def lift_state(unlifted: fx.GraphModule) -> tuple[fx.Graph, list[str]]:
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
