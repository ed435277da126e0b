"""A ufunc's methods `reduce`, `accumulate` and `outer`."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gpu_vectorize._python.functions import Vectorized
from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._vectorize import reductions
from gpu_vectorize._vectorize.axes import as_array
from gpu_vectorize._vectorize.calls.options import parse_type
from gpu_vectorize._vectorize.calls.specializer import Specializer, describe
from gpu_vectorize._vectorize.tracebacks import short_traceback


class UfuncMethods(Vectorized):
    """Each method is a call of the function itself, or of a reduction that inlines it."""

    identity: Any
    _specializer: Specializer
    _reducers: dict[Hashable, Callable[..., Any]]

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def _sibling(self, pyfunc: Callable[..., Any], signature: str) -> Callable[..., Any]:
        """Another function, vectorized with this one's options."""

    @short_traceback
    def reduce(
        self,
        array: Any,
        axis: int | tuple[int, ...] | None = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = ...,
        where: Any = True,
    ) -> Any:
        """Reduce with a function of two arguments along `axis`, from left to right.

        It starts from `initial`, or else the `identity`, or else the first element. Several axes
        are taken in row-major order. Elements where `where` is false are skipped.
        """
        array, initial = as_array(array), self.identity if initial is ... else initial
        if not np.shape(array) and axis in (0, -1):
            axis = ()
        reduction: Callable[..., Any] = (
            reductions.reduce if initial is None else reductions.reduce_from
        )
        arguments = [array] if initial is None else [array, initial]
        if where is not True:
            if initial is None:
                raise ValueError("where= needs initial=, or a function with an identity")
            reduction = reductions.reduce_where
            arguments.append(_spread(as_array(where), array.shape))
        reducer = self._reducer("reduce", reduction, array, dtype)
        return reducer(*arguments, axis=axis, keepdims=keepdims, out=out)

    @short_traceback
    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        """The running results of a function of two arguments along `axis`."""
        array = as_array(array)
        if not np.shape(array):
            raise TypeError("cannot accumulate a scalar")
        return self._reducer("accumulate", reductions.accumulate, array, dtype)(
            array, axis=axis, out=out
        )

    def outer(self, a: Any, b: Any, /, **keywords: Any) -> Any:
        """The function of every pair of elements. The result has the axes of `a`, then of `b`."""
        self._require_binary("outer")
        a, b = (
            x if hasattr(x, "reshape") and hasattr(x, "ndim") else np.asarray(x) for x in (a, b)
        )
        return self(a.reshape((*a.shape, *[1] * b.ndim)), b, **keywords)

    def _require_binary(self, method: str) -> None:
        options = self._specializer.options
        if options.signature or options.excluded & {0, 1}:
            raise TypeError(f"{method} needs a function of elements, with no core dimensions")
        try:
            self.function.signature.bind(0, 0)
        except TypeError:
            raise ValueError(f"{method} needs a function of two arguments") from None

    def _reducer(
        self, method: str, reduction: Callable[..., Any], array: Any, dtype: Any
    ) -> Callable[..., Any]:
        """A reduction with this function. Its running value has the function's result type."""
        self._require_binary(method)
        if dtype is None:
            element = describe(array, excluded=False)
            results = self._specializer.routine([element, element], ()).outputs
            if len(results) != 1:
                raise ValueError(f"{method} needs a function with one result")
            kind = results[0].type
        else:
            kind = parse_type(dtype)
        if (reduction, kind) not in self._reducers:
            bound = functools.partial(reduction, self, kind)
            self._reducers[reduction, kind] = self._sibling(bound, reductions.SIGNATURES[reduction])
        return functools.partial(self._reducers[reduction, kind], dtype=dtype)


def _spread(mask: Any, shape: Ints) -> Any:
    mask = np.asarray(mask) if isinstance(mask, int) else mask
    if str(mask.dtype) not in ("bool", "torch.bool"):
        raise TypeError(f"where must be boolean, not {mask.dtype}")
    return mask.expand(shape) if hasattr(mask, "expand") else np.broadcast_to(mask, shape)
