"""A graph as a flat list of instructions, with its functions inlined and its attributes read."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graph_protocol._support import plural
from onnx_analysis import _calls
from onnx_analysis.runtime._import.values import (
    SUB_BYTE,
    Array,
    SubByte,
    Unsupported,
    packed_constant,
)
from onnx_analysis.runtime._model import schemas, types
from onnx_analysis.runtime._model.index import Index, Scope, opsets
from onnx_analysis.runtime._model.records import (
    Attribute,
    AttributeType,
    Function,
    Node,
    SparseTensor,
    Type,
    Weight,
)
from onnx_analysis.runtime._model.weights import elements

# What holds a value: its name, which in a branch or a function is paired with that visit.
Slot: TypeAlias = Hashable

LOOPS = "Loop", "Scan"
_FIELDS: dict[int, str] = {
    AttributeType.FLOAT: "f",
    AttributeType.INT: "i",
    AttributeType.STRING: "s",
    AttributeType.TENSOR: "t",
    AttributeType.SPARSE_TENSOR: "sparse_tensor",
    AttributeType.FLOATS: "floats",
    AttributeType.INTS: "ints",
    AttributeType.STRINGS: "strings",
}
_LITERALS = {"f": np.float32, "floats": np.float32, "i": np.int64, "ints": np.int64}


@dataclass(eq=False, slots=True)
class Instruction:
    """One node. `source` is the node of the main graph that it is, or is part of.

    `path` leads from there through calls and branches to the node itself.
    A weight is a `Constant` too. The branches of an If are `Body`s. So is the one `body` of a loop,
    which reads the slots `parameters` and fills the slots `results`.
    """

    op: str
    opset: int
    inputs: Sequence[Slot | None]
    outputs: Sequence[Slot | None]
    attributes: Mapping[str, Attribute]
    source: Node | None
    branches: Mapping[str, Body] = field(default_factory=dict)
    path: tuple[Node, ...] = ()
    parameters: Sequence[Slot] = ()
    results: Sequence[Slot] = ()

    @property
    def schema(self) -> schemas.Schema | None:
        return schemas.schema_of(self.op, self.opset)

    def walk(self) -> Iterator[Instruction]:
        """This instruction, and those in its branches."""
        yield self
        for branch in self.branches.values():
            for instruction in branch:
                yield from instruction.walk()

    def captures(self) -> list[Slot]:
        """The slots that its branches read, and that are filled outside them."""
        inner = list(self.walk())[1:]
        own = {*self.parameters, *(x for each in inner for x in (*each.outputs, *each.parameters))}
        read = dict.fromkeys(slot for each in inner for slot in each.inputs)
        return [slot for slot in read if slot is not None and slot not in own]


Body: TypeAlias = list[Instruction]
_Arguments: TypeAlias = "Mapping[str, _calls.Argument[Attribute, _Frame | None]]"


class _Frame(NamedTuple):
    """One visit of a graph or a function. A name that has none of its `slots` is the main graph's.

    `arguments` are those of the call that it is part of.
    """

    slots: Mapping[str, Slot | None]
    arguments: _Arguments
    opsets: Mapping[str, int]
    path: tuple[Node, ...] = ()

    @property
    def source(self) -> Node | None:
        return self.path[0] if self.path else None

    def slot(self, name: str) -> Slot | None:
        return self.slots.get(name, name or None)


def weights(index: Index) -> Body:
    """The instructions that define the main graph's weights."""
    return [_weight(name, weight, None) for name, weight in index.main.weights.items()]


def of_node(index: Index, node: Node) -> Body:
    """The instructions of one node of the main graph."""
    return _flatten(index, node, _Frame({}, {}, index.opsets))


def _weight(slot: Slot | None, weight: Weight, source: Node | None) -> Instruction:
    if isinstance(weight, SparseTensor):
        value = Attribute(type=AttributeType.SPARSE_TENSOR, sparse_tensor=weight)
    else:
        value = Attribute(type=AttributeType.TENSOR, t=weight)
    return Instruction("Constant", 1, (), [slot], {"value": value}, source)


def _flatten(index: Index, node: Node, frame: _Frame) -> Body:
    given: _Arguments = _calls.resolve_attributes(node.attribute, frame, frame.arguments)
    inputs, outputs = list(map(frame.slot, node.input)), list(map(frame.slot, node.output))
    path = (*frame.path, node)
    if len(path) > _calls.MAX_DEPTH:
        raise _calls.too_deep()
    if (function := index.callee(node)) is not None:
        return _inlined(index, index.scopes[function], inputs, outputs, given, path)
    attributes = {name: attribute for name, (attribute, _) in given.items()}
    opset = frame.opsets.get(node.operator.rpartition(".")[0], 0)
    instruction = Instruction(node.operator, opset, inputs, outputs, attributes, path[0], path=path)
    if instruction.op == "If":
        instruction.branches = {
            name: _body(index, index.scopes[x.g], (home or frame)._replace(path=path), outputs)
            for name, (x, home) in given.items()
            if x.g is not None
        }
    elif instruction.op in LOOPS and "body" in given and (graph := given["body"][0].g):
        scope, home = index.scopes[graph], (given["body"][1] or frame)._replace(path=path)
        instruction.parameters = [object() for _ in scope.parameters]
        instruction.results = [object() for _ in scope.outputs()]
        operands = dict(zip(scope.parameters, instruction.parameters, strict=True))
        instruction.branches = {"body": _body(index, scope, home, instruction.results, operands)}
    return [instruction]


def _inlined(
    index: Index,
    scope: Scope,
    inputs: Sequence[Slot | None],
    outputs: Sequence[Slot | None],
    given: _Arguments,
    path: tuple[Node, ...],
) -> Body:
    function = scope.body
    assert isinstance(function, Function)
    arguments = _calls.bind_attributes(function.attribute_proto, None, given)
    frame = _Frame({}, arguments, {**index.opsets, **opsets(function)}, path)
    return _body(index, scope, frame, outputs, _calls.bind_operands(function.input, inputs))


def _body(
    index: Index,
    scope: Scope,
    outer: _Frame,
    results: Iterable[Slot | None],
    operands: Mapping[str, Slot | None] = {},
) -> Body:
    """The instructions of a branch or a function, which end by filling the slots of `results`."""
    visit = object()
    captured = {name: outer.slot(name) for name in scope.captures}
    own = {name: (visit, name) for name in scope.defined}
    frame = outer._replace(slots={**captured, **own, **operands})
    body = [_weight(frame.slot(name), x, frame.source) for name, x in scope.weights.items()]
    for node in scope.order:
        body += _flatten(index, node, frame)
    for name, result in zip(scope.outputs(), results, strict=False):
        body.append(Instruction("Identity", 1, [frame.slot(name)], [result], {}, frame.source))
    return body


def attribute_value(attribute: Attribute) -> Any:
    """An attribute as a rule takes it: a number, text, an array or a tuple."""
    if attribute.type not in _FIELDS:
        raise Unsupported(f"there is no kernel for its attribute {attribute.name!r}")
    value = getattr(attribute, _FIELDS[attribute.type])
    if value is None:
        raise ValueError(f"its attribute {attribute.name!r} has no value")
    if isinstance(value, Weight):
        return elements(value)
    return tuple(value) if isinstance(value, list) else value


def constant_value(instruction: Instruction) -> Array | SubByte:
    """The result of a Constant."""
    (attribute,) = instruction.attributes.values()
    if attribute.t and attribute.t.data_type in SUB_BYTE:
        return packed_constant(attribute.t)
    value = attribute_value(attribute)
    if isinstance(value, np.ndarray):
        return np.require(value, requirements="A")
    return np.array(value, _LITERALS.get(_FIELDS[attribute.type], object))


def require_well_formed(instruction: Instruction) -> None:
    """Raise `ValueError` unless the operands and the attributes are those that the schema names."""
    schema, count = instruction.schema, len(instruction.inputs)
    assert schema is not None
    if not schema.min_input <= count <= schema.max_input:
        raise ValueError(f"it has {plural(count, 'operand')}")
    for position, slot in enumerate(instruction.inputs):
        is_optional = schema.optional_inputs[min(position, len(schema.optional_inputs) - 1)]
        if slot is None and not is_optional:
            raise ValueError(f"its operand {position} is missing")
    for name, (type_, is_required) in schema.attributes.items():
        given = instruction.attributes.get(name)
        if given is None and is_required:
            raise ValueError(f"its attribute {name!r} is missing")
        if given is not None and given.type != type_:
            has, wanted = AttributeType(given.type).name, AttributeType(type_).name
            raise ValueError(f"its attribute {name!r} is {has}, not {wanted}")
    if unknown := instruction.attributes.keys() - schema.attributes.keys():
        raise Unsupported(f"there is no kernel for its attribute {min(unknown)!r}")


def is_defined_by_function(instruction: Instruction) -> bool:
    return instruction.schema is not None and instruction.schema.has_definition


def definition(
    index: Index, instruction: Instruction, operands: Sequence[tuple[np.dtype[Any], int] | None]
) -> Body:
    """The function that ONNX defines an operator by, for operands of these types and ranks."""
    schema = instruction.schema
    assert schema is not None
    node = Node(
        op_type=schema.name,
        domain=schema.domain,
        input=[f"x{n}" if slot else "" for n, slot in enumerate(instruction.inputs)],
        output=[f"y{n}" if slot else "" for n, slot in enumerate(instruction.outputs)],
        attribute=[x.replace(name=name) for name, x in instruction.attributes.items()],
    )
    declared = [
        types.tensor_type(types.code_of(x[0]), [None] * x[1]) if x else Type() for x in operands
    ]
    function = schemas.definition(schema, instruction.opset, node, declared)
    if not function.node:
        raise Unsupported("ONNX has no definition of it for these operands")
    defined = {name for each in function.node for name in each.output}
    function.output = [name if name in defined else function.input[0] for name in function.output]
    given: _Arguments = _calls.resolve_attributes(node.attribute, None, None)
    scope = index.add_function(function)
    return _inlined(index, scope, instruction.inputs, instruction.outputs, given, instruction.path)
