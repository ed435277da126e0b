"""The inputs for which tracing a module would give the graph that it gave."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch

from irloom._torch import private
from irloom._torch.capture.source import Source
from irloom._torch.regions.examples import hint

kind_of = attrgetter("dtype", "device", "ndim")


class UnknownSize(Exception):
    """A trace has assumed something of a symbol that is not a size of an input."""


class Conditions:
    """What a trace assumed of its inputs, as generated code that knows nothing of SymPy.

    `traced` are the tensors and numbers that the trace was given, symbolic or not. For `x` of shape
    `[s0, 8]`, `y` of shape `[s1]` and a trace of `x.sum(1) + y if len(x) < 9 else x`, `hold` is

        s0 = x.size(0)
        return (s0 >= 2 and s0 < 9 and [x.shape, y.shape] == [(s0, 8), (s0,)]
                and x.is_contiguous() and y.is_contiguous())

    It takes tensors of the right `kinds`. `hold_for_tensors` leaves out what concerns the numbers.
    With `is_layout_exact`, the trace has looked at strides or offsets, so those must match too.
    The tensors at the positions `any_gaps` need only have their axes in row-major order.
    """

    def __init__(
        self, traced: Sequence[Any], is_layout_exact: bool = False, any_gaps: Collection[int] = ()
    ) -> None:
        self.tensors = [n for n, x in enumerate(traced) if isinstance(x, torch.Tensor)]
        self.kinds = [kind_of(traced[n]) for n in self.tensors]
        self.hold = _Writer(traced, is_layout_exact, any_gaps).function(with_numbers=True)
        self.hold_for_tensors = _Writer(traced, is_layout_exact, any_gaps).function(
            with_numbers=False
        )

    def have_kinds(self, values: Sequence[Any]) -> bool:
        return [kind_of(values[n]) for n in self.tensors] == self.kinds


class _Writer:
    def __init__(
        self, traced: Sequence[Any], is_layout_exact: bool, any_gaps: Collection[int]
    ) -> None:
        self._traced, self._is_layout_exact, self._any_gaps = traced, is_layout_exact, any_gaps
        self._source = Source("hold", "values")
        self._bound: set[Any] = set()
        # Where each symbol's value is found. Sizes come first, as they are the quickest to get.
        self._origins: dict[Any, str] = {}
        self._of_numbers: set[Any] = set()
        self._some_number: Any = None
        for origin, number in sorted(_numbers_in(traced), key=lambda x: ".size" not in x[0]):
            if isinstance(number, torch.SymInt):
                self._some_number = number
                symbol, _ = private.symbol_of(number)
                if symbol.is_Symbol and symbol not in self._origins:
                    self._origins[symbol] = origin
                    if origin.endswith("]"):
                        self._of_numbers.add(symbol)

    def function(self, *, with_numbers: bool) -> Callable[[Sequence[Any]], bool | None]:
        source = self._source
        ignored = set() if with_numbers else self._of_numbers
        tensors = {n: x for n, x in enumerate(self._traced) if isinstance(x, torch.Tensor)}
        shapes = [self._tuple(x.shape) for x in tensors.values()]
        for condition in self._assumptions(ignored):
            source.require(condition)
        distinct = {shape: source.variable(shape) for shape in dict.fromkeys(shapes)}
        given = ", ".join(f"values[{n}].shape" for n in tensors)
        source.require(f"[{given}] == [{', '.join(map(distinct.__getitem__, shapes))}]")
        for n, x in tensors.items():
            source.require(self._layout(n, x))
        for n, x in enumerate(self._traced):
            if with_numbers and isinstance(x, int | torch.SymInt):
                source.require(f"values[{n}] == {self._expression(x)}")
            elif with_numbers and isinstance(x, float):
                source.require(f"repr(values[{n}]) == {source.constant(repr(x))}")
        source.add("return True")
        return source.compile()

    def _assumptions(self, ignored: set[Any]) -> Iterator[str]:
        """In the order that they were made in, since one may rule out a later zero divisor."""
        if self._some_number is None:
            return
        guards, ranges = private.assumptions(self._some_number)
        sizes = {private.symbol_of(x)[1] for _, x in _numbers_in(self._traced) if _is_symbolic(x)}
        for symbol in sorted(sizes.intersection(self._origins) - ignored, key=str):
            name = self._text(symbol)
            if symbol in self._of_numbers:  # the trace took it to have any sign
                yield f"-(2**63) <= {name} < 2**63"
            elif ".size" in self._origins[symbol]:
                lower, upper = ranges[symbol].lower, ranges[symbol].upper
                yield f"{name} >= {int(lower) or 1}"
                if upper.is_Integer:
                    yield f"{name} <= {int(upper)}"
        for guard in dict.fromkeys(guards):
            if guard.free_symbols and guard.free_symbols.isdisjoint(ignored):
                yield self._text(guard)

    def _layout(self, position: int, x: torch.Tensor) -> str:
        name = f"values[{position}]"
        if position in self._any_gaps:
            function = self._source.constant(is_row_major)
            return f"{function}({name}.shape, {name}.stride()) or {name}.is_contiguous()"
        if self._is_layout_exact:
            offset = self._expression(x.storage_offset())
            strides = self._tuple(x.stride())
            return f"{name}.stride() == {strides} and {name}.storage_offset() == {offset}"
        order = arrangement(tuple(map(hint, x.shape)), tuple(map(hint, x.stride())))
        if order == [(axis, True) for axis, _ in sorted(order, reverse=True)]:
            return f"{name}.is_contiguous()"
        function = self._source.constant(arrangement)
        return f"{function}({name}.shape, {name}.stride()) == {self._source.constant(order)}"

    def _tuple(self, numbers: Sequence[Any]) -> str:
        return "(" + "".join(f"{self._expression(x)}, " for x in numbers) + ")"

    def _expression(self, number: Any) -> str:
        return self._text(private.symbol_of(number)[1]) if _is_symbolic(number) else str(number)

    def _text(self, expression: Any) -> str:
        """An expression as Python. Its symbols are assigned first, if they have not been."""
        for symbol in sorted(expression.free_symbols - self._bound, key=str):
            if symbol not in self._origins:
                raise UnknownSize(f"no input gives the size {symbol} in {expression}")
            self._source.add(f"{symbol} = {self._origins[symbol]}")
            self._bound.add(symbol)
        return private.python_source(expression)


def _is_symbolic(number: Any) -> bool:
    return isinstance(number, torch.SymInt)


def _numbers_in(traced: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each size, stride, offset and number, after the code that finds it among a call's values."""
    for n, x in enumerate(traced):
        if isinstance(x, torch.Tensor):
            for axis in range(x.ndim):
                yield f"values[{n}].size({axis})", x.size(axis)
                yield f"values[{n}].stride({axis})", x.stride(axis)
            yield f"values[{n}].storage_offset()", x.storage_offset()
        else:
            yield f"values[{n}]", x


@functools.lru_cache(1024)
def arrangement(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, bool]]:
    """The axes from the fastest, and whether each follows the last without a gap.

    Tracing settles `contiguous()` and the like by this.
    """
    order, expected = [], 1
    if 0 in shape:
        return []
    for stride, size, axis in sorted(zip(strides, shape, range(len(shape)), strict=True)):
        if size != 1:
            order.append((axis, stride == expected))
            expected = stride * size
    return order


@functools.lru_cache(16)  # the layers of a cache are all alike
def is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether each axis steps over all of the next, with or without a gap. The last has none."""
    least = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1:
            if stride < least or (least == 1 and stride != 1):
                return False
            least = stride * size
    return True
