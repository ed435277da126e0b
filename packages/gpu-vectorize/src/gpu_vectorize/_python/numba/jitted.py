"""Functions that were written for numba, and numba's own objects as a kernel sees them.

numba is never imported here. An object of numba's can exist only if the user has imported it.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gpu_vectorize._ir import Type
from gpu_vectorize._python.numba.signatures import Loop, declared_by, parse_loop

Dimensions: TypeAlias = tuple[tuple[str, ...], ...]


@dataclass(frozen=True, eq=False)
class Jitted:
    """A function with numba's type rules, as `njit` makes one.

    `loops` are its signatures, if it was given any, and `locals` the types fixed for variables.
    Without an `error_model` it has that of the numba function which calls it, or else "python".
    """

    function: Any
    loops: tuple[Loop, ...] = ()
    locals: Mapping[str, Type] = field(default_factory=dict)
    fastmath: bool = False
    error_model: str | None = None

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Being callable lets `inspect` and `functools.partial` take it for a function."""
        raise TypeError("this function runs only as a kernel")


@dataclass(frozen=True, eq=False)
class Ufunc(Jitted):
    """A function of numbers that takes arrays too, as `numba.vectorize` makes one.

    With numba's default target it takes the first safe signature, even if a later one is exact.
    """

    prefers_exact: bool = False


@dataclass(frozen=True, eq=False)
class Gufunc(Jitted):
    """A function that fills its last parameters, as `numba.guvectorize` makes one.

    If it `returns` them instead, they are followed by its own copy of each input in `updated`.
    """

    inputs: Dimensions = ()
    outputs: Dimensions = ()
    returns: bool = False
    updated: tuple[int, ...] = ()

    @property
    def __signature__(self) -> inspect.Signature:
        parameters = [*inspect.signature(self.function).parameters.values()]
        return inspect.Signature(parameters[: len(self.inputs)] if self.returns else parameters)


@dataclass(frozen=True, eq=False)
class Stencil(Jitted):
    """A function of an element's neighbours, with the options of `numba.stencil`."""

    neighborhood: tuple[tuple[int, int], ...] = ()
    cval: complex = 0
    standard_indexing: tuple[str, ...] = ()


def settings_of(options: Mapping[str, Any], locals_: Mapping[str, Any]) -> dict[str, Any]:
    """The `locals` and `fastmath` that numba's options stand for."""
    types = {name: declared_by(type_) for name, type_ in locals_.items()}
    flags = options.get("fastmath", False)
    is_listed = isinstance(flags, set | frozenset | dict)  # ours needs both of these
    return {
        "locals": {name: each.type for name, each in types.items() if each.type and not each.ndim},
        "fastmath": "fast" in flags or {"reassoc", "contract"} <= {*flags}
        if is_listed
        else bool(flags),
    }


def from_numba(x: Any) -> Any:
    """Our counterpart of a function or a type of numba's. Anything else is returned as it is."""
    home = x.__module__ if isinstance(x, type) or inspect.isfunction(x) else type(x).__module__
    if not str(home).startswith("numba."):
        return x
    kinds = {cls.__name__ for cls in type(x).__mro__}
    if "Dispatcher" in kinds:
        listed = () if x._can_compile else x.nopython_signatures
        settings, model = settings_of(x.targetoptions, x.locals), x.targetoptions.get("error_model")
        return Jitted(x.py_func, tuple(map(parse_loop, listed)), **settings, error_model=model)
    if kinds & {"DUFunc", "GUFunc"}:
        inner = x._dispatcher
        loops = tuple(parse_loop(each.signature) for each in inner.overloads.values() if x._frozen)
        settings = settings_of(inner.targetoptions, inner.locals)
        if "DUFunc" in kinds:
            return Ufunc(inner.py_func, loops, **settings)
        inputs, outputs = tuple(x.gufunc_builder.sin), tuple(x.gufunc_builder.sout)
        return Gufunc(inner.py_func, loops, **settings, inputs=inputs, outputs=outputs)
    if "StencilFunc" in kinds:
        return Stencil(x.kernel_ir.func_id.func, **x.options)
    if kinds & {"Number", "Boolean"} and (type_ := declared_by(x).type):
        return type_.dtype.type
    return _COUNTERPARTS.get(getattr(x, "__name__", ""), x)


_COUNTERPARTS: dict[str, Any] = {"prange": range, "literal_unroll": tuple}
