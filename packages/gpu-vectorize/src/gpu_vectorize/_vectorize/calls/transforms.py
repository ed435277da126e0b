"""What `out=`, `where=` and `dtype=` do to a kernel. In the IR, it serves every target."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpu_vectorize._ir import (
    ArrayType,
    Builder,
    Copier,
    Declared,
    Kernel,
    Op,
    Type,
    Value,
    boolean,
    i64,
    inline,
)
from gpu_vectorize._ir.parts import join_parts, split_parts

# NumPy's `same_kind` rule allows a cast that does not go down this ladder.
_KINDS = ("bool", "uint", "int", "float", "complex")


def is_same_kind(source: Type, to: Type) -> bool:
    return _KINDS.index(source.kind) <= _KINDS.index(to.kind)


def cast_arguments(kernel: Kernel, given: Sequence[Declared]) -> Kernel:
    """The kernel with its first parameters declared anew, and converted as they are read."""

    def load(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        if op.opcode != "load":
            return None
        return [_cast(builder.load(operands[0], operands[1:]), op.result.type)]

    builder, olds = Builder(kernel.name), kernel.arguments
    news = [
        builder.parameter(declared, old.name) for declared, old in zip(given, olds, strict=False)
    ]
    news += _declare(builder, olds[len(given) :])
    arguments = [x if x.has_core else _cast(x, old.type) for x, old in zip(news, olds, strict=True)]
    return builder.finish(Copier(builder, load).block(kernel, arguments))


def cast_results(kernel: Kernel, types: Sequence[Type]) -> Kernel:
    """The kernel with its results converted. A complex result must stay complex."""
    builder = Builder(kernel.name)
    results = inline(builder, kernel, _declare(builder, kernel.arguments))
    return builder.finish(_cast(value, to) for value, to in zip(results, types, strict=True))


def cast_stores(kernel: Kernel, position: int, to: Type) -> Kernel:
    """The kernel with another type for an array that it fills. Only what it stores is converted.

    A kernel that also reads the array must get back what it stored, and not a rounded value. So it
    takes one more parameter: scratch of the old type, which starts as a copy and gets each store.
    """
    old, builder = kernel.arguments[position], Builder(kernel.name)
    assert isinstance(old.declared, ArrayType)
    arguments = _declare(builder, kernel.arguments[:position])
    out = builder.parameter(replace(old.declared, element=to), old.name)
    arguments += [out, *_declare(builder, kernel.arguments[position + 1 :])]
    is_read = any(op.opcode == "load" and op.operands[0] is old for op in kernel.walk())
    if is_read:
        arguments[position] = builder.parameter(old.declared, old.name)
        _copy_array(arguments[position], out, old.declared.ndim)

    def store(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        if op.opcode != "store" or op.operands[0] is not old:
            return None
        builder.store(out, operands[1:-1], _cast(operands[-1], to))
        return None if is_read else []

    return builder.finish(Copier(builder, store).block(kernel, arguments))


def _copy_array(target: Value, source: Value, ndim: int, outer: Sequence[Value] = ()) -> None:
    builder = target.builder
    if len(outer) == ndim:
        builder.store(target, outer, _cast(builder.load(source, outer), target.type))
        return

    def body(index: Value) -> list[Value]:
        _copy_array(target, source, ndim, [*outer, index])
        return [index + 1]

    length = builder.dim(source, len(outer))
    builder.while_([builder.const(0, i64)], lambda index: index < length, body)


def mask(kernel: Kernel, arity: int, keeps: Sequence[bool]) -> Kernel:
    """The kernel, run only where a mask holds, so that no other element can fail or loop.

    After the first `arity` parameters come the mask, and the old value of each result that `keeps`
    it. The other results are zero where the mask is false.
    """
    builder = Builder(kernel.name)
    types = [result.type for result in kernel.results]
    arguments = _declare(builder, kernel.arguments[:arity])
    selected = builder.parameter(boolean, "where")
    olds = [
        builder.parameter(type_, "out") if keep else _cast(builder.const(0, boolean), type_)
        for type_, keep in zip(types, keeps, strict=True)
    ]
    arguments += _declare(builder, kernel.arguments[arity:])
    parts = builder.if_(
        selected, lambda: split_parts(inline(builder, kernel, arguments)), lambda: split_parts(olds)
    )
    return builder.finish(join_parts(parts, types))


def _declare(builder: Builder, parameters: Iterable[Value]) -> list[Value]:
    return [builder.parameter(parameter.declared, parameter.name) for parameter in parameters]


def _cast(value: Value, to: Type) -> Value:
    if value.type == to:
        return value
    if to.kind != "complex":
        return split_parts([value])[0].cast(to)
    real, imag, *_ = *split_parts([value]), value.builder.const(0, to.part)
    return value.builder.op("complex", real.cast(to.part), imag.cast(to.part))
