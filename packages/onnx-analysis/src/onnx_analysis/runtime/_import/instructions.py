"""A graph as a flat list of instructions, with its functions inlined and its attributes read."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from graph_protocol._support import plural
from onnx_analysis._calls import MAX_DEPTH, too_deep
from onnx_analysis._graph import OnnxGraph, operator_name
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.operators import schema_of
from onnx_analysis.runtime._import.values import Unsupported

# What holds a value: an `ir.Value`, which in an inlined function is paired with the call.
Slot: TypeAlias = Hashable


@dataclass(eq=False, slots=True)
class Instruction:
    """One node. `source` is the node of the main graph that it is, or is part of.

    `path` leads from there through calls and branches to the node itself.
    A weight is a `Constant` too. The branches of an If are `Body`s.
    """

    op: str
    opset: int
    inputs: Sequence[Slot | None]
    outputs: Sequence[Slot | None]
    attributes: Mapping[str, ir.Attr]
    source: ir.Node | None
    branches: Mapping[str, Body] = field(default_factory=dict)
    path: tuple[ir.Node, ...] = ()

    @property
    def schema(self) -> Any:
        """Its `onnx.defs.OpSchema`, or None."""
        domain, _, name = self.op.rpartition(".")
        return schema_of(domain, name, self.opset)

    def walk(self) -> Iterator[Instruction]:
        """This instruction, and those in its branches."""
        yield self
        for branch in self.branches.values():
            for instruction in branch:
                yield from instruction.walk()


Body: TypeAlias = list[Instruction]


class _Frame(NamedTuple):
    """One inlined call, or the main graph. `arguments` are the slots of its parameters."""

    call: Hashable
    arguments: Mapping[ir.Value, Slot | None]
    attributes: Mapping[str, tuple[ir.Attr, _Frame]]
    opsets: Mapping[str, int]
    source: ir.Node | None
    depth: int = 0
    path: tuple[ir.Node, ...] = ()

    def slot(self, value: ir.Value | None) -> Slot | None:
        if value is None or not value.name:
            return None
        return self.arguments.get(value, value if self.call is None else (self.call, value))


def weights(graph: ir.Graph | ir.GraphView) -> Body:
    return _weights(graph, _Frame(None, {}, {}, {}, None))


def of_node(program: ModelIndex, node: ir.Node) -> Body:
    """The instructions of one node of the main graph."""
    return _flatten(program, node, _Frame(None, {}, {}, program.opsets(program.main), node))


def _weights(graph: ir.Graph | ir.GraphView, frame: _Frame) -> Body:
    return [
        Instruction("Constant", 1, (), [frame.slot(value)], {"value": attribute}, frame.source)
        for value in graph.initializers.values()
        if value.const_value is not None
        and (attribute := ir.AttrTensor("value", value.const_value))
    ]


def _flatten(program: ModelIndex, node: ir.Node, frame: _Frame) -> Body:
    given = {
        name: frame.attributes[attribute.ref_attr_name]
        if attribute.ref_attr_name
        else (attribute, frame)
        for name, attribute in node.attributes.items()
        if not attribute.ref_attr_name or attribute.ref_attr_name in frame.attributes
    }
    inputs, outputs = list(map(frame.slot, node.inputs)), list(map(frame.slot, node.outputs))
    path = (*frame.path, node)
    if (function := program.callee(node)) is not None:
        return _inlined(program, function, inputs, outputs, given, frame._replace(path=path))
    attributes = {name: attribute for name, (attribute, _) in given.items()}
    opset = frame.opsets.get(node.domain, 0)
    instruction = Instruction(
        operator_name(node), opset, inputs, outputs, attributes, frame.source, path=path
    )
    if instruction.op == "If":
        instruction.branches = {
            name: _body(
                program, attribute.value, home._replace(source=frame.source, path=path), outputs
            )
            for name, (attribute, home) in given.items()
        }
    return [instruction]


def _inlined(
    program: ModelIndex,
    function: ir.Function,
    inputs: Sequence[Slot | None],
    outputs: Sequence[Slot | None],
    given: Mapping[str, tuple[ir.Attr, _Frame]],
    caller: _Frame,
) -> Body:
    if caller.depth > MAX_DEPTH:
        raise too_deep()
    arguments = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False))
    opsets = {
        "" if domain == "ai.onnx" else domain: v for domain, v in function.opset_imports.items()
    }
    attributes: dict[str, tuple[ir.Attr, _Frame]] = {}
    frame = _Frame(
        object(), arguments, attributes, opsets, caller.source, caller.depth + 1, caller.path
    )
    attributes |= {
        name: (a, frame) for name, a in function.attributes.items() if a.value is not None
    }
    attributes |= given
    return _body(program, function.graph, frame, outputs)


def _body(
    program: ModelIndex, graph: ir.Graph, frame: _Frame, results: Iterable[Slot | None]
) -> Body:
    """The instructions of a branch or a function, which end by filling the slots of `results`."""
    scope = OnnxGraph(graph)
    body = _weights(graph, frame)
    for node in program.order(scope) if scope in program.function_of else graph:
        body += _flatten(program, node, frame)
    for value, result in zip(scope.outputs(), results, strict=False):
        body.append(Instruction("Identity", 1, [frame.slot(value)], [result], {}, frame.source))
    return body


def require_well_formed(instruction: Instruction) -> None:
    """Raise `ValueError` unless the operands and the attributes are those that the schema names."""
    schema, count = instruction.schema, len(instruction.inputs)
    if not schema.min_input <= count <= schema.max_input:
        raise ValueError(f"it has {plural(count, 'operand')}")
    for position, slot in enumerate(instruction.inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if slot is None and formal.option != formal.option.Optional:
            raise ValueError(f"its operand {position} is missing")
    for name, formal in schema.attributes.items():
        given = instruction.attributes.get(name)
        if given is None and formal.required:
            raise ValueError(f"its attribute {name!r} is missing")
        if given is not None and given.type != int(formal.type):
            raise ValueError(f"its attribute {name!r} is {given.type.name}, not {formal.type.name}")
    if unknown := instruction.attributes.keys() - schema.attributes.keys():
        raise Unsupported(f"there is no kernel for its attribute {min(unknown)!r}")


def is_defined_by_function(instruction: Instruction) -> bool:
    schema = instruction.schema
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def definition(
    program: ModelIndex, instruction: Instruction, types: Sequence[tuple[np.dtype[Any], int] | None]
) -> Body:
    """The function that ONNX defines an operator by, for operands of these types and ranks."""
    proto = onnx.FunctionProto.FromString(_encoded_definition(instruction, types))
    if not proto.node:
        raise Unsupported("ONNX has no definition of it for these operands")
    defined = {name for node in proto.node for name in node.output}
    proto.output[:] = [name if name in defined else proto.input[0] for name in proto.output]
    function = ir.serde.deserialize_function(proto)
    function.opset_imports.setdefault("", program.opsets(program.main).get("", 1))
    caller = _Frame(None, {}, {}, {}, instruction.source, path=instruction.path)
    defaults = {
        name: ir.serde.deserialize_attribute(each.default_value)
        for name, each in instruction.schema.attributes.items()
        if each.default_value.type
    }
    given = {name: (a, caller) for name, a in {**defaults, **instruction.attributes}.items()}
    return _inlined(program, function, instruction.inputs, instruction.outputs, given, caller)


def _encoded_definition(
    instruction: Instruction,
    types: Sequence[tuple[np.dtype[Any], int] | None],
) -> bytes:
    schema = instruction.schema
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= instruction.opset), default=min(versions))
    if schema.has_function:
        return bytes(schema.get_function_with_opset_version(version))
    inputs, outputs = (
        [f"{prefix}{n}" if slot else "" for n, slot in enumerate(slots)]
        for prefix, slots in (("x", instruction.inputs), ("y", instruction.outputs))
    )
    node = onnx.helper.make_node(schema.name, inputs, outputs, domain=schema.domain)
    node.attribute.extend(map(ir.serde.serialize_attribute, instruction.attributes.values()))
    declared = [
        onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(each[0]), [None] * each[1])
        if each
        else onnx.TypeProto()
        for each in types
    ]
    context = node.SerializeToString(), [each.SerializeToString() for each in declared]
    return bytes(schema.get_context_dependent_function_with_opset_version(version, *context))
