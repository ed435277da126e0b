"""numba's `vectorize` and `guvectorize`, with numba's arguments and numba's type rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, overload

from gpu_vectorize._vectorize.ported import PortedGufunc, PortedUfunc, parse_options

__all__ = ["guvectorize", "vectorize"]


@overload
def vectorize(ftylist_or_function: Callable[..., Any], **options: Any) -> PortedUfunc: ...
@overload
def vectorize(
    ftylist_or_function: str | Iterable[Any] = (), **options: Any
) -> Callable[[Callable[..., Any]], PortedUfunc]: ...
def vectorize(ftylist_or_function: Any = (), **options: Any) -> Any:
    """Compile a function of scalars into a ufunc, as `numba.vectorize` does.

    The first argument is the function, or a list of signatures such as `"float64(float64)"`. A
    call converts its arguments to the first signature that takes them safely. Without signatures,
    types follow from each call.

    `identity`, `fastmath`, `cache` and `locals` have an effect. numba's other options, such as
    `target` and `nopython`, are taken and have none.
    """
    if callable(ftylist_or_function) and not hasattr(ftylist_or_function, "return_type"):
        return vectorize(**options)(ftylist_or_function)
    parsed = parse_options(ftylist_or_function, options)
    return lambda function: PortedUfunc.of(function, parsed)


def guvectorize(*args: Any, **options: Any) -> Callable[[Callable[..., Any]], PortedGufunc]:
    """Compile a function that fills its last parameters, as `numba.guvectorize` does.

    The arguments are a list of signatures and a layout such as `"(n),()->(n)"`, or else the layout
    alone, and then each call must pass the outputs. The options are those of `vectorize`, and
    `writable_args`.
    """
    if len(args) not in (1, 2):
        raise TypeError("guvectorize takes a list of signatures and a layout, or a layout alone")
    parsed = parse_options(args[0] if len(args) == 2 else (), options)
    return lambda function: PortedGufunc.of(function, args[-1], parsed)
