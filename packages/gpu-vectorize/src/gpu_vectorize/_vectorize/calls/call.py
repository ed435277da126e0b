"""The arguments of one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._vectorize.calls.execute import Outcome, execute
from gpu_vectorize._vectorize.calls.libraries import Library
from gpu_vectorize._vectorize.calls.specializer import Specializer


class Call(NamedTuple):
    """The last of the `values` were passed by the keywords in `names`."""

    values: tuple[Any, ...]
    names: tuple[str, ...]
    out: Any
    where: Any

    @property
    def outs(self) -> tuple[Any, ...]:
        """The entries of `out`, if it was given."""
        return self.out if isinstance(self.out, tuple) else () if self.out is None else (self.out,)

    @property
    def operands(self) -> tuple[Any, ...]:
        """Everything that may be an array."""
        return (*self.values, self.where, *self.outs)

    def forward(self, function: Callable[..., Any]) -> Any:
        """Make this call."""
        count = len(self.values) - len(self.names)
        keywords = dict(zip(self.names, self.values[count:], strict=True))
        return function(*self.values[:count], out=self.out, where=self.where, **keywords)

    def execute(self, specializer: Specializer, library: Library) -> Outcome:
        routine, operands = specializer.prepare(library, self.values, self.names)
        return execute(routine, library, operands, self.out, self.where)

    def result(self, outcome: Outcome) -> Any:
        """What a ufunc would return. A new NumPy array with no axes becomes a scalar."""
        outs = self.outs or [None] * len(outcome.outputs)
        outputs = [
            output[()] if out is None and type(output) is np.ndarray and not output.ndim else output
            for output, out in zip(outcome.outputs, outs, strict=True)
        ]
        return tuple(outputs) if outcome.routine.is_tuple else outputs[0]
