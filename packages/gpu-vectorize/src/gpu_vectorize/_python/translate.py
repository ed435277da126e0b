"""From a function and the kinds of its arguments to a kernel."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

from gpu_vectorize._ir import ArrayType, Kernel, Type, f64
from gpu_vectorize._passes.random_streams import add_stream
from gpu_vectorize._python.arrays.array import Array, allocate, as_output, from_parameter
from gpu_vectorize._python.arrays.strides import layout_of
from gpu_vectorize._python.control.buffers import Buffer, UnknownShape
from gpu_vectorize._python.control.context import Context, Unreachable
from gpu_vectorize._python.control.facts import Facts
from gpu_vectorize._python.control.guards import Guards
from gpu_vectorize._python.control.values import options_of
from gpu_vectorize._python.errors import CompileError, Place, ShapeError
from gpu_vectorize._python.functions import Definition, Function, innermost, is_users
from gpu_vectorize._python.kinds import ArgumentKind, Constant, Strided
from gpu_vectorize._python.library.table import adopt
from gpu_vectorize._python.source import FLATTEN, TOO_DEEP, syntax_of
from gpu_vectorize._python.syntax.frame import as_results, call
from gpu_vectorize._python.ufuncs import (
    ANY_TYPE,
    Scalar,
    Unsupported,
    Weak,
    convert,
    kind_of,
    storage,
)

Dims: TypeAlias = Sequence[str]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Translation:
    """A kernel whose parameters are the arguments and then `buffers`.

    `outputs` has, for each returned value, the type of the kernel's next result or else a buffer.
    Those come first in `buffers`. `is_current()` is false once anything that was read has changed.
    A kernel that `draws` random numbers takes its stream's number after the arguments.
    """

    kernel: Kernel
    is_tuple: bool
    outputs: tuple[Type | Buffer, ...]
    buffers: tuple[Buffer, ...]
    is_current: Callable[[], bool]
    draws: bool


def translate(
    function: Function,
    args: Sequence[ArgumentKind],
    kwargs: Mapping[str, ArgumentKind] = MappingProxyType({}),
    *,
    otypes: Sequence[Type] | None = None,
    input_dims: Sequence[Dims] = (),
    output_dims: Sequence[Dims] | None = None,
    fastmath: bool = False,
) -> Translation:
    """Translate one call. A signature names the core dimensions of each argument and output.

    This raises `LayoutNeeded` if the arrays' kinds must be `Strided`.
    """

    def attempt(context: Context) -> Translation:
        return _attempt(context, function, args, kwargs, otypes, input_dims, output_dims)

    return _until_stable(function, attempt, fastmath=fastmath)


def written_arguments(function: Function, args: Sequence[ArgumentKind]) -> set[int]:
    """The positions of the arrays that a call assigns into."""
    written: set[int] = set()

    def watched(context: Context, position: int, kind: ArgumentKind) -> Any:
        x = _argument(context, Strided.row_major(kind) if isinstance(kind, ArrayType) else kind, "")
        return replace(x, write=lambda *_: written.add(position)) if isinstance(x, Array) else x

    def attempt(context: Context) -> None:
        with contextlib.suppress(Unreachable):
            call(
                context, function.target, [watched(context, *each) for each in enumerate(args)], {}
            )

    _until_stable(function, attempt, fastmath=False)
    return written


def _until_stable(function: Function, attempt: Callable[[Context], _T], *, fastmath: bool) -> _T:
    """Repeat an attempt at translation for as long as it learns something that it needed sooner."""
    facts = Facts()
    while True:
        known = facts.copy()
        context = Context(function.name, facts, fastmath=fastmath)
        context.guards = Guards(function.pinned)
        try:
            outcome = attempt(context)
        except (CompileError, Unsupported, RecursionError) as error:
            if facts == known:
                raise _placed(error, function) from None
        else:
            facts.stored |= context.hazards.sites
            if facts == known:
                return outcome


def _placed(error: Exception, function: Function) -> CompileError:
    if isinstance(error, CompileError):
        return error
    if isinstance(error, Unsupported):
        kind = ShapeError if isinstance(error, UnknownShape) else CompileError
        return kind(error.reason, error.remedy, _place(function))
    return CompileError(TOO_DEEP, FLATTEN, _place(function))


def _attempt(
    context: Context,
    function: Function,
    args: Sequence[ArgumentKind],
    kwargs: Mapping[str, ArgumentKind],
    otypes: Sequence[Type] | None,
    input_dims: Sequence[Dims],
    output_dims: Sequence[Dims] | None,
) -> Translation:
    core_ndims = None if output_dims is None else [*map(len, output_dims)]
    parameters = function.signature.parameters.values()
    names = iter([p.name for p in parameters if p.kind < inspect.Parameter.VAR_POSITIONAL])
    labels = [*(next(names, "") for _ in args), *kwargs]
    given = list(map(functools.partial(_argument, context), [*args, *kwargs.values()], labels))
    context.line = str(_place(function))

    # The caller has made sure that dimensions of one name are equal, so one value serves for them.
    sizes: dict[str, Any] = {}
    for n, (x, dims) in enumerate(zip(given, input_dims, strict=False)):
        if dims and isinstance(x, Array):
            given[n] = replace(x, shape=tuple(map(sizes.setdefault, dims, x.shape)))
    positional, named = given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True))
    shapes = [
        [int(name) if name.isdecimal() else sizes.get(name) for name in dims]
        for dims in output_dims or ()
    ]
    try:
        result = call(context, function.target, positional, named)
        if all(option is None for _, option in options_of(result)):
            raise Unsupported("this function returns nothing", "Add a `return` statement.")
        context.line = str(_place(function))
        if core_ndims is not None and len(core_ndims) == 1 and core_ndims[0]:
            (result,) = as_results(context, (result,), otypes)  # a tuple is one array
        else:
            result = as_results(context, result, otypes)
    except Unreachable:
        result = _stand_ins(context, otypes, shapes)
    items = result if isinstance(result, tuple) else (result,)
    _check_dimensions([x.ndim if isinstance(x, Array) else 0 for x in items], core_ndims)
    outputs: list[Type | Buffer] = []
    results = []
    for x, declared in zip(items, shapes or [[]] * len(items), strict=True):
        if isinstance(x, Array):
            whole = x if x.buffer and x.buffer not in outputs else as_output(context, x, declared)
            assert whole.buffer
            outputs.append(whole.buffer)
        else:
            results.append(convert(context, x, storage(kind_of(x))).value)
            outputs.append(results[-1].type)
    buffers = tuple(dict.fromkeys(x for x in (*outputs, *context.buffers) if isinstance(x, Buffer)))
    context.arguments.extend(buffer.parameter for buffer in buffers)
    kernel, is_tuple = context.finish(results), isinstance(result, tuple)
    if is_random := context.draws > 0:
        kernel = add_stream(kernel, len(kernel.arguments) - len(buffers))
    is_current = context.guards.compile()
    return Translation(kernel, is_tuple, tuple(outputs), buffers, is_current, is_random)


def _argument(context: Context, kind: ArgumentKind, name: str) -> Any:
    if isinstance(kind, Constant):
        return adopt(context, kind.value)
    if isinstance(kind, ArrayType):
        context.knows_layouts = False
        return from_parameter(context, context.parameter(kind, name), kind)
    if isinstance(kind, Strided):
        array = from_parameter(context, context.parameter(kind.declared, name), kind.declared)
        return replace(array, known_layout=layout_of(context, array.shape, kind))
    number = Scalar.of(context.parameter(storage(kind), name), weak=isinstance(kind, Weak))
    return replace(number, must_fit=ANY_TYPE)


def _stand_ins(context: Context, otypes: Sequence[Type] | None, shapes: list[list[Any]]) -> Any:
    """Results for a function that always raises. None is a size that the signature leaves open."""
    shapes = shapes or [[]] * len(otypes or [f64])
    zeros = [
        allocate(context, type_, [1 if size is None else size for size in shape])
        if shape
        else convert(context, 0, type_)
        for type_, shape in zip(otypes or [f64] * len(shapes), shapes, strict=False)
    ]
    return tuple(zeros) if len(zeros) > 1 else zeros[0]


def _check_dimensions(found: Sequence[int], declared: Sequence[int] | None) -> None:
    if not found:
        raise Unsupported("this function returns an empty tuple")
    if declared is None and any(found):
        remedy = 'Return numbers, or describe the array with a `signature` such as "(n)->(n)".'
        raise Unsupported("this function returns an array or a nested tuple", remedy)
    if declared is not None and list(found) != list(declared):
        have, want = (", ".join(map(str, ndims)) for ndims in (found, declared))
        raise Unsupported(f"the results have {have} dimensions, but the signature says {want}")


def _place(function: Function) -> Place:
    target = innermost(function.target)
    if not (isinstance(target, Definition) or is_users(target)):
        return Place(f"<{function.name}>", 1)
    syntax = target.syntax if isinstance(target, Definition) else syntax_of(target)
    return syntax.place(syntax.node)
