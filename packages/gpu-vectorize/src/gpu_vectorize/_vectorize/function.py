"""The `vectorize` object.

Decorating a function should cost little, so this package imports the translator, the passes and the
targets where it first needs them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sized
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, overload

from numpy import ndarray

from gpu_vectorize._forwarding import _unpickle as _unpickle  # where older pickles look for it
from gpu_vectorize._pickles import reduced
from gpu_vectorize._python.errors import CompileError
from gpu_vectorize._python.functions import Function, parse
from gpu_vectorize._vectorize.arrays.slots import fill
from gpu_vectorize._vectorize.axes import call_along, call_by_name
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.memo import Memo
from gpu_vectorize._vectorize.calls.options import (
    Options,
    call_keywords,
    parse_excluded,
    parse_identity,
    parse_otypes,
    parse_type,
)
from gpu_vectorize._vectorize.calls.signature import parse_signature
from gpu_vectorize._vectorize.calls.specializer import (
    SCALARS,
    Specializer,
    constant_key,
    is_compiled_in,
)
from gpu_vectorize._vectorize.calls.templates import ARRAY_CLASSES
from gpu_vectorize._vectorize.dispatch import dispatch, is_lazy, is_under_dynamo
from gpu_vectorize._vectorize.inspection import inspect_stage
from gpu_vectorize._vectorize.methods import UfuncMethods
from gpu_vectorize._vectorize.shortcut import Shortcut, make_shortcut, templates_of
from gpu_vectorize._vectorize.tracebacks import for_the_user, short_traceback

if TYPE_CHECKING:
    from gpu_vectorize._python.snapshots import Snapshot

_MOST_SHORTCUTS = 512
_MOST_SNAPSHOTS = 32


class _Arithmetic(Protocol):
    def __mul__(self, other: Any, /) -> Any: ...


# What no function is. If a function matched both overloads of a call, its result would be `Any`.
_Operand: TypeAlias = _Arithmetic | Sized


class vectorize(UfuncMethods):
    """Compile a function of scalars into a function of arrays that gives NumPy's answers.

    Use it as a call or as a decorator, with or without options. The function is compiled when it is
    first called with each set of dtypes, and again if a global that it reads has changed.

    - `otypes`: the dtype of each output, as a list or a string of type codes. By default they
      follow from NumPy's promotion rules.
    - `doc`: a docstring, in place of the function's own.
    - `excluded`: the names or positions of arguments that are passed whole and not broadcast.
    - `cache`: whether to keep machine code on disk for other processes.
    - `signature`: core dimensions, such as `(n),(n)->()`.
    - `fastmath`: whether float arithmetic may be reassociated and contracted.
    - `identity`: the number that `reduce` starts from.
    """

    def __new__(cls, pyfunc: Any = None, *args: Any, **options: Any) -> Any:
        if pyfunc is None:
            return lambda pyfunc: cls(pyfunc, *args, **options)
        return super().__new__(cls)

    def __init__(
        self,
        pyfunc: Callable[..., Any] | Function | None = None,
        otypes: str | Iterable[Any] | None = None,
        doc: str | None = None,
        excluded: Iterable[int | str] | None = None,
        cache: bool = False,
        signature: str | None = None,
        fastmath: bool = False,
        identity: complex | None = None,
    ) -> None:
        if isinstance(pyfunc, Function):
            self.function, self.pyfunc = pyfunc, None
        elif callable(pyfunc):
            self.function, self.pyfunc = short_traceback(parse)(pyfunc), pyfunc
            functools.update_wrapper(self, pyfunc, updated=())
        else:
            raise TypeError(
                f"vectorize takes a function, not {type(pyfunc).__name__}. Types follow from the "
                "arguments of each call, so list none; for source text, use from_source"
            )
        self.__name__ = self.function.name
        self.__doc__ = self.function.doc if doc is None else doc
        self.__signature__ = self.function.signature
        self._clashes = [
            (name, position)
            for position, name in enumerate(self.function.signature.parameters)
            if name in ("out", "where")
        ]
        self._keywords = call_keywords(self.function)
        self.identity = parse_identity(identity)
        self.result_types = parse_otypes(otypes)
        self._signature, self.is_elementwise = signature, signature is None
        options = Options(
            self.result_types,
            parse_excluded(excluded, self.function),
            None if signature is None else parse_signature(signature),
            bool(cache),
            bool(fastmath),
        )
        self._specializer = Specializer(self.function, options)
        self._shortcuts: Memo[Shortcut] = Memo(_MOST_SHORTCUTS)
        self._snapshots: Memo[tuple[vectorize, Snapshot, object]] = Memo(_MOST_SNAPSHOTS)
        self._reducers = {}

    # To a type checker `vectorize(fastmath=True)` is an instance, and decorating is a call of it.
    @overload
    def __call__(self, pyfunc: Callable[..., Any], /) -> vectorize: ...
    @overload
    def __call__(self, operand: _Operand = ..., /, **keywords: Any) -> Any: ...
    @overload
    def __call__(self, first: Any, second: Any, /, *more: Any, **keywords: Any) -> Any: ...
    def __call__(self, /, *args: Any, out: Any = None, where: Any = True, **kwargs: Any) -> Any:
        """Apply the function to each element of the broadcast arguments.

        `out` is an array to write to, or a tuple with an array or None for each output. Where
        `where` is false the function is not run: `out` keeps its values, and a new output is zero.
        `dtype` is the type to compute in. With a signature, `axis`, `axes` and `keepdims` say where
        the core dimensions are, and `dim` names them in xarray objects. A function's own parameter
        of one of these five names comes first.
        """
        # This is most of the cost of a small call, so it is written out in one piece.
        key: tuple[Any, ...] = ()
        operands, is_plain, has_keywords = args, where is True, False
        if kwargs:
            has_keywords = any(name in self._keywords for name in kwargs)
            key, operands = tuple(kwargs), (*args, *kwargs.values())
        if out is not None:
            key += (len(operands),)
            operands += out if type(out) is tuple else (out,)
        for operand in operands:
            if type(operand) is ndarray:
                key += (operand.dtype, operand.shape, operand.strides)
            elif type(operand) in SCALARS:
                key += (SCALARS[type(operand)],)
            elif (
                not is_under_dynamo()
                and (known := ARRAY_CLASSES.get(type(operand)))
                and (layout := known.key(operand))
            ):
                key += layout
            else:
                is_plain = False
                break
        if is_plain and not has_keywords:
            shortcut = self._shortcuts.get(key)
            if shortcut is not None and (result := shortcut(*operands)) is not None:
                return result

        try:
            if has_keywords:
                return self._call_with_keywords(args, kwargs, out, where)
            call = self._bundle(args, kwargs, out, where)
            proceed = functools.partial(self._learn, key) if is_plain else self._dispatch
            return _run(self._specializer, call, proceed)
        except CompileError as error:
            __tracebackhide__ = True
            raise for_the_user(error) from None

    def _call_with_keywords(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, where: Any
    ) -> Any:
        keywords = {name: kwargs.pop(name) for name in self._keywords if name in kwargs}
        call, dtype = self._bundle(args, kwargs, out, where), keywords.pop("dtype", None)
        function = self if dtype is None else functools.partial(self, dtype=dtype)
        if (dim := keywords.pop("dim", None)) is not None:
            if keywords:
                raise TypeError(f"give dim or {' and '.join(keywords)}, not both")
            return call_by_name(function, self._specializer, call, dim)
        if keywords:
            return call_along(function, self._specializer, call, **keywords)
        if dtype is None:
            return call.forward(self)
        specializer = self._specializer.converting(parse_type(dtype))
        return _run(specializer, call, functools.partial(self._dispatch, dtype=dtype))

    def _sibling(self, pyfunc: Callable[..., Any], signature: str) -> vectorize:
        options = self._specializer.options
        return vectorize(
            pyfunc, cache=options.cache, signature=signature, fastmath=options.fastmath
        )

    def _dispatch(self, call: Call, dtype: Any = None) -> Any:
        own, call = self._as_of_now(call) if any(map(is_lazy, call.operands)) else (self, call)
        if dtype is None:
            return dispatch(own, own._specializer, call)
        specializer = own._specializer.converting(parse_type(dtype))
        return dispatch(functools.partial(own, dtype=dtype), specializer, call)

    def _as_of_now(self, call: Call) -> tuple[vectorize, Call]:
        """This function and a call of it, which later changes to globals do not reach."""
        from gpu_vectorize._python.snapshots import take_snapshot

        excludes = self._specializer.excludes(len(call.values), call.names)
        positions = [
            n
            for n, x in enumerate(call.values)
            if is_compiled_in(x, excludes[n]) and not is_lazy(x)
        ]
        constants = tuple(call.values[n] for n in positions)
        entry = self._snapshots.get(key := constant_key(constants))
        if entry is None or not entry[1].is_current():
            snapshot = take_snapshot(self.function, constants)
            copy = vectorize(snapshot.function, *self._options())
            # The entry holds the constants, so that no other object can take their ids.
            entry = self._snapshots.keep(key, (copy, snapshot, constants))
        return entry[0], fill(call, positions, entry[1].values)

    def _options(self) -> tuple[Any, ...]:
        """The arguments of `vectorize` after the function."""
        otypes, excluded, _, cache, fastmath, *_ = self._specializer.options
        listed = sorted(excluded, key=str)  # the same function should pickle as the same bytes
        return otypes, self.__doc__, listed, cache, self._signature, fastmath, self.identity

    def _learn(self, key: Hashable, call: Call) -> Any:
        if (templates := templates_of(call)) is None:
            return self._dispatch(call)
        outcome = call.execute(self._specializer, templates.library)
        if shortcut := make_shortcut(call, outcome, templates):
            self._shortcuts.keep(key, shortcut)
        if templates.attach:
            return templates.attach(outcome.routine, outcome.operands, outcome.outputs)
        return call.result(outcome)

    def _bundle(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, where: Any) -> Call:
        for name, position in self._clashes:
            if position >= len(args) and (out is not None if name == "out" else where is not True):
                raise TypeError(
                    f"{name}= is an option of the call; pass {self.__name__}'s own parameter "
                    f"{name!r} by position, or rename it"
                )
        return Call((*args, *kwargs.values()), tuple(kwargs), out, where)

    @short_traceback
    def inspect(self, *dtypes: Any, stage: str = "ir", arch: str = "sm_90") -> str:
        """The code for contiguous arguments of these dtypes, as text. It needs no GPU.

        `stage` is `ir`, `llvm` or `asm` for this processor, or `ptx` for the GPU named by `arch`.
        An example argument, such as an array or a Python number, may stand in for a dtype. If all
        are examples, the code is that call's, and the stage `plan` says how it will run, and why.
        """
        return inspect_stage(self._specializer, dtypes, stage, arch)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(vectorize, self.function, *self._options())

    def __copy__(self) -> vectorize:
        """Like a function, it is its own copy. Copying by pickle would freeze its globals."""
        return self

    def __deepcopy__(self, memo: object) -> vectorize:
        return self

    def __repr__(self) -> str:
        return f"<vectorized {self.__name__}{self.__signature__}>"


@short_traceback
def from_source(
    source: str,
    otypes: str | Iterable[Any] | None = None,
    doc: str | None = None,
    excluded: Iterable[int | str] | None = None,
    cache: bool = False,
    signature: str | None = None,
    fastmath: bool = False,
    identity: complex | None = None,
) -> vectorize:
    """`vectorize` for the text of a `lambda` or a `def`, with `np` and `math` in scope.

    The text is compiled, and never run by Python.
    """
    from gpu_vectorize._python.syntax.text import parse_source

    if not isinstance(source, str):
        raise TypeError(f"from_source takes text, not {type(source).__name__}; use vectorize")
    options = otypes, doc, excluded, cache, signature, fastmath, identity
    return vectorize(parse_source(source), *options)


def _run(specializer: Specializer, call: Call, proceed: Callable[[Call], Any]) -> Any:
    if not (is_under_dynamo() or "torch._dynamo" in sys.modules):
        return proceed(call)
    import gpu_vectorize._vectorize.arrays.torch.dynamo as dynamo

    return dynamo.intercept(specializer, call, proceed)
