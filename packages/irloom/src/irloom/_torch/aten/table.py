"""The table that lowers ATen ops to the tensor IR."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from irloom._torch.aten import layouts
from irloom._torch.aten.layouts import Arguments, Layout
from irloom._torch.private import OpOverload

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LIBRARY_IS_BEST = "torch's tuned library does it best"
# The options of a row whose kernel pays by itself on the CPU, and which torch runs on a GPU.
ALONE_ON_CPU = {"alone": True, "cpu_only": True}


@dataclass(frozen=True)
class Rule:
    """One row of the table.

    `lower` gives the op's results, or None for one that kernels do not compute. After them come
    the new values of the arguments named in `writes`. `layout` gives eager's strides for a result.

    `alias` is for an op that may return its first argument's memory. It sees eager's layouts, and
    gives those of the views, or None if the op copies. `alone` says that torch is slow at this op,
    however cheap it is. Without `in_place`, the op's in-place form stays with torch. That of
    one that `is_sparse` writes only some elements, where kernels would write them all.
    """

    lower: Callable[[OpOverload, Arguments], Any]
    layout: Layout = layouts.contiguous
    alias: Callable[[OpOverload, Arguments], Any] | None = None
    writes: tuple[str, ...] = ()
    alone: bool = False
    in_place: bool = True
    is_sparse: bool = False
    is_view: bool = False
    cpu_only: bool = False


class Parameter(NamedTuple):
    name: str
    kind: str  # `Tensor` or `number` for one that may hold a value, optional or not


RULES: dict[str, Rule] = {}
# Ops of libraries that need not be installed, and the row that serves each.
_SYNONYMS = {"transformers::grouped_mm_fallback.default": "_grouped_mm.default"}


def register(names: str, rule: Rule) -> None:
    """Enter a rule under overloads such as `add.Tensor`. A bare name means its default."""
    RULES.update({name if "." in name else f"{name}.default": rule for name in names.split()})


def by_name(function: Callable[..., Any]) -> Callable[[OpOverload, Arguments], Any]:
    """Call a function with those of the schema's arguments that it names. `x` is the first."""
    names = list(inspect.signature(function).parameters)

    def call(op: OpOverload, arguments: Arguments) -> Any:
        given = {**arguments, "x": next(iter(arguments.values()), None)}
        return function(**{name: given[name] for name in names if name in given})

    return call


def lowers(names: str, **options: Any) -> Callable[[Lowering], Lowering]:
    """Enter a function of tensors, which takes its arguments `by_name`."""

    def enter(function: Lowering) -> Lowering:
        register(names, Rule(by_name(function), **options))
        return function

    return enter


def view(names: str) -> Callable[[Lowering], Lowering]:
    """As `lowers`, for a function that gives views of `x`."""

    def enter(function: Lowering) -> Lowering:
        register(names, Rule(by_name(function), alias=by_name(function), is_view=True))
        return function

    return enter


def rule_for(target: object) -> Rule | None:
    """The rule for a node's target. An in-place op has the rule of its functional twin."""
    if not isinstance(target, OpOverload):
        return None
    prefix = "" if target.namespace == "aten" else f"{target.namespace}::"
    name = prefix + functional(target).__name__
    rule = RULES.get(_SYNONYMS.get(name, name))
    return None if rule and rule.alias and functional(target) is not target else rule


@functools.cache
def functional(op: OpOverload) -> OpOverload:
    """`add.Tensor` for `add_.Tensor`. An op that has no such twin is its own."""
    name, overload = op.__name__.split(".")
    if not op._schema.is_mutable or not name.endswith("_") or torch.Tag.inplace_view in op.tags:
        return op
    name = name.replace("__i", "__", 1) if name.endswith("__") else name[:-1]
    overload = {"pow.Scalar": "Tensor_Scalar", "pow.Tensor": "Tensor_Tensor"}.get(
        f"{name}.{overload}", overload
    )
    twin: OpOverload = getattr(getattr(getattr(torch.ops, op.namespace), name, None), overload, op)
    return twin


@functools.cache
def parameters(op: OpOverload) -> list[Parameter]:
    return [
        Parameter(p.name, str(p.type).removeprefix("Optional[").removesuffix("]"))
        for p in op._schema.arguments
    ]
