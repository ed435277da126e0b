"""Operators as PyTorch's dispatcher will know them, and the names that it cannot take.

An operator that returns one of its arguments cannot be functionalised, and Inductor mistakes an
`.out` overload for a way to compute the functional one. So the in-place and out variants return
nothing, the latter is an operator of its own, and the Python wrappers return the tensor.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kernel_codegen._schema.entries import Entry
from kernel_codegen._schema.groups import StructuredGroup
from kernel_codegen._schema.model import TENSOR, Argument, OperatorName, Schema
from kernel_codegen._schema.names import Namer, distinct, python_name
from kernel_codegen._schema.problems import Problems

# Attributes of `torch.ops`, of a namespace in it, and of an operator, that hide a user's name.
_TAKEN_NAMESPACES = {"prim", "prims", "torch", "higher_order", "load_library", "import_module"}
# The globals of a generated module are here too.
_MODULES = {"_autograd", "_native", "_private", "_registration"}
_MODULES |= {"_decompositions", "_elementwise", "_structured"}
_GLOBALS = _MODULES | {"_direct", "_is_traced", "_ops", "_torch"}
_TAKEN_NAMES = _GLOBALS | {"name", "_dir", "kernels"}
_TAKEN_OVERLOADS = {"default", "op", "overloads", "_op", "_dir"}
_MOST_OUTPUTS = 26  # An alias annotation is one letter.


@dataclass(frozen=True)
class Variants:
    """The schemas that are registered for one operator."""

    functional: Schema
    in_place: Schema | None = None
    out: Schema | None = None

    def __iter__(self) -> Iterator[Schema]:
        return filter(None, (self.functional, self.in_place, self.out))


def formula_variants(entry: Entry) -> Variants:
    """A formula of one result has an in-place variant if it starts with a positional tensor."""
    first = entry.schema.arguments[:1]
    has_in_place = any(a.type == TENSOR and not a.keyword_only for a in first)
    has_in_place &= len(entry.schema.returns) == 1
    return _variants(entry.schema, entry.name.overload if has_in_place else None)


def group_variants(group: StructuredGroup) -> Variants:
    overload = group.inplace.name.overload if group.inplace else None
    return _variants(group.functional.schema, overload)


def with_python_names(arguments: Sequence[Argument]) -> tuple[Argument, ...]:
    names = distinct((argument.name for argument in arguments), python_name)
    return tuple(replace(a, name=name) for a, name in zip(arguments, names, strict=True))


def registered(schema: Schema) -> Schema:
    """The schema to register. `torch.compile` warns of a `self` in an operator that writes."""
    if schema.returns:
        return schema
    name = Namer(python_name, (argument.name for argument in schema.arguments))
    arguments = (
        replace(a, name=name("input")) if a.name == "self" and not a.keyword_only else a
        for a in schema.arguments
    )
    return replace(schema, arguments=tuple(arguments))


def derivative_name(name: OperatorName, order: int) -> OperatorName:
    return replace(name, name=f"_{name.name}_{('backward', 'double_backward')[order - 1]}")


def _variants(schema: Schema, in_place_overload: str | None) -> Variants:
    name, arguments = schema.name, with_python_names(schema.arguments)
    functional = Schema(name, arguments, (Argument("", TENSOR),) * len(schema.returns))
    names = [f"out{n}" for n in range(len(schema.returns))] if len(schema.returns) > 1 else ["out"]
    outs = [Argument(n, TENSOR, f"{chr(97 + i)}!", None, True) for i, n in enumerate(names)]
    out = Schema(replace(name, name=f"{name.name}_out"), (*arguments, *outs))
    if in_place_overload is None or not arguments:
        return Variants(functional, None, out)
    in_place_name = OperatorName(name.namespace, f"{name.name}_", in_place_overload)
    written = replace(arguments[0], alias="a!")
    return Variants(functional, Schema(in_place_name, (written, *arguments[1:])), out)


def check_names(
    formulas: Iterable[Entry], groups: Iterable[StructuredGroup], problems: Problems
) -> None:
    """Report what would keep these operators from being registered or called."""
    operators = [(group.functional, [s.name for s in group_variants(group)]) for group in groups]
    for entry in formulas:
        names = [schema.name for schema in formula_variants(entry)]
        operators.append((entry, [*names, *(derivative_name(entry.name, n) for n in (1, 2))]))
    owners: dict[tuple[str, str], Entry] = {}
    for entry, names in sorted(operators, key=lambda operator: operator[0].line):
        for message, remedy in _faults(entry.schema):
            problems.error(entry.line, "reserved-name", message, remedy)
        for name in names:
            owner = owners.setdefault((name.namespace, name.name), entry)
            if owner.name.name != entry.name.name:
                message = (
                    f"{entry.name} and {owner.name} on line {owner.line} both need {name.name}"
                )
                problems.error(entry.line, "duplicate-operator", message, "Rename one.")


def _faults(schema: Schema) -> Iterator[tuple[str, str]]:
    name = schema.name
    if name.namespace == "aten":
        yield f"{name} has no namespace of its own", f"Write `mylib::{name}`."
    elif _is_reserved(name.namespace, _TAKEN_NAMESPACES):
        yield f"{name.namespace!r} cannot name a namespace", f"Use `{name.namespace}_ops`."
    if _is_reserved(name.name, _TAKEN_NAMES):
        yield f"{name.name!r} cannot name an operator", f"Use `{name.name.strip('_')}_op`."
    if _is_reserved(name.overload, _TAKEN_OVERLOADS):
        yield f"{name.overload!r} cannot name an overload", "Use a type's name, such as `Tensor`."
    for argument in schema.arguments:
        if re.fullmatch(r"out\d*", argument.name) or argument.name in _GLOBALS:
            yield f"{argument.name!r} cannot name an input", "Generated code uses it. Rename it."
    if len(schema.returns) > _MOST_OUTPUTS:
        yield f"{name} has over {_MOST_OUTPUTS} outputs", "Split the operator."


def _is_reserved(name: str, taken: set[str]) -> bool:
    return python_name(name) != name or name in taken or name.startswith("__")
