"""Tracing each distinct call of torch once, so that a repeated layer costs next to nothing.

torch takes milliseconds to work out the symbolic sizes of one op's result. A later call of the same
function, on tensors of the same types, sizes and strides, would record the same nodes and assume
nothing new. So those nodes are copied, and so are the fake results.

The Python code of every layer still runs. Layers are never compared, so they may differ in any way.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from irloom._torch import private
from irloom._torch.capture.tracing.shortcuts import Retrace, Shortcuts
from irloom._torch.capture.tracing.tape import Tape

_PLAIN = frozenset({
    bool, int, str, types.EllipsisType, types.NoneType, torch.device, torch.dtype, torch.layout,
    torch.memory_format,
})  # fmt: skip
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A copied fake tensor has the right sizes, but does not know which tensors it shares memory with.
_ASKS_ABOUT_MEMORY = frozenset({
    "_base", "_is_view", "_typed_storage", "_version", "is_set_to", "storage", "untyped_storage",
})  # fmt: skip


class _Unique(Exception):
    """An argument cannot be compared with those of other calls."""


class _Result(NamedTuple):
    """A tensor that a call gave: the operand at a position, or else a fake tensor to copy."""

    node: fx.Node
    source: int | torch.Tensor


class _Call(NamedTuple):
    """`container` is None if the one result was given bare."""

    operands: Sequence[fx.Node]
    nodes: Sequence[fx.Node]
    results: Sequence[_Result]
    container: type | None


class Replay:
    def __init__(self, tape: Tape, shortcuts: Shortcuts) -> None:
        self._graph, self._tracer, self._shortcuts = tape.graph, tape.tracer, shortcuts
        if shortcuts.copies_fakes:
            tape.fake_mode.cache_enabled = False  # it would only cost time
        self._calls: dict[Hashable, _Call] = {}
        self._has_copied = self._has_read_values = False

    def copy(self, fake: torch.Tensor) -> torch.Tensor:
        self._has_copied = True
        return private.copy_fake(fake)

    def stop(self) -> None:
        """What follows needs the fake tensors that torch itself would have made."""
        self._shortcuts.copies_fakes = False
        if self._has_copied:
            raise Retrace

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in _ASKS_ABOUT_MEMORY:
            self.stop()
        if not self._shortcuts.copies_fakes:
            return function(*args, **kwargs)
        operands: list[torch.Tensor] = []
        try:
            with private.plain_tensors():
                arguments = _key((args, tuple(kwargs.items())), operands)
            nodes = [private.node_of(x, self._tracer) for x in operands]
            # The last part tells which operands are one tensor.
            key = _context(name, function), arguments, tuple(map(nodes.index, nodes))
        except _Unique:
            key, nodes = None, []
        if key and None not in nodes and (known := self._calls.get(key)):
            return self._replay(known, operands, nodes)

        last = next(iter(reversed(self._graph.nodes)))
        result = function(*args, **kwargs)
        added = _nodes_after(last)
        with private.plain_tensors():
            self._note_effects(added)
            if key and (call := self._record(operands, nodes, added, result)):
                self._calls[key] = call
        return result

    def _note_effects(self, nodes: Sequence[fx.Node]) -> None:
        """torch reuses the symbol for a value that it has read, until it sees a write to it."""
        self._has_read_values |= any(map(_reads_values, nodes))
        if self._has_read_values and any(map(_writes, nodes)):
            self.stop()

    def _record(
        self,
        operands: Sequence[torch.Tensor],
        operand_nodes: Sequence[Any],
        added: Sequence[fx.Node],
        result: Any,
    ) -> _Call | None:
        """How to repeat a call, unless it did more than run pure ops on its operands."""
        if None in operand_nodes or any(map(_reads_values, added)):
            return None
        # A node for a symbolic number has the same value wherever it is used, so it is shared.
        nodes = [node for node in added if not _is_number(node)]
        known = {*operand_nodes, *nodes}
        for node in nodes:
            if not _is_pure(node) or not all(
                x in known or _is_number(x) for x in node.all_input_nodes
            ):
                return None
        is_bare = not isinstance(result, list | tuple)
        results = []
        for x in [result] if is_bare else result:
            made = private.node_of(x, self._tracer) if private.is_plain_fake(x) else None
            if made is None or made not in known:
                return None
            position = next((n for n, operand in enumerate(operands) if operand is x), None)
            if position is None and x.requires_grad:  # a copy has no history
                return None
            results.append(_Result(made, private.copy_fake(x) if position is None else position))
        return _Call(operand_nodes, nodes, results, None if is_bare else type(result))

    def _replay(self, call: _Call, operands: Sequence[torch.Tensor], nodes: Sequence[Any]) -> Any:
        copies: dict[fx.Node, fx.Node] = dict(zip(call.operands, nodes, strict=True))

        def copy_of(node: fx.Node) -> fx.Node:
            return copies.get(node, node)

        for node in call.nodes:
            args = fx.map_arg(node.args, copy_of)
            kwargs = fx.map_arg(node.kwargs, copy_of) if node.kwargs else None
            name = node.name.rstrip("0123456789").rstrip("_")
            copies[node] = self._graph.create_node(node.op, node.target, args, kwargs, name)
            copies[node].meta["val"] = node.meta.get("val")
        results = []
        for node, source in call.results:
            fake = operands[source] if isinstance(source, int) else self.copy(source)
            private.bind_fake(fake, copies[node], self._tracer)
            results.append(fake)
        return call.container(results) if call.container else results[0]


def _context(name: str, function: Callable[..., Any]) -> Hashable:
    """All but the arguments that a call depends on."""
    if name.endswith("_") and not name.endswith("__"):  # as `requires_grad_`, which records nothing
        raise _Unique
    if not _is_torchs(function):  # another may keep state of its own
        raise _Unique
    if private.is_transformed() or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled():
        raise _Unique
    return (
        function,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        private.count_dispatch_modes(),
    )


def _is_torchs(function: Any) -> bool:
    module = getattr(function, "__globals__", vars(torch))["__name__"]
    return bool(module.partition(".")[0] == "torch")


def _key(x: Any, operands: list[torch.Tensor]) -> Any:
    """All that tracing can learn from an argument. Its tensors are added to `operands`."""
    kind = type(x)
    if kind in _PLAIN:
        return kind, x
    if kind in (tuple, list, torch.Size):
        return kind, *[_key(item, operands) for item in x]
    if kind is torch.SymInt:
        return private.symbol_of(x)[1]
    if kind is float:
        return repr(x)
    if kind is slice:
        return kind, _key((x.start, x.stop, x.step), operands)
    if not private.is_plain_fake(x):
        raise _Unique
    operands.append(x)
    numbers = (*x.shape, *x.stride(), x.storage_offset())
    layout = [n if type(n) is int else private.symbol_of(n)[1] for n in numbers]
    return x.dtype, x.device, x.requires_grad, private.dispatch_keys(x), *layout


def _nodes_after(node: fx.Node) -> list[fx.Node]:
    nodes = []
    while (node := node.next).op != "root":
        nodes.append(node)
    return nodes


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (int, *_NUMBERS))


def _reads_values(node: fx.Node) -> bool:
    """Whether an op's result has a size or a value that depends on the data."""
    if not isinstance(node.target, private.OpOverload):
        return False
    if _is_number(node):
        return not node.target.__name__.startswith("sym_")
    return private.has_unbacked_sizes(node.meta.get("val"))


def _writes(node: fx.Node) -> bool:
    if node.target is torch.ops.aten.detach_.default:  # with which `torch.tensor` ends
        return False
    return isinstance(node.target, private.OpOverload) and node.target._schema.is_mutable


def _is_pure(node: fx.Node) -> bool:
    is_aten = isinstance(node.target, private.OpOverload) and node.target.namespace == "aten"
    return (
        node.op == "get_attr" or node.target is operator.getitem or (is_aten and not _writes(node))
    )
