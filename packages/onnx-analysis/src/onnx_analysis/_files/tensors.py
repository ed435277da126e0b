"""The tensors that a model stores: in place, sparse, or in files beside it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_analysis._files.external import Damage, ExternalData
from onnx_analysis._graph import OnnxGraph

# The key in an external tensor's `meta` for the real folder of a model that is a symbolic link.
LINKED_FOLDER = "onnx_analysis.linked_folder"


class SparseTensor(ir.LazyTensor):
    """A sparse tensor, which onnx-ir cannot hold. `save` keeps it sparse; others see it dense."""

    def __init__(self, proto: onnx.SparseTensorProto, name: str | None) -> None:
        self.proto = proto
        dtype = ir.DataType(proto.values.data_type)
        super().__init__(self._dense, dtype, ir.Shape(proto.dims), name=name)

    def parts(self) -> list[ir.TensorProtocol]:
        """The values and their indices."""
        none = onnx.TensorProto(data_type=onnx.TensorProto.INT64, dims=[0])
        parts = (self.proto.values, self.proto.indices if self.proto.HasField("indices") else none)
        return [ir.serde.deserialize_tensor(part) for part in parts]

    def _dense(self) -> ir.TensorProtocol:
        values, indices = (part.numpy() for part in self.parts())
        dense = np.zeros(tuple(self.proto.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return ir.Tensor(dense, self.dtype, name=self.name)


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


def damage_of(tensor: ir.TensorProtocol) -> Damage | None:
    """Why a runtime would refuse a tensor's data."""
    if isinstance(tensor, ir.ExternalTensor):
        return external_damage(tensor)
    if isinstance(tensor, SparseTensor):
        return next(filter(None, map(damage_of, tensor.parts())), None) or _sparse_damage(tensor)
    if isinstance(tensor, ir.StringTensor):
        has, needs, unit = len(tensor.string_data()), tensor.size, "strings"
    elif not isinstance(tensor, ir.serde.TensorProtoTensor):
        return None
    elif tensor.raw.HasField("raw_data"):
        # Protobuf tells the length of a bytes field only by copying it, as `ByteSize` does too.
        has, needs, unit = len(tensor.raw.raw_data), stored_bytes(tensor), "bytes"
    else:
        field = onnx.helper.tensor_dtype_to_field(tensor.dtype)
        has, needs, unit = len(getattr(tensor.raw, field)), _entries(tensor), f"entries in {field}"
    if has < needs:
        return Damage("truncated-tensor", f"it has {has:,} of its {needs:,} {unit}")
    if has > needs:
        return Damage("malformed-tensor", f"it has {has:,} {unit}, but its shape is for {needs:,}")
    return None


def _entries(tensor: ir.TensorProtocol) -> int:
    """A complex number takes two entries of a typed field, and narrow elements share one."""
    if tensor.dtype.bitwidth in (2, 4):
        return stored_bytes(tensor)
    return tensor.size * (2 if tensor.dtype.numpy().kind == "c" else 1)


def _sparse_damage(tensor: SparseTensor) -> Damage | None:
    values, indices = tensor.parts()
    count, shape = values.size, tuple(tensor.proto.dims)
    layouts = {(count,): math.prod(shape), (count, len(shape)): shape}
    if (
        len(values.shape) != 1
        or not indices.dtype.is_integer()
        or indices.shape.numpy() not in layouts
    ):
        return Damage("malformed-tensor", "its sparse indices do not match its values")
    places = indices.numpy()
    if ((places < 0) | (places >= layouts[places.shape])).any():
        return Damage("malformed-tensor", f"a sparse index is outside its shape {list(shape)}")
    return None


def external_damage(tensor: ir.ExternalTensor) -> Damage | None:
    """What is wrong with the file that should hold `tensor`."""
    place = ExternalData(str(tensor.location), tensor.offset or 0, tensor.length)
    return place.damage(Path(tensor.base_dir), tensor.meta.get(LINKED_FOLDER), stored_bytes(tensor))


def read_small(tensor: ir.TensorProtocol) -> np.ndarray[Any, Any] | None:
    """The elements of a tensor that is known to be small, or None if they are damaged."""
    try:
        if damage_of(tensor):
            return None
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor.numpy()
        # `tensor.numpy()` would map the whole file and keep it mapped.
        with Path(tensor.path).open("rb") as file:
            file.seek(tensor.offset or 0)
            data = file.read(stored_bytes(tensor))
        proto = onnx.TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=data)
        return ir.serde.deserialize_tensor(proto).numpy()
    except (ValueError, TypeError, IndexError, OSError, AssertionError):
        return None
