"""The largest error of each special function against mpmath, and its speed beside SciPy's."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path

import numpy as np

import harness

sys.path.append(str(Path(__file__).parent.parent / "packages" / "gpu-vectorize" / "tests"))

from gpu_vectorize import set_num_threads
from special_accuracy import CASES, OF_ANY_ORDER, QUANTILES, Case, arguments, errors, ours, scipys

TIMED_ELEMENTS = 1 << 14
DTYPES = np.float32, np.float64


def nanoseconds(case: Case, dtype: type) -> list[float]:
    """Ours and SciPy's, for one element."""
    functions = {"irloom": ours(case.name), "SciPy": scipys(case.name)}
    inputs = arguments(case, dtype, TIMED_ELEMENTS)
    best = harness.race({who: partial(f, *inputs) for who, f in functions.items()}, pause=0)
    return [best[who] / TIMED_ELEMENTS * 1e9 for who in functions]


def largest_errors(case: Case, dtype: type, samples: int) -> list[float]:
    """Ours and SciPy's."""
    is_slow = case.name in QUANTILES + OF_ANY_ORDER
    inputs = arguments(case, dtype, samples // 10 if is_slow else samples)
    results = (f(*inputs) for f in (ours(case.name), scipys(case.name)))
    return list(errors(case, inputs, *results).max(axis=1))


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--samples", type=int, default=4000, help="for each row and type")
    options = parser.parse_args()
    set_num_threads(1)
    rows, within = [], True
    times = [[nanoseconds(case, dtype) for dtype in DTYPES] for case in CASES]
    for case, timed in zip(CASES, times, strict=True):
        print(case.name, file=sys.stderr, flush=True)
        rows.append([f"`{case.name}`", case.domain])
        for dtype, own in zip(DTYPES, timed, strict=True):
            found = largest_errors(case, dtype, options.samples)
            within &= found[0] <= case.bound
            rows[-1] += (" / ".join(f"{x:.3g}" for x in pair) for pair in (found, own))
    header = ["function", "arguments", "float32 error", "ns", "float64 error", "ns"]
    caption = (
        f"Each cell is irloom / SciPy. The error is the largest in {options.samples:,} arguments "
        "(a tenth as many from `stdtr` on, where mpmath is slow), in the units of "
        "[the stated bounds](math.md#special-functions). Times are per element, "
        f"on one thread and {TIMED_ELEMENTS:,} arguments from the same ranges."
    )
    harness.publish("special", f"{caption}\n\n{harness.table(header, rows)}", write=options.write)
    return int(not within)


if __name__ == "__main__":
    sys.exit(main())
