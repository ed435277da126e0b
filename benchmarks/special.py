"""The largest error of each special function against mpmath, and its speed beside SciPy's."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path

import numpy as np

import harness

sys.path.append(str(Path(__file__).parent.parent / "packages" / "gpu-vectorize" / "tests"))

from gpu_vectorize import set_num_threads
from special_accuracy import CASES, Case, arguments, errors, ours, scipys

TIMED_ELEMENTS = 1 << 14


def measure(case: Case, dtype: type, samples: int) -> tuple[float, list[str]]:
    """Our largest error, and the cells of the table."""
    functions = {"irloom": ours(case.name), "SciPy": scipys(case.name)}
    inputs = arguments(case, dtype, samples)
    found = errors(case, inputs, *(f(*inputs) for f in functions.values())).max(axis=1)
    inputs = arguments(case, dtype, TIMED_ELEMENTS)
    best = harness.race({who: partial(f, *inputs) for who, f in functions.items()}, pause=0)
    times = [best[who] / TIMED_ELEMENTS * 1e9 for who in functions]
    return found[0], [" / ".join(f"{x:.3g}" for x in pair) for pair in (found, times)]


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--samples", type=int, default=4000, help="for each row and type")
    options = parser.parse_args()
    set_num_threads(1)
    rows, within = [], True
    for case in CASES:
        rows.append([f"`{case.name}`", case.domain])
        for dtype in np.float32, np.float64:
            error, cells = measure(case, dtype, options.samples)
            within &= error <= case.bound
            rows[-1] += cells
    header = ["function", "arguments", "float32 error", "ns", "float64 error", "ns"]
    caption = (
        f"Each cell is irloom / SciPy. The error is the largest in {options.samples:,} arguments, "
        "in the units of [the stated bounds](math.md#special-functions). Times are per element, "
        f"on one thread and {TIMED_ELEMENTS:,} arguments from the same ranges."
    )
    harness.publish("special", f"{caption}\n\n{harness.table(header, rows)}", write=options.write)
    return int(not within)


if __name__ == "__main__":
    sys.exit(main())
