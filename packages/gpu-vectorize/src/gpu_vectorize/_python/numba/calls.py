"""Calls of functions that were written for numba: choosing a signature, and output parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gpu_vectorize._ir import Type
from gpu_vectorize._python.arrays.array import Array, allocate, elementwise, stored_copy, view
from gpu_vectorize._python.arrays.constructors import astype, type_of
from gpu_vectorize._python.arrays.retyping import retyped
from gpu_vectorize._python.arrays.strides import equal
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.control.values import Choice, choice, definite, options_of, rebuilt
from gpu_vectorize._python.numba.jitted import Gufunc, Jitted, Stencil, Ufunc
from gpu_vectorize._python.numba.signatures import Declared, Loop
from gpu_vectorize._python.numba.stencils import call_stencil
from gpu_vectorize._python.ufuncs import (
    NUMBA_RULES,
    RAISING_NUMBA_RULES,
    Kind,
    Numeric,
    TypeRules,
    Unsupported,
    Weak,
    construct,
    convert,
    describe,
    is_numeric,
    kind_of,
    promote,
    storage,
)
from gpu_vectorize._python.ufuncs.numba_types import can_cast, strengthened
from graph_protocol._support import plural

# Inlines the function itself, on arguments that have their declared types.
Inline: TypeAlias = Callable[[list[Any], dict[str, Any]], Any]

_CATEGORIES = {"bool": 0, "int": 1, "uint": 1, "float": 2, "complex": 3}


def call_jitted(
    context: Context, jitted: Jitted, args: list[Any], kwargs: dict[str, Any], inline: Inline
) -> Any:
    """Translate a call. Numbers have fixed types on their way in, and on their way out."""
    site, is_nested = context.site, context.rules in (NUMBA_RULES, RAISING_NUMBA_RULES)
    rules = _rules_of(jitted, context.rules if is_nested else RAISING_NUMBA_RULES)
    args = [_unified(context, x) for x in args]
    kwargs = {name: _unified(context, x) for name, x in kwargs.items()}
    if kwargs and (jitted.loops or type(jitted) is not Jitted):
        args, kwargs = _by_position(jitted, args, kwargs), {}
    loop = _choose(jitted, args, is_nested) if jitted.loops else Loop((), None)

    def run(context: Context, *given: Any) -> Any:
        # A ufunc runs where its elements are read, so it keeps the site of the call.
        with context.within(site), context.using(rules, fastmath=jitted.fastmath):
            declared = [*loop.parameters, *[Declared(None)] * len(given)]
            result = inline([*map(_as_declared, [context] * len(given), given, declared)], kwargs)
            return _as_result(context, result, loop.result)

    if isinstance(jitted, Gufunc):
        return _call_gufunc(context, jitted, loop, args, run)
    if isinstance(jitted, Stencil):
        return call_stencil(context, jitted, args, run)
    return elementwise(context, run, *args) if isinstance(jitted, Ufunc) else run(context, *args)


def _rules_of(jitted: Jitted, inherited: TypeRules) -> TypeRules:
    if isinstance(jitted, Ufunc | Gufunc) or jitted.error_model == "numpy":
        return NUMBA_RULES
    return RAISING_NUMBA_RULES if jitted.error_model else inherited


def _unified(context: Context, x: Any) -> Any:
    """A value in which the numbers of different paths have one type, by the rules in force."""
    if isinstance(x, tuple):
        return rebuilt(x, [_unified(context, item) for item in x])
    if isinstance(x, Choice) and all(option is not None for _, option in x.options):
        return definite(context, x)
    return x


def _by_position(jitted: Jitted, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    try:
        bound = inspect.signature(jitted).bind(*args, **kwargs)
    except TypeError as error:
        raise Unsupported(f"a kernel cannot make this call: {error}") from None
    bound.apply_defaults()
    return list(bound.args)


def _choose(jitted: Jitted, args: Sequence[Any], is_nested: bool) -> Loop:
    """The signature that matches exactly, or else the first that the arguments convert to safely.

    numba converts the numbers that it passes to a plain function even where that loses something.
    """
    kinds = [
        x.type if isinstance(x, Array) else kind_of(x) if is_numeric(x) else None for x in args
    ]
    known = [kind for kind in kinds if kind is not None]
    strong = [kind for kind in known if isinstance(kind, Type)]

    def is_safe(kind: Kind, to: Type) -> bool:
        if is_nested or type(jitted) is Jitted:
            among = [*map(storage, known)] if isinstance(jitted, Ufunc) else []
            return can_cast(storage(kind), to, among)
        # To NumPy, a Python number has any width, unless it is of a higher kind than the arrays.
        level = _CATEGORIES[storage(kind).kind]
        if (
            isinstance(kind, Weak)
            and strong
            and level <= _CATEGORIES[storage(promote(strong)).kind]
        ):
            return level <= _CATEGORIES[to.kind]
        return can_cast(storage(kind), to, [])

    tests: list[Callable[[Kind, Type], bool]] = [is_safe]
    if not isinstance(jitted, Ufunc) or jitted.prefers_exact:
        tests.insert(0, lambda kind, to: storage(kind) == to)
    if type(jitted) is Jitted:
        tests.append(lambda kind, to: to.kind == "complex" or storage(kind).kind != "complex")
    for test in tests:
        for loop in jitted.loops:
            pairs = zip(kinds, loop.parameters, strict=False)
            ranks = zip(args, loop.parameters, strict=False) if type(jitted) is Jitted else ()
            if all(not (kind and to.type) or test(kind, to.type) for kind, to in pairs) and all(
                not to.type or getattr(x, "ndim", 0) == (to.ndim or 0) for x, to in ranks
            ):
                return loop
    given = ", ".join(describe(kind) if kind else "..." for kind in kinds)
    listed = ", ".join(map(str, jitted.loops))
    remedy = f"Convert the arguments, or add a signature. It has {listed}."
    raise Unsupported(f"no signature of this function takes ({given})", remedy)


def _as_declared(context: Context, x: Any, declared: Declared) -> Any:
    if declared.type is None or not (is_numeric(x) or isinstance(x, Array)):
        return x
    if is_numeric(x):
        return construct(context, declared.type, strengthened(context, x))
    return x if x.type == declared.type else retyped(x, declared.type, convert)


def _as_result(context: Context, x: Any, declared: Any) -> Any:
    numbers = [option for option in options_of(x) if is_numeric(option[1])]
    if isinstance(x, Choice) and numbers:
        others = [option for option in x.options if not is_numeric(option[1])]
        is_number = context.negate(context.either(*(flag for flag, _ in others)))
        # numba converts each returned value straight to a declared type.
        each = [(flag, _as_result(context, y, declared)) for flag, y in numbers]
        return choice([*others, (is_number, definite(context, choice(each)))])
    if isinstance(x, tuple):
        types = declared if isinstance(declared, tuple) else [None] * len(x)
        return rebuilt(x, [_as_result(context, *pair) for pair in zip(x, types, strict=False)])
    if not is_numeric(x):
        return x
    x = strengthened(context, x)
    return construct(context, declared, x) if isinstance(declared, Type) else x


def _call_gufunc(
    context: Context, gufunc: Gufunc, loop: Loop, args: list[Any], run: Callable[..., Any]
) -> Any:
    count, dimensions = len(gufunc.inputs), gufunc.inputs + gufunc.outputs
    if len(args) not in (count if loop.parameters else None, len(dimensions)):
        raise Unsupported(f"this function takes {plural(len(dimensions), 'argument')}")
    sizes = _core_sizes(context, dimensions, args)
    given, results = list(args), []
    for names, declared in zip(dimensions[len(args) :], loop.parameters[count:], strict=False):
        assert declared.type
        results.append(allocate(context, declared.type, [sizes[name] for name in names]))
    given += results
    for position in gufunc.updated:
        typed = astype(context, _boxed(context, args[position]), loop.parameters[position].type)
        given[position] = stored_copy(context, typed)
    ranks = [declared.ndim for declared in loop.parameters] or [None] * len(given)
    run(context, *(_boxed(context, x) if rank else x for x, rank in zip(given, ranks, strict=True)))
    results += (given[n] if dimensions[n] else given[n].get(context, [0]) for n in gufunc.updated)
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _core_sizes(
    context: Context, dimensions: Sequence[Sequence[str]], args: Sequence[Any]
) -> dict[str, Numeric]:
    """The size of each named dimension. The call raises if the arguments disagree on one."""
    sizes: dict[str, Numeric] = {
        name: int(name) for d in dimensions for name in d if name.isdecimal()
    }
    for names, x in zip(dimensions, args, strict=False):
        shape = x.shape if isinstance(x, Array) else ()
        if len(shape) != len(names) and (names or len(shape) > 1):
            reason = f"this needs an array of {plural(len(names), 'dimension')}, not {len(shape)}"
            raise Unsupported(reason, "Call it on each row, in a loop.")
        for name, size in zip(names, shape, strict=False):
            agreed = equal(context, sizes.setdefault(name, size), size)
            context.require(agreed, ValueError, f"the core dimension {name!r} has two sizes")
    return sizes


def _boxed(context: Context, x: Any) -> Any:
    """A parameter with no core dimensions, as the array of one element that numba passes."""
    if isinstance(x, Array):
        return x if x.ndim else view(x, [1], (), lambda c, _, at: [])
    x = strengthened(context, x)
    return Array(type_of(x), (1,), x, lambda c, held, at: held)
