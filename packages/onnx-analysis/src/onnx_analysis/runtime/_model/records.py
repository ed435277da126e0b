"""The messages of `onnx.proto`, with the fields that a session reads, and walks over them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from onnx_analysis.runtime._model.wire import Message, optional, repeated


class Entry(Message):
    key: str = optional(1, str)
    value: str = optional(2, str)


class Tensor(Message):
    EXTERNAL = 1  # a `data_location`

    dims: Sequence[int] = repeated(1, int)
    data_type: int = optional(2, int)
    float_data: Sequence[memoryview] = repeated(4, memoryview)
    int32_data: Sequence[memoryview] = repeated(5, memoryview)
    string_data: Sequence[bytes] = repeated(6, bytes)
    int64_data: Sequence[memoryview] = repeated(7, memoryview)
    name: str = optional(8, str)
    raw_data: memoryview = optional(9, memoryview)
    double_data: Sequence[memoryview] = repeated(10, memoryview)
    uint64_data: Sequence[memoryview] = repeated(11, memoryview)
    external_data: Sequence[Entry] = repeated(13, "Entry")
    data_location: int = optional(14, int)

    @property
    def size(self) -> int:
        return math.prod(self.dims)


class SparseTensor(Message):
    values: Tensor | None = optional(1, "Tensor")
    indices: Tensor | None = optional(2, "Tensor")
    dims: Sequence[int] = repeated(3, int)

    @property
    def name(self) -> str:
        return self.values.name if self.values else ""

    @property
    def data_type(self) -> int:
        return self.values.data_type if self.values else 0


class Dimension(Message):
    dim_value: int = optional(1, int)
    dim_param: str = optional(2, str)
    denotation: str = optional(3, str)


class Dimensions(Message):
    dim: Sequence[Dimension] = repeated(1, "Dimension")


class TensorType(Message):
    elem_type: int = optional(1, int)
    shape: Dimensions | None = optional(2, "Dimensions")


class Container(Message):
    """The type of a sequence or an optional."""

    elem_type: Type | None = optional(1, "Type")


class MapType(Message):
    key_type: int = optional(1, int)
    value_type: Type | None = optional(2, "Type")


class Type(Message):
    tensor_type: TensorType | None = optional(1, "TensorType")
    sequence_type: Container | None = optional(4, "Container")
    map_type: MapType | None = optional(5, "MapType")
    sparse_tensor_type: TensorType | None = optional(8, "TensorType")
    optional_type: Container | None = optional(9, "Container")


class ValueInfo(Message):
    name: str = optional(1, str)
    type: Type | None = optional(2, "Type")


class AttributeType(enum.IntEnum):
    UNDEFINED, FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS, TENSORS = range(10)
    GRAPHS, SPARSE_TENSOR, SPARSE_TENSORS, TYPE_PROTO, TYPE_PROTOS = range(10, 15)


class Attribute(Message):
    name: str = optional(1, str)
    f: float = optional(2, float)
    i: int = optional(3, int)
    s: str = optional(4, str)
    t: Tensor | None = optional(5, "Tensor")
    g: Graph | None = optional(6, "Graph")
    floats: Sequence[float] = repeated(7, float)
    ints: Sequence[int] = repeated(8, int)
    strings: Sequence[str] = repeated(9, str)
    tensors: Sequence[Tensor] = repeated(10, "Tensor")
    graphs: Sequence[Graph] = repeated(11, "Graph")
    type: int = optional(20, int)
    ref_attr_name: str = optional(21, str)
    sparse_tensor: SparseTensor | None = optional(22, "SparseTensor")


class Node(Message):
    input: Sequence[str] = repeated(1, str)
    output: Sequence[str] = repeated(2, str)
    name: str = optional(3, str)
    op_type: str = optional(4, str)
    attribute: Sequence[Attribute] = repeated(5, "Attribute")
    domain: str = optional(7, str)
    overload: str = optional(8, str)

    @property
    def operator(self) -> str:
        """`MatMul` in the default domain, and `com.microsoft.Attention` in another."""
        return self.op_type if self.domain in ("", "ai.onnx") else f"{self.domain}.{self.op_type}"

    @property
    def label(self) -> str:
        """The node's name, or else its operator and first result."""
        return self.name or f"{self.op_type}({next(filter(None, self.output), '')})"


class Graph(Message):
    node: Sequence[Node] = repeated(1, "Node")
    name: str = optional(2, str)
    initializer: Sequence[Tensor] = repeated(5, "Tensor")
    doc_string: str = optional(10, str)
    input: Sequence[ValueInfo] = repeated(11, "ValueInfo")
    output: Sequence[ValueInfo] = repeated(12, "ValueInfo")
    value_info: Sequence[bytes] = repeated(13, bytes)  # many, and seldom needed
    sparse_initializer: Sequence[SparseTensor] = repeated(15, "SparseTensor")


class Opset(Message):
    domain: str = optional(1, str)
    version: int = optional(2, int)


class Function(Message):
    name: str = optional(1, str)
    input: Sequence[str] = repeated(4, str)
    output: Sequence[str] = repeated(5, str)
    node: Sequence[Node] = repeated(7, "Node")
    opset_import: Sequence[Opset] = repeated(9, "Opset")
    domain: str = optional(10, str)
    attribute_proto: Sequence[Attribute] = repeated(11, "Attribute")
    overload: str = optional(13, str)


class Model(Message):
    ir_version: int = optional(1, int)
    producer_name: str = optional(2, str)
    domain: str = optional(4, str)
    model_version: int = optional(5, int)
    doc_string: str = optional(6, str)
    graph: Graph = optional(7, "Graph")
    opset_import: Sequence[Opset] = repeated(8, "Opset")
    metadata_props: Sequence[Entry] = repeated(14, "Entry")
    functions: Sequence[Function] = repeated(25, "Function")


Body: TypeAlias = Graph | Function
Weight: TypeAlias = Tensor | SparseTensor


def graphs_in(attributes: Iterable[Attribute]) -> Iterator[Graph]:
    for attribute in attributes:
        yield from [attribute.g] if attribute.g else attribute.graphs


def roots(model: Model) -> Iterator[tuple[Function | None, Body]]:
    """The main graph, the functions and their default graphs, each with the function it is of."""
    yield None, model.graph
    for function in model.functions:
        yield function, function
        for graph in graphs_in(function.attribute_proto):
            yield function, graph


def walk(body: Body) -> Iterator[Body]:
    """A graph or function, and then every graph inside it."""
    yield body
    for node in body.node:
        for graph in graphs_in(node.attribute):
            yield from walk(graph)


def bodies(model: Model) -> list[Body]:
    """Every graph and function of a model, in the order of `onnx_analysis`'s own `scopes`."""
    return [body for _, root in roots(model) for body in walk(root)]


def initializers(body: Body) -> list[Weight]:
    return [*body.initializer, *body.sparse_initializer] if isinstance(body, Graph) else []


def tensors(model: Model) -> list[Tensor]:
    """Every dense tensor that a model stores, and the parts of the sparse ones."""
    weights: list[Weight | None] = []
    for body in bodies(model):
        weights += initializers(body)
        weights += _weights_in(attribute for node in body.node for attribute in node.attribute)
    weights += _weights_in(default for each in model.functions for default in each.attribute_proto)
    found: list[Tensor | None] = []
    for weight in weights:
        found += [weight.values, weight.indices] if isinstance(weight, SparseTensor) else [weight]
    return [tensor for tensor in found if tensor is not None]


def _weights_in(attributes: Iterable[Attribute]) -> Iterator[Weight | None]:
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors, attribute.sparse_tensor)
