"""Sending LLVM's own math to libdevice.

On NVPTX most math intrinsics abort, `llvm.exp2` is approximate, and `frem` is `x - trunc(x/y) * y`,
which is not `fmod`. Each becomes a call to a small function that calls libdevice lane by lane.
"""

from __future__ import annotations

import re

from llvmlite import ir

from libdevice_lowering._call import call
from libdevice_lowering._symbols import NAME

_GENERIC_NAMES = {
    **{
        name: name
        for names in (
            "sin cos tan asin acos atan atan2 sinh cosh tanh sincos sincospi modf frexp ldexp",
            "exp exp2 exp10 log log2 log10 pow powi llrint llround",
        )
        for name in names.split()
    },
    "frem": "fmod",
    "lrint": "llrint",
    "lround": "llround",
}


class _BFloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has no such type, and needs only its name."""

    def _to_string(self) -> str:
        return "bfloat"


_NARROW_FLOATS = {"half": ir.HalfType(), "bfloat": _BFloatType()}
_FLOATS = {**_NARROW_FLOATS, "float": ir.FloatType(), "double": ir.DoubleType()}
_SCALAR = r"half|bfloat|float|double|i16|i32|i64"
_TYPE = rf"(?:<\d+ x (?:{_SCALAR})>|{_SCALAR})"
_DECLARATION = re.compile(
    rf"^declare ({_TYPE}|\{{ {_TYPE}, {_TYPE} \}}) "
    rf"@llvm\.(({'|'.join(_GENERIC_NAMES)})\.[\w.]+)\(({_TYPE}(?:, {_TYPE})?)\).*",
    re.MULTILINE,
)
_OPERAND = rf"%{NAME}|<[^>]*>|[a-z ]+ \((?:[^()]|\([^()]*\))*\)|[^,\s]+"
_FREM = re.compile(rf" = frem (?:[a-z]+ )*?({_TYPE}) ({_OPERAND}), ({_OPERAND})")


def lower_math(text: str) -> str:
    """A module's text, as LLVM prints it, with math intrinsics and `frem` replaced."""
    shims = ir.Module()

    def replace_frem(match: re.Match[str]) -> str:
        type_, left, right = match.groups()
        name = "libdevice.frem." + re.sub(r"\W", "", type_)
        if name not in shims.globals:
            _define(shims, name, "fmod", type_, f"{type_}, {type_}")
        return f" = call {type_} @{name}({type_} {left}, {type_} {right})"

    if " = frem " in text:
        text = _FREM.sub(replace_frem, text)
    for match in list(_DECLARATION.finditer(text)):
        result, name, stem, parameters = match.groups()
        _define(shims, f"libdevice.{name}", _GENERIC_NAMES[stem], result, parameters)
        text = text.replace(match[0], "").replace(f"@llvm.{name}(", f"@libdevice.{name}(")
    added = [
        str(function)
        for function in shims.functions
        if not re.search(rf"^(declare|define) .*@{function.name}\(", text, re.MULTILINE)
    ]
    return "\n".join([text, *added])


def _types(text: str) -> list[ir.Type]:
    types = []
    for lanes, scalar in re.findall(rf"(?:<(\d+) x )?({_SCALAR})", text):
        element = _FLOATS.get(scalar) or ir.IntType(int(scalar[1:]))
        types.append(ir.VectorType(element, int(lanes)) if lanes else element)
    return types


def _define(module: ir.Module, name: str, generic: str, result: str, parameters: str) -> None:
    types = _types(result)
    returned = ir.LiteralStructType(types) if len(types) > 1 else types[0]
    function = ir.Function(module, ir.FunctionType(returned, _types(parameters)), name)
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    builder = ir.IRBuilder(function.append_basic_block())
    results = [type_(ir.Undefined) for type_ in types]
    for lane in range(getattr(types[0], "count", 1)):
        parts = call(builder, generic, [_read(builder, arg, lane) for arg in function.args])
        results = [
            _write(builder, whole, part, lane)
            for whole, part in zip(results, parts if len(types) > 1 else [parts], strict=True)
        ]
    if len(results) > 1:
        pair = builder.insert_value(returned(ir.Undefined), results[0], 0)
        results = [builder.insert_value(pair, results[1], 1)]
    builder.ret(results[0])


def _read(builder: ir.IRBuilder, value: ir.Value, lane: int) -> ir.Value:
    """One lane of an argument, in a type that libdevice takes."""
    if isinstance(value.type, ir.VectorType):
        value = builder.extract_element(value, ir.IntType(32)(lane))
    if value.type in _NARROW_FLOATS.values():
        return builder.fpext(value, ir.FloatType())
    if value.type == ir.IntType(16):
        return builder.sext(value, ir.IntType(32))
    return value


def _write(builder: ir.IRBuilder, whole: ir.Value, part: ir.Value, lane: int) -> ir.Value:
    """`whole` with one lane replaced by a result of libdevice."""
    element = getattr(whole.type, "element", whole.type)
    if not isinstance(element, ir.IntType):
        part = builder.fptrunc(part, element)
    else:
        part = (builder.trunc if element.width < part.type.width else builder.sext)(part, element)
    if isinstance(whole.type, ir.VectorType):
        return builder.insert_element(whole, part, ir.IntType(32)(lane))
    return part
