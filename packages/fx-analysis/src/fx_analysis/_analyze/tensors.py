"""A node's tensors and other arguments, as a report shows them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from fx_analysis._analyze.amounts import amount, known
from fx_analysis._analyze.kernels import Fakes
from fx_analysis._analyze.run import Run
from fx_analysis._analyze.storage import block_bytes, block_of, tensor_bytes
from fx_analysis._nodes import attribute, bodies, flat_args, tensors_in
from fx_analysis._private import OpOverload
from fx_analysis._schemas import arguments
from graph_protocol import TensorRow
from graph_protocol._internal import list_text
from graph_protocol._support import shorten

_MAX_TEXT = 200


class Tensors:
    """Makes the rows of tensors, and gives those of one value the same id."""

    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._ids: dict[Hashable, int] = {}
        self._passed: dict[tuple[Run, fx.Node], tuple[Run, fx.Node]] = {}

    def pass_in(self, outer: Run, inner: Run, pairs: Iterable[tuple[fx.Node, Any]]) -> None:
        """Record that a nested graph's placeholders stand for operands of the graph around it."""
        for placeholder, operand in pairs:
            if isinstance(operand, fx.Node):
                self._passed[inner, placeholder] = self._origin(outer, operand)

    def of(self, run: Run, nodes: Iterable[fx.Node]) -> tuple[TensorRow, ...]:
        return tuple(row for node in nodes for row in self._results(run, node))

    def operands(self, run: Run, node: fx.Node) -> tuple[TensorRow, ...]:
        """The tensors that a call reads in order, and then those of the layer that it calls."""
        if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
            # Taking one item reads only that one.
            source, item = node.args[0], run.values[node]
            if isinstance(run.values[source], tuple | list):
                found = enumerate(tensors_in(run.values[source]))
                return tuple(self._result(run, source, i, t) for i, t in found if t is item)
        rows = self.of(run, flat_args(node))
        if node.op == "call_module" and isinstance(attribute(node), nn.Module) and not bodies(node):
            weights = tensors_in(self._fakes.weights_of(attribute(node), str(node.target)))
            rows += tuple(map(self._weight, weights))
        return rows

    def weights(self) -> tuple[TensorRow, ...]:
        return tuple(map(self._weight, self._fakes.names))

    def at_peak(self, run: Run) -> Iterator[TensorRow]:
        """Each block that is alive at the peak, under the name of the first tensor that it held."""
        if known(run.peak) is None:
            return
        pending = set(run.peak_blocks)
        for node, value in run.values.items():
            for index, tensor in enumerate(tensors_in(value)):
                if (block := block_of(tensor)) in pending:
                    pending.remove(block)
                    row = self._result(run, node, index, tensor)
                    yield replace(row, nbytes=known(block_bytes(block)))
        if run.peak_step and run.peak_step.scratch:
            name = f"{run.peak_step.node.name} (working memory)"
            yield TensorRow(name=name, nbytes=known(run.peak_step.scratch))

    def _origin(self, run: Run, node: fx.Node) -> tuple[Run, fx.Node]:
        return self._passed.get((run, node), (run, node))

    def _results(self, run: Run, node: fx.Node) -> Iterator[TensorRow]:
        for index, tensor in enumerate(tensors_in(run.values[node])):
            yield self._result(run, node, index, tensor)

    def _result(self, run: Run, node: fx.Node, index: int, tensor: torch.Tensor) -> TensorRow:
        home, source = self._origin(run, node)
        if source.op in ("placeholder", "get_attr") and tensor in self._fakes.names:
            return self._weight(tensor)
        name = node.name if run.values[node] is tensor else f"{node.name}[{index}]"
        return self._row(name, tensor, (home, source, index))

    def _weight(self, tensor: torch.Tensor) -> TensorRow:
        return self._row(self._fakes.names[tensor], tensor, id(tensor))

    def _row(self, name: str, tensor: torch.Tensor, key: Hashable) -> TensorRow:
        sizes = [(known(amount(size)), size) for size in tensor.shape]
        return TensorRow(
            name=name,
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=tuple(str(symbol) if size is None else size for size, symbol in sizes),
            nbytes=known(tensor_bytes(tensor)),
            id=self._ids.setdefault(key, len(self._ids)),
        )


def attributes_of(run: Run, node: fx.Node) -> dict[str, str]:
    """A call's arguments other than tensors as text, by name where known and else by position."""
    named: dict[str, Any] = {str(position): value for position, value in enumerate(node.args)}
    named |= node.kwargs
    if isinstance(node.target, OpOverload) or inspect.isfunction(node.target):
        named = arguments(node, node.target if isinstance(node.target, OpOverload) else None)
    shown = {
        name: _text(value)
        for name, value in named.items()
        if value is not None and not _holds_only_tensors(run, value)
    }
    layer = attribute(node) if node.op == "call_module" else None
    if isinstance(layer, nn.Module) and (settings := layer.extra_repr()):
        shown["layer"] = shorten(settings, _MAX_TEXT)
    return shown


def _holds_only_tensors(run: Run, value: Any) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(_holds_only_tensors(run, item) for item in value)
    return isinstance(value, fx.Node) and bool(tensors_in(run.values[value]))


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return list_text(value, _text)
    return shorten(str(value), _MAX_TEXT)
