"""The generated files of a project's `csrc` folder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from kernel_codegen._emit import structured
from kernel_codegen._schema.groups import StructuredGroup
from kernel_codegen._schema.names import Namer, cpp_name

if TYPE_CHECKING:
    from gpu_vectorize._internal import ir
    from kernel_codegen._formulas import Formula, Order

_SCALAR_TYPES = {
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float32": "Float",
    "float64": "Double",
}


def native_sources(
    namespace: str, formulas: Sequence[Formula], groups: Sequence[StructuredGroup]
) -> dict[str, str]:
    """The text of each file, by its name."""
    files: dict[str, str] = {}
    includes: list[str] = []
    definitions: list[str] = []
    statements: list[str] = []
    if formulas:
        from kernel_codegen._formulas import formula_sources

        name = Namer(cpp_name)
        structs: dict[str, tuple[Order, ir.Kernel]] = {}
        recorded = {id(f.orders[0]): f.orders[1] for f in formulas if len(f.orders) > 1}
        for order in (order for formula in formulas for order in formula.orders):
            stem = str(order.variants.functional.name).replace(".", "_").lstrip("_")
            names = {dtype: name(f"{stem}_{dtype}") for dtype, k in order.kernels.items() if k}
            structs |= {names[d]: (order, k) for d, k in order.kernels.items() if k}
            statements += _registration(order, names, recorded.get(id(order)))
        files |= formula_sources(structs)
        includes.append("elementwise.h")
        declarations = "".join(f"struct {struct};\n" for struct in structs)
        definitions.append(f"namespace formulas {{\n{declarations}}}  // namespace formulas\n")
    if groups:
        files["operators.h"] = structured.header(namespace, groups)
        includes += ["operators.h", "structured.h"]
        statements += (line for group in groups for line in structured.registration(group))
    lines = [
        "// Registers the kernels with PyTorch's dispatcher.",
        *(f'#include "{header}"' for header in includes),
        "",
        *definitions,
        "namespace runtime {\n",
        *map(structured.wrapper, groups),
        "void register_operators(torch::Library& library) {",
        *statements,
        "}\n\n}  // namespace runtime\n",
    ]
    return files | {"library.cpp": "\n".join(lines)}


def _registration(
    order: Order, structs: Mapping[str, str], backward: Order | None
) -> Iterator[str]:
    schema = order.variants.functional
    roles = ", ".join(f"Role::{role}" for role in order.roles)
    yield f"  add_formula(library, {structured.variant_names(order.variants)}, {{"
    yield f"      .outputs = {len(schema.returns)},"
    yield f"      .roles = {{{roles}}},"
    yield "      .overloads = {"
    for dtype, result in order.results.items():
        given = f"at::k{_SCALAR_TYPES[dtype]}"
        if result is None:
            yield f"          {{{given}}},"
        else:
            types = f"{given}, at::k{_SCALAR_TYPES[result]}"
            yield f"          overload<formulas::{structs[dtype]}>({types}),"
    if backward:
        yield f'      }},\n      .backward = "{backward.variants.functional.name.name}"}});'
    else:
        yield "      }});"
