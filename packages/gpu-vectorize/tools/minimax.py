"""Weighted minimax polynomials, by Remez's exchange on a fixed grid of points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from mpmath import mp, mpf

_GRID = 400
_MOST_EXCHANGES = 40
# Rounding a later coefficient moves the result too little to be worth another fit.
_REFITTED = 3


class Sample(NamedTuple):
    """What the polynomial should give at `x`, and how much an error there counts."""

    x: mpf
    target: mpf
    weight: mpf

    def error(self, coefficients: Sequence[mpf]) -> mpf:
        value = mpf(0)
        for coefficient in reversed(coefficients):
            value = value * self.x + coefficient
        return (value - self.target) * self.weight


def fit(
    goal: Callable[[mpf], tuple[mpf, mpf]], low: mpf, high: mpf, terms: int, precision: int
) -> tuple[list[mpf], mpf]:
    """Coefficients of `precision` bits, the constant first, and their largest weighted error.

    `goal(x)` gives a target and a weight. It is never asked for an end of the interval.
    """
    nodes = (mp.cospi((i + mpf(0.5)) / _GRID) for i in range(_GRID))
    points = ((low + high + (low - high) * node) / 2 for node in nodes)
    samples = rest = [Sample(x, *map(mpf, goal(x))) for x in points]
    coefficients: list[mpf] = []
    while len(coefficients) < terms:
        best = _remez(rest, terms - len(coefficients))
        with mp.workprec(precision):
            coefficients += [+c for c in (best[:1] if len(coefficients) < _REFITTED else best)]
        # p = c + x q, so the remaining terms can make up for the rounding of c.
        rest = [Sample(x, (y - coefficients[-1]) / x, abs(w * x)) for x, y, w in rest]
    return coefficients, max(abs(sample.error(coefficients)) for sample in samples)


def _remez(samples: Sequence[Sample], terms: int) -> list[mpf]:
    reference = [samples[(2 * i + 1) * len(samples) // (2 * terms + 2)] for i in range(terms + 1)]
    for _ in range(_MOST_EXCHANGES):
        coefficients = _levelled(reference)
        level = abs(reference[0].error(coefficients))
        reference = _peaks(samples, coefficients, terms + 1, least=level * 0.999)
        if all(abs(peak.error(coefficients)) <= level * 1.01 for peak in reference):
            return coefficients
    raise ArithmeticError("the exchange did not settle")


def _levelled(reference: Sequence[Sample]) -> list[mpf]:
    """The polynomial whose errors at the reference points are equal in size and alternate."""
    rows = [
        [*(x**power for power in range(len(reference) - 1)), (-1) ** i / abs(weight)]
        for i, (x, _, weight) in enumerate(reference)
    ]
    return list(mp.lu_solve(rows, [sample.target for sample in reference]))[:-1]


def _peaks(
    samples: Sequence[Sample], coefficients: Sequence[mpf], count: int, least: mpf
) -> list[Sample]:
    """`count` samples whose errors alternate in sign and reach `least`, among them the worst."""
    errors = [(s.error(coefficients) * mp.sign(s.weight), s) for s in samples]
    runs = groupby((pair for pair in errors if abs(pair[0]) >= least), key=lambda pair: pair[0] > 0)
    peaks = [max((abs(error), sample) for error, sample in run) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if peaks[0] < peaks[-1] else -1)
    return [sample for _, sample in peaks]
