"""A numba intrinsic for each row of the table."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from libdevice_lowering._call import call
from libdevice_lowering._table import PREFIX, Parameter, Signature, functions
from libdevice_lowering._types import function_type

try:
    from numba import types
    from numba.core.errors import TypingError
    from numba.cuda.extending import intrinsic
except ImportError as error:
    raise ImportError("libdevice_lowering.numba needs numba: run `pip install numba`") from error


def _intrinsic(signature: Signature) -> Any:
    results = [getattr(types, result) for result in signature.results]
    result = results[0] if len(results) == 1 else types.Tuple(results)

    def typer(context: Any, *given: Any) -> Any:
        accepted = list(map(_accept, signature.inputs, given))
        if None in accepted:
            raise TypingError(f"cannot pass ({', '.join(map(str, given))}) to {signature}")
        return result(*accepted), lower

    def lower(context: Any, builder: ir.IRBuilder, typed: Any, args: Sequence[ir.Value]) -> Any:
        if signature.name not in builder.module.globals:
            # NVVM reads an older LLVM IR, in which pointers have types.
            ir.Function(builder.module, function_type(signature, opaque=False), signature.name)
        operands = [
            _operand(context, builder, *pair) for pair in zip(typed.args, args, strict=True)
        ]
        values = call(builder, signature.name, operands)
        return context.make_tuple(builder, result, values) if len(results) > 1 else values

    names = ["context", *"xyzw"[: len(signature.inputs)]]
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names
    ]
    typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    typer.__name__ = typer.__qualname__ = signature.name.removeprefix(PREFIX)
    typer.__doc__ = f"`{signature}`"
    return intrinsic(typer)


def _accept(parameter: Parameter, given: Any) -> Any:
    """The type that numba should convert an argument to, or None if it does not fit."""
    wanted = getattr(types, parameter.type)
    if parameter.role == "text":
        return given if isinstance(given, types.StringLiteral) else None
    if parameter.role == "value":
        exact = (types.Integer, types.Boolean)
        fits = isinstance(given, exact if wanted in types.integer_domain else (*exact, types.Float))
        return wanted if fits else None
    if isinstance(given, types.BaseTuple):
        fits = all(_accept(Parameter(parameter.type), each) for each in given)
        return types.UniTuple(wanted, len(given)) if fits else None
    is_dense = isinstance(given, types.Array) and given.ndim == 1 and given.is_contig
    return given if is_dense and given.dtype == wanted else None


def _operand(context: Any, builder: ir.IRBuilder, type_: Any, value: ir.Value) -> Any:
    if isinstance(type_, types.StringLiteral):
        return type_.literal_value
    if isinstance(type_, types.UniTuple):
        return [builder.extract_value(value, index) for index in range(len(type_))]
    if isinstance(type_, types.Array):
        return context.make_array(type_)(context, builder, value).data
    return value


intrinsics = {name.removeprefix(PREFIX): _intrinsic(each) for name, each in functions.items()}
