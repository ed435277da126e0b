"""The largest error of each inlined math function, and its speed beside NumPy and torch."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import harness

sys.path.append(str(Path(__file__).parent.parent / "packages" / "gpu-vectorize" / "tests"))

from gpu_vectorize._targets.cpu import PROCESSORS, Cpu, set_num_threads
from math_accuracy import RANGES, arguments, exact, function, ulp_errors

ALLOWED_ULP = 2
TIMED_ELEMENTS = 1 << 15
# Ordinary arguments for the timings, where they are not from -4 to 4.
TIMED_RANGES = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "pow"), (0.01, 8)),
    **dict.fromkeys(("asin", "acos", "atanh"), (-0.99, 0.99)),
    "acosh": (1, 8),
}


def worst_errors(name: str, dtype: type, samples: int) -> list[float]:
    """The largest error in ULP on this CPU, and on one without FMA if this one can run its code."""
    inputs = arguments(name, dtype, samples)
    want = exact(name, *inputs)
    if want is None:
        raise SystemExit("measuring float64 needs a long double that is wider than it")
    targets = [None] if Cpu().processor.is_arm else [None, Cpu(PROCESSORS["x86-64-v2"])]
    return [ulp_errors(function(name, dtype, on)(*inputs), want).max() for on in targets]


def timings(name: str, dtype: type, arity: int) -> list[str]:
    """Nanoseconds per element for irloom, NumPy and torch."""
    shape = (arity, TIMED_ELEMENTS)
    inputs = list(np.random.default_rng(0).uniform(*TIMED_RANGES.get(name, (-4, 4)), shape))
    inputs = [array.astype(dtype) for array in inputs]
    out = np.empty_like(inputs[0])
    calls = {"irloom": partial(function(name, dtype), *inputs, out=out)}
    ours = calls["irloom"]().copy()
    for library, wrap in (np, np.asarray), (torch, torch.from_numpy):
        if peer := getattr(library, name, None):
            calls[library.__name__] = partial(peer, *map(wrap, inputs), out=wrap(out))
            calls[library.__name__]()
            np.testing.assert_allclose(out, ours, rtol=8 * np.finfo(dtype).eps)
    best = harness.race(calls, pause=0)
    return [
        f"{best[who] / TIMED_ELEMENTS * 1e9:.2f}" if who in best else "none"
        for who in ("irloom", "numpy", "torch")
    ]


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--samples", type=int, default=200_000, help="per family of arguments")
    options = parser.parse_args()
    set_num_threads(1)
    torch.set_num_threads(1)
    rows, worst = [], 0.0
    for name in sorted(RANGES):
        rows.append([f"`{name}`"])
        for dtype in np.float32, np.float64:
            errors = worst_errors(name, dtype, options.samples)
            worst = max(worst, *errors)
            rows[-1].append(" / ".join(f"{error:.2f}" for error in errors))
            rows[-1] += timings(name, dtype, len(arguments(name, dtype, 1)))
    columns = ("irloom ns", "NumPy ns", "torch ns")
    header = ["function", "float32 ULP", *columns, "float64 ULP", *columns]
    caption = (
        f"ULP is the largest error found in {options.samples:,} arguments from each of at least "
        "six families (working ranges, all bit patterns, near 0, near 1, subnormal), with FMA / "
        f"without. Times are per element, on one thread and {TIMED_ELEMENTS:,} ordinary arguments."
    )
    harness.publish("accuracy", f"{caption}\n\n{harness.table(header, rows)}", write=options.write)
    return int(worst > ALLOWED_ULP)


if __name__ == "__main__":
    sys.exit(main())
