"""Running an exported program that the user made, fused, on the calls that it is right for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, getitem, itemgetter
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from irloom._torch.capture.conditions import kind_of
from irloom._torch.capture.graph import CapturedGraph, obstacle
from irloom._torch.capture.record import Record
from irloom._torch.private import pytree, with_weights
from irloom._torch.regions.calling import guards
from irloom._torch.regions.examples import example

_GUARDS = "_guards_fn"


class FusedProgram:
    """`unlifted` is the program's module. It has the weights, and runs what the graph cannot."""

    def __init__(self, program: ExportedProgram, record: Record) -> None:
        self.record = record
        self.unlifted: Any = program.module()
        # It is kept for pickling, without its weights. A deep copy shares a function.
        bare, self._names = with_weights(program, {}), list(program.state_dict)
        self._bare: Callable[[], ExportedProgram] = lambda: bare
        self._signature = _Signature(self.unlifted)
        self._default_dtype = torch.get_default_dtype()

        graph, names = lift_state(self.unlifted)
        placeholders = graph.find_nodes(op="placeholder")
        patterns = [_pattern(example(node)) for node in placeholders]
        self._weight_patterns, self._input_patterns = patterns[: len(names)], patterns[len(names) :]
        self._tables = [_table(name, self.unlifted) for name in names]
        self._keys = [name.rpartition(".")[2] for name in names]
        self._same_weights: guards.Guard = guards.never
        self._same_inputs: guards.Guard = guards.never
        self._addresses: list[int] = []
        frozen = placeholders[: len(names)] if record.freeze else ()
        captured = CapturedGraph(fx.GraphModule(self.unlifted, graph), record.fuser, frozen)
        captured.compile()
        self._graph = record.latest = captured

    def program(self) -> ExportedProgram:
        """The program, with the weights that it has now."""
        weights = {name: attrgetter(name)(self.unlifted) for name in self._names}
        program: ExportedProgram = with_weights(self._bare(), weights)
        return program

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        leaves = self._signature.flatten(args, kwargs)
        if leaves is not None and (weights := self._admit(leaves, args, kwargs)) is not None:
            return self._signature.pack(self._graph.forward(*weights, *leaves))
        given = [*(leaves or ()), *self.unlifted.parameters(), *self.unlifted.buffers()]
        self.record.note(obstacle(given) or "the inputs are unlike those that were exported")
        return self.unlifted(*args, **kwargs)

    def _admit(self, leaves: Sequence[Any], *call: Any) -> list[Any] | None:
        """The weights for a call, or None if the graph is not right for it."""
        try:
            weights = list(map(getitem, self._tables, self._keys))
        except KeyError:  # a weight is gone, as after a parametrization
            return None
        if weights and not (
            self._same_weights(weights)
            and list(map(torch.Tensor.data_ptr, weights)) == self._addresses
        ):
            if not self._are_like(weights, self._weight_patterns):
                return None
            self._same_weights = guards.guard(weights)
            self._addresses = list(map(torch.Tensor.data_ptr, weights))
        if not self._same_inputs(leaves):
            if not (self._are_like(leaves, self._input_patterns) and self._holds(leaves, call)):
                return None
            self._same_inputs = guards.guard(leaves)
        return weights

    def _are_like(self, given: Sequence[Any], patterns: Sequence[Any]) -> bool:
        if torch.get_default_dtype() != self._default_dtype:
            return False  # a cast that was dropped as idle may no longer be
        return not obstacle(given) and all(map(_is_like, given, patterns))

    def _holds(self, leaves: Sequence[Any], call: Sequence[Any]) -> bool:
        """Whether the conditions hold that export found between the sizes."""
        try:
            for hook in self.unlifted._forward_pre_hooks.values():
                hook(self.unlifted, *call)
            if hasattr(self.unlifted, _GUARDS):
                getattr(self.unlifted, _GUARDS).forward(*leaves)
        except (AssertionError, RuntimeError, ValueError):
            return False
        return True


def _pattern(traced: Any) -> Any:
    """A tensor's kind and its sizes, with None for a dynamic one. A dynamic int is `int`."""
    if isinstance(traced, torch.Tensor):
        return kind_of(traced), [size if isinstance(size, int) else None for size in traced.shape]
    return int if isinstance(traced, torch.SymInt) else None


def _is_like(given: Any, pattern: Any) -> bool:
    if pattern is int:
        return type(given) is int
    if pattern is None or not isinstance(given, torch.Tensor):
        return pattern is None and not isinstance(given, torch.Tensor)
    kind, shape = pattern
    if kind_of(given) != kind:
        return False
    return all(known in (None, size) for size, known in zip(given.shape, shape, strict=True))


class _Signature:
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


def _table(name: str, root: nn.Module) -> Mapping[str, Any]:
    """The dictionary that holds a tensor, so that replacing it is noticed."""
    path, _, key = name.rpartition(".")
    module = root.get_submodule(path)
    return next(x for x in (module._parameters, module._buffers, vars(module)) if key in x)
