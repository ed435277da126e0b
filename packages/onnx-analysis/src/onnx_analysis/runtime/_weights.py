"""The contents of Constants and other attributes."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from onnx_analysis._files.convert import all_tensors, scopes
from onnx_analysis.runtime._values import Array, has_kernels

_MAPPINGS: WeakValueDictionary[tuple[int, ...], Array] = WeakValueDictionary()
_VIEW = "onnx_analysis.view"
_LITERALS = {
    ir.AttributeType.FLOAT: np.float32,
    ir.AttributeType.FLOATS: np.float32,
    ir.AttributeType.INT: np.int64,
    ir.AttributeType.INTS: np.int64,
}


def constant_value(attribute: ir.Attr) -> Array:
    """The result of a Constant. Weights in another file are mapped, and not read."""
    if attribute.type == ir.AttributeType.TENSOR:
        return _elements(attribute.value)
    return np.array(attribute.value, _LITERALS.get(attribute.type, object))


def _elements(tensor: ir.TensorProtocol) -> Array:
    if _is_mappable(tensor):
        return tensor.meta[_VIEW] if _VIEW in tensor.meta else _view(tensor)
    return np.asarray(tensor.numpy())


def _is_mappable(tensor: object) -> TypeGuard[ir.ExternalTensor]:
    return isinstance(tensor, ir.ExternalTensor) and has_kernels(tensor.dtype) and tensor.size > 0


def _view(tensor: ir.ExternalTensor) -> Array:
    # onnx-ir would not follow the links of a Hugging Face cache, which `load` has vetted.
    dtype, shape = tensor.dtype.numpy(), tensor.shape.numpy()
    return np.ndarray(shape, dtype, _mapped(Path(tensor.path)), tensor.offset or 0)


def _mapped(path: Path) -> Array:
    """One mapping serves all the weights in a file, since each mapping holds the file open."""
    status = path.stat()
    key = status.st_dev, status.st_ino, status.st_size
    if (memory := _MAPPINGS.get(key)) is None:
        memory = _MAPPINGS[key] = np.memmap(path, np.uint8, "r")
    return memory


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


def map_weights(model: ir.Model) -> None:
    """Map the weights in other files now, so that those may be deleted before the first call."""
    for tensor in filter(_is_mappable, all_tensors(model)):
        tensor.meta[_VIEW] = _view(tensor)


def plain(attribute: ir.Attr) -> Any:
    """An attribute as a rule takes it."""
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return _elements(value)
    return tuple(value) if isinstance(value, list | tuple) else value
