"""The contents of Constants and other attributes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from graph_protocol import InputError
from onnx_analysis._files.convert import all_tensors, scopes
from onnx_analysis._files.tensors import stored_bytes
from onnx_analysis.runtime._import.values import Array, has_kernels

_LITERALS = {
    ir.AttributeType.FLOAT: np.float32,
    ir.AttributeType.FLOATS: np.float32,
    ir.AttributeType.INT: np.int64,
    ir.AttributeType.INTS: np.int64,
}


class Weights:
    """Reads a model's tensors. Its other files are mapped at once, and never opened again.

    So every partition sees the same weights, even if a file is replaced or deleted later.
    """

    def __init__(self, model: ir.Model) -> None:
        paths = {str(x.path) for x in all_tensors(model) if is_external(x)}
        # onnx-ir would not follow the links of a Hugging Face cache, which `load` has vetted.
        self._files = {path: np.memmap(Path(path), np.uint8, "r") for path in paths}

    def external_bytes(self, tensor: ir.ExternalTensor) -> Array:
        if not tensor.size:
            return np.empty(0, np.uint8)
        start = tensor.offset or 0
        return np.asarray(self._files[str(tensor.path)][start : start + stored_bytes(tensor)])

    def elements(self, tensor: ir.TensorProtocol) -> Array:
        if isinstance(tensor, ir.ExternalTensor) and has_kernels(tensor.dtype):
            return (
                self.external_bytes(tensor).view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
            )
        if tensor.dtype == ir.DataType.STRING:
            return _as_text(tensor.numpy())
        return np.asarray(tensor.numpy())

    def constant(self, attribute: ir.Attr) -> Array:
        """The result of a Constant."""
        if attribute.type == ir.AttributeType.TENSOR:
            return self.elements(attribute.value)
        return np.array(attribute.value, _LITERALS.get(attribute.type, object))

    def plain(self, attribute: ir.Attr) -> Any:
        """An attribute as a rule takes it."""
        value = attribute.value
        if attribute.type == ir.AttributeType.TENSOR:
            return self.elements(value)
        return tuple(value) if isinstance(value, list | tuple) else value


def is_external(tensor: ir.TensorProtocol) -> TypeGuard[ir.ExternalTensor]:
    return isinstance(tensor, ir.ExternalTensor) and tensor.size > 0


def _as_text(encoded: Array) -> Array:
    return np.array([bytes(x).decode() for x in encoded.flat], object).reshape(encoded.shape)


def detach_weights(model: ir.Model) -> None:
    """Move the weights out of the parsed file, which is then freed. Each read of one copies it."""

    def detached(tensor: Any) -> Any:
        is_inline = isinstance(tensor, ir.serde.TensorProtoTensor) and has_kernels(tensor.dtype)
        if is_inline and min(tensor.shape.numpy(), default=0) >= 0:
            with suppress(ValueError):  # a damaged weight stays, for the checks to describe
                return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
        return tensor

    for scope in scopes(model):
        for value in scope.graph.initializers.values():
            value.const_value = detached(value.const_value)
        for node in scope.nodes():
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
                    node.attributes[name] = ir.AttrTensor(name, detached(attribute.value))


def initializers(model: ir.Model) -> list[ir.Value]:
    """Those of every graph in a model."""
    return [value for scope in scopes(model) for value in scope.graph.initializers.values()]


def replace_initializers(model: ir.Model, arrays: Mapping[str, Array]) -> None:
    for value in initializers(model):
        if (array := arrays.get(str(value.name))) is None or (old := value.const_value) is None:
            continue
        new = ir.Tensor(array, name=value.name)
        if (new.dtype, new.shape) != (old.dtype, old.shape):
            raise InputError(
                f"the added initializer {value.name!r} is {new.dtype}{new.shape},"
                f" and the model's is {old.dtype}{old.shape}"
            )
        value.const_value = new
