"""The tensors that a model stores: in place, sparse, or in files beside it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnx_analysis._graph import OnnxGraph

# The key in an external tensor's `meta` for the real folder of a model that is a symbolic link.
# Hugging Face's cache links a model and its weights into one other folder.
LINKED_FOLDER = "onnx_analysis.linked_folder"


class SparseTensor(ir.LazyTensor):
    """A sparse tensor, which onnx-ir cannot hold. `save` keeps it sparse; others see it dense."""

    def __init__(self, proto: onnx.SparseTensorProto, name: str | None) -> None:
        self.proto = proto
        dtype = ir.DataType(proto.values.data_type)
        super().__init__(self._dense, dtype, ir.Shape(proto.dims), name=name)

    def parts(self) -> list[ir.TensorProtocol]:
        """The values and their indices."""
        parts = (self.proto.values, self.proto.indices)
        return [ir.serde.deserialize_tensor(part) for part in parts]

    def _dense(self) -> ir.TensorProtocol:
        values, indices = (part.numpy() for part in self.parts())
        dense = np.zeros(tuple(self.proto.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return ir.Tensor(dense, self.dtype, name=self.name)


class Damage(NamedTuple):
    """Why a tensor's data cannot be read, with the code of the finding."""

    code: str
    message: str


def stored_tensors(
    scopes: Iterable[OnnxGraph],
) -> Iterator[tuple[OnnxGraph, ir.Value | None, ir.TensorProtocol]]:
    """Each initializer and tensor attribute, with the value that it gives, if it gives one."""
    for scope in scopes:
        for value in scope.graph.initializers.values():
            if value.const_value is not None:
                yield scope, value, value.const_value
        for node in scope.nodes():
            result = node.outputs[0] if node.op_type == "Constant" and node.outputs else None
            for tensor in attribute_tensors(node.attributes.values()):
                yield scope, result, tensor


def attribute_tensors(attributes: Iterable[ir.Attr]) -> Iterator[ir.TensorProtocol]:
    for attribute in attributes:
        if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
            yield attribute.value
        elif attribute.type == ir.AttributeType.TENSORS:
            yield from attribute.value or ()


def packed_bytes(dtype: ir.DataType, count: int) -> int | None:
    """The bytes that `count` elements take, or None if their type has no fixed width."""
    if dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        return None
    return (count * dtype.bitwidth + 7) // 8


def stored_bytes(tensor: ir.TensorProtocol) -> int:
    """The size of a tensor's data, without reading it."""
    if isinstance(tensor, SparseTensor):
        return sum(map(stored_bytes, tensor.parts()))
    if isinstance(tensor, ir.StringTensor):
        return sum(map(len, tensor.string_data()))
    return packed_bytes(tensor.dtype, math.prod(tensor.shape.numpy())) or 0


def external_damage(tensor: ir.ExternalTensor) -> Damage | None:
    """What is wrong with the file that should hold `tensor`."""
    location, path = str(tensor.location), Path(tensor.path)
    folders = [Path(tensor.base_dir).resolve(), tensor.meta.get(LINKED_FOLDER)]
    if (
        "\0" in location
        or Path(location).is_absolute()
        or not any(folder and path.resolve().is_relative_to(folder) for folder in folders)
    ):
        return Damage("external-data-outside", f"{location!r} is outside the model's folder")
    if not path.is_file():
        return Damage("external-data-missing", f"{location!r} is missing")
    needed = stored_bytes(tensor)
    if tensor.length is not None and tensor.length < needed:
        return Damage("external-data-truncated", f"the length given in {location!r} is too short")
    size = path.stat().st_size
    if size < (tensor.offset or 0) + (tensor.length or needed):
        return Damage("external-data-truncated", f"{location!r} is truncated at {size:,} bytes")
    return None


def read_small(tensor: ir.TensorProtocol) -> np.ndarray[Any, Any] | None:
    """The elements of a tensor that is known to be small, or None if they are damaged."""
    try:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor.numpy()
        if external_damage(tensor):
            return None
        # `tensor.numpy()` would map the whole file and keep it mapped.
        with Path(tensor.path).open("rb") as file:
            file.seek(tensor.offset or 0)
            data = file.read(stored_bytes(tensor))
        proto = onnx.TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=data)
        return ir.serde.deserialize_tensor(proto).numpy()
    except (ValueError, TypeError, IndexError, OSError, AssertionError):
        return None
