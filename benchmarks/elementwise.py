"""Race CPU kernels against numba, numexpr, NumPy, torch, Inductor and jax.jit."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import torch

import harness
from kernel_peers import CONTENDERS, Call
from kernel_suite import CASES, Case

PLOTTED = 20
PLOT = harness.PAGE.with_name("kernels.png")
# A peer this many times slower than irloom on its first timed call is not timed again.
FAR_BEHIND = 8


@dataclass
class Result:
    """Seconds per call. `copy` is scaled to the bytes that the kernel reads and writes."""

    case: Case
    seconds: dict[str, float]
    copy: float

    @property
    def label(self) -> str:
        return f"{self.case.name}, {self.case.dtype}"

    @property
    def lead(self) -> float:
        """How many times faster irloom is than the fastest peer."""
        peers = (time for name, time in self.seconds.items() if name != "irloom")
        return min(peers) / self.seconds["irloom"]


def threaded_copy(nbytes: int) -> Call:
    """A copy to a new NumPy array, on all of torch's threads."""
    source = torch.from_numpy(np.ones(nbytes // 4, np.float32))
    return lambda: torch.from_numpy(np.empty(len(source), np.float32)).copy_(source)


def check(name: str, case: Case, actual: np.ndarray, expected: np.ndarray) -> None:
    tolerance = {"float32": 1e-4, "float64": 1e-9}.get(case.dtype, 0)
    close = np.isclose(actual, expected, rtol=tolerance, atol=tolerance)
    # A point on the set's edge may escape a step sooner under a peer's fused multiply-adds.
    if close.mean() < (0.9999 if case.name == "Mandelbrot" else 1):
        raise SystemExit(f"{name} disagrees with irloom on {case.name}, {case.dtype}")


def measure(case: Case, size: int, names: Sequence[str]) -> Result:
    arrays = case.inputs(size)
    calls = {name: call for name in names if (call := CONTENDERS[name](case, arrays))}
    expected = calls["irloom"]()
    seconds = {}
    for name, call in calls.items():
        check(name, case, np.asarray(call()), expected)
        seconds[name] = harness.once(call)
    limit = max(FAR_BEHIND * seconds["irloom"], 0.02)
    close = {name: call for name, call in calls.items() if seconds[name] < limit}
    read = sum(array.nbytes for array in arrays)
    seconds |= harness.race(close | {"copy": threaded_copy(expected.nbytes)})
    copy = seconds.pop("copy") * (read + expected.nbytes) / (2 * expected.nbytes)
    return Result(case, seconds, copy)


def report(results: Sequence[Result], names: Sequence[str]) -> str:
    def row(result: Result) -> list[str]:
        own = result.seconds["irloom"]
        peers = (result.seconds.get(name) for name in names[1:])
        return [
            result.label,
            harness.duration(own),
            f"**{result.lead:.2f}**",
            *(f"{time / own:.2f}" if time else "-" for time in peers),
            f"{result.copy / own:.2f}",
        ]

    header = ["kernel", "irloom", "fastest peer", *names[1:], "copy"]
    leads = [result.lead for result in results]
    summary = (
        f"Against the fastest peer of each kernel: geometric mean "
        f"{statistics.geometric_mean(leads):.2f}x, lowest {min(leads):.2f}x."
    )
    return f"{harness.table(header, map(row, results))}\n\n{summary}"


def plot(results: Sequence[Result], names: Sequence[str]) -> None:
    figure, axes = plt.subplots(figsize=(9, 5.5), layout="constrained")
    for name, marker in zip(names[1:], "osD^vP*", strict=False):
        timed = [result for result in results if name in result.seconds]
        ratios = [result.seconds[name] / result.seconds["irloom"] for result in timed]
        axes.scatter(ratios, [result.label for result in timed], marker=marker, label=name)
    axes.axvline(1, color="black", label="irloom")
    axes.set(xscale="log", xlabel=f"time relative to irloom, $2^{{{PLOTTED}}}$ elements")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(PLOT, dpi=110)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[12, 20, 24], help="powers of two")
    parser.add_argument("--only", default="", help="the kernels whose names contain this")
    parser.add_argument("--peers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[1:])
    arguments = parser.parse_args()
    names = ["irloom", *arguments.peers]
    cases = [case for case in CASES if arguments.only in case.name]
    for power in arguments.sizes:
        with np.errstate(all="ignore"):
            results = [measure(case, 1 << power, names) for case in cases]
        harness.publish(f"kernels-{power}", report(results, names), write=arguments.write)
        if arguments.write and power == PLOTTED:
            plot(results, names)


if __name__ == "__main__":
    main()
