"""Kernel IR as Python over PyTorch's own operators, which exporters and compilers can read.

`30 * tanh(self / 30)` for float32 becomes the following, where `scalar` makes a 0-d tensor.

    def softcap_float32(scalar, x0):
        t0 = scalar(30.0, torch.float32)
        t1 = x0 / t0
        t2 = torch.tanh(t1)
        t3 = t0 * t2
        return [t3]

Both sides of an `if` are computed, so each expression must be total, as the IR's ops are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count

from gpu_vectorize._internal import ir, simplify
from kernel_codegen._formulas.lowering import Order

_TYPES = {ir.boolean, ir.u8, ir.i8, ir.i16, ir.i32, ir.i64, ir.f32, ir.f64}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SAME_NAME = """
    abs neg sqrt copysign floor ceil trunc minimum maximum eq ne lt le gt ge
    exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh erf erfc lgamma hypot pow fmod
"""
# In a template, the numbers are the operands, and `dtype` is that of the result.
_EXPRESSIONS = {
    **{opcode: f"{{0}} {symbol} {{1}}" for opcode, symbol in _INFIX.items()},
    **{opcode: f"torch.{opcode}({{operands}})" for opcode in _SAME_NAME.split()},
    "not": "~{0}",
    "rint": "torch.round({0})",
    "fma": "{0} * {1} + {2}",
    "cbrt": "torch.copysign({0}.abs().double() ** (1 / 3), {0}).to({dtype})",
    "quot": "_quotient({0}, {1})",
    "rem": "torch.where({1} == 0, {1}, {0} - _quotient({0}, {1}) * {1})",
    "shl": "torch.bitwise_left_shift({0}, {1})",
    "shr": "torch.bitwise_right_shift({0}, {1})",
    "select": "torch.where({0}, {1}, {2})",
    "cast": "{0}.to({dtype})",
}
_HEADER = '''\
"""Each formula and its derivatives in PyTorch's own operators, for each dtype."""

import torch


def _quotient(a, b):
    """PyTorch refuses a divisor of 0, and the least integer over -1 would trap."""
    is_special = (b == 0) | (b.abs() == 1)
    divided = torch.div(a, torch.where(is_special, torch.ones_like(b), b), rounding_mode="trunc")
    return torch.where(is_special, a * b, divided)
'''


def decomposable(order: Order) -> dict[str, ir.Kernel]:
    """The kernels that PyTorch's operators can express, by dtype. They have no loop or check."""
    kernels = {dtype: simplify(k, keep_slopes=True) for dtype, k in order.kernels.items() if k}
    return {dtype: k for dtype, k in kernels.items() if all(map(_is_expressible, k.walk()))}


def _is_expressible(op: ir.Op) -> bool:
    """PyTorch has the wider unsigned types, but can do little more than convert them."""
    is_typed = op.opcode == "cast" or all(x.type in _TYPES for x in (*op.operands, *op.results))
    return is_typed and (op.opcode in _EXPRESSIONS or op.opcode in ("const", "if", "slopes"))


def decomposition_source(functions: Sequence[tuple[str, Order, ir.Kernel]]) -> str:
    """A module with a function of each name, which takes `scalar` and the kernel's arguments."""
    return "\n\n".join([_HEADER, *(_function(*each) for each in functions)])


def _function(name: str, order: Order, kernel: ir.Kernel) -> str:
    names = {value: f"x{index}" for index, value in enumerate(kernel.arguments)}
    header = f"def {name}({', '.join(['scalar', *names.values()])}):"
    numbers = (
        value
        for value, x in zip(kernel.arguments, order.operands, strict=True)
        if x.type.base != "Tensor"
    )
    lines = [f"{names[x]} = scalar({names[x]}, {_dtype(x)})" for x in numbers]
    serial = count()
    for value, text in _definitions(kernel, names):
        names[value] = f"t{next(serial)}"
        lines.append(f"{names[value]} = {text}")
    lines.append(f"return [{', '.join(names[result] for result in kernel.results)}]")
    return "\n    ".join([header, *lines]) + "\n"


def _definitions(block: ir.Block, names: dict[ir.Value, str]) -> Iterator[tuple[ir.Value, str]]:
    """Each value with its expression. The caller names one before it asks for the next."""
    for op in block.ops:
        operands = [names[operand] for operand in op.operands]
        if op.opcode == "if":
            for side in op.blocks:
                yield from _definitions(side, names)
            for result, *sides in zip(op.results, *(b.results for b in op.blocks), strict=True):
                yield result, _EXPRESSIONS["select"].format(*operands, *map(names.get, sides))
            continue
        dtype = _dtype(op.result)
        if op.opcode == "const":
            number = op.attribute if math.isfinite(op.attribute) else f"float('{op.attribute}')"
            yield op.result, f"scalar({number}, {dtype})"
        elif op.opcode == "slopes":  # which has no inputs if it is `detach`
            yield op.result, operands[0] if operands[1:] else f"{operands[0]}.detach()"
        else:
            template = _EXPRESSIONS[op.opcode]
            yield op.result, template.format(*operands, operands=", ".join(operands), dtype=dtype)


def _dtype(value: ir.Value) -> str:
    return f"torch.{value.type.dtype.name}"
