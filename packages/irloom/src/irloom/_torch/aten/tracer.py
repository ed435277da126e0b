"""Lowering ATen calls to the tensor IR, for one class of shapes. Nothing is run."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_arg

from fx_analysis._internal import bind
from gpu_vectorize._internal import Origin, Tensor, claim
from irloom._torch.aten import layouts
from irloom._torch.aten.aliases import Alias, Spec
from irloom._torch.aten.decompositions import Expansion, definition_of, is_composite
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.table import LIBRARY_IS_BEST, Rule, functional, rule_for
from irloom._torch.private import OpOverload

aten = torch.ops.aten
_TAKE_EMPTY = (
    aten.cat.default,
    aten.log_sigmoid_backward.default,
    aten.native_batch_norm_backward.default,
)


class Trace(NamedTuple):
    """What a graph does. `inputs` has None for a number."""

    inputs: list[Alias | None]
    outputs: list[Alias]


def op_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target._schema.name).removeprefix("aten::")
    return getattr(target, "__name__", str(target))


def trace(
    graph: fx.Graph, arguments: Sequence[Any], device: torch.device, frozen: Collection[int] = ()
) -> Trace:
    """Lower a graph on a `Spec` or number for each input. Raises `Unsupported` or `ShapeError`."""
    given = [
        Alias.argument(x, is_frozen=n in frozen) if isinstance(x, Spec) else x
        for n, x in enumerate(arguments)
    ]
    values = dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
    tracer = Tracer(device)
    for node in graph.nodes:
        if node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target is operator.getitem:
                values[node] = args[0][args[1]]
            else:
                values[node] = tracer.call(node.target, args, kwargs)
                _label(node, values[node], args)
    returned: Any = graph.output_node().args[0]
    outputs = [values[node] for node in returned]
    if not all(isinstance(output, Alias) for output in outputs):
        raise Unsupported("it has a result that kernels do not compute")
    return Trace([x if isinstance(x, Alias) else None for x in given], outputs)


def aliases_in(value: Any) -> Iterator[Alias]:
    if isinstance(value, Alias):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from aliases_in(item)


def _label(node: fx.Node, result: Any, args: Sequence[Any]) -> None:
    """Tell the new IR nodes which op they stand for."""
    assert isinstance(node.target, OpOverload)
    origin = Origin(op_name(functional(node.target)).strip("_"), node)
    list(claim(origin, [x.value for x in aliases_in([result, args])]))


def _each(value: Any, convert: Any) -> Any:
    if isinstance(value, Alias):
        return convert(value)
    if isinstance(value, list | tuple):
        return [convert(x) if isinstance(x, Alias) else x for x in value]
    return value


class Tracer:
    """`call` takes an op and its arguments, with tensors as `Alias`es, and gives its results."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._expanding: list[OpOverload] = []

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not isinstance(op, OpOverload):
            raise Unsupported("there is no lowering for it")
        twin, rule = functional(op), rule_for(op)
        arguments = bind(twin, args, kwargs)
        if arguments.get("pin_memory") or arguments.get("layout") not in (None, torch.strided):
            raise Unsupported("it asks for a special kind of memory")
        if op not in _TAKE_EMPTY and any(
            not x.layout.size for x in aliases_in([*arguments.values()])
        ):
            raise Unsupported("a tensor is empty")
        if rule and rule.cpu_only and self._device.type != "cpu":
            raise Unsupported(LIBRARY_IS_BEST)
        if twin is op:
            return self._apply(op, rule, arguments) if rule else self._expand(op, args, kwargs)

        if rule and not (rule.in_place or self._expanding):
            raise Unsupported("there is no lowering for its in-place form")
        target: Alias = args[0]
        for other in aliases_in([*arguments.values()]):
            if other.storage is target.storage and other.layout != target.layout:
                raise Unsupported("it writes to a tensor while it reads another view of it")
        target.write(self.call(twin, args, kwargs).read())
        return target

    def _apply(self, op: OpOverload, rule: Rule, arguments: Mapping[str, Any]) -> Any:
        values = {name: _each(x, Alias.read) for name, x in arguments.items()}
        eager = {name: _each(x, operator.attrgetter("layout")) for name, x in arguments.items()}
        results = rule.lower(op, values)
        is_one = len(op._schema.returns) == 1 and str(op._schema.returns[0].type) == "Tensor"
        results = [results] if isinstance(results, Tensor) else list(results)

        if rule.alias and (views := rule.alias(op, eager)) is not None:
            base: Alias = arguments["self"]
            if views is base.layout and not rule.is_view:
                return base
            pairs = zip([views] if is_one else views, results, strict=True)
            aliases: list[Any] = [
                base.view(*pair, detach=op is aten.detach.default) for pair in pairs
            ]
        else:
            for name in reversed(rule.writes):
                if (content := results.pop()) is not values[name]:
                    arguments[name].write(content)
            aliases = [x and Alias.new(x, rule.layout(x.shape, eager)) for x in results]
        return aliases[0] if is_one else tuple(aliases) if len(op._schema.returns) > 1 else aliases

    def _expand(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        definition = definition_of(op)
        if op is aten.lift_fresh.default:
            return args[0]
        if (
            definition is None
            or op in self._expanding
            or (op._schema.is_mutable and op.namespace == "aten")
        ):
            inner = (
                f" for {op_name(op)}, which it calls"
                if self._expanding and op not in self._expanding[:1]
                else " for it"
            )
            raise Unsupported(f"there is no lowering{inner}")
        self._expanding.append(op)
        try:
            result = Expansion(self.call, self._device).run(definition, args, kwargs)
        finally:
            self._expanding.pop()
        if is_composite(op) or op.namespace == "prims" or op.is_view:
            return result

        # Eager runs a kernel of its own here, which makes new tensors with strides of its own.
        eager = {
            name: _each(x, operator.attrgetter("layout"))
            for name, x in bind(op, args, kwargs).items()
        }

        def fresh(x: Alias) -> Alias:
            return Alias.new(x.read(), layouts.of_kernel(op, x.layout, eager))

        results = _each(result, fresh)
        return tuple(results) if isinstance(result, tuple) else results
