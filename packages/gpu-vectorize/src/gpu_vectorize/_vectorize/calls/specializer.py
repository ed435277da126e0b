"""From the arguments of a call to the routine for their types."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Number
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from gpu_vectorize._ir import TYPES, ArrayType, Type
from gpu_vectorize._python.errors import LayoutNeeded, ShapeError
from gpu_vectorize._python.functions import Function
from gpu_vectorize._python.kinds import ArgumentKind, Constant, Strided, Weak
from gpu_vectorize._python.kinds import describe as describe_kind
from gpu_vectorize._tensor.ir.launches import no_cache
from gpu_vectorize._vectorize.calls.geometry import Geometry
from gpu_vectorize._vectorize.calls.libraries import NUMPY, Library, type_of_dtype
from gpu_vectorize._vectorize.calls.memo import Memo
from gpu_vectorize._vectorize.calls.options import Options, parse_type
from gpu_vectorize._vectorize.calls.routine import OutputBuffer, Routine
from gpu_vectorize._vectorize.calls.signature import Dims
from gpu_vectorize._vectorize.calls.transforms import cast_arguments, is_same_kind
from graph_protocol._support import plural

if TYPE_CHECKING:
    from gpu_vectorize._python.translate import Translation

_MOST_ROUTINES = 128
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__cuda_array_interface__")
WEAK_SCALARS: dict[type, type] = {
    bool: np.bool_,
    int: np.int64,
    float: np.float64,
    complex: np.complex128,
}
# What stands for a scalar in a key. Its type would not do, since `float == np.dtype(float)`.
SCALARS = {kind: object() for kind in (*WEAK_SCALARS, *(t.dtype.type for t in TYPES.values()))}


class Elements(NamedTuple):
    """An array or a NumPy scalar, whose role in the kernel the options have yet to decide."""

    type: Type
    ndim: int
    geometry: Geometry | None = None  # without one, it counts as C-contiguous


Argument = Elements | Weak | Constant

_serial = itertools.count()
SPECIALIZERS: WeakValueDictionary[str, Specializer] = WeakValueDictionary()  # by unique name


class Specializer:
    """Translates one function for each set of argument types, and again when its globals change."""

    def __init__(self, function: Function, options: Options) -> None:
        self.function, self.options = function, options
        self.name = f"{function.name}#{next(_serial)}"
        SPECIALIZERS[self.name] = self
        self._routines: Memo[tuple[Routine, Sequence[ArgumentKind]]] = Memo(_MOST_ROUTINES)
        self._converting: dict[Type, Specializer] = {}
        self._is_sized_by_integers = False
        self._needs_layouts = False

    def converting(self, dtype: Type) -> Specializer:
        """The specializer for calls with this `dtype=`."""
        if dtype not in self._converting:
            self._converting[dtype] = Specializer(self.function, self.options._replace(dtype=dtype))
        return self._converting[dtype]

    def excludes(self, count: int, names: Sequence[str]) -> list[bool]:
        """Whether each of `count` arguments is excluded. The last were passed by these names."""
        return [key in self.options.excluded for key in (*range(count - len(names)), *names)]

    def prepare(
        self, library: Library, values: Sequence[Any], names: tuple[str, ...]
    ) -> tuple[Routine, list[Any]]:
        """The routine for these values, and those of them that it takes, as the library's own."""
        excludes = self.excludes(len(values), names)
        classified = [classify(library, *each) for each in zip(values, excludes, strict=True)]
        routine, arguments = self._routine_for(values, [each[0] for each in classified], names)
        taken = zip(arguments, classified, strict=True)
        return routine, [x for argument, (_, x) in taken if not isinstance(argument, Constant)]

    def preview(self, values: Sequence[Any], names: tuple[str, ...]) -> Routine:
        """The routine for these values, without touching the data of any that has a dtype."""
        arguments = list(map(describe, values, self.excludes(len(values), names)))
        return self._routine_for(values, arguments, names)[0]

    def _routine_for(
        self, values: Sequence[Any], arguments: list[Argument], names: tuple[str, ...]
    ) -> tuple[Routine, list[Argument]]:
        """The routine and its arguments. Integers are constants if a result's shape needs them."""
        if not self._is_sized_by_integers:
            with contextlib.suppress(ShapeError):
                return self.routine(arguments, names), arguments
        pairs = zip(values, arguments, strict=True)
        fixed = [Constant(x) if isinstance(x, int | np.integer) else other for x, other in pairs]
        routine, self._is_sized_by_integers = self.routine(fixed, names), True
        return routine, fixed

    def routine(self, arguments: Sequence[Argument], names: tuple[str, ...]) -> Routine:
        dims = self.core_dims([isinstance(argument, Constant) for argument in arguments], names)
        labels = (*range(len(dims) - len(names)), *names)
        kinds = list(map(_kind, arguments, self.excludes(len(dims), names), dims, labels))
        if not self._needs_layouts:
            with contextlib.suppress(LayoutNeeded):
                return self._routine_of(kinds, names, dims)
            self._needs_layouts = True
        return self._routine_of(list(map(_with_layout, kinds, arguments)), names, dims)

    def _routine_of(
        self, kinds: list[ArgumentKind], names: tuple[str, ...], dims: list[Dims]
    ) -> Routine:
        key = names, *(constant_key(k.value) if isinstance(k, Constant) else k for k in kinds)
        entry = self._routines.get(key)
        if entry is None or not entry[0].is_current():
            # The entry holds the constants, so that no other object can take their ids.
            entry = self._routines.keep(key, (self._specialize(kinds, names, dims), kinds))
        return entry[0]

    def core_dims(self, is_constant: Sequence[bool], names: Sequence[str]) -> list[Dims]:
        """What the signature gives each argument."""
        dims: list[Dims] = [()] * len(is_constant)
        if signature := self.options.signature:
            for i, own in zip(self.listed(is_constant, names), signature.inputs, strict=True):
                dims[i] = own
        return dims

    def listed(self, is_constant: Sequence[bool], names: Sequence[str]) -> list[int]:
        """The arguments that the signature lists. It may leave out those that are not numbers."""
        assert self.options.signature
        inputs, excludes = self.options.signature.inputs, self.excludes(len(is_constant), names)
        listed = [i for i, excluded in enumerate(excludes) if not excluded]
        if len(listed) > len(inputs):
            listed = [i for i in listed if not is_constant[i]]
        if len(listed) != len(inputs):
            raise TypeError(
                f"{self.function.name}: the signature lists {plural(len(inputs), 'input')}, "
                f"but the call has {len(listed)}, not counting any that are excluded"
            )
        return listed

    def _specialize(
        self, kinds: list[ArgumentKind], names: tuple[str, ...], dims: list[Dims]
    ) -> Routine:
        otypes, dtype = self.options.otypes, self.options.dtype
        if dtype is None:
            return self._translate(kinds, names, dims, otypes)
        excludes = self.excludes(len(kinds), names)
        wanted = [
            k if whole else _as_type(k, dtype) for k, whole in zip(kinds, excludes, strict=True)
        ]
        routine = self._translate(wanted, names, dims, otypes)
        if others := [output.type for output in routine.outputs if output.type != dtype]:
            if not all(is_same_kind(type_, dtype) for type_ in others):
                raise TypeError(
                    f"cannot cast the result from {describe_kind(others[0])} to dtype="
                    f"{describe_kind(dtype)} under the 'same_kind' rule; convert it in the function"
                )
            routine = self._translate(wanted, names, dims, (dtype,) * routine.output_count)
        given = [_declared(kind) for kind in kinds if not isinstance(kind, Constant)]
        return replace(routine, kernel=cast_arguments(routine.kernel, given))

    def _translate(
        self,
        kinds: list[ArgumentKind],
        names: tuple[str, ...],
        dims: list[Dims],
        otypes: Sequence[Type] | None,
    ) -> Routine:
        from gpu_vectorize._python.translate import translate
        from gpu_vectorize._targets.disk_cache import disk_cache

        options, count = self.options, len(kinds) - len(names)
        signature = options.signature
        translation = translate(
            self.function,
            kinds[:count],
            dict(zip(names, kinds[count:], strict=True)),
            otypes=otypes,
            input_dims=dims,
            output_dims=signature.outputs if signature else None,
            fastmath=options.fastmath,
        )
        taken = [own for own, k in zip(dims, kinds, strict=True) if not isinstance(k, Constant)]
        return Routine(
            translation.kernel,
            (*taken, ()) if translation.draws else tuple(taken),
            _output_buffers(translation, signature.outputs if signature else ()),
            len(translation.outputs),
            translation.is_tuple,
            translation.is_current,
            disk_cache if options.cache else no_cache,
            translation.draws,
        )


def is_array(value: Any, excluded: bool) -> bool:
    """Whether a value is to be read as an array. An excluded tuple is compiled in instead."""
    if isinstance(value, str | bytes | np.generic) or (excluded and isinstance(value, tuple)):
        return False
    return isinstance(value, Sequence) or any(hasattr(type(value), p) for p in _ARRAY_PROTOCOLS)


def is_compiled_in(value: Any, excluded: bool) -> bool:
    """Whether a value is neither an array nor a number."""
    return not is_array(value, excluded) and not isinstance(value, Number | np.bool_)


def classify(library: Library, value: Any, excluded: bool) -> tuple[Argument, Any]:
    """What a value is to the compiler, and what a launch takes for it, if anything."""
    if library.owns(value) or is_array(value, excluded):
        given, value = value, library.adopt(value)
        if not isinstance(value, np.generic):
            is_numpy = isinstance(given, np.ndarray)  # of which `adopt` may have made a copy
            geometry = NUMPY.geometry(given) if is_numpy else library.geometry(value)
            return Elements(library.type_of(value), value.ndim, geometry), value
    if isinstance(value, np.generic) and not isinstance(value, str):
        return Elements(type_of_dtype(value.dtype), 0), value
    for python_type, numpy_type in WEAK_SCALARS.items():
        if isinstance(value, python_type) and (python_type is not int or _is_int64(value)):
            return Weak(python_type), numpy_type(value)
    return Constant(value), None


def describe(value: Any, excluded: bool) -> Argument:
    """What an array of any library, or any other value, is to the compiler."""
    if is_array(value, excluded) and hasattr(value, "dtype") and hasattr(value, "ndim"):
        return Elements(parse_type(value.dtype), value.ndim)
    return classify(NUMPY, value, excluded)[0]


def _is_int64(number: Any) -> bool:
    return bool(-(1 << 63) <= number < 1 << 63)


def _kind(argument: Argument, excluded: bool, dims: Dims, label: int | str) -> ArgumentKind:
    ndim = argument.ndim if isinstance(argument, Elements) else 0
    if ndim < len(dims):
        raise ValueError(
            f"argument {label!r} has {ndim} dimensions, too few for its core dimensions "
            f"({', '.join(dims)})"
        )
    if not isinstance(argument, Elements):
        return argument
    if excluded and ndim:
        return ArrayType(argument.type, ndim, shared=True)
    return ArrayType(argument.type, len(dims), shared=False) if dims else argument.type


def _with_layout(kind: ArgumentKind, argument: Argument) -> ArgumentKind:
    """An array's kind, with the layout of the axes that the function sees."""
    if not (isinstance(kind, ArrayType) and isinstance(argument, Elements)):
        return kind
    if argument.geometry is None:
        return Strided.row_major(kind)
    shape, strides = argument.geometry
    return Strided.of(kind, shape[-kind.ndim :], strides[-kind.ndim :])


def _declared(kind: Type | Weak | ArrayType | Strided) -> Type | ArrayType:
    """The type of the kernel's parameter."""
    if isinstance(kind, Strided):
        return kind.declared
    return kind.type if isinstance(kind, Weak) else kind


def _as_type(kind: ArgumentKind, dtype: Type) -> ArgumentKind:
    """An array's kind under `dtype=`. One that would lose its kind of number stays as it is."""
    if isinstance(kind, Strided) and is_same_kind(kind.declared.element, dtype):
        return replace(kind, declared=replace(kind.declared, element=dtype))
    if isinstance(kind, ArrayType) and is_same_kind(kind.element, dtype):
        return replace(kind, element=dtype)
    return dtype if isinstance(kind, Type) and is_same_kind(kind, dtype) else kind


def _output_buffers(
    translation: Translation, output_dims: Sequence[Dims]
) -> tuple[OutputBuffer, ...]:
    returned = [id(output) for output in translation.outputs]
    made = [*translation.outputs, *(b for b in translation.buffers if id(b) not in returned)]
    dims: Mapping[int, Dims] = dict(enumerate(output_dims))
    return tuple(
        OutputBuffer(each)
        if isinstance(each, Type)
        else OutputBuffer(each.type, each, dims.get(i, ()))
        for i, each in enumerate(made)
    )


def constant_key(constant: Any) -> object:
    """Tells apart what `==` does not, such as 0, 0.0 and -0.0."""
    if isinstance(constant, tuple):
        return type(constant), *map(constant_key, constant)
    if isinstance(constant, str | float | complex | np.generic):
        return type(constant), repr(constant)
    return (type(constant), constant) if isinstance(constant, int | MethodType) else id(constant)
