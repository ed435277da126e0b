"""A generated package's Python modules, and its type stub."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import TYPE_CHECKING, TypeAlias

from kernel_codegen._emit.structured import meta_name
from kernel_codegen._schema.dispatcher import Variants, group_variants, registered
from kernel_codegen._schema.entries import SYMBOLS
from kernel_codegen._schema.groups import StructuredGroup
from kernel_codegen._schema.model import Argument, OperatorName, Schema, Symbol, Type
from kernel_codegen._schema.names import Namer, python_name

if TYPE_CHECKING:
    from kernel_codegen._formulas import Formula, Order

# For each operator and dtype, the name of its function in `_decompositions.py`.
_Decomposed: TypeAlias = dict[OperatorName, dict[str, str]]

_ANNOTATIONS = {
    **dict.fromkeys(("int", "SymInt", "DeviceIndex"), "int"),
    **{name: name for name in ("float", "bool", "str")},
    "Tensor": "torch.Tensor",
    "Scalar": "float",
    "ScalarType": "torch.dtype",
    "Layout": "torch.layout",
    "Device": "torch.device | str",
    "MemoryFormat": "torch.memory_format",
    "Generator": "torch.Generator",
}


def python_sources(
    namespace: str, formulas: Sequence[Formula], groups: Sequence[StructuredGroup]
) -> dict[str, str]:
    """The text of each file, by its name."""
    operators = [(f.orders[0].variants, f.orders[0].summary) for f in formulas]
    operators += [(group_variants(g), str(g.functional.schema)) for g in groups]
    overloads: defaultdict[str, list[tuple[Schema, str]]] = defaultdict(list)
    for variants, summary in operators:
        overloads[variants.functional.name.name].append((variants.functional, summary))
        if variants.in_place:
            summary = f"The in-place variant of `{variants.functional.name.name}`."
            overloads[variants.in_place.name.name].append((variants.in_place, summary))
    files, decomposed = _decompositions(formulas) if formulas else ({}, {})
    declarations = [_elementwise(f.orders, decomposed, f.entry.tags) for f in formulas]
    declarations += map(_structured, groups)
    kinds = ["_decompositions", "_elementwise", "_registration"] if formulas else ["_registration"]
    if groups:
        kinds.append("_structured")
    exported = f"__all__ = {sorted(overloads)!r}"
    module = [
        f'"""The operators of `torch.ops.{namespace}`."""\n',
        "import torch as _torch\nfrom torch.compiler import is_dynamo_compiling as _is_traced\n",
        f"from . import {', '.join(kinds)}\n",
        f"{exported}\n\n",
        *("\n".join(_function(name, versions)) + "\n\n" for name, versions in overloads.items()),
        "# This comes last, so that the rules in `kernels` can import the functions above.",
        f"_ops, _direct = _registration.register({namespace!r}, [",
        textwrap.indent("".join(f"{text},\n" for text in declarations), "    ") + "])\n",
    ]
    stub = [
        "import typing\nfrom collections.abc import Sequence\n\nimport torch\n",
        f"{exported}\n",
        *(
            "@typing.overload\n" * (len(versions) > 1) + _stub(schema)
            for versions in overloads.values()
            for schema, _ in versions
        ),
    ]
    return files | {"__init__.py": "\n".join(module), "__init__.pyi": "\n".join(stub) + "\n"}


def _decompositions(formulas: Sequence[Formula]) -> tuple[dict[str, str], _Decomposed]:
    from kernel_codegen._formulas import decomposable, decomposition_source

    name, functions = Namer(python_name), []
    decomposed: _Decomposed = defaultdict(dict)
    for order in (order for formula in formulas for order in formula.orders):
        operator = order.variants.functional.name
        for dtype, kernel in decomposable(order).items():
            decomposed[operator][dtype] = name(f"{str(operator).replace('.', '_')}_{dtype}")
            functions.append((decomposed[operator][dtype], order, kernel))
    return {"_decompositions.py": decomposition_source(functions)}, decomposed


def _function(name: str, versions: Sequence[tuple[Schema, str]]) -> Iterator[str]:
    schema = versions[0][0]
    in_place = schema.name.is_in_place
    if len(versions) > 1:
        first, outs = "self", "**_registration.out_keywords(out)"
        parameters = "self, *args, **kwargs" if in_place else "*args, out=None, **kwargs"
        passed = "self, *args, **kwargs" if in_place else "*args, **kwargs"
        # `torch.ops` chooses among the overloads.
        op, out_op = f"_ops.{name}", f"_ops.{name}_out"
    else:
        several = ", ".join(f"out{n}=out[{n}]" for n in range(len(schema.returns)))
        first, outs = schema.arguments[0].name, several if len(schema.returns) > 1 else "out=out"
        parameters = _parameters(schema, typed=False)
        passed = ", ".join(f"{a.name}=" * a.keyword_only + a.name for a in schema.arguments)
        op, out_op = (_overload(base, schema.name.overload) for base in (name, f"{name}_out"))
    yield f"def {name}({parameters}):"
    yield f"    {'; '.join(dict.fromkeys(summary for _, summary in versions))!r}"
    if in_place:
        yield f"    {op}({passed})\n    return {first}"
    else:
        yield f"    if out is None:\n        return {op}({passed})"
        yield f"    {out_op}({passed}, {outs})\n    return out"


def _overload(name: str, overload: str) -> str:
    """Dynamo needs to see the overload. Any other caller goes straight to the C++ behind it."""
    qualified = f"{name}.{overload or 'default'}"
    return f"(_ops.{qualified} if _is_traced() else _direct[{qualified!r}])"


def _stub(schema: Schema) -> str:
    return f"def {schema.name.name}({_parameters(schema, typed=True)}) -> {_returned(schema)}: ..."


def _parameters(schema: Schema, *, typed: bool) -> str:
    def parameter(argument: Argument) -> str:
        annotation = f": {_annotation(argument.type)}" if typed else ""
        default = f" = {_default(argument)}" if typed else f"={_default(argument, '_')}"
        return argument.name + annotation + (default if argument.default else "")

    words = [parameter(argument) for argument in schema.arguments if not argument.keyword_only]
    keywords = [parameter(argument) for argument in schema.arguments if argument.keyword_only]
    if not schema.name.is_in_place:
        keywords.append(f"out: {_returned(schema)} | None = None" if typed else "out=None")
    return ", ".join([*words, "*", *keywords] if keywords else words)


def _default(argument: Argument, prefix: str = "") -> str:
    value = argument.default.value if argument.default else None
    if isinstance(value, Symbol):
        return SYMBOLS[argument.type.base][value.name].replace("torch", f"{prefix}torch")
    if isinstance(value, tuple):
        return repr(tuple(1 if isinstance(item, Symbol) else item for item in value))  # `Mean`
    return repr(value)


def _annotation(type_: Type) -> str:
    if type_.is_optional:
        return f"{_annotation(type_.inner)} | None"
    if type_.is_list:
        repeats = type_.size and type_.base in ("int", "SymInt")
        return f"{'int | ' if repeats else ''}Sequence[{_annotation(type_.inner)}]"
    return _ANNOTATIONS.get(type_.base, "typing.Any")


def _returned(schema: Schema) -> str:
    tensors = ["torch.Tensor"] * len(schema.returns)
    return f"tuple[{', '.join(tensors)}]" if len(tensors) > 1 else "torch.Tensor"


def _elementwise(orders: Sequence[Order], decomposed: _Decomposed, tags: Set[str]) -> str:
    order, *higher = orders
    results = (f"    _torch.{d}: {r and f'_torch.{r}'},\n" for d, r in order.results.items())
    fields = {"results": f"{{\n{''.join(results)}}}"}
    if names := decomposed.get(order.variants.functional.name):
        rows = (f"    _torch.{dtype}: _decompositions.{name},\n" for dtype, name in names.items())
        fields["decompositions"] = f"{{\n{''.join(rows)}}}"
        fields["operands"] = repr([at for at, role in enumerate(order.roles) if role != "Unused"])
    if "Scalar" in order.roles:
        fields["scalars"] = repr([at for at, role in enumerate(order.roles) if role == "Scalar"])
    if higher:
        fields["backward"] = _elementwise(higher, decomposed, frozenset())
    return _declaration("_elementwise.Elementwise", order.variants, fields, tags)


def _structured(group: StructuredGroup) -> str:
    fields = {"rules": repr(meta_name(group))}
    return _declaration("_structured.Structured", group_variants(group), fields, group.tags)


def _declaration(kind: str, variants: Variants, fields: dict[str, str], tags: Set[str]) -> str:
    if tags:
        fields = fields | {"tags": repr(sorted(tags))}
    schemas = {key: repr(str(registered(s))) for key, s in vars(variants).items() if s}
    lines = "".join(f"{key}={text},\n" for key, text in (schemas | fields).items())
    return f"{kind}(\n{textwrap.indent(lines, '    ')})"
