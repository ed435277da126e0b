"""Constant folding in NumPy, for the views and the small arithmetic that are not worth a kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gpu_vectorize._ir import Kernel, Op, bf16
from gpu_vectorize._tensor.ir.graph import TensorGraph
from gpu_vectorize._tensor.ir.nodes import Concat, Input, Iota, Map, Node, Scalar
from gpu_vectorize._tensor.ir.strides import extent
from gpu_vectorize._tensor.ir.tensor import Tensor

_MOST_ELEMENTS = 1 << 16
# The opcodes that NumPy computes to the same bits.
_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc,
    "minimum": np.minimum, "maximum": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "not": np.invert, "eq": np.equal, "ne": np.not_equal, "lt": np.less,
    "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "select": np.where,
    "rem": np.fmod, "quot": lambda a, b: (a - np.fmod(a, b)) // b,
}  # fmt: skip


def fold(x: Tensor) -> NDArray[Any] | None:
    """The elements of a tensor whose inputs are all constants, unless they need a kernel.

    A view of a constant shares its memory.
    """
    memories: dict[Node, NDArray[Any]] = {}

    def read(y: Tensor) -> NDArray[Any]:
        node = y.node
        if isinstance(node, Iota):  # a view of one may reach beyond its ends
            grids = np.indices(y.shape, sparse=True)
            places = y.offset + sum(map(operator.mul, grids, y.strides))
            return np.asarray(places, node.type.dtype)
        memory = node.memory if isinstance(node, Input) else memories[node]
        assert memory is not None
        strides = [stride * memory.itemsize for stride in y.strides]
        return (
            as_strided(memory[y.offset :], y.shape, strides) if y.shape else memory[y.offset, ...]
        )

    for node in () if isinstance(x.node, Input) else TensorGraph([x.node]).nodes():
        if not _is_simple(node):
            return None
        if isinstance(node, Iota):
            continue
        memories[node] = np.empty(extent(node.shape, node.strides), node.type.dtype)
        read(node.whole)[...] = _computed(node, list(map(read, node.operands)))
    return read(x)


def _is_simple(node: Node) -> bool:
    if node.size > _MOST_ELEMENTS or bf16 in (node.type, *(x.type for x in node.operands)):
        return False
    if isinstance(node, Map):
        return all(_is_exact(op) for op in node.kernel.ops)
    return isinstance(node, Concat | Iota | Scalar)


def _is_exact(op: Op) -> bool:
    is_known = op.opcode in _UFUNCS or op.opcode in ("const", "cast", "check")
    return is_known and all(result.type != bf16 for result in op.results)


def _computed(node: Node, operands: list[NDArray[Any]]) -> Any:
    match node:
        case Scalar(value=value):
            return value
        case Concat(axis=axis):
            return np.concatenate(operands, axis)
    assert isinstance(node, Map)
    return _interpreted(node.kernel, operands)


@np.errstate(all="ignore")
def _interpreted(kernel: Kernel, operands: list[NDArray[Any]]) -> Any:
    values: dict[object, Any] = dict(zip(kernel.arguments, operands, strict=True))
    for op in kernel.ops:
        given = [values[operand] for operand in op.operands]
        match op.opcode:
            case "check":
                if not given[0].all():
                    raise op.attribute.exception(op.attribute.message)
            case "const":
                values[op.result] = op.result.type.dtype.type(op.attribute)
            case "cast":
                values[op.result] = given[0].astype(op.result.type.dtype)
            case opcode:
                values[op.result] = _UFUNCS[opcode](*given)
    return values[kernel.results[0]]
