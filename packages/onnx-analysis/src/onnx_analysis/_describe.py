"""ONNX attributes and tensors as a report shows them."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

import graph_protocol as gp
from graph_protocol._internal import list_text, tensor_type
from graph_protocol._support import shorten
from onnx_analysis._propagation import facts
from onnx_analysis._propagation.facts import Fact
from onnx_analysis._propagation.run import Step

_MAX_TEXT = 200
# Of a tensor that may be a weight. A report gets passed around, so it does not quote those.
_MAX_ELEMENTS = 8
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


def tensor_row(name: str, fact: Fact, identity: int | None = None) -> gp.TensorRow:
    return gp.TensorRow(
        name=name,
        dtype=fact.type_name,
        shape=fact.shape,
        nbytes=fact.nbytes,
        id=identity,
        contents=_contents(fact),
    )


def attributes_of(step: Step) -> dict[str, str]:
    """Each attribute as text, with references to a function's attributes resolved."""
    return {name: _text(attribute.value) for name, attribute in step.attributes.items()}


def _contents(fact: Fact) -> str | None:
    """Shapes, indices and scalars."""
    is_list = fact.dtype in _INDEX_TYPES and fact.data is not None and fact.data.ndim == 1
    if fact.data is None or (fact.data.size > _MAX_ELEMENTS and not is_list):
        return None
    return list_text(fact.data.ravel()) if fact.data.ndim else str(fact.data[()])


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float):
        return f"{value:.7g}"  # ONNX stores a float32.
    if isinstance(value, ir.Graph):
        return f"graph {value.name or ''}".rstrip()
    if isinstance(value, ir.Tensor | ir.TensorProtocol):
        row = tensor_row("", facts.of_tensor(value))
        return tensor_type(row) + (f" = {row.contents}" if row.contents else "")
    if isinstance(value, tuple | list):
        return list_text(value, _text)
    return shorten(str(value), _MAX_TEXT)
