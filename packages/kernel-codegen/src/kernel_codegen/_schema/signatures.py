"""The C++ parameters of a structured kernel's `meta` and `impl`, as ATen declares them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graph_protocol import InputError
from kernel_codegen._schema.groups import StructuredGroup
from kernel_codegen._schema.model import Argument, Type
from kernel_codegen._schema.names import cpp_declarable, distinct
from kernel_codegen._schema.parser import BASE_TYPES
from kernel_codegen._schema.problems import Problems

# Any other optional is a `std::optional`, and any other list an `at::ArrayRef`.
_CPP_TYPES = {
    "Tensor": "const at::Tensor &",
    "Tensor?": "at::OptionalTensorRef",
    "Tensor[]": "const at::ITensorListRef &",
    "Tensor?[]": "at::IOptTensorListRef",
    "Scalar": "const at::Scalar &",
    "Scalar?": "at::OptionalScalarRef",
    "int": "int64_t",
    "int[]": "at::IntArrayRef",
    "int[]?": "at::OptionalIntArrayRef",
    "SymInt": "int64_t",  # A kernel sees real sizes only.
    "SymBool": "c10::SymBool",
    "float": "double",
    "bool": "bool",
    "str": "c10::string_view",
    **{name: f"at::{name}" for name in ("ScalarType", "Layout", "Device", "DeviceIndex")},
    **{name: f"at::{name}" for name in ("MemoryFormat", "Generator", "DimVector", "QScheme")},
    **{name: f"at::{name}" for name in ("Storage", "Stream", "Dimname")},
    "Dimname[]": "at::DimnameList",
}
_REMEDIES = {
    "Scalar[]": "Use `float[]` or `int[]`.",
    "Tensor[]?": "Use `Tensor[]`, and pass an empty list for none.",
    "bool[]": "Give the list a length, as in `bool[3]`.",
}
# In ATen these four keyword-only arguments, in this order, become one `at::TensorOptions`.
_TENSOR_OPTIONS = ["ScalarType dtype", "Layout layout", "Device device", "bool pin_memory"]


@dataclass(frozen=True)
class Binding:
    """A C++ parameter. `name` is the schema's, with an underscore added to a C++ keyword."""

    name: str
    type: str

    def decl(self) -> str:
        """The declaration, such as `const at::Tensor & self`. It never has a default."""
        return f"{self.type} {self.name}"


def meta_arguments(group: StructuredGroup) -> list[Binding]:
    """The parameters of `meta`: the functional variant's arguments."""
    return _bindings(group.functional.schema.arguments)


def impl_arguments(group: StructuredGroup) -> list[Binding]:
    """The parameters of `impl`: the inputs as `precomputed` changes them, then the outputs."""
    return _bindings(impl_parameters(group))


def out_arguments(group: StructuredGroup) -> list[Binding]:
    """The outputs, which are the last parameters of `impl`."""
    return impl_arguments(group)[-len(group.out.schema.outs) :]


def impl_parameters(group: StructuredGroup) -> list[Argument]:
    schema, precomputed = group.out.schema, group.out.precomputed
    inputs = (new for old in schema.inputs for new in precomputed.replace.get(old.name, [old]))
    return [*inputs, *precomputed.add, *schema.outs]


def cpp_type(type_: Type) -> str:
    """The C++ type of a structured kernel's parameter. Raises `InputError` if there is none."""
    if known := _CPP_TYPES.get(type_.unsized):
        return known
    if type_.is_list and str(type_.inner) == "bool":
        if type_.size is not None:
            return f"::std::array<bool,{type_.size}>"
    # No C++ container holds references.
    elif type_.suffixes and not (inner := cpp_type(type_.inner)).endswith("&"):
        return f"::std::optional<{inner}>" if type_.is_optional else f"at::ArrayRef<{inner}>"
    raise InputError(f"the type {type_} has no C++ form in a structured kernel")


def check_signature(arguments: Sequence[Argument], line: int, problems: Problems) -> None:
    """Report the arguments that a structured kernel cannot take."""
    keywords = [f"{a.type.base} {a.name}" for a in arguments if a.keyword_only]
    if any(keywords[start : start + 4] == _TENSOR_OPTIONS for start in range(len(keywords))):
        message = (
            "a structured kernel cannot take TensorOptions (dtype, layout, device, pin_memory)"
        )
        remedy = "Keep only what `meta` needs, such as `ScalarType? dtype=None`."
        problems.error(line, "tensor-options", message, remedy)
    for argument in _of_known_type(arguments):
        try:
            cpp_type(argument.type)
        except InputError as error:
            remedy = _REMEDIES.get(argument.type.unsized, "Use a simpler type.")
            problems.error(line, "unsupported-type", f"{argument.name}: {error}", remedy)


def _of_known_type(arguments: Iterable[Argument]) -> list[Argument]:
    return [
        a for a in arguments if a.type.base in BASE_TYPES or a.type.base.startswith("__torch__")
    ]


def _bindings(arguments: Sequence[Argument]) -> list[Binding]:
    names = distinct((argument.name for argument in arguments), cpp_declarable)
    return [Binding(name, cpp_type(a.type)) for name, a in zip(names, arguments, strict=True)]
