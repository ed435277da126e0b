"""Emitting a call to a libdevice function, driven by its row in the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from graph_protocol import InputError
from libdevice_lowering._table import Parameter, Signature, functions
from libdevice_lowering._types import LLVM_TYPES, family, function_type, listing


def call(builder: ir.IRBuilder, name: str, args: Sequence[Any]) -> Any:
    """Call a libdevice function, and return its result, or a tuple if it has several.

    `name` is a key of `functions`, or a generic name such as `sin` that the arguments' types
    decide. `args` has one entry for each of the signature's `inputs`: an llvmlite value or a Python
    number. An array is a pointer in any address space or a list of values, and a text is a pointer
    or a string. Nothing is emitted if the call is refused.
    """
    if not isinstance(args, Sequence):
        raise InputError(f"the arguments of {name} must be in a list, such as [x]")
    signature = _resolve(name, args)
    callee = _declare(builder.module, signature)
    supplied = iter(args)
    operands, slots = [], []
    for parameter, wanted in zip(signature.parameters, callee.function_type.args, strict=True):
        element = LLVM_TYPES[parameter.type]
        if parameter.role == "value":
            operands.append(_value(next(supplied), element))
        elif parameter.role == "out":
            slots.append((_stack_slot(builder, element), element))
            operands.append(_as_pointer(builder, slots[-1][0], wanted))
        else:
            operands.append(_as_pointer(builder, _array(builder, next(supplied), element), wanted))
    returned = builder.call(callee, operands)
    results = [returned] if signature.returns else []
    results += [builder.load(slot, typ=element) for slot, element in slots]
    return results[0] if len(results) == 1 else tuple(results)


def _resolve(name: str, args: Sequence[Any]) -> Signature:
    candidates = [functions[name]] if name in functions else family(name)
    found = [each for each in candidates if _accepts(each, args)]
    if len(found) == 1:
        return found[0]
    given = f"({', '.join(map(_describe, args))})"
    if found:
        raise InputError(f"{name!r} on {given} is ambiguous; choose from {listing(found)}")
    others = [each for each in family(candidates[0].generic) if _accepts(each, args)]
    hint = f"; did you mean {others[0].name!r}?" if others else ""
    raise InputError(f"cannot pass {given} to {listing(candidates)}{hint}")


def _describe(arg: Any) -> str:
    if isinstance(arg, list | tuple):
        return f"[{', '.join(map(_describe, arg))}]"
    return str(arg.type) if isinstance(arg, ir.Value) else repr(arg)


def _accepts(signature: Signature, args: Sequence[Any]) -> bool:
    if len(args) != len(signature.inputs) or not all(map(_fits, signature.inputs, args)):
        return False
    match args:
        case [int(count) | ir.Constant(constant=int(count)), [*elements]]:
            return count <= len(elements)
    return True


def _fits(parameter: Parameter, arg: Any) -> bool:
    element = LLVM_TYPES[parameter.type]
    if isinstance(arg, ir.Value):
        if parameter.role == "value":
            return bool(arg.type == element)
        pointee = getattr(arg.type, "pointee", element)
        return isinstance(arg.type, ir.PointerType) and element in (
            pointee,
            getattr(pointee, "element", None),
        )
    if parameter.role == "text":
        return isinstance(arg, str)
    if parameter.role == "array":
        each = Parameter(parameter.type)
        return isinstance(arg, list | tuple) and all(_fits(each, item) for item in arg)
    if isinstance(element, ir.IntType):
        lowest = 0 if parameter.type.startswith("u") else -(1 << element.width - 1)
        return isinstance(arg, int) and lowest <= arg < lowest + (1 << element.width)
    return isinstance(arg, int | float)


def _declare(module: ir.Module, signature: Signature) -> ir.Function:
    wanted = function_type(signature)
    existing = module.globals.get(signature.name)
    if existing is None:
        return ir.Function(module, wanted, signature.name)
    if not isinstance(existing, ir.Function) or _shape(existing.function_type) != _shape(wanted):
        raise InputError(f"the module already has a {signature.name} that is not {signature}")
    return existing


def _shape(function: ir.FunctionType) -> list[str]:
    """A function's types, without the pointees that LLVM ignores."""
    return [
        str(ir.PointerType(addrspace=each.addrspace) if isinstance(each, ir.PointerType) else each)
        for each in (function.return_type, *function.args)
    ]


def _value(arg: Any, type_: ir.Type) -> ir.Value:
    if isinstance(arg, ir.Value):
        return arg
    return type_(int(arg) if isinstance(type_, ir.IntType) else float(arg))


def _array(builder: ir.IRBuilder, arg: Any, element: ir.Type) -> ir.Value:
    if isinstance(arg, ir.Value):
        return arg
    items = [*arg.encode(), 0] if isinstance(arg, str) else arg
    whole = ir.ArrayType(element, len(items))(ir.Undefined)
    for index, item in enumerate(items):
        whole = builder.insert_value(whole, _value(item, element), index)
    slot = _stack_slot(builder, whole.type)
    builder.store(whole, slot)
    return slot


def _as_pointer(builder: ir.IRBuilder, pointer: ir.Value, wanted: ir.PointerType) -> ir.Value:
    if pointer.type.addrspace:
        return builder.addrspacecast(pointer, wanted)
    return builder.bitcast(pointer, wanted)


def _stack_slot(builder: ir.IRBuilder, type_: ir.Type) -> ir.Value:
    """A slot in the entry block, where LLVM turns it into registers. In a loop it would pile up."""
    entry = builder.function.entry_basic_block
    if builder.block is entry:
        return builder.alloca(type_)
    at_entry = ir.IRBuilder()
    at_entry.position_at_start(entry)
    return at_entry.alloca(type_)
