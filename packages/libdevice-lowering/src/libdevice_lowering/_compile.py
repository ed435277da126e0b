"""From an LLVM module to PTX."""

from __future__ import annotations

import os
import re
from pathlib import Path

import llvmlite.binding as llvm
from llvmlite import ir

from graph_protocol import InputError
from libdevice_lowering import _backend, _library
from libdevice_lowering._checks import check, is_routine
from libdevice_lowering._find import find_libdevice
from libdevice_lowering._math import lower_math
from libdevice_lowering._symbols import Symbol, reachable_symbols
from libdevice_lowering._table import functions

_TARGET_LINE = re.compile(r'^[ \t]*target +(triple|datalayout) *= *"([^"]*)"', re.MULTILINE)
_FLUSH = '"denormal-fp-math-f32"="preserve-sign,preserve-sign"'


def compile_ptx(
    module: ir.Module | llvm.ModuleRef | str,
    arch: str = "sm_90",
    ftz: bool = False,
    *,
    precise_sqrt: bool = True,
    libdevice: str | os.PathLike[str] | None = None,
) -> str:
    """Link a module with the parts of libdevice that it reaches, optimise it and return its PTX.

    `module` is left as it is. A kernel is a function with the `ptx_kernel` calling convention. With
    `ftz`, float32 arithmetic flushes subnormals to zero. Without `precise_sqrt`, `__nv_sqrtf` is
    approximate. `libdevice` is the file to link, by default the one that `find_libdevice` gives.

    A module that cannot be compiled raises `InputError`.
    """
    if arch not in _backend.architectures:
        known = ", ".join(_backend.architectures)
        raise InputError(f"unknown architecture {arch!r}; choose from {known}")
    if not isinstance(module, ir.Module | llvm.ModuleRef | str):
        raise TypeError(f"expected an llvmlite module or LLVM IR text, not {type(module).__name__}")
    parsed = _parse(_retarget(str(module), arch))
    text = str(parsed)
    if (lowered := lower_math(text)) != text:
        parsed = _parse(lowered)
        text = str(parsed)
    symbols = reachable_symbols(text)
    check(symbols)
    _link(parsed, symbols, libdevice)
    answers = _library.reflection(_backend.capability(arch), ftz=ftz, precise_sqrt=precise_sqrt)
    parsed.link_in(_parse(_retarget(answers, arch)))
    _hide_added_functions(parsed, symbols)
    if ftz:
        parsed = _flush_subnormals(parsed)
    if is_routine(text, symbols):
        return _backend.emit(parsed, arch)
    try:
        return _backend.emit_in_child(parsed, arch)
    except _backend.BackendError as error:
        raise InputError(f"LLVM cannot compile the module for {arch}: {error}") from None


def _retarget(text: str, arch: str) -> str:
    """The parser fills in alignments from the data layout, so that must be right beforehand."""
    for key, value in _TARGET_LINE.findall(text):
        if key == "triple" and value and not value.startswith(("unknown", "nvptx64")):
            raise InputError(f"the module is for {value}; set its triple to {_backend.TRIPLE!r}")
    layout = _backend.machine(arch).target_data
    rest = _TARGET_LINE.sub("", text.removeprefix("\ufeff"))
    # All on the first line, so that errors give the caller's line numbers.
    return f'target triple = "{_backend.TRIPLE}" target datalayout = "{layout}" {rest}'


def _parse(text: str) -> llvm.ModuleRef:
    try:
        module = llvm.parse_assembly(text, _backend.CONTEXT)
        module.verify()
    except RuntimeError as error:
        raise InputError(f"invalid module: {str(error).strip()}") from None
    return module


def _link(
    module: llvm.ModuleRef,
    symbols: list[Symbol],
    libdevice: str | os.PathLike[str] | None,
) -> None:
    imported = [symbol.name for symbol in symbols if symbol.is_declared_only]
    if _library.REFLECT in imported:
        module.get_function(_library.REFLECT).name = _library.OUR_REFLECT
    if names := [name for name in imported if name in functions]:
        path = find_libdevice() if libdevice is None else Path(libdevice)
        _library.load(path).link_into(module, names)


def _hide_added_functions(module: llvm.ModuleRef, symbols: list[Symbol]) -> None:
    """Keep libdevice's names out of the PTX's interface, and keep each of the caller's kernels."""
    own = {symbol.name: symbol for symbol in symbols if not symbol.is_declared_only}
    for function in module.functions:
        if function.is_declaration:
            continue
        symbol = own.get(function.name)
        if symbol is None:
            function.linkage = "internal"
        elif symbol.is_kernel:
            function.linkage = "external"


def _flush_subnormals(module: llvm.ModuleRef) -> llvm.ModuleRef:
    """llvmlite cannot set this attribute, so give every function a group and edit the groups."""
    for function in module.functions:
        function.add_function_attribute("nounwind")
    text = re.sub(r"^(attributes #\d+ = \{.*)\}$", rf"\1{_FLUSH} }}", str(module), flags=re.M)
    return _parse(text)
