"""The C++ around structured kernels: declarations, wrappers, and skeletons of the bodies.

The classes are named as ATen names its own, so `TORCH_META_FUNC` and the like define the bodies.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from kernel_codegen._schema.dispatcher import Variants, group_variants, with_python_names
from kernel_codegen._schema.groups import StructuredGroup
from kernel_codegen._schema.model import Argument, Type
from kernel_codegen._schema.names import cpp_name, distinct
from kernel_codegen._schema.problems import Problems
from kernel_codegen._schema.signatures import cpp_type, impl_parameters

_BASES = {None: "at::impl::MetaBase", "TensorIteratorBase": "at::TensorIteratorBase"}
_MOST_PRECOMPUTED = 64  # One bit each.

# What holds an argument from the dispatcher's stack while the kernel borrows it.
_OWNERS = {
    **{name: f"at::{name}" for name in ("Tensor", "Scalar", "ScalarType", "Layout", "Device")},
    **{name: f"at::{name}" for name in ("MemoryFormat", "Generator")},
    **dict.fromkeys(("int", "SymInt", "DeviceIndex"), "int64_t"),
    **dict.fromkeys(("int[]", "SymInt[]"), "std::vector<int64_t>"),
    "float": "double",
    "float[]": "std::vector<double>",
    "bool": "bool",
    "str": "c10::string_view",
    "Tensor[]": "std::vector<at::Tensor>",
    "Tensor?[]": "c10::List<std::optional<at::Tensor>>",
}
_BORROWED = ("Tensor?", "Scalar?", "int[]?")


def meta_name(group: StructuredGroup) -> str:
    """What `TORCH_META_FUNC` takes, which also names the operator's files in `kernels/`."""
    return str(group.functional.name).replace(".", "_")


def kernels(group: StructuredGroup) -> dict[str, str]:
    """The name of the `impl` for each device."""
    return dict(group.out.dispatch) or {"CPU": f"{meta_name(group)}_out_cpu"}


def check_generable(groups: Iterable[StructuredGroup], problems: Problems) -> None:
    """Warn of groups that have valid signatures, but for which no code can be generated."""
    owners: dict[tuple[str, str], int] = {}
    for group in groups:
        line = group.out.line
        for message, remedy in _obstacles(group):
            problems.warning(line, "cannot-generate", message, remedy)
        for name in (meta_name(group), *dict.fromkeys(kernels(group).values())):
            if (key := (group.out.name.namespace, name)) in owners:
                message = f"the class structured_{name} is already needed on line {owners[key]}"
                problems.warning(line, "cannot-generate", message, "Rename the kernel.")
            owners[key] = line


def _obstacles(group: StructuredGroup) -> Iterator[tuple[str, str]]:
    out = group.out
    if out.inherits not in _BASES:
        yield f"{out.inherits!r} cannot be inherited from", "Use `TensorIteratorBase`, or nothing."
    for key, kernel in out.dispatch.items():
        if key not in ("CPU", "CUDA") or "::" in kernel:
            yield f"`{key}: {kernel}` cannot be generated", "Name a plain kernel for CPU or CUDA."
    for argument in out.schema.inputs:
        if _owner(argument.type) is None or argument.alias:
            yield f"`{argument}` cannot be passed to a kernel", "Use a simpler type, with no alias."
    if not any(argument.type.base == "Tensor" for argument in out.schema.inputs):
        yield f"{out.name} has no tensor to choose a device by", "Give it a tensor argument."
    if len(out.precomputed.values) > _MOST_PRECOMPUTED:
        yield f"there are over {_MOST_PRECOMPUTED} precomputed values", "Pass a `DimVector`."


def _owner(type_: Type) -> str | None:
    if type_.unsized == "bool[]":
        return f"std::array<bool, {type_.size}>"
    if type_.is_optional and not type_.inner.is_optional and (inner := _owner(type_.inner)):
        return f"std::optional<{inner}>"
    return _OWNERS.get(type_.unsized)


def header(namespace: str, groups: Sequence[StructuredGroup]) -> str:
    """`operators.h`, which the user's sources include."""
    headers = ["ATen/TensorMeta.h", "ATen/core/IListRef.h", "ATen/core/Tensor.h"]
    if any(group.out.inherits for group in groups):
        headers.append("ATen/TensorIterator.h")
    includes = "".join(f"#include <{name}>\n" for name in sorted(headers))
    classes = "\n".join(line for group in groups for line in _classes(group))
    return (
        "// The classes whose `meta` and `impl` are defined in ../kernels.\n"
        f"#pragma once\n\n{includes}\n{_in_namespace(namespace, classes)}"
    )


def _classes(group: StructuredGroup) -> Iterator[str]:
    name, values = meta_name(group), group.out.precomputed.values
    yield f"struct structured_{name} : public {_BASES[group.out.inherits]} {{"
    if values:
        yield textwrap.indent("\n".join(_precomputed(values)), "  ")
    parameters = _parameters(group.functional.schema.arguments)
    yield f"  {'meta_return_ty' if values else 'void'} meta({parameters});\n}};\n"
    for kernel in dict.fromkeys(kernels(group).values()):
        yield f"struct structured_{kernel} : public structured_{name} {{"
        yield f"  void impl({_parameters(impl_parameters(group))});\n}};\n"


def _precomputed(values: Sequence[Argument]) -> Iterator[str]:
    yield "struct precomputed_values {"
    for value in values:
        held = cpp_type(value.type).removeprefix("const ").removesuffix(" &")
        yield f"  std::optional<{held}> the_{value.name};"
    yield "};\n\n// `Set` has a bit for each value that is set, so that none can be forgotten."
    yield "template <uint64_t Set = 0>\nstruct precompute_out : precomputed_values {"
    for bit, value in enumerate(values):
        setter = f"set_{value.name}({cpp_type(value.type)} value)"
        yield f"  precompute_out<Set | {1 << bit}ull> {setter} {{"
        yield f"    the_{value.name} = value;\n    return {{*this}};\n  }}"
    yield f"}};\n\nusing meta_return_ty = precompute_out<{(1 << len(values)) - 1}ull>;"


def wrapper(group: StructuredGroup) -> str:
    """The function that runs `meta` and then `impl` for any variant and device."""
    schema, values = group.out.schema, group.out.precomputed.values
    lines, passed = [], {}
    for at, argument in enumerate(schema.inputs):
        name = f"in_{argument.name}"
        lines.append(f"const auto {name} = call[{at}].to<{_owner(argument.type)}>();")
        passed[argument] = f"borrowed({name})" if argument.type.unsized in _BORROWED else name
    lines.append(f"WithOutputs<Kernel, {len(schema.outs)}> kernel(call);")
    keep = "[[maybe_unused]] const auto precomputed = " if values else ""
    lines.append(f"{keep}kernel.meta({', '.join(passed.values())});")
    passed |= {value: f"*precomputed.the_{value.name}" for value in values}
    passed |= {out: f"kernel.filled({at})" for at, out in enumerate(schema.outs)}
    lines.append("if constexpr (computes) {")
    lines.append(f"  kernel.impl({', '.join(map(passed.__getitem__, impl_parameters(group)))});")
    body = textwrap.indent("\n".join([*lines, "}", "kernel.deliver();"]), "  ")
    return (
        "template <class Kernel, bool computes = true>\n"
        f"static void call_{meta_name(group)}(Call& call) {{\n{body}\n}}\n"
    )


def registration(group: StructuredGroup) -> Iterator[str]:
    """The statement that registers a group's kernels."""
    name, by_key = meta_name(group), kernels(group)
    scope = f"::{cpp_name(group.out.name.namespace)}::structured_"
    names = variant_names(group_variants(group))
    yield f"  Operator(library, {len(group.out.schema.outs)}, {names})"
    for key, kernel in by_key.items():
        line = f"      .on(c10::DispatchKey::{key}, call_{name}<{scope}{kernel}>)"
        needs_nvcc = key == "CUDA" and kernel != by_key.get("CPU")
        yield f"#ifdef WITH_CUDA\n{line}\n#endif" if needs_nvcc else line
    yield f"      .on(c10::DispatchKey::Meta, call_{name}<{scope}{name}, false>);"


def variant_names(variants: Variants) -> str:
    """An initialiser of `Operator::Names`."""
    schemas = (variants.functional, variants.in_place, variants.out)
    return "{" + ", ".join(f'"{schema.name if schema else ""}"' for schema in schemas) + "}"


def skeletons(group: StructuredGroup) -> dict[str, str]:
    """The files for a user to fill in, by their names in `kernels/`."""
    name, by_key = meta_name(group), kernels(group)
    bodies = {".cpp": [_meta_skeleton(group)]}
    for kernel in dict.fromkeys(by_key.values()):
        bodies.setdefault(".cpp" if kernel == by_key.get("CPU") else ".cu", []).append(
            f"TORCH_IMPL_FUNC({kernel})({_parameters(impl_parameters(group))}) {{\n"
            f'  TORCH_CHECK_NOT_IMPLEMENTED(false, "write the body of {kernel}");\n}}\n'
        )
    files = {
        name + suffix: '// This file is yours.\n#include "operators.h"\n\n'
        + _in_namespace(group.out.name.namespace, "\n".join(functions))
        for suffix, functions in bodies.items()
    }
    return files | {f"{name}.py": _rules_skeleton(group)}


def _meta_skeleton(group: StructuredGroup) -> str:
    name, values = meta_name(group), group.out.precomputed.values
    macro = "TORCH_PRECOMPUTE_META_FUNC" if values else "TORCH_META_FUNC"
    lines = [f"{macro}({name})({_parameters(group.functional.schema.arguments)}) {{"]
    lines += ["  // Check the arguments, and describe each output:"]
    outputs = range(len(group.out.schema.outs))
    lines += [f"  //   set_output_contiguous({at}, sizes, options);" for at in outputs]
    if values:
        setters = "".join(f".set_{value.name}(...)" for value in values)
        lines.append(f"  //   return TORCH_PRECOMPUTE_STRUCT({name})(){setters};")
    lines.append(f'  TORCH_CHECK_NOT_IMPLEMENTED(false, "write the meta function of {name}");')
    return "\n".join([*lines, "}\n"])


def _rules_skeleton(group: StructuredGroup) -> str:
    inputs = with_python_names(group.out.schema.inputs)
    names = ", ".join(argument.name for argument in inputs)
    outs = group.out.schema.outs
    grads = ", ".join(f"grad_{out.name}" for out in outs)
    tangents = ", ".join(f"{a.name}_tangent" for a in inputs if a.type.base == "Tensor")
    return f'''\
"""Rules for {group.functional.name}. This file is yours, and each rule is optional.

def shape({names}):
    Empty tensors like the outputs, for dynamic shapes. Make them with `new_empty`.

def backward({grads}, {names}):
    A gradient for each tensor argument, or None for one that has none.

def jvp({tangents}, {names}):
    The tangent of each output, for forward mode.
"""
'''


def _parameters(arguments: Sequence[Argument]) -> str:
    names = distinct((argument.name for argument in arguments), cpp_name)
    return ", ".join(f"{cpp_type(a.type)} {name}" for a, name in zip(arguments, names, strict=True))


def _in_namespace(namespace: str, text: str) -> str:
    return f"namespace {cpp_name(namespace)} {{\n\n{text}\n}}  // namespace {cpp_name(namespace)}\n"
