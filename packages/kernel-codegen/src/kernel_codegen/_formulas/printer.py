"""Kernel IR as C++ statements, which serve the CPU and CUDA alike.

A value that is used once is written where it is used, so that a formula still reads as one.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from gpu_vectorize._internal import ir
from kernel_codegen._formulas.expressions import (
    CPP_TYPES,
    EXPRESSIONS,
    HELPERS,
    Code,
    Level,
    literal,
)
from kernel_codegen._schema.names import Namer, cpp_name

_LONGEST_EXPRESSION = 56


def can_print(kernel: ir.Kernel) -> bool:
    """Whether every op and type of the kernel has a C++ form."""
    return all(
        (op.opcode in EXPRESSIONS or op.opcode in Printer.STATEMENTS)
        and all(result.type in CPP_TYPES for result in op.results)
        for op in kernel.walk()
    )


class Printer:
    """Prints the body of one function into `lines`. `reserved` names are in use around it."""

    def __init__(self, kernel: ir.Kernel, reserved: Iterable[str] = ()) -> None:
        self.lines: list[str] = []
        self._indent = ""
        self._codes: dict[ir.Value, Code] = {}
        self._name = Namer(cpp_name, [*HELPERS, *reserved])
        self._temporaries = count()
        self._uses = Counter(kernel.results)
        for op in kernel.walk():
            self._uses.update(op.operands)
            self._uses.update(result for block in op.blocks for result in block.results)

    def parameter(self, value: ir.Value, name: str, source: str | None = None) -> str:
        """Give a parameter its C++ name. With `source`, also read it from there if it is used."""
        self._codes[value] = Code(name := self._name(name))
        if source and self._uses[value]:
            self._write(f"const {CPP_TYPES[value.type]} {name} = {source};")
        return name

    def block(self, block: ir.Block) -> list[Code]:
        """Print the ops of a block, and return expressions for its results."""
        used_here = {*block.results, *(value for op in block.ops for value in op.operands)}
        for op in block.ops:
            operands = [self._codes[operand] for operand in op.operands]
            if op.opcode in self.STATEMENTS:
                self.STATEMENTS[op.opcode](self, op, operands)
                continue
            code = EXPRESSIONS[op.opcode](op, operands)
            is_passing = self._uses[op.result] == 1 and op.result in used_here
            is_inline = op.opcode == "const" or (
                is_passing and len(code.text) <= _LONGEST_EXPRESSION
            )
            self._codes[op.result] = code if is_inline else self._define(op.result.type, code.text)
        return [self._codes[result] for result in block.results]

    def _if(self, op: ir.Op, operands: Sequence[Code]) -> None:
        variables = [self._variable(result) for result in op.results]
        for header, block in zip(
            (f"if ({operands[0].text}) {{", "} else {"), op.blocks, strict=True
        ):
            if block.ops or variables or block is op.blocks[0]:
                with self._inside(header):
                    self._assign(variables, self.block(block))
        self._write("}")

    def _while(self, op: ir.Op, operands: Sequence[Code]) -> None:
        test, body = op.blocks
        state = [self._variable(*pair) for pair in zip(op.results, operands, strict=True)]
        for block in op.blocks:
            self._codes.update(zip(block.arguments, state, strict=True))
        with self._inside("while (true) {"):
            (condition,) = self.block(test)
            self._write(f"if (!{condition.at(Level.ATOM)}) break;")
            # Every new value is computed before any variable changes.
            pairs = zip(op.results, self.block(body), strict=True)
            self._assign(state, [self._define(result.type, code.text) for result, code in pairs])
        self._write("}")

    def _check(self, op: ir.Op, operands: Sequence[Code]) -> None:
        # JSON's string syntax is C++'s too, for the plain messages that the front end writes.
        message = json.dumps(op.attribute.message)
        self._write(f"if (!{operands[0].at(Level.ATOM)}) return math.fail({message});")

    def _lookup(self, op: ir.Op, operands: Sequence[Code]) -> None:
        type_, table = op.result.type, self._name("table")
        entries = ", ".join(literal(number, type_).text for number in op.attribute)
        self._write(f"const {CPP_TYPES[type_]} {table}[] = {{{entries}}};")
        last = f"uint64_t({len(op.attribute) - 1})"
        entry = f"{table}[minimum(uint64_t({operands[0].text}), {last})]"
        self._codes[op.result] = self._define(type_, entry)

    STATEMENTS: dict[str, Callable[..., None]] = {  # noqa: RUF012
        "if": _if,
        "while": _while,
        "check": _check,
        "lookup": _lookup,
    }

    def _define(self, type_: ir.Type, text: str) -> Code:
        name = self._name(f"t{next(self._temporaries)}")
        self._write(f"const {CPP_TYPES[type_]} {name} = {text};")
        return Code(name)

    def _variable(self, value: ir.Value, initial: Code | None = None) -> Code:
        name = self._name(f"t{next(self._temporaries)}")
        self._write(f"{CPP_TYPES[value.type]} {name}{f' = {initial.text}' if initial else ''};")
        self._codes[value] = Code(name)
        return Code(name)

    def _assign(self, variables: Sequence[Code], values: Sequence[Code]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self._write(f"{variable.text} = {value.text};")

    @contextmanager
    def _inside(self, header: str) -> Iterator[None]:
        self._write(header)
        self._indent += "  "
        yield
        self._indent = self._indent[2:]

    def _write(self, line: str) -> None:
        self.lines.append(self._indent + line)


class BranchFreePrinter(Printer):
    """For the methods of `VectorMath`, in which a failed check marks the element and goes on."""

    def _expect(self, op: ir.Op, operands: Sequence[Code]) -> None:
        self._write(f"expect({operands[0].text});")

    STATEMENTS = Printer.STATEMENTS | {"check": _expect}
