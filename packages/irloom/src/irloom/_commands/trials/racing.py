"""Timing a compiled model beside its reference, and printing the outcome."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

_TIMING_SECONDS = 1.5
_FEWEST_ROUNDS = 3
# By a float's size in bytes: the error that rounding explains, against a tensor's largest value.
TOLERANCES = {1: 0.25, 2: 0.05, 4: 1e-3, 8: 1e-9}


class Quantization(NamedTuple):
    original_bytes: int
    quantized_bytes: int
    relative_error: float


class Figures(NamedTuple):
    compile_seconds: float
    reference_seconds: float
    fused_seconds: float
    largest_error: float
    matches: bool
    quantization: Quantization | None = None

    def text(self, name: str, explanation: str, reference: str) -> str:
        speedup = self.reference_seconds / self.fused_seconds
        verdict = f"{'matches' if self.matches else 'DOES NOT MATCH'} {reference}"
        lines = [
            f"{name}\n{explanation}\n",
            f"compile time   {self.compile_seconds:.2f} s",
            f"{reference:15}{self.reference_seconds * 1e3:.3f} ms",
            f"fused          {self.fused_seconds * 1e3:.3f} ms ({speedup:.2f}x)",
        ]
        if self.quantization:
            before, after, error = self.quantization
            lines.append(f"weights        {after / 1e6:.2f} MB, from {before / 1e6:.2f} MB")
            verdict = f"relative error {error:.2%}" if self.matches else verdict
        return "\n".join([*lines, f"largest error  {self.largest_error:.2g} ({verdict})"])

    def json(self, reference: str, **details: object) -> str:
        record = {key.replace("reference", reference): x for key, x in self._asdict().items()}
        if quantization := record.pop("quantization"):
            record |= quantization._asdict()
        # JSON has no infinity.
        record = {key: None if x == math.inf else x for key, x in record.items()}
        return json.dumps(record | details, indent=2)


def is_rounding(error: float, scale: float, itemsize: int) -> bool:
    """Whether rounding explains an error in floats whose largest is `scale`."""
    return error <= TOLERANCES[itemsize] * max(scale, 1e-3)


def race(
    calls: Sequence[Callable[[], object]], before: Callable[[], object], streak: int = 1
) -> list[float]:
    """The best time of each call. They take turns of `streak` calls, so all share any drift."""
    best, rounds = [math.inf] * len(calls), 0
    deadline = time.perf_counter() + _TIMING_SECONDS
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        for index, call in enumerate(calls):
            before()
            for _ in range(streak):
                start = time.perf_counter()
                call()
                best[index] = min(best[index], time.perf_counter() - start)
    return best
