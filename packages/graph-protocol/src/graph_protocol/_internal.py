"""What the front ends share beyond the public names. Siblings pin this exact version."""

from graph_protocol._graph.repeats import region_structure
from graph_protocol._report.compilation import (
    Launch,
    Reference,
    compiled,
    operator_launch,
    uncompiled,
)
from graph_protocol._report.labels import list_text, tensor_type

__all__ = [
    "Launch",
    "Reference",
    "compiled",
    "list_text",
    "operator_launch",
    "region_structure",
    "tensor_type",
    "uncompiled",
]
