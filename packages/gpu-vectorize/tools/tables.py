"""Fitting polynomials for both widths of float, and writing them as a Python module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from minimax import fit
from mpmath import mp, mpf

from graph_protocol._support import write_text

FOLDER = Path(__file__).parent.parent / "src/gpu_vectorize/_functions/approximations"
PRECISIONS = {32: 24, 64: 53}
WORKING_PRECISION = 320

Goal = tuple[mpf, mpf]


class Polynomial(NamedTuple):
    """What to fit, over which interval, and with how many terms for each width."""

    goal: Callable[[mpf, int], Goal]
    low: mpf
    high: mpf
    terms: dict[int, int]
    widened: bool = False  # whether float32's is evaluated in float64

    def fitted(self, bits: int) -> tuple[tuple[float, ...], float]:
        """The coefficients for one width, and the base-2 logarithm of their error."""
        precision = PRECISIONS[64 if self.widened else bits]
        coefficients, error = fit(
            lambda x: self.goal(x, bits), mpf(self.low), mpf(self.high), self.terms[bits], precision
        )
        return tuple(map(float, coefficients)), float(mp.log(error, 2))


def polynomial_lines(polynomials: Callable[[int], list[Polynomial]]) -> Iterator[str]:
    """A table for each polynomial, named after its goal."""
    for pair in zip(*map(polynomials, PRECISIONS), strict=True):
        goal = pair[0].goal
        yield f"\n# {goal.__doc__}\n{goal.__name__.upper()} = {{"
        for bits, polynomial in zip(PRECISIONS, pair, strict=True):
            if bits in polynomial.terms:
                coefficients, error = polynomial.fitted(bits)
                yield f"    {bits}: (  # relative error 2^{error:.1f}"
                yield from rows(list(map(repr, coefficients)), 3, indent=8)
                yield "    ),"
        yield "}  # fmt: skip"


def rows(items: list[str], per_row: int, indent: int) -> Iterator[str]:
    for start in range(0, len(items), per_row):
        yield " " * indent + ", ".join(items[start : start + per_row]) + ","


def write(module: str, script: str, lines: Iterator[str]) -> None:
    """Run the generator `lines` at the working precision, and write what it gives."""
    mp.prec = WORKING_PRECISION
    docstring = (
        f'"""Written by tools/{Path(script).name}. Change that script, and run it.\n\n'
        'Tables are keyed by the width of the float. A polynomial\'s constant term is first.\n"""'
    )
    write_text(FOLDER / module, "\n".join([docstring, *lines]) + "\n")
