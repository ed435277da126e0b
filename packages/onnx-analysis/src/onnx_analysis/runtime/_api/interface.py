"""A model's inputs and outputs: describing them as ONNX Runtime does, and checking what is fed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_analysis.runtime._api.values import unwrapped
from onnx_analysis.runtime._errors import InvalidArgument
from onnx_analysis.runtime._import.caches import Roomy
from onnx_analysis.runtime._model import types
from onnx_analysis.runtime._model.cache import cached
from onnx_analysis.runtime._model.index import Index
from onnx_analysis.runtime._model.records import Model, Type, ValueInfo
from onnx_analysis.runtime._model.wire import decode

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A size is a number, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says of itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: Mapping[str, str]


def metadata(model: Model) -> ModelMetadata:
    return ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.domain,
        model.doc_string,
        model.graph.doc_string,
        model.model_version if model.has("model_version") else _NO_VERSION,
        {entry.key: entry.value for entry in model.metadata_props},
    )


def described(name: str, type_: Type | None) -> NodeArg:
    return NodeArg(name, types.type_name(type_), list(types.shape_of(type_) or ()))


def outputs(index: Index) -> list[NodeArg]:
    """As in ONNX Runtime, ONNX's shape inference fills in what the model leaves open."""
    infos = index.model.graph.output
    shapes = [types.shape_of(info.type) for info in infos]
    if any(shape is None or not all(type(n) is int for n in shape) for shape in shapes):
        inferred = cached(f"outputs {index.fingerprint}", lambda: _inferred(index.skeleton))
        infos = [decode(ValueInfo, bytes.fromhex(text)) for text in inferred]
    return [described(info.name, info.type) for info in infos]


def _inferred(model: bytes) -> list[str]:
    import onnx

    proto = onnx.ModelProto.FromString(model)
    for info in (*proto.graph.input, *proto.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.ClearField("dim_value")
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        proto = onnx.shape_inference.infer_shapes(proto)
    for info in proto.graph.output:
        for dim in info.type.tensor_type.shape.dim:
            # Inference makes up a name for each size that it does not know.
            if dim.dim_param.startswith("unk__") and dim.dim_param.encode() not in model:
                dim.ClearField("dim_param")
    return [info.SerializeToString().hex() for info in proto.graph.output]


class Parameter:
    """One input of the model. Anything but a numeric tensor is left for ONNX Runtime to check."""

    def __init__(self, name: str, type_: Type, *, has_default: bool) -> None:
        self.name, self.type, self.has_default = name, type_, has_default
        self.is_required = not (has_default or type_.optional_type)
        code = types.element_code(type_)
        self.is_tensor = code in types.ELEMENT_TYPES and code != types.STRING
        self._dtype = types.dtype_of(code) if self.is_tensor else None
        self._shape = types.shape_of(type_)
        self._fixed = [(axis, n) for axis, n in enumerate(self._shape or ()) if isinstance(n, int)]
        self._last_shape: object = None

    def checked(self, given: Any) -> Any:
        """What was fed, as an array that a kernel can read."""
        if self._dtype is None:
            return unwrapped(given)
        if type(given) is not np.ndarray:
            if type(given) is Roomy and given.dtype == self._dtype:
                self._check_shape(given.shape)
                return given
            given = self._converted(unwrapped(given))
        if given.dtype != self._dtype:
            message = f"the input {self.name!r} must be {self._dtype}, not {given.dtype}"
            raise InvalidArgument(message)
        if given.shape != self._last_shape:
            self._check_shape(given.shape)
        flags = given.flags
        return given if flags.c_contiguous and flags.aligned else given.copy()

    def _converted(self, given: Any) -> np.ndarray[Any, Any]:
        """Lists and Python's numbers have no type of their own, and take the input's."""
        try:
            return np.asarray(given, None if hasattr(given, "dtype") else self._dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgument(
                f"the input {self.name!r} is no array of {self._dtype}: {error}"
            ) from error

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        """Exporters write an unknown rank as a scalar, so ONNX Runtime takes any shape for one."""
        wanted = self._shape
        fits = not wanted or len(wanted) == len(shape)
        for axis, size in self._fixed:
            fits = fits and shape[axis] == size
        if wanted and not fits:
            shapes = f"{_shown(wanted)}, not {_shown(shape)}"
            raise InvalidArgument(f"the input {self.name!r} must have the shape {shapes}")
        self._last_shape = shape


def _shown(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
