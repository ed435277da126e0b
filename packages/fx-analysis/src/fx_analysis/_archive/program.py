"""From JSON to the dataclasses of torch's schema, with every value of its declared type.

torch checks no types, so a string could stand wherever it prints a number. Here each string goes
through the rule of its field. A field with no rule, such as one from a later torch, is refused.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
import types
import typing
from collections.abc import Callable
from typing import Any, TypeAlias

from fx_analysis._archive.errors import ArchiveError, NeedsTrust, quoted
from fx_analysis._archive.expressions import guard, size_expression
from fx_analysis._archive.metadata import screened_metadata
from fx_analysis._archive.operators import call_target, operator
from fx_analysis._archive.pytrees import input_spec, output_spec
from fx_analysis._archive.text import guard_string, identifier, module_path, variable
from fx_analysis._private import serde

# Takes a string from the file, and gives the one to load or raises.
Rule: TypeAlias = Callable[[str], str]

_DEVICES = ("cpu", "cuda", "meta", "mps", "xpu")
_NOT_FINITE = ("Infinity", "-Infinity", "NaN")


def decode(name: str, data: Any) -> Any:
    """An instance of the class with this name in torch's schema."""
    return _decode(getattr(serde().schema, name), data, _unknown)


def _inert(text: str) -> str:
    """For text that is only compared, or that generated code gets through `repr`."""
    return text


def _unknown(text: str) -> str:
    raise NeedsTrust(f"the text {quoted(text)} is in a field that is not known to be harmless")


def _custom_object(text: str) -> str:
    raise NeedsTrust(f"the program has the custom object {quoted(text)}")


def _device(text: str) -> str:
    if text not in _DEVICES:
        raise NeedsTrust(f"the device {quoted(text)} is not one of {', '.join(_DEVICES)}")
    return text


def _constrained_size(text: str) -> str:
    """A key, such as `2*s0`. torch counts up to the number of an unbacked symbol, such as `u3`."""
    if text.startswith(("u", "zuf")) and not re.fullmatch(r"[a-z]+[0-9]{1,6}", text):
        raise ArchiveError(f"{quoted(text)} is not a symbol")
    return text


def _or_empty(rule: Rule) -> Rule:
    return lambda text: text and rule(text)


# The rule for the strings in each field: its value, its items or its keys.
_RULES: dict[str, Rule] = {
    "Argument.as_operator": operator,
    "Argument.as_string": _inert,  # but see `_finish`
    "Argument.as_string_to_argument": identifier,
    "Argument.as_strings": _inert,
    "BufferMutationSpec.buffer_name": module_path,
    "ConstantValue.as_string": guard_string,
    "CustomObjArgument.name": _custom_object,
    "Device.type": _device,
    "ExportedProgram.guards_code": guard,
    "ExportedProgram.opset_version": _inert,
    "ExportedProgram.range_constraints": _constrained_size,
    "ExportedProgram.torch_version": _inert,
    "ExportedProgram.verifiers": _inert,
    "GradientToParameterSpec.parameter_name": module_path,
    "GradientToUserInputSpec.user_input_name": variable,
    "Graph.custom_obj_values": _custom_object,
    "Graph.sym_bool_values": variable,
    "Graph.sym_float_values": variable,
    "Graph.sym_int_values": variable,
    "Graph.tensor_values": variable,
    "GraphArgument.name": variable,
    "GraphModule.metadata": _inert,  # but see `_finish`
    "GraphModule.treespec_namedtuple_fields": _inert,
    "InputToBufferSpec.buffer_name": module_path,
    "InputToConstantInputSpec.name": _or_empty(variable),
    "InputToParameterSpec.parameter_name": module_path,
    "InputToTensorConstantSpec.tensor_constant_name": module_path,
    "ModuleCallEntry.fqn": module_path,
    "ModuleCallSignature.forward_arg_names": variable,
    "ModuleCallSignature.in_spec": input_spec,
    "ModuleCallSignature.out_spec": output_spec,
    "NamedArgument.name": _or_empty(identifier),
    "NamedTupleDef.field_names": identifier,
    "Node.metadata": _inert,  # but see `_finish`
    "Node.name": _or_empty(variable),
    "Node.target": call_target,
    "ParameterMutationSpec.parameter_name": module_path,
    "PayloadConfig.config": module_path,
    "PayloadMeta.path_name": _inert,
    "SymBoolArgument.as_name": variable,
    "SymExpr.expr_str": size_expression,
    "SymFloatArgument.as_name": variable,
    "SymIntArgument.as_name": variable,
    "TensorArgument.name": variable,
    "TokenArgument.name": variable,
    "UserInputMutationSpec.user_input_name": variable,
}


def _decode(kind: Any, data: Any, rule: Rule) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):  # which is always `T | None`
        return None if data is None else _decode(arguments[0], data, rule)
    if origin is list and isinstance(data, list):
        return [_decode_at(f"[{n}]", arguments[0], item, rule) for n, item in enumerate(data)]
    if origin is dict and isinstance(data, dict):
        return {
            rule(key): _decode_at(f"[{quoted(key)}]", arguments[1], item, rule)
            for key, item in data.items()
        }
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _finish(_decode_record(kind, data))
    if kind is str and isinstance(data, str):
        return rule(data)
    if kind is float and (isinstance(data, int | float) or data in _NOT_FINITE):
        return float(data)
    is_integer = kind in (int, bool) or isinstance(kind, enum.EnumType)
    if is_integer and isinstance(data, int):
        return data
    raise ArchiveError(f"expected {getattr(kind, '__name__', kind)}, not {quoted(data)}")


def _decode_at(step: str, kind: Any, data: Any, rule: Rule) -> Any:
    try:
        return _decode(kind, data, rule)
    except ArchiveError as error:
        error.place = step + error.place
        raise


def _decode_record(kind: Any, data: dict[str, Any]) -> Any:
    """As in torch, a field that only a later version has is dropped."""
    fields = {}
    for name, (field_kind, rule) in _fields(kind).items():
        if name in data:
            fields[name] = _decode_at(f".{name}", field_kind, data[name], rule)
    is_union = hasattr(kind, "create")
    if is_union and len(fields) != 1:
        raise ArchiveError(f"{quoted(list(data))} is no {kind.__name__} of this version of torch")
    try:
        return kind.create(**fields) if is_union else kind(**fields)
    except TypeError as error:  # a field is missing
        raise ArchiveError(str(error)) from error


@functools.cache
def _fields(kind: type) -> dict[str, tuple[Any, Rule]]:
    hints = typing.get_type_hints(kind)
    return {
        field.name: (hints[field.name], _RULES.get(f"{kind.__name__}.{field.name}", _unknown))
        for field in dataclasses.fields(kind)
    }


def _finish(record: Any) -> Any:
    """Screen the strings whose use depends on where they stand."""
    match type(record).__name__:
        case "Node" | "GraphModule":
            record.metadata = screened_metadata(record.metadata)
        case "Graph":
            for argument in record.inputs:
                if argument.type == "as_string":
                    guard_string(argument.value)
    return record
