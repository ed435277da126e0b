"""The C++ and CUDA files that hold the formulas of a library."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from gpu_vectorize._internal import APPROXIMATIONS, expand, ir, simplify
from kernel_codegen._formulas.expressions import CPP_TYPES
from kernel_codegen._formulas.lowering import Order
from kernel_codegen._formulas.printer import BranchFreePrinter, Printer

_LOOP = (
    "template {returns} runtime::{device}_loop<formulas::{name}>(\n"
    "    const runtime::{work}&, const runtime::Number*, runtime::Storage);"
)


def formula_sources(structs: Mapping[str, tuple[Order, ir.Kernel]]) -> dict[str, str]:
    """The text of each file, given the kernels by the names of their structs."""
    structs = {name: (order, simplify(kernel)) for name, (order, kernel) in structs.items()}
    definitions = "\n".join(_struct(name, *struct) for name, struct in structs.items())
    cpu = (_LOOP.format(returns="void", device="cpu", work="Rows", name=name) for name in structs)
    cuda = (
        _LOOP.format(returns="const char*", device="cuda", work="Grid", name=name)
        for name in structs
    )
    return {
        "formulas.h": (
            "// Each formula and its derivatives, for one element of each type.\n"
            '#pragma once\n\n#include "scalars.h"\n\n'
            "namespace formulas {\n\nusing namespace runtime;\n\n"
            f"{definitions}\n}}  // namespace formulas\n"
        ),
        "vector_math.h": _vector_math([k for order, k in structs.values() if order.is_vectorised]),
        "formulas_cpu.cpp": _lines('#include "cpu_loops.h"\n#include "formulas.h"\n', *cpu),
        "formulas_cuda.cu": _lines('#include "cuda_loops.cuh"\n#include "formulas.h"\n', *cuda),
    }


def _struct(name: str, order: Order, kernel: ir.Kernel) -> str:
    printer = Printer(kernel, ("in", "args", "out"))
    tensors: list[ir.Value] = []
    scalars: list[ir.Value] = []
    for argument, value in zip(order.operands, kernel.arguments, strict=True):
        if argument.type.base == "Tensor":
            printer.parameter(value, argument.name, f"in[{len(tensors)}]")
            tensors.append(value)
        else:
            field = "real" if value.type.kind == "float" else "integer"
            printer.parameter(value, argument.name, f"args[{len(scalars)}].{field}")
            scalars.append(value)
    results = [f"out[{at}] = {code.text};" for at, code in enumerate(printer.block(kernel))]
    body = textwrap.indent(_lines(*printer.lines, *results), "    ")
    return f"""\
// {order.summary}
struct {name} {{
  using Input = {CPP_TYPES[tensors[0].type]};
  using Output = {CPP_TYPES[kernel.results[0].type]};
  static constexpr int inputs = {len(tensors)}, numbers = {len(scalars)}, outputs = {len(results)};
  static constexpr bool vectorised = {str(order.is_vectorised).lower()};

  template <class Math>
  static ELEMENTWISE void compute(Math& math, const Input* in, const Number* args, Output* out) {{
{body}  }}
}};
"""


def _vector_math(kernels: Sequence[ir.Kernel]) -> str:
    ops = (op for kernel in kernels for op in kernel.walk() if op.opcode in APPROXIMATIONS)
    used = sorted({(op.opcode, op.result.type.name) for op in ops})
    methods = "\n".join(_lines(*_method(opcode, ir.TYPES[name])) for opcode, name in used)
    return f"""\
// The math functions that the formulas use, as arithmetic that a compiler can vectorise.
#pragma once

#include "scalars.h"

namespace runtime {{

struct VectorMath : BranchFreeMath {{
{textwrap.indent(methods, "  ")}}};

}}  // namespace runtime
"""


def _method(opcode: str, type_: ir.Type) -> Iterator[str]:
    builder = ir.Builder(opcode)
    operands = [builder.parameter(type_) for _ in range(ir.MATH[opcode].arity or 0)]
    whole = expand(builder.finish([builder.op(opcode, *operands)]), fma=True)
    kernel = simplify(_UsualCase(ir.Builder(opcode)).kernel(whole))
    printer = BranchFreePrinter(kernel)
    names = map(printer.parameter, kernel.arguments, "xy")
    parameters = ", ".join(f"{CPP_TYPES[type_]} {name}" for name in names)
    (result,) = printer.block(kernel)
    yield f"ELEMENTWISE {CPP_TYPES[type_]} {opcode}({parameters}) {{"
    yield from (f"  {line}" for line in [*printer.lines, f"return {result.text};"])
    yield "}"


class _UsualCase(ir.Copier):
    """Replaces each rare branch with a check that it is not needed."""

    def op(self, op: ir.Op, operands: Sequence[ir.Value]) -> Sequence[ir.Value]:
        if op.opcode != "if" or op.attribute != ir.RARE:
            return super().op(op, operands)
        self.builder.check(~operands[0], ArithmeticError, "a rare argument")
        return self.block(op.blocks[1], [])


def _lines(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)
