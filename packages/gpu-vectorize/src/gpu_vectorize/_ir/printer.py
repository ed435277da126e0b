"""Kernels as text. Two kernels that print alike compute alike, so the text serves as a key."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from gpu_vectorize._ir.nodes import Block, Kernel, Op
from gpu_vectorize._ir.values import Value


def format_kernel(kernel: Kernel) -> str:
    """The whole kernel, one op a line."""
    printer = _Printer(kernel)
    name = kernel.name if kernel.name.isidentifier() else repr(kernel.name)
    header = f"kernel {name}({printer.definitions(kernel.arguments)}):"
    return "\n".join([header, *printer.body(kernel, "return", "  ")]) + "\n"


def format_op(kernel: Kernel, op: Op) -> str:
    """The first line of one op, with the names that `format_kernel` gives."""
    return _Printer(kernel).op(op)


def format_attribute(attribute: object) -> str:
    """Text that tells any two different attributes apart, the signs of zero and NaN included."""
    if isinstance(attribute, float) and math.isnan(attribute):
        return "-nan" if math.copysign(1, attribute) < 0 else "nan"
    return attribute if isinstance(attribute, str) else repr(attribute)


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self._names: dict[Value, str] = {}
        values = list(kernel.arguments)
        for op in kernel.walk():
            values += op.results
            values += (argument for block in op.blocks for argument in block.arguments)
        taken: set[str] = set()
        for number, value in enumerate(values):
            hint = value.name if value.name.isidentifier() else ""
            name = str(number) if not hint else f"{hint}.{number}" if hint in taken else hint
            taken.add(name)
            self._names[value] = f"%{name}"

    def uses(self, values: Iterable[Value]) -> str:
        return ", ".join(self._names.get(value, "%?") for value in values)

    def definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.uses([value])}: {value.declared}" for value in values)

    def op(self, op: Op) -> str:
        words = [f"{self.definitions(op.results)} =" if op.results else "", op.opcode]
        if op.attribute is not None:
            words.append(format_attribute(op.attribute))
        return " ".join(filter(None, [*words, self.uses(op.operands)]))

    def body(self, block: Block, keyword: str, indent: str) -> Iterator[str]:
        for op in block.ops:
            yield indent + self.op(op)
            for label, nested in zip(_LABELS.get(op.opcode, ()), op.blocks, strict=True):
                arguments = f"({self.definitions(nested.arguments)})" if nested.arguments else ""
                yield f"{indent}  {label}{arguments}:"
                yield from self.body(nested, "yield", indent + "    ")
        yield f"{indent}{keyword} {self.uses(block.results)}".rstrip()


_LABELS = {"if": ("then", "else"), "while": ("test", "body")}
