"""What the installed `onnx` says of each operator: its operands, attributes and definition."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnx_analysis.runtime._model import records, weights
from onnx_analysis.runtime._model.cache import cached
from onnx_analysis.runtime._model.records import Attribute, Function, Graph, Model, Node, Type
from onnx_analysis.runtime._model.wire import decode, encode


class Schema(NamedTuple):
    """`attributes` has the type of each, and whether it is required."""

    domain: str
    name: str
    since_version: int
    min_input: int
    max_input: int
    optional_inputs: Sequence[bool]
    attributes: Mapping[str, tuple[int, bool]]
    has_definition: bool


@functools.cache
def schema_of(operator: str, opset: int) -> Schema | None:
    """The operator as it is in that opset."""
    versions = [Schema(*row) for row in _table().get(operator, ())]
    valid = [schema for schema in versions if schema.since_version <= opset]
    return max(valid, key=lambda schema: schema.since_version, default=None)


@functools.cache
def _table() -> Mapping[str, Sequence[Sequence[Any]]]:
    table: Mapping[str, Sequence[Sequence[Any]]] = cached("schemas", _ask_for_schemas)
    return table


def _ask_for_schemas() -> dict[str, list[Schema]]:
    """Only the standard's own, since those that a program registers end with its process."""
    import onnx

    table: dict[str, list[Schema]] = {}
    schemas: Sequence[Any] = onnx.defs.get_all_schemas_with_history()
    for each in schemas:
        if each.domain and not each.domain.startswith("ai.onnx"):
            continue
        schema = Schema(
            each.domain,
            each.name,
            each.since_version,
            each.min_input,
            each.max_input,
            [formal.option == formal.option.Optional for formal in each.inputs],
            {name: (int(x.type), x.required) for name, x in each.attributes.items()},
            each.has_function or each.has_context_dependent_function,
        )
        table.setdefault(f"{each.domain}.{each.name}".removeprefix("."), []).append(schema)
    return table


def definition(schema: Schema, opset: int, node: Node, operands: Sequence[Type]) -> Function:
    """The function that ONNX defines an operator by, for this node and operands of these types.

    It has the operator's default attributes. It has no nodes if ONNX cannot give one.
    """
    context = encode(node), list(map(encode, operands))

    def ask() -> list[str]:
        import onnx

        own: Any = onnx.defs.get_schema(schema.name, schema.since_version, schema.domain)
        versions = own.function_opset_versions or own.context_dependent_function_opset_versions
        version = max((each for each in versions if each <= opset), default=min(versions))
        if own.has_function:
            encoded = own.get_function_with_opset_version(version)
        else:
            encoded = own.get_context_dependent_function_with_opset_version(version, *context)
        defaults = [x.default_value for x in own.attributes.values() if x.default_value.type]
        return [encoded.hex(), *(default.SerializeToString().hex() for default in defaults)]

    encoded, *defaults = map(bytes.fromhex, cached(f"definition {opset} {context}", ask))
    function = decode(Function, encoded)
    function.attribute_proto = [decode(Attribute, default) for default in defaults]
    weights.keep(records.tensors(Model(graph=Graph(), functions=[function])))
    return function
