"""Turning a region into lazy tensors, by running it eagerly once.

Only torch knows for certain which strides a result gets, and whether `reshape` or `to` copies. So
a region's first run on a set of shapes is watched, rather than predicted. It changes no input.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_aggregate, map_arg

from irloom._torch import aten as ops
from irloom._torch.aten.movement import copied
from irloom._torch.aten.table import parameters
from irloom._torch.regions import devices
from irloom._torch.regions.examples import fills_storage
from irloom._torch.regions.indexing import Access, contiguous, overlaps_itself
from irloom._torch.regions.kernels import kernel_type
from irloom._torch.regions.tensors import Input, Scalar, Source, Spec, Unfusable, View

_SCALAR_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(eq=False)
class Storage:
    """Memory as eager has it. An in-place op replaces its content."""

    content: Source
    input: Input | None = None

    @property
    def is_written(self) -> bool:
        return self.input is not None and self.content is not self.input


@dataclass(eq=False)
class Alias:
    """A tensor object as eager has it."""

    storage: Storage
    spec: Spec
    is_view: bool = False
    is_detached: bool = False

    def read(self) -> View:
        return View(self.storage.content, self.spec.shape, self.spec.layout)


@dataclass(frozen=True)
class Trace:
    """What a region does. `inputs` has None for a number."""

    inputs: list[Alias | None]
    outputs: list[Alias]
    device: torch.device


def trace(graph: fx.Graph, arguments: Sequence[Any]) -> Trace:
    """Watch `graph` run. Raises `Unfusable`, or whatever eager raises."""
    tracer = _Tracer()
    placeholders = graph.find_nodes(op="placeholder")
    for index, (node, argument) in enumerate(zip(placeholders, arguments, strict=True)):
        tracer.enter(node, index, argument)
    last_reader = {read: node for node in graph.nodes for read in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "call_function":
            tracer.run(node)
            for read in node.all_input_nodes:
                if last_reader[read] is node:
                    del tracer.values[read]
    returned: Any = graph.output_node().args[0]
    outputs = [tracer.alias(node) for node in returned]
    if len(tracer.devices) != 1:
        raise Unfusable("its tensors are on different devices")
    return Trace([tracer.aliases.get(node) for node in placeholders], outputs, *tracer.devices)


class _Tracer:
    def __init__(self) -> None:
        self.values: dict[fx.Node, Any] = {}
        self.aliases: dict[fx.Node, Any] = {}  # an Alias, or a list of them
        self.devices: set[torch.device] = set()

    def enter(self, node: fx.Node, index: int, argument: Any) -> None:
        self.values[node] = argument
        if isinstance(argument, torch.Tensor):
            source = Input(self._spec(argument), index)
            self.aliases[node] = Alias(Storage(source, source), source.spec)
        elif type(argument) not in _SCALAR_TYPES:
            raise Unfusable(f"it takes a {type(argument).__name__}")
        elif type(argument) is int and not -(2**63) <= argument < 2**63:
            raise Unfusable("it takes an integer beyond int64")

    def run(self, node: fx.Node) -> None:
        given: Any = map_arg((node.args, node.kwargs), self.values.__getitem__)
        args, kwargs = given
        first: Any = node.args[0] if node.args else None
        if node.target is operator.getitem:
            self.values[node] = args[0][args[1]]
            self.aliases[node] = self.aliases[first][args[1]]
            return
        assert isinstance(node.target, OpOverload)
        op, rule = ops.functional(node.target), ops.rule_for(node.target)
        assert rule is not None
        value = self.values[node] = op(*args, **kwargs)
        results = [value] if isinstance(value, torch.Tensor) else list(value)
        if op is not node.target:
            results = [torch.empty_like(value)]  # `copy` keeps the gaps of its first argument
        if rule.may_alias and results[0].untyped_storage() is args[0].untyped_storage():
            aliases = [_view(op, self.alias(first), args[0], result) for result in results]
        else:
            aliases = self._compute(node, op, rule, results)
        if op is not node.target:
            # On a stand-in, so that torch raises for a result of the wrong shape or type.
            node.target(torch.empty_like(args[0]).copy_(args[0]), *args[1:], **kwargs)
            self.values[node], aliases = args[0], [self._write(node, aliases[0])]
        self.aliases[node] = aliases[0] if isinstance(value, torch.Tensor) else aliases

    def _compute(
        self, node: fx.Node, op: OpOverload, rule: ops.Rule, results: list[Any]
    ) -> list[Any]:
        if rule.lower is None:
            raise Unfusable(f"{op} made a copy")
        given = ops.bind(op, node.args, node.kwargs)
        arguments = {
            name: self._operand(given[name], is_value) for name, _, is_value in parameters(op)
        }
        wanted = results[: rule.results]
        specs = [None if result is None else self._spec(result) for result in wanted]
        if not all(result is None or fills_storage(result) for result in wanted):
            raise Unfusable(f"{op} left gaps in its result")
        sources = rule.lower(ops.Call(op, arguments, specs))
        aliases = [
            Alias(Storage(source), spec) if source and spec else None
            for source, spec in zip(sources, specs, strict=True)
        ]
        return aliases + [None] * (len(results) - len(wanted))

    def _operand(self, argument: Any, is_value: bool) -> Any:
        def read(item: Any) -> Any:
            if not isinstance(item, fx.Node):
                return item
            if item in self.aliases:
                return self.alias(item).read()
            number = self.values[item]
            spec = Spec(_SCALAR_TYPES[type(number)], (), contiguous(()))
            return View.whole(Scalar(spec, number)) if is_value else number

        return map_aggregate(argument, read)

    def _write(self, node: fx.Node, value: Alias) -> Alias:
        target = self.alias(node.args[0])
        spec, old = target.spec, target.storage.content.spec
        layouts = (spec.shape, spec.layout.strides), (old.shape, old.layout.strides)
        if spec.numel != old.numel or any(overlaps_itself(*layout) for layout in layouts):
            raise Unfusable("it writes to part of a tensor")
        for other in map(self.aliases.get, node.all_input_nodes):
            if isinstance(other, Alias) and other.storage is target.storage and other.spec != spec:
                raise Unfusable("it writes to a tensor while it reads another view of it")
        layout = Access(0, spec.layout.strides)
        target.storage.content = copied(value.read(), spec._replace(layout=layout))
        return target

    def alias(self, node: Any) -> Alias:
        alias = self.aliases.get(node)
        if not isinstance(alias, Alias):
            raise Unfusable(f"{node.name} is not a tensor that a kernel computes")
        return alias

    def _spec(self, tensor: torch.Tensor) -> Spec:
        if kernel_type(tensor.dtype) is None:
            raise Unfusable(f"kernels have no {tensor.dtype}")
        if tensor.numel() == 0:
            raise Unfusable("a tensor is empty")
        if reason := devices.refusal(tensor.device):
            raise Unfusable(reason)
        self.devices.add(tensor.device)
        return Spec.of(tensor)


def _view(op: OpOverload, base: Alias, tensor: torch.Tensor, result: torch.Tensor) -> Alias:
    """The alias of `result`, which `op` made of `tensor` without a copy."""
    if result is tensor:
        return base
    offset = base.spec.layout.offset + int(result.storage_offset() - tensor.storage_offset())
    is_detached = base.is_detached or op is torch.ops.aten.detach.default
    return Alias(base.storage, Spec.of(result, offset), is_view=True, is_detached=is_detached)
