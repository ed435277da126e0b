"""Evaluating small tensors that depend on no input, in NumPy: shape arithmetic and constants.

An array that holds a symbolic size has the dtype `object`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gpu_vectorize._ir import OPCODES, Kernel, Op, bf16, boolean, combiner
from gpu_vectorize._ir.evaluation import evaluate
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Concat,
    Constant,
    Iota,
    Map,
    Node,
    Reduce,
    Scalar,
)
from gpu_vectorize._tensor.ir.sizes import is_static
from gpu_vectorize._tensor.ir.strides import extent
from gpu_vectorize._tensor.ir.tensor import Tensor

Array: TypeAlias = NDArray[Any]

MOST_ELEMENTS = 1 << 14
_REDUCTIONS = {"add": np.add, "mul": np.multiply, "minimum": np.minimum, "maximum": np.maximum}
# What a symbolic size can go through. A comparison records a guard.
_ON_SIZES: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "minimum": min,
    "maximum": max,
    "select": lambda condition, a, b: a if condition else b,
    "quot": lambda a, b: b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "rem": lambda a, b: b and abs(a) % abs(b) * (-1 if a < 0 else 1),
}


class _Unknown(Exception):
    """The elements need a kernel, or a call's inputs."""


class Interpreter:
    """Remembers the nodes that it has met, so that each is visited once."""

    def __init__(self) -> None:
        self._memories: dict[Node, Array | None] = {}

    def evaluate(self, x: Tensor) -> Array | None:
        """The elements, if they can be known. A view of a constant shares its memory."""
        pending = [x.node]
        while pending:
            node = pending[-1]
            missing = [y.node for y in node.operands if y.node not in self._memories]
            if missing and _is_small(node):
                pending += missing
            elif pending.pop() not in self._memories:
                try:
                    self._memories[node] = self._memory(node)
                except _Unknown:
                    self._memories[node] = None
        try:
            return _plain(self._read(x), x.type.dtype)
        except _Unknown:
            return None

    def _read(self, x: Tensor) -> Array:
        if not is_static(*x.shape, *x.strides, x.offset):
            raise _Unknown
        if isinstance(x.node, Iota | Address):
            if x.size > MOST_ELEMENTS:
                raise _Unknown
            places = x.offset + sum(map(operator.mul, np.indices(x.shape, sparse=True), x.strides))
            return np.asarray(places, x.type.dtype if isinstance(x.node, Iota) else np.int64)
        if (memory := self._memories[x.node]) is None:
            raise _Unknown
        return _view(memory, x)

    def _memory(self, node: Node) -> Array:
        if isinstance(node, Constant):
            return node.memory
        if isinstance(node, Scalar):
            return np.array([node.value], None if is_static(node.value) else object)  # type: ignore[arg-type]
        if not _is_small(node) or bf16 in (node.type, *(x.type for x in node.operands)):
            raise _Unknown
        elements = np.asarray(self._elements(node, list(map(self._read, node.operands))))
        dtype = object if elements.dtype == object else node.type.dtype
        memory = np.empty(extent(node.shape, node.strides), dtype)
        _view(memory, node.whole)[...] = elements
        return _plain(memory, node.type.dtype)

    def _elements(self, node: Node, operands: list[Array]) -> Any:
        match node:
            case Concat(axis=axis):
                return np.concatenate(operands, axis)
            case Map(kernel=kernel):
                tables = [
                    self._memories[x.node.operands[0].node] if isinstance(x.node, Address) else None
                    for x in node.operands
                ]
                return _run(kernel, operands, tables)
            case Reduce(axes=axes) if node.type.is_integer:
                for opcode, ufunc in _REDUCTIONS.items():
                    if node.combiner is combiner(opcode, node.type):
                        return ufunc.reduce(operands[0], axes, operands[0].dtype, keepdims=True)
        raise _Unknown


def _is_small(node: Node) -> bool:
    if isinstance(node, Address):
        return True
    return is_static(*node.shape) and node.size <= MOST_ELEMENTS and bool(node.size)


def _view(memory: Array, x: Tensor) -> Array:
    if not x.shape:
        return memory[x.offset, ...]
    if memory.dtype == object:  # which `as_strided` does not take
        strides = [stride * memory.itemsize for stride in x.strides]
        return np.ndarray(x.shape, object, memory, x.offset * memory.itemsize, strides)
    return as_strided(memory[x.offset :], x.shape, [n * memory.itemsize for n in x.strides])


def _plain(array: Array, dtype: np.dtype[Any]) -> Array:
    return array.astype(dtype) if array.dtype == object and is_static(*array.flat) else array


def _run(kernel: Kernel, operands: Sequence[Array], tables: Sequence[Array | None]) -> Array:
    values: dict[object, Any] = dict(zip(kernel.arguments, operands, strict=True))
    for op in kernel.ops:
        given = [values[operand] for operand in op.operands]
        if op.opcode == "check":
            if not np.all(given[0]):
                raise op.attribute.exception(op.attribute.message)
        elif op.opcode == "gather":
            table = tables[kernel.arguments.index(op.operands[0])]
            if table is None or given[1].dtype == object:
                raise _Unknown
            values[op.result] = np.asarray(table[given[0] + given[1]], table.dtype)
        elif any(x.dtype == object for x in given):
            values[op.result] = _on_sizes(op, given)
        elif OPCODES[op.opcode].effect or (result := evaluate(op, given)) is None:
            raise _Unknown
        else:
            values[op.result] = np.asarray(result)
    return values[kernel.results[0]]  # type: ignore[no-any-return]


def _on_sizes(op: Op, operands: Sequence[Array]) -> Array:
    type_ = op.result.type
    if op.opcode == "cast" and (type_ == boolean or (type_.kind == "int" and type_.bits >= 32)):
        return operands[0].astype(bool) if type_ == boolean else operands[0]
    if op.opcode not in _ON_SIZES:
        raise _Unknown
    function = np.frompyfunc(_ON_SIZES[op.opcode], len(operands), 1)
    result = np.empty(np.broadcast_shapes(*(x.shape for x in operands)), object)
    function(*(x.astype(object) for x in operands), out=result)
    return _plain(result, type_.dtype)
