"""What `numba_compat`'s decorators make: numba's calling conventions around a `vectorize`."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from gpu_vectorize._ir import ArrayType, Type
from gpu_vectorize._pickles import reduced
from gpu_vectorize._python.errors import CompileError
from gpu_vectorize._python.functions import Function, Vectorized, parse
from gpu_vectorize._python.kinds import Constant
from gpu_vectorize._python.numba.jitted import Gufunc, Jitted, Ufunc, settings_of
from gpu_vectorize._python.numba.signatures import Declared, Loop, parse_loop
from gpu_vectorize._python.translate import written_arguments
from gpu_vectorize._vectorize.calls.signature import parse_signature
from gpu_vectorize._vectorize.calls.specializer import describe
from gpu_vectorize._vectorize.function import vectorize
from gpu_vectorize._vectorize.tracebacks import for_the_user, short_traceback
from graph_protocol._support import did_you_mean, plural

_TARGETS = ("cpu", "parallel", "cuda")
_OPTIONS = (
    *("identity", "fastmath", "cache", "locals", "writable_args", "target"),
    # These choose how numba compiles, and mean nothing here.
    *("nopython", "forceobj", "boundscheck", "nogil", "parallel", "error_model", "looplift"),
    *("is_dynamic", "inline", "forceinline", "debug"),
)


class PortOptions(NamedTuple):
    """`settings` are further fields of a `Jitted`."""

    loops: tuple[Loop, ...]
    settings: Mapping[str, Any]
    cache: bool
    identity: Any
    writable: tuple[int | str, ...]
    target: str


def parse_options(signatures: Any, options: Mapping[str, Any]) -> PortOptions:
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"there is no option {name!r}{did_you_mean(name, _OPTIONS)}")
    if (target := options.get("target", "cpu")) not in _TARGETS:
        raise ValueError(f"there is no target {target!r}; choose one of {', '.join(_TARGETS)}")
    is_one = isinstance(signatures, str) or hasattr(signatures, "return_type")
    listed = [*map(parse_loop, [signatures] if is_one else signatures or ())]
    loops = tuple(loop for loop in listed if all(each.type for each in loop.parameters))
    if listed and not loops:
        raise TypeError("kernels take numbers and arrays of them, and no signature has only those")
    identity = options.get("identity")
    return PortOptions(
        loops,
        settings_of(options, options.get("locals", {})),
        bool(options.get("cache")),
        None if identity == "reorderable" else identity,
        tuple(options.get("writable_args", ())),
        target,
    )


class _Ported(Vectorized):
    """The attributes of a ufunc. `nin` and `nout` count the inputs and the outputs."""

    result_types = None
    __call__: Callable[..., Any]
    nin: int
    nout: int

    def __init__(self, function: Function, options: PortOptions) -> None:
        self.function, self._options = function, options
        self.__name__, self.__doc__ = function.name, function.doc
        self.__signature__, self.identity = function.signature, options.identity

    @classmethod
    def _around(cls, pyfunc: Any, make: Callable[..., Jitted], options: PortOptions) -> Self:
        plain = parse(pyfunc)
        inner = plain.target.function if isinstance(plain.target, Jitted) else plain.target
        target = make(inner, options.loops, **options.settings)
        ported = cls(Function(target, plain.name, plain.doc), options)
        for loop in options.loops:
            try:
                plain.signature.bind(*loop.parameters)
            except TypeError as error:
                raise TypeError(
                    f"{plain.name} does not fit the signature {loop}: {error}"
                ) from None
        functools.update_wrapper(ported, pyfunc, updated=())
        return ported

    @property
    def nargs(self) -> int:
        return self.nin + self.nout

    @property
    def types(self) -> list[str]:
        """Each signature in NumPy's type codes, such as `dd->d`."""

        def codes(loop: Loop) -> str:
            types = [*(each.type for each in loop.parameters), loop.result][: self.nargs]
            text = "".join(each.dtype.char if isinstance(each, Type) else "" for each in types)
            return f"{text[: self.nin]}->{text[self.nin :]}"

        return [*map(codes, self._options.loops)]

    @property
    def ntypes(self) -> int:
        return len(self._options.loops)

    def _split(self, args: tuple[Any, ...], out: Any) -> tuple[tuple[Any, ...], Any]:
        """The inputs and `out`, since the outputs may follow the inputs."""
        if not self.nin <= len(args) <= self.nargs or (len(args) > self.nin and out is not None):
            takes = f"{plural(self.nin, 'input')} and {plural(self.nout, 'output')}"
            raise TypeError(f"{self.__name__} takes {takes}, but was given {len(args)} arguments")
        outs = args[self.nin :]
        return args[: self.nin], (*outs, *[None] * (self.nargs - len(args))) if outs else out

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(type(self), self.function, self._options)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<vectorized {self.__name__}{self.__signature__}, with numba's types>"


class PortedUfunc(_Ported):
    """A function of scalars. It has the calls and the methods of `gpu_vectorize.vectorize`."""

    nout, signature = 1, None

    def __init__(self, function: Function, options: PortOptions) -> None:
        super().__init__(function, options)
        loops, parameters = options.loops, function.signature.parameters
        self.nin = len(loops[0].parameters if loops else parameters)
        compiled = vectorize(function, cache=options.cache, identity=options.identity)
        self._compiled, self.inspect, self.outer = compiled, compiled.inspect, compiled.outer
        self.reduce, self.accumulate = compiled.reduce, compiled.accumulate

    @classmethod
    @short_traceback
    def of(cls, pyfunc: Any, options: PortOptions) -> PortedUfunc:
        make = functools.partial(Ufunc, prefers_exact=options.target != "cpu")
        return cls._around(pyfunc, make, options)

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """numba asks for this when its own code calls the function, and gets its own ufunc."""
        numba, ufunc = sys.modules.get("numba"), self.function.target
        if numba is None or not inspect.isfunction(ufunc.function):
            raise AttributeError("_numba_type_")
        listed = [f"{loop.result.dtype if loop.result else ''}{loop}" for loop in ufunc.loops]
        theirs = numba.vectorize(listed, fastmath=ufunc.fastmath)(ufunc.function)
        self._numbas = numba.njit(lambda *args: theirs(*args))  # which its type holds only weakly
        return numba.typeof(self._numbas)

    def __call__(self, /, *args: Any, out: Any = None, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if len(args) > self.nin:
            args, out = self._split(args, out)
        try:
            return self._compiled(*args, out=out, **keywords)
        except CompileError as error:
            raise for_the_user(error) from None


class PortedGufunc(_Ported):
    """A function of arrays that fills its output parameters.

    A kernel never writes to its arguments. So an input that the function assigns into becomes one
    more output, which starts as a copy, and which is copied back after the call.
    """

    def __init__(self, function: Function, options: PortOptions) -> None:
        super().__init__(function, options)
        self._gufunc: Gufunc = function.target
        self.nin, self.nout = len(self._gufunc.inputs), len(self._gufunc.outputs)
        self.signature = _layout(self._gufunc.inputs, self._gufunc.outputs)
        self._compiled: dict[tuple[Loop, ...], vectorize] = {}

    @classmethod
    @short_traceback
    def of(cls, pyfunc: Any, layout: str, options: PortOptions) -> PortedGufunc:
        text = layout.strip().removesuffix("->") if isinstance(layout, str) else layout
        has_outputs = "->" in str(text)
        inputs, outputs = parse_signature(text if has_outputs else f"{text}->()")
        outputs = outputs if has_outputs else ()
        named = {name for dims in inputs for name in dims}
        for name in (name for dims in outputs for name in dims):
            if name not in named and not name.isdecimal():
                raise ValueError(f"no input of {layout!r} has the output's dimension {name!r}")
        for loop in options.loops:
            ranks = [each.ndim or 0 for each in loop.parameters]
            if len(ranks) != len(inputs + outputs) or any(
                rank != len(dims) and (dims or rank > 1)
                for rank, dims in zip(ranks, inputs + outputs, strict=True)
            ):
                raise TypeError(f"the signature {loop} does not fit the layout {layout!r}")
            if any(each.ndim is None for each in loop.parameters[len(inputs) :]):
                raise TypeError(f"in the signature {loop}, an output must be an array")
        return cls._around(
            pyfunc, functools.partial(Gufunc, inputs=inputs, outputs=outputs), options
        )

    def __call__(self, /, *args: Any, out: Any = None, **keywords: Any) -> Any:
        __tracebackhide__ = True
        inputs, out = self._split(args, out)
        outs = out if isinstance(out, tuple) else (out,) * self.nout
        try:
            compiled = self._compile(self._options.loops or (self._loop_for(inputs, outs),))
            if not (updated := compiled.function.target.updated):
                return compiled(*inputs, out=out, **keywords)
            if axes := keywords.get("axes"):
                filled = [*axes, *[()] * (self.nargs - len(axes))]
                keywords["axes"] = [*filled, *(axes[position] for position in updated)]
            outs += (None,) * len(updated)
            results = compiled(*inputs, out=None if out is None else outs, **keywords)
        except CompileError as error:
            raise for_the_user(error) from None
        results = results if isinstance(results, tuple) else (results,)
        for position, new in zip(updated, results[self.nout :], strict=True):
            self._copy_back(position, inputs[position], new)
        return results[: self.nout] if self.nout > 1 else results[0] if self.nout else None

    @short_traceback
    def inspect(self, *dtypes: Any, stage: str = "ir", arch: str = "sm_90") -> str:
        """As `gpu_vectorize.vectorize.inspect`. Without signatures, list the outputs too."""
        examples = [np.empty(0, dtype) for dtype in dtypes if not self._options.loops]
        loops = self._options.loops or (self._loop_for(examples[: self.nin], examples[self.nin :]),)
        return self._compile(loops).inspect(*dtypes[: self.nin], stage=stage, arch=arch)

    def _loop_for(self, inputs: Sequence[Any], outs: Sequence[Any]) -> Loop:
        """The signature of one call of a function that has none."""
        if len(outs) != self.nout or any(out is None for out in outs):
            raise TypeError(f"{self.__name__} has no signatures, so pass it each of its outputs")
        ranks = [len(dims) or None for dims in self._gufunc.inputs]
        ranks += [len(dims) or 1 for dims in self._gufunc.outputs]
        parameters = []
        for value, rank in zip((*inputs, *outs), ranks, strict=True):
            if isinstance(argument := describe(value, False), Constant):
                raise TypeError(f"{self.__name__} takes numbers and arrays, not {value!r}")
            parameters.append(Declared(argument.type, rank))
        return Loop(tuple(parameters), None)

    def _compile(self, loops: tuple[Loop, ...]) -> vectorize:
        if loops not in self._compiled:
            gufunc = replace(self._gufunc, loops=loops)
            dimensions = gufunc.inputs + gufunc.outputs
            kinds = [
                ArrayType(type_, len(dims) or 1, shared=False) if rank is not None else type_
                for (type_, rank), dims in zip(loops[0].parameters, dimensions, strict=True)
                if type_
            ]
            written = written_arguments(replace(self.function, target=gufunc), kinds)
            updated = tuple(sorted(position for position in written if position < self.nin))
            if not (updated or self.nout):
                raise TypeError(f"{self.__name__} has no outputs, and writes to none of its inputs")
            outputs = gufunc.outputs + tuple(gufunc.inputs[position] for position in updated)
            self._compiled[loops] = vectorize(
                replace(self.function, target=replace(gufunc, returns=True, updated=updated)),
                cache=self._options.cache,
                signature=_layout(gufunc.inputs, outputs),
            )
        return self._compiled[loops]

    def _copy_back(self, position: int, given: Any, new: Any) -> None:
        """An input that had to be converted loses what was written, unless it is `writable`."""
        if not hasattr(given, "dtype") or isinstance(given, np.generic):
            return
        name = [*self.__signature__.parameters][position]
        if given.dtype == new.dtype or {position, name} & {*self._options.writable}:
            if tuple(new.shape) != (1,) * (new.ndim - given.ndim) + tuple(given.shape):
                raise ValueError(f"{self.__name__} writes to {name!r}, so it cannot be broadcast")
            given[...] = new.reshape(given.shape)


def _layout(inputs: Sequence[Sequence[str]], outputs: Sequence[Sequence[str]]) -> str:
    return "->".join(",".join(f"({','.join(d)})" for d in side) for side in (inputs, outputs))
