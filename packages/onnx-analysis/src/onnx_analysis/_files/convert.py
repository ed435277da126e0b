"""From protobuf to onnx-ir, for the models that onnx-ir alone refuses or changes.

It raises on a name defined twice, on map types and on sparse attributes, and drops sparse
initializers. Each of these is swapped for something harmless before onnx-ir reads the graph, and
put back in the result.
"""

from __future__ import annotations

import copy
import itertools
import logging
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, MutableSequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx
import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis._files.tensors import SparseTensor, attribute_tensors, stored_tensors
from onnx_analysis._graph import ENCLOSING, OnnxGraph, default_bodies

# Keys in `meta`: of a value, of a graph and of a model.
MAP_TYPE = "onnx_analysis.map_type"
REPEATED_INITIALIZERS = "onnx_analysis.repeated_initializers"
HAS_TRAINING_INFO = "onnx_analysis.has_training_info"

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto
# Ends the real part of a stand-in name.
_MARK = "\0redefined\0"


@dataclass
class _SetAside:
    """What was taken out of one graph."""

    sparse: dict[str, onnx.SparseTensorProto] = field(default_factory=dict)
    sparse_attributes: list[tuple[int, ir.Attr]] = field(default_factory=list)
    map_types: dict[str, onnx.TypeProto] = field(default_factory=dict)
    repeated: list[str] = field(default_factory=list)
    undefined_outputs: dict[int, str] = field(default_factory=dict)


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """The model in `proto`, which is changed and must not be used again."""
    _refuse_repeats("function", (f"{f.domain}.{f.name}:{f.overload}" for f in proto.functions))
    serial = itertools.count()
    for root in _roots(proto):
        _separate_definitions(root, ChainMap(), serial)
    set_aside = [_set_aside(body) for body in bodies(proto)]
    defaults = [_take_sparse(function.attribute_proto) for function in proto.functions]
    with quiet():
        model = ir.serde.deserialize_model(proto)
    for function, attributes in zip(model.functions.values(), defaults, strict=True):
        function.attributes.update({attribute.name: attribute for attribute in attributes})
    for scope, aside in zip(scopes(model), set_aside, strict=True):
        _put_back(scope, aside)
    model.meta[HAS_TRAINING_INFO] = bool(proto.training_info)
    return model


def scopes(model: ir.Model) -> list[OnnxGraph]:
    """Every graph of a model, in the order of `bodies`."""
    roots = [OnnxGraph(model.graph)]
    for function in model.functions.values():
        roots += [OnnxGraph(function), *default_bodies(function).values()]
    return [scope for root in roots for scope in gp.walk(root) if isinstance(scope, OnnxGraph)]


def all_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """Every tensor that a model stores, in the order of `tensor_protos`."""
    tensors = [tensor for _, _, tensor in stored_tensors(scopes(model))]
    for function in model.functions.values():
        tensors += attribute_tensors(function.attributes.values())
    return tensors


def tensor_protos(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every dense tensor that a model stores."""
    for body in bodies(proto):
        yield from getattr(body, "initializer", ())
        yield from _tensors(attribute for node in body.node for attribute in node.attribute)
    yield from _tensors(attribute for f in proto.functions for attribute in f.attribute_proto)


def _tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def bodies(proto: onnx.ModelProto) -> Iterator[Body]:
    """Every graph and function of a model, each before those that it holds."""
    stack = _roots(proto)[::-1]
    while stack:
        body = stack.pop()
        yield body
        stack += reversed([graph for node in body.node for graph in _graphs(node.attribute)])


def _roots(proto: onnx.ModelProto) -> list[Body]:
    roots: list[Body] = [proto.graph]
    for function in proto.functions:
        roots += [function, *_graphs(function.attribute_proto)]
    return roots


def _graphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.type == attribute.GRAPH and not attribute.ref_attr_name:
            yield attribute.g
        elif attribute.type == attribute.GRAPHS:
            yield from attribute.graphs


def _separate_definitions(body: Body, outer: ChainMap[str, str], serial: Iterator[int]) -> None:
    """Give a stand-in name to each result whose name is taken, and to the reads that follow it."""
    visible = outer.new_child({name: name for name in _entry_names(body)})
    own = visible.maps[0]
    for node in body.node:
        for i, name in enumerate(node.input):
            if (known_as := own.get(name) or outer.get(name, name)) != name:
                node.input[i] = known_as
        for graph in _graphs(node.attribute):
            _separate_definitions(graph, visible, serial)
        for i, name in enumerate(node.output):
            if name and (name in own or name in outer):
                own[name] = node.output[i] = f"{name}{_MARK}{next(serial)}"
            else:
                own[name] = name
    if isinstance(body, onnx.GraphProto):
        for info in body.output:
            info.name = own.get(info.name, info.name)
    else:
        body.output[:] = [own.get(name, name) for name in body.output]


def _entry_names(body: Body) -> list[str]:
    if isinstance(body, onnx.FunctionProto):
        return list(body.input)
    sparse = [tensor.values.name for tensor in body.sparse_initializer]
    return [*(info.name for info in body.input), *(t.name for t in body.initializer), *sparse]


def _set_aside(body: Body) -> _SetAside:
    aside = _SetAside()
    names = _entry_names(body)
    for position, node in enumerate(body.node):
        names += node.output
        _require_text([node.name, node.op_type, node.domain, *node.input])
        if len(node.attribute) > 1:
            _refuse_repeats(f"{node.op_type} attribute", (a.name for a in node.attribute))
        aside.sparse_attributes += [(position, a) for a in _take_sparse(node.attribute)]
    _require_text([body.name, *names])

    infos = list(body.value_info)
    if isinstance(body, onnx.GraphProto):
        infos += [*body.input, *body.output]
        _require_text(info.name for info in body.output)
        for sparse in body.sparse_initializer:
            aside.sparse[sparse.values.name] = sparse
            stub = body.initializer.add(name=sparse.values.name, dims=sparse.dims)
            stub.data_type = sparse.values.data_type
        aside.repeated = _repeats(tensor.name for tensor in body.initializer)
    else:
        defined = set(names)
        aside.undefined_outputs = {i: n for i, n in enumerate(body.output) if n not in defined}
        body.output[:] = [name for name in body.output if name in defined]
    for info in infos:
        if _holds_map(info.type):
            aside.map_types[info.name] = copy.deepcopy(info.type)
            info.ClearField("type")
    return aside


def _take_sparse(attributes: MutableSequence[onnx.AttributeProto]) -> list[ir.Attr]:
    """Remove the sparse attributes, and give them as attributes of `SparseTensor`s."""
    taken = []
    for index in reversed(range(len(attributes))):
        proto = attributes[index]
        if proto.type in (proto.SPARSE_TENSOR, proto.SPARSE_TENSORS) and not proto.ref_attr_name:
            proto = copy.deepcopy(proto)
            del attributes[index]
            if proto.type == proto.SPARSE_TENSOR:
                taken.append(ir.AttrTensor(proto.name, SparseTensor(proto.sparse_tensor, None)))
            else:
                tensors = [SparseTensor(each, None) for each in proto.sparse_tensors]
                taken.append(ir.AttrTensors(proto.name, tensors))
    return taken[::-1]


def as_attribute_of(node: ir.Node, attribute: ir.Attr) -> ir.Attr:
    """A Constant holds a sparse tensor as its `value`, so that it is valid when written dense."""
    is_constant = node.op_type == "Constant" and attribute.name == "sparse_value"
    is_held = isinstance(attribute.value, SparseTensor)
    return ir.AttrTensor("value", attribute.value) if is_constant and is_held else attribute


def _put_back(scope: OnnxGraph, aside: _SetAside) -> None:
    graph = scope.graph
    assert isinstance(graph, ir.Graph)
    if scope.parent is not None:
        graph.meta[ENCLOSING] = scope.parent.graph
    if aside.repeated:
        graph.meta[REPEATED_INITIALIZERS] = aside.repeated
    for name, sparse in aside.sparse.items():
        graph.initializers[name].const_value = SparseTensor(sparse, name)
    for position, attribute in aside.sparse_attributes:
        node = scope.nodes()[position]
        node.attributes.add(as_attribute_of(node, attribute))
    for position, name in aside.undefined_outputs.items():
        graph.outputs.insert(position, ir.Value(name=name))
    for value in scope.values():
        if value.name in aside.map_types:
            value.meta[MAP_TYPE] = aside.map_types[value.name]
        if value.name and _MARK in value.name:
            value.name = value.name.partition(_MARK)[0]


def _holds_map(type_: onnx.TypeProto) -> bool:
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    return bool(type_.HasField("map_type"))


def _repeats(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _refuse_repeats(kind: str, names: Iterable[str]) -> None:
    if repeated := _repeats(names):
        raise ValueError(f"the {kind} {repeated[0].rstrip(':')!r} is defined twice")


def _require_text(names: Iterable[str | bytes]) -> None:
    # Protobuf hands over a string that is not UTF-8 as bytes.
    for name in names:
        if isinstance(name, bytes):
            raise ValueError(f"the name {name[:40]!r} is not UTF-8")


@contextmanager
def quiet() -> Iterator[None]:
    """Silence onnx-ir's warnings about invalid graphs, which `check` reports with their places."""

    def reject(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("onnx_ir.serde")
    logger.addFilter(reject)
    try:
        yield
    finally:
        logger.removeFilter(reject)
