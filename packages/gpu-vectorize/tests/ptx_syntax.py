"""Reading the PTX that LLVM writes."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

DTYPES = {
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "f16x2": np.dtype(np.uint32),
    "pred": np.dtype(bool),
}

_FUNCTION = re.compile(
    r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?(\w+)\(([^)]*)\)[^{;]*\{(.*?)^\}", re.S | re.M
)
_VARIABLE = re.compile(r"\.(global|shared) \.align \d+ \.(\w+) ([\w$]+)\[(\d+)\](?: = \{(.*)\})?;")
_PARAMETER = re.compile(r"\.param \.[a-z](\d+) [^,]*?(\w+)\s*(?:,|$)")
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):|(?:@(!?%\w+)\s+)?([\w.]+)\s*([^;]*);)")
_OPERAND = re.compile(r"[{(][^})]*[})]|[^,\s]+")


class Instruction(NamedTuple):
    """`@%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1+8]`. An operand in braces is a tuple."""

    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]
    operands: tuple[str | tuple[str, ...], ...]


@dataclass
class Function:
    """`parameters` has each one's size. `registers` is keyed by a name less its number."""

    parameters: dict[str, int]
    registers: dict[str, np.dtype] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    code: list[Instruction] = field(default_factory=list)


class Module(NamedTuple):
    """The functions with a body, the bytes of each table, and the size of each shared array."""

    functions: dict[str, Function]
    tables: dict[str, np.ndarray]
    shared: dict[str, int]


def parse(ptx):
    text, module = re.sub(r"//.*", "", ptx), Module({}, {}, {})
    for space, type_, name, count, entries in _VARIABLE.findall(text):
        content = np.zeros(int(count), DTYPES[type_])
        if space == "shared":
            module.shared[name] = content.nbytes
        else:
            listed = [
                literal(entry.strip(), content.dtype) for entry in entries.split(",") if entry
            ]
            content[: len(listed)] = np.ravel(listed)
            module.tables[name] = content.view(np.uint8)
    for name, parameters, body in _FUNCTION.findall(text):
        module.functions[name] = _function(parameters, body)
    return module


def literal(text, dtype):
    """An array of one number. A float is written as its bits, after `0f` or `0d`."""
    bits = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    if dtype.kind == "b":
        return np.array([bits != 0])
    return np.array([bits % 256**dtype.itemsize], f"u{dtype.itemsize}").view(dtype)


def _function(parameters, body):
    function = Function({name: int(bits) // 8 for bits, name in _PARAMETER.findall(parameters)})
    for label, guard, mnemonic, rest in _STATEMENT.findall(body):
        if label:
            function.labels[label] = len(function.code)
        elif mnemonic == ".reg":
            for name in re.findall(r"(?<![.\w])%?[a-z_]+", rest):
                function.registers[name] = DTYPES[rest.split()[0][1:]]
        elif mnemonic not in (".param", ".shared", ".pragma"):
            opcode, *words = mnemonic.lstrip(".").split(".")
            operands = [
                tuple(re.findall(r"[^,\s]+", each[1:-1])) if each[0] in "{(" else each
                for each in _OPERAND.findall(rest)
            ]
            modifiers = tuple(word for word in words if word not in DTYPES)
            types = tuple(word for word in words if word in DTYPES)
            function.code.append(Instruction(guard or None, opcode, modifiers, types, (*operands,)))
    return function
