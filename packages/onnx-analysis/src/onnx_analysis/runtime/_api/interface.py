"""A model's inputs and outputs: describing them as ONNX Runtime does, and checking what is fed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graph_protocol import InputError
from onnx_analysis._files.convert import MAP_TYPE
from onnx_analysis._propagation import facts


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A size is a number, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: Mapping[str, str]


def metadata(model: ir.Model) -> ModelMetadata:
    texts = (
        model.producer_name,
        model.graph.name,
        model.domain,
        model.doc_string,
        model.graph.doc_string,
    )
    name, graph, domain, description, details = (text or "" for text in texts)
    return ModelMetadata(
        name,
        graph,
        domain,
        description,
        details,
        model.model_version or 0,
        dict(model.metadata_props),
    )


def described(value: ir.Value) -> NodeArg:
    fact = facts.declared(value)
    proto = value.meta.get(MAP_TYPE) or fact.type_proto()
    return NodeArg(
        str(value.name), _type_name(proto), [] if fact.wrappers else list(fact.shape or ())
    )


def _type_name(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            key = ir.DataType(proto.map_type.key_type).name.lower()
            return f"map({key},{_type_name(proto.map_type.value_type)})"
    return f"tensor({ir.DataType(proto.tensor_type.elem_type).name.lower()})"


class Parameter:
    """One input of the model. Anything but a numeric tensor is left for ONNX Runtime to judge."""

    def __init__(self, value: ir.Value) -> None:
        fact = facts.declared(value)
        self.name, self._shape = str(value.name), fact.shape
        self.is_optional = fact.wrappers[:1] == ("optional",)
        is_numeric = not fact.wrappers and fact.dtype not in (facts.UNDEFINED, ir.DataType.STRING)
        self._dtype = fact.dtype.numpy() if is_numeric else None
        self.is_tensor = is_numeric
        self._last_shape: object = None

    def checked(self, given: Any) -> Any:
        """What was fed, as an array that a kernel can read."""
        if self._dtype is None:
            return given
        if type(given) is not np.ndarray:
            given = self._converted(given)
        if given.dtype != self._dtype:
            raise InputError(f"the input {self.name!r} must be {self._dtype}, not {given.dtype}")
        if given.shape != self._last_shape:
            self._check_shape(given.shape)
        flags = given.flags
        return given if flags.c_contiguous and flags.aligned else given.copy()

    def _converted(self, given: Any) -> np.ndarray[Any, Any]:
        """Lists and Python's numbers have no type of their own, and take the input's."""
        try:
            return np.asarray(given, None if hasattr(given, "dtype") else self._dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"the input {self.name!r} is no array of {self._dtype}: {error}"
            ) from error

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        wanted = self._shape
        if wanted is not None and (
            len(wanted) != len(shape)
            or any(isinstance(a, int) and a != b for a, b in zip(wanted, shape, strict=True))
        ):
            shapes = f"{facts.show_shape(wanted)}, not {facts.show_shape(shape)}"
            raise InputError(f"the input {self.name!r} must have the shape {shapes}")
        self._last_shape = shape
