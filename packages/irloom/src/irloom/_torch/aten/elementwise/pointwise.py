"""Entering an elementwise formula in the table, with torch's rules for the types it computes in."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import torch

from gpu_vectorize._internal import Tensor, ir, ops
from irloom._torch.aten import dtypes, layouts
from irloom._torch.aten.dtypes import is_dynamic, opmath
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import Lowering, Rule, parameters, register
from irloom._torch.private import OpOverload

Promotion = Literal["common", "float", "compare", "logical", "first"]

_CONDITIONS = frozenset({"condition", "mask"})
# The numbers that take part in promotion. Any other, such as `alpha`, must fit the tensors' type.
_OPERANDS = frozenset({"self", "other", "exponent", "min", "max"})


class _Conversion(NamedTuple):
    """How an operand reaches a formula: rounded to one type, and then widened to another."""

    rounded: ir.Type
    widened: ir.Type


def pointwise(
    names: str,
    promotion: Promotion | Callable[[Arguments], Promotion] = "common",
    *,
    unrounded: str = "",
    ignore: str = "",
    takes_type: bool = False,
    **options: Any,
) -> Callable[[Lowering], Lowering]:
    """Enter a function of kernel values as the formula of these overloads.

    It takes the schema's arguments in order, less those in `ignore`, and then with `takes_type`
    the type that `promotion` gives:

        common    that of the operands together
        float     the same, but the default float for integers
        compare   the same, and the result is bool
        logical   bool
        first     that of the first operand

    Tensors and Scalars come as values of that type, with half types widened to float32 and bool to
    uint8. A condition or mask stays boolean. Scalars named in `unrounded` keep the wider type's
    precision. The result is rounded back.
    """
    ignored, exact = ignore.split(), unrounded.split()

    def enter(emit: Lowering) -> Lowering:
        def lower(op: OpOverload, arguments: Arguments) -> Tensor:
            taken = [(p, arguments[p.name]) for p in parameters(op) if p.name not in ignored]
            operands = [
                given
                for (name, kind), given in taken
                if given is not None and name not in _CONDITIONS
                if kind == "Tensor" or (kind == "number" and name in _OPERANDS)
            ]
            type_ = _common_type(
                promotion(arguments) if callable(promotion) else promotion, operands
            )
            conversions, inputs = [], []
            for (name, kind), given in taken:
                conversion = None
                if name in _CONDITIONS:
                    conversion = _Conversion(ir.boolean, ir.boolean)
                elif given is not None and kind in ("Tensor", "number"):
                    is_scalar = not isinstance(given, Tensor) or all(n == 1 for n in given.shape)
                    is_exact = name in exact and is_scalar and type_.kind == "float"
                    conversion = _Conversion(opmath(type_) if is_exact else type_, opmath(type_))
                    if isinstance(given, Tensor) and name == "value":
                        dtypes.require_room(given, conversion.rounded)
                    elif not isinstance(given, Tensor):
                        given = _number(given, conversion, wraps=name in ("self", "other"))
                conversions.append(conversion)
                inputs.append(given)
            result = ir.boolean if promotion == "compare" else type_
            extra = [type_] * takes_type
            return ops.map(_apply, emit, tuple(conversions), result, *inputs, *extra)

        register(names, Rule(lower, **{"layout": layouts.elementwise, **options}))
        return emit

    return enter


def _common_type(promotion: str, operands: list[Any]) -> ir.Type:
    if promotion == "logical":
        return ir.boolean
    type_ = dtypes.result_type(operands[:1] if promotion == "first" else operands)
    return dtypes.as_float(type_) if promotion == "float" else type_


def _number(given: Any, conversion: _Conversion, *, wraps: bool) -> Any:
    own_type = dtypes.number_type(given)
    if not wraps:
        dtypes.require_fit(given, conversion.rounded)
    if is_dynamic(given):
        return ops.scalar(given, own_type)
    if conversion.rounded == ir.boolean:
        given = bool(given)
    elif conversion.rounded.is_narrow_float:
        given = torch.tensor(given, dtype=dtypes.DTYPES[conversion.rounded], device="cpu").item()
    return ops.Literal(given, conversion.widened)


def _apply(
    formula: Callable[..., ir.Value],
    conversions: tuple[_Conversion | None, ...],
    result: ir.Type,
    *inputs: Any,
) -> ir.Value:
    values = [
        x.cast(conversion.rounded).cast(conversion.widened)
        if conversion and x.constant is None
        else x
        for x, conversion in zip_longest(inputs, conversions)
    ]
    return formula(*values).cast(result)
