"""Refusing modules that LLVM would compile wrongly, and spotting those that it might die on."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from graph_protocol import Finding, InputError
from graph_protocol._support import did_you_mean
from libdevice_lowering._symbols import NAME, Symbol
from libdevice_lowering._table import PREFIX, functions
from libdevice_lowering._types import function_type

_PTX_NAME = re.compile(r"[A-Za-z][\w$]*|[_$][\w$]+", re.ASCII)
_CALL = re.compile(rf"(<[^<>\n]*>|\S+|\([^()\n]*\)) @({PREFIX}\w+)(\(.*)")
_NESTED = re.compile(r'"[^"]*"|(?<!addrspace)\([^()]*\)|<[^<>]*>|\[[^\[\]]*\]|\{[^{}]*\}')
_TYPE = re.compile(r"\s*(ptr addrspace\(\d+\)|\S*)")


def check(symbols: Sequence[Symbol]) -> None:
    """Raise `InputError` with every finding about `symbols`, if there is any."""
    imported = {symbol.name for symbol in symbols if symbol.is_declared_only}
    findings = [
        finding
        for symbol in symbols
        for finding in (*_check_symbol(symbol), *_check_calls(symbol, imported))
    ]
    if findings:
        raise InputError("\n".join(map(str, findings)), findings)


def _check_symbol(symbol: Symbol) -> Iterator[Finding]:
    name, place = symbol.name, f"@{symbol.name}"
    if name.startswith("llvm."):
        return
    if (symbol.is_kernel or not symbol.is_local) and not _PTX_NAME.fullmatch(name):
        remedy = "Use letters, digits, `_` and `$`, and do not start with a digit."
        yield Finding("error", "invalid-name", "PTX does not allow this name", place, remedy)
    if symbol.is_kernel and symbol.keywords[-1] != "void":
        remedy = "Store the result through a pointer."
        yield Finding("error", "kernel-result", "a kernel must return void", place, remedy)
    if symbol.is_declared_only and name.startswith(PREFIX) and name not in functions:
        message = f"libdevice has no such function{did_you_mean(name, functions)}"
        yield Finding("error", "unknown-function", message, place)


def _check_calls(symbol: Symbol, imported: set[str]) -> Iterator[Finding]:
    """Neither LLVM's verifier nor ptxas notices a declaration or a call with the wrong types."""
    if f"@{PREFIX}" not in symbol.text:
        return
    for result, name, rest in dict.fromkeys(_CALL.findall(symbol.text)):
        if name in functions and name in imported:
            wanted = function_type(functions[name])
            given = [result, *_argument_types(rest)]
            if given != [str(each) for each in (wanted.return_type, *wanted.args)]:
                message = f"{name} is used as {result} ({', '.join(given[1:])}), but is {wanted}"
                remedy = "`libdevice_lowering.call` declares and calls it with the right types."
                yield Finding("error", "wrong-type", message, f"@{symbol.name}", remedy)


def _argument_types(text: str) -> list[str]:
    """The types in the argument list that `text` starts with."""
    text, nested = text[1:], 1
    while nested:
        text, nested = _NESTED.subn("aggregate", text)
    arguments = text[: text.rindex(")")].split(",")
    return [match[1] for match in map(_TYPE.match, arguments) if match and match[1]]


# Whatever is built from these alone compiles for every architecture.
_ROUTINE_WORDS = frozenset(
    word
    for words in (
        "define declare internal private linkonce_odr external dso_local ptx_kernel unnamed_addr",
        "local_unnamed_addr global constant align addrspace(1) addrspace(3) void label x ptr",
        "i1 i8 i16 i32 i64 half float double true false null undef poison zeroinitializer splat c",
        "noalias nocapture captures none readonly writeonly noundef nonnull immarg zeroext signext",
        "ret br switch unreachable phi select call tail alloca load store volatile getelementptr",
        "add sub mul udiv sdiv urem srem shl lshr ashr and or xor fneg fadd fsub fmul fdiv freeze",
        "trunc zext sext fptrunc fpext fptoui fptosi uitofp sitofp ptrtoint inttoptr bitcast to",
        "extractelement insertelement shufflevector extractvalue insertvalue icmp fcmp",
        "eq ne ugt uge ult ule sgt sge slt sle oeq ogt oge olt ole one ord ueq une uno",
        "atomicrmw min max umin umax xchg monotonic range",
        "nsw nuw nneg exact disjoint inbounds fast nnan ninf nsz arcp contract afn reassoc",
    )
    for word in words.split()
)
_ROUTINE_INTRINSIC = re.compile(
    r"llvm\.(abs|[su]m(in|ax)|ct[lt]z|ctpop|bswap|bitreverse|fsh[lr]|expect|assume|fpto[su]i\.sat"
    r"|sqrt|fma|fmuladd|fabs|copysign|floor|ceil|trunc|rint|nearbyint|round|roundeven|m(in|ax)num"
    r"|nvvm\.read\.ptx\.sreg\.n?(tid|ctaid)|nvvm\.shfl\.sync\.\w+|nvvm\.barrier\.cta\.sync"
    r"|nvvm\.mulhi)(\.\w+)*"
)
_WORD = re.compile(rf'[%@!#]{NAME}|^{NAME}:|"[^"]*"|;.*|\d\w*|(addrspace\(\d+\)|\w+)', re.MULTILINE)
_UNUSUAL = re.compile(
    r" = alloca .*, (i\d+ |addrspace)"  # of no fixed size, or not on the stack
    r"| = atomicrmw (?!.*, (i32 \S+ monotonic, align 4|i64 \S+ monotonic, align 8)\b)"
    r"|(?<!!)\{\}|\[0 x "  # an empty type
    r"|^@.*(@|<|half|addrspace\(3\)(?!.* (undef|poison)\b))"  # awkward initial values
    r'|^attributes (?!\S+ = \{ "nvvm\.maxntid"="\d+" \}$).*("|ssp)',  # but for a launch bound
    re.MULTILINE,
)


def is_routine(text: str, symbols: Sequence[Symbol]) -> bool:
    """Whether a module keeps to a part of LLVM IR that the NVPTX back end is known to handle."""
    return not _UNUSUAL.search(text) and all(
        _ROUTINE_WORDS.issuperset(filter(None, _WORD.findall(symbol.text)))
        and (not symbol.name.startswith("llvm.") or _ROUTINE_INTRINSIC.fullmatch(symbol.name))
        for symbol in symbols
    )
