"""The kernel IR: typed SSA with structured control flow, for one element at a time."""

from gpu_vectorize._ir.builder import Builder
from gpu_vectorize._ir.combiners import Combiner, combiner, extreme_of
from gpu_vectorize._ir.nodes import Block, Exact, Failure, Kernel, Op, Subroutine
from gpu_vectorize._ir.opcodes import (
    ANY_ORDER,
    BRIEF,
    FAST,
    LIKE_FLOAT32,
    MATH,
    OPCODES,
    RARE,
    ROW_OPS,
    Effect,
    define_math_opcode,
)
from gpu_vectorize._ir.printer import format_kernel
from gpu_vectorize._ir.rewrite import Copier, inline, rewrite
from gpu_vectorize._ir.types import (
    TYPES,
    ArrayType,
    Declared,
    IndexType,
    PointerType,
    Type,
    bf16,
    boolean,
    c64,
    c128,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    scalar_type,
    type_named,
    u8,
    u16,
    u32,
    u64,
)
from gpu_vectorize._ir.values import Number, Operand, Value
from gpu_vectorize._ir.verifier import VerificationError, verify

__all__ = [
    "ANY_ORDER", "BRIEF", "FAST", "LIKE_FLOAT32", "MATH", "OPCODES", "RARE", "ROW_OPS", "TYPES",
    "ArrayType", "Block", "Builder", "Combiner", "Copier", "Declared", "Effect", "Exact", "Failure",
    "IndexType", "Kernel", "Number", "Op", "Operand", "PointerType", "Subroutine", "Type", "Value",
    "VerificationError", "bf16", "boolean", "c64", "c128", "combiner", "define_math_opcode",
    "extreme_of", "f16", "f32", "f64", "format_kernel", "i8", "i16", "i32", "i64", "inline",
    "rewrite", "scalar_type", "type_named", "u8", "u16", "u32", "u64", "verify",
]  # fmt: skip
