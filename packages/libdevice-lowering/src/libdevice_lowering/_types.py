"""The table's types as LLVM spells them, and finding a function by generic name and type."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from graph_protocol import InputError
from libdevice_lowering._table import PREFIX, TYPE_NAMES, Parameter, Signature, functions, named

LLVM_TYPES: dict[str | None, ir.Type] = {
    None: ir.VoidType(),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    **{name: ir.IntType(int(short[1:])) for short, name in TYPE_NAMES.items() if "int" in name},
}


def function_type(signature: Signature, *, opaque: bool = True) -> ir.FunctionType:
    """The type of the C function. Its pointers are in the generic address space."""

    def lowered(parameter: Parameter) -> ir.Type:
        element = LLVM_TYPES[parameter.type]
        if parameter.role == "value":
            return element
        return ir.PointerType() if opaque else element.as_pointer()

    return ir.FunctionType(LLVM_TYPES[signature.returns], map(lowered, signature.parameters))


def family(name: str) -> list[Signature]:
    """The functions that `name` may mean: a generic name, or a full one with or without `__nv_`."""
    found = [signature for signature in functions.values() if signature.generic == name]
    if name == "abs":
        found += family("fabs")
    return found or [named(PREFIX + name if PREFIX + name in functions else name)]


def lookup(name: str, type: object) -> Signature:
    """The version of a generic function for one type: `sin` and `float32` give `__nv_sinf`.

    `type` is a name such as `float32` or `f32`, a NumPy dtype, or an llvmlite type. LLVM's integers
    have no sign, so they cannot choose between `__nv_min` and `__nv_umin`.
    """
    candidates = family(name)
    if isinstance(type, ir.Type):
        spelled = str(type)
        found = [each for each in candidates if LLVM_TYPES[_main_type(each)] == type]
    else:
        spelled = getattr(type, "__name__", str(type))
        spelled = TYPE_NAMES.get(spelled, spelled)
        found = [each for each in candidates if _main_type(each) == spelled]
    if not found:
        raise InputError(f"libdevice has no {name!r} for {spelled}; it has {listing(candidates)}")
    if len(found) > 1:
        raise InputError(f"{name!r} for {spelled} is ambiguous; choose from {listing(found)}")
    return found[0]


def listing(signatures: Sequence[Signature]) -> str:
    """Signatures, for a message."""
    return " and ".join(map(str, signatures))


def _main_type(signature: Signature) -> str:
    """The type that tells a family's members apart: the first float input, or else any input."""
    types = [parameter.type for parameter in signature.inputs if parameter.role != "text"]
    return next((each for each in types if "float" in each), (*types, *signature.results)[0])
