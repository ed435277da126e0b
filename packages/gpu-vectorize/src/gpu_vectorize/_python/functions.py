"""What can be compiled: any callable that comes down to functions whose source is known."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, type_named
from gpu_vectorize._python.errors import CompileError
from gpu_vectorize._python.generators import random_name
from gpu_vectorize._python.numba.jitted import Jitted, from_numba
from gpu_vectorize._python.source import FunctionNode, Syntax, syntax_of

_WRAPPERS = (functools.partial, MethodType, functools._lru_cache_wrapper)


@dataclass(eq=False)
class Definition:
    """A function that exists only as source, with the values of its globals and defaults."""

    syntax: Syntax
    namespace: dict[str, Any] = field(default_factory=dict)
    defaults: tuple[Any, ...] = ()
    keyword_defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def __signature__(self) -> inspect.Signature:
        return signature_of(self.syntax.node, self.defaults, self.keyword_defaults)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Being callable lets `inspect` and `functools.partial` take it for a function."""
        raise TypeError("a function that was made from text runs only as a kernel")


@dataclass(eq=False)
class Function:
    """A callable to compile. It pickles as source text and the values that the text names.

    A snapshot has `pinned` attributes: each an owner, a name, and the value that it had.
    """

    target: Any
    name: str
    doc: str | None
    pinned: tuple[tuple[Any, str, Any], ...] = ()

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return _signature(self.target)

    def __reduce__(self) -> tuple[Any, ...]:
        detach = Detacher().detach
        return Function, (detach(self.target), self.name, self.doc, detach(self.pinned))


class Vectorized:
    """A vectorized function. A kernel that calls one inlines it and casts to `result_types`."""

    function: Function
    result_types: tuple[Type, ...] | None
    is_elementwise = False  # whether it was written for numbers, and has no signature


class Inlined(Vectorized):
    """What a kernel needs of a vectorized function that it calls."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Being callable lets `functools.partial` take it for a function."""
        raise TypeError("this function runs only inside a kernel")


def parse(target: Any) -> Function:
    """Prepare a callable for `translate`. Its source is read now, in case the file changes."""
    if not callable(target):
        raise TypeError(f"expected a function, not {type(target).__name__}")
    if isinstance(target, Vectorized):
        return Function(target, target.function.name, target.function.doc)
    described, target = target, from_numba(target)
    inner = innermost(target)
    if is_users(inner):
        syntax_of(inner)
    described = inner if isinstance(described, functools.partial | Jitted) else described
    name = getattr(described, "__name__", None) or getattr(inner, "__name__", "kernel")
    return Function(target, name, described.__doc__)


def innermost(target: Any) -> Any:
    """The function that a callable comes down to."""
    if isinstance(target, Vectorized):
        return innermost(target.function.target)
    if isinstance(jitted := from_numba(target), Jitted):
        return innermost(jitted.function)
    partial = unwrap(target)
    return innermost(partial.func) if partial else target


def is_users(target: Any) -> bool:
    """Whether this is a Python function to read, and not one of NumPy's own."""
    return isinstance(target, FunctionType) and str(target.__module__).partition(".")[0] != "numpy"


def unwrap(target: Any) -> functools.partial[Any] | None:
    """The simpler callable, with some arguments given, that a wrapper stands for."""
    if isinstance(target, functools.partial):
        return target
    if isinstance(target, MethodType) and not random_name(target):
        return functools.partial(target.__func__, target.__self__)
    if isinstance(target, np.vectorize):
        return functools.partial(target.pyfunc)
    if isinstance(target, functools._lru_cache_wrapper):
        return functools.partial(target.__wrapped__)
    method = type(target).__call__
    if is_users(method) and not isinstance(target, Vectorized | Definition | Jitted):
        return functools.partial(method, target)
    return None


def signature_of(
    node: FunctionNode, defaults: tuple[Any, ...], keyword_defaults: dict[str, Any]
) -> inspect.Signature:
    """The parameters of a `def` or `lambda`, given the values of its defaults."""
    kinds, given = inspect.Parameter, node.args
    positional = [argument.arg for argument in (*given.posonlyargs, *given.args)]
    values = dict(zip(reversed(positional), reversed(defaults), strict=False)) | keyword_defaults
    groups = (
        (kinds.POSITIONAL_ONLY, given.posonlyargs),
        (kinds.POSITIONAL_OR_KEYWORD, given.args),
        (kinds.VAR_POSITIONAL, [given.vararg] if given.vararg else []),
        (kinds.KEYWORD_ONLY, given.kwonlyargs),
        (kinds.VAR_KEYWORD, [given.kwarg] if given.kwarg else []),
    )
    return inspect.Signature(
        [
            inspect.Parameter(argument.arg, kind, default=values.get(argument.arg, kinds.empty))
            for kind, arguments in groups
            for argument in arguments
        ]
    )


def _signature(target: Any) -> inspect.Signature:
    if isinstance(target, Vectorized):
        return target.function.signature
    if isinstance(target, np.ufunc):
        names = ["x"] if target.nin == 1 else [f"x{n + 1}" for n in range(target.nin)]
        return inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in names]
        )
    try:
        return inspect.signature(target.pyfunc if isinstance(target, np.vectorize) else target)
    except ValueError:
        return inspect.signature(lambda *args: None)


@dataclass
class _Module:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.name,)


@dataclass
class _Member:
    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_Module(self.module), self.name)


class Detacher:
    """Copies a value, with functions as `Definition`s, so that another process can load it."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def detach(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, ModuleType):
            return _Module(value.__name__)
        if member := random_name(value):
            return _Member(*member)
        if type(value) in (tuple, list):
            return type(value)(map(self.detach, value))
        if type(value) is dict:
            return {key: self.detach(item) for key, item in value.items()}
        if isinstance(jitted := from_numba(value), Jitted):
            return replace(jitted, function=self.detach(jitted.function))
        if isinstance(value, Definition):
            return self._define(value, value)
        if isinstance(value, np.vectorize):
            types = tuple(type_named(np.dtype(code).name) for code in value.otypes or "")
            return self._inline(value, value.pyfunc, types or None)
        if is_users(value) and not str(value.__module__).startswith("scipy.special"):
            # One that cannot be compiled may never be called, so it is left to pickle by name.
            with contextlib.suppress(CompileError, SyntaxError):
                return self._define(value, self._read(value))
        elif isinstance(value, _WRAPPERS) and (partial := unwrap(value)) is not None:
            args, keywords = self.detach(partial.args), self.detach(partial.keywords)
            return functools.partial(self.detach(partial.func), *args, **keywords)
        return value

    def _inline(self, original: object, target: Any, result_types: Any) -> Inlined:
        copy = self._copies[id(original)] = Inlined()
        copy.function, copy.result_types = Function(self.detach(target), "", None), result_types
        copy.is_elementwise = getattr(original, "is_elementwise", True)
        return copy

    def _read(self, function: FunctionType) -> Definition:
        """A function with the values that its globals and its closure have now."""
        namespace = dict(function.__globals__)
        for name, cell in cells_of(function).items():
            with contextlib.suppress(ValueError):  # an empty cell
                namespace[name] = cell.cell_contents
        defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
        return Definition(syntax_of(function), namespace, *defaults)

    def _define(self, original: object, definition: Definition) -> Definition:
        copy = self._copies[id(original)] = Definition(definition.syntax)
        needed = sorted(definition.syntax.outer_names() & definition.namespace.keys())
        copy.namespace = {name: self.detach(definition.namespace[name]) for name in needed}
        copy.defaults = self.detach(definition.defaults)
        copy.keyword_defaults = self.detach(definition.keyword_defaults)
        return copy


def cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
