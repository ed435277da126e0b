"""The table of ops, and torch's rules for the types that an op computes in."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload

from irloom._torch.regions.indexing import Ints
from irloom._torch.regions.tensors import Argument, Compute, Formula, Source, Spec, Unfusable, View

Emit = TypeVar("Emit", bound=Callable[..., Any])
# An op's arguments by their names in its schema, in its order, with defaults filled in.
Arguments: TypeAlias = Mapping[str, Any]

# Arguments that say where a result goes. The result itself shows what they asked for.
_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
_CONDITIONS = frozenset({"condition", "mask"})


@dataclass(frozen=True)
class Call:
    """One use of an op: its arguments with tensors as views, and the results that eager gave."""

    op: OpOverload
    arguments: Arguments
    results: Sequence[Spec | None]

    @property
    def result(self) -> Spec:
        assert self.results[0] is not None
        return self.results[0]


@dataclass(frozen=True)
class Rule:
    """One row of the table.

    `lower` gives a lazy tensor for each result. It is not asked when `may_alias` and eager
    returned a view. `alone` says that a kernel beats torch on this op by itself. `refuse` sees
    example arguments while regions are chosen, and may give a reason to leave the op to torch.
    `axes` gives the axes of the first argument that the op looks along, and `results` how many of
    its results can be fused.
    """

    lower: Callable[[Call], Sequence[Source | None]] | None
    may_alias: bool = False
    alone: bool = False
    refuse: Callable[[Arguments], str | None] | None = None
    axes: Callable[[Arguments], Collection[int]] | None = None
    results: int | None = None


RULES: dict[str, Rule] = {}


def register(names: str, rule: Rule) -> None:
    """Enter a rule under overloads such as `add.Tensor`. A bare name means its default."""
    RULES.update({name if "." in name else f"{name}.default": rule for name in names.split()})


def rule_for(target: object) -> Rule | None:
    """The rule for a node's target. An in-place op has the rule of its functional twin."""
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return None
    rule = RULES.get(functional(target).__name__)
    return None if rule and rule.may_alias and functional(target) is not target else rule


@functools.cache
def functional(op: OpOverload) -> OpOverload:
    """`add.Tensor` for `add_.Tensor`. An op that has no such twin is its own."""
    name, overload = op.__name__.split(".")
    if not op._schema.is_mutable or not name.endswith("_"):
        return op
    name = name.replace("__i", "__", 1) if name.endswith("__") else name[:-1]
    overload = {"pow.Scalar": "Tensor_Scalar", "pow.Tensor": "Tensor_Tensor"}.get(
        f"{name}.{overload}", overload
    )
    twin: OpOverload = getattr(getattr(torch.ops.aten, name, None), overload, op)
    return twin


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, default, _) in enumerate(parameters(op))
    }


@functools.cache
def parameters(op: OpOverload) -> list[tuple[str, Any, bool]]:
    """The name and default of each parameter, and whether a formula takes it as a kernel value."""
    return [
        (p.name, p.default_value, str(p.type).removeprefix("Optional[")[:6] in ("Tensor", "number"))
        for p in op._schema.arguments
    ]


def pointwise(
    names: str,
    *,
    heavy: bool | Callable[[Arguments], bool] = False,
    alone: bool = False,
    compute: Callable[[Call], torch.dtype] = lambda call: call.result.dtype,
    unrounded: str = "",
    ignore: str = "",
    takes_dtype: bool = False,
    refuse: Callable[[Arguments], str | None] | None = None,
) -> Callable[[Emit], Emit]:
    """Enter a function of kernel values as the formula of these overloads.

    It takes the schema's arguments in order, less those in `ignore`. Tensors and Scalars come as
    values of the dtype that `compute` gives, with half types widened to float32 and bool to uint8;
    a condition or mask stays boolean. Its result is rounded to the result's dtype. Scalars named in
    `unrounded` keep the wider type's precision. With `takes_dtype`, the result's dtype comes last.

    A `heavy` op is stored rather than repeated under a broadcast, and is worth a kernel `alone`.
    """

    def enter(emit: Emit) -> Emit:
        def lower(call: Call) -> list[Source]:
            scalars = [name for name in unrounded.split() if _is_scalar(call.arguments.get(name))]
            arguments, operands = _operands(call, compute(call), scalars, ignore.split())
            arguments += (call.result.dtype,) * takes_dtype
            formula = Formula(_name(call), emit, arguments, call.result.dtype)
            views = tuple(view.broadcast(call.result.shape) for view in operands)
            is_heavy = heavy(call.arguments) if callable(heavy) else heavy
            return [Compute(call.result, formula, views, is_heavy)]

        register(names, Rule(lower, alone=alone or heavy is True, refuse=refuse))
        return emit

    return enter


def rowwise(
    names: str,
    axes: Callable[[Arguments], Collection[int]],
    *,
    alone: bool = False,
    compute: Callable[[Call], torch.dtype] = lambda call: call.result.dtype,
    unrounded: str = "",
    ignore: str = "",
    results: int | None = None,
    refuse: Callable[[Arguments], str | None] | None = None,
) -> Callable[[Emit], Emit]:
    """As `pointwise`, for a formula that may `reduce` along the trailing `axes`.

    It returns a value for each result, whether that has one element a row or one for each operand.
    """

    def enter(emit: Emit) -> Emit:
        def lower(call: Call) -> list[Source | None]:
            arguments, operands = _operands(call, compute(call), unrounded.split(), ignore.split())
            shape: Ints = operands[0].shape
            row = math.prod(shape[axis] for axis in axes(call.arguments))
            if row < 2:
                raise Unfusable("its rows have one element")
            views = tuple(view.broadcast(shape) for view in operands)
            return [
                Compute(
                    spec, Formula(_name(call), emit, arguments, spec.dtype, i), views, True, row
                )
                if spec and (results is None or i < results)
                else None
                for i, spec in enumerate(call.results)
            ]

        register(names, Rule(lower, alone=alone, refuse=refuse, axes=axes, results=results))
        return emit

    return enter


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is done in."""
    if dtype in (torch.float16, torch.bfloat16):
        return torch.float32
    return torch.uint8 if dtype == torch.bool else dtype


def _name(call: Call) -> str:
    return call.op.__name__.partition(".")[0].strip("_")


def _is_scalar(argument: object) -> bool:
    return not isinstance(argument, View) or math.prod(argument.shape) == 1


def _operands(
    call: Call, dtype: torch.dtype, unrounded: Collection[str], ignore: Collection[str]
) -> tuple[tuple[Any, ...], list[View]]:
    """A formula's arguments, and the views that its operands are read from."""
    arguments, operands = [], []
    for name, _, is_value in parameters(call.op):
        if name in ignore or name in _OPTIONS:
            continue
        given = call.arguments[name]
        if not is_value or given is None:
            if isinstance(given, View):
                raise Unfusable(f"the argument {name} of {call.op} is not a constant")
            arguments.append(given)
            continue
        if name in _CONDITIONS:
            argument = Argument(torch.bool, torch.bool)
        else:
            exact = name in unrounded and dtype.is_floating_point
            argument = Argument(opmath(dtype) if exact else dtype, opmath(dtype))
        if isinstance(given, View):
            operands.append(given)
        else:
            argument = argument._replace(constant=given)
        arguments.append(argument)
    return tuple(arguments), operands
