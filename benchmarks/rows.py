"""Race functions of rows, tables and pixels against numba, numbagg, jax.jit, torch and SciPy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

import jax
import numba
import numpy as np
import torch

import harness
from elementwise import FAR_BEHIND, Result, report, threaded_copy
from gpu_vectorize import vectorize
from kernel_peers import Arrays, Call
from loop_suite import LOOPS, Loop
from row_suite import CASES, Case

PEERS = ["numba", "numba parallel", "numbagg", "jax.jit", "torch", "SciPy"]


@cache
def _gufunc(loop: tuple, target: str) -> np.ufunc:
    types, layout, function = loop
    return numba.guvectorize([f"void({types})"], layout, target=target, fastmath=True)(function)


def contender(name: str, case: Case, arrays: Arrays) -> Call | None:
    """NumPy stands in for SciPy where that has no such function."""
    if name == "irloom":
        return partial(case.ours, *case.view(*arrays), **case.keywords)
    if name in ("numba", "numba parallel"):
        gufunc = _gufunc(case.loop, "cpu" if name == "numba" else "parallel")
        return partial(gufunc, *case.view(*arrays), **case.keywords)
    if name not in case.peers:
        return None
    if name == "jax.jit":
        compiled, on_device = jax.jit(case.peers[name]), jax.device_put(arrays)
        return lambda: compiled(*on_device).block_until_ready()
    return partial(
        case.peers[name], *map(torch.from_numpy if name == "torch" else np.asarray, arrays)
    )


def measure(case: Case, size: int, names: Sequence[str]) -> Result:
    arrays = case.inputs(size)
    calls = {name: call for name in names if (call := contender(name, case, arrays))}
    expected, seconds = calls["irloom"](), {}
    for name, call in calls.items():
        np.testing.assert_allclose(call(), expected, 1e-4, 1e-4, err_msg=f"{name} on {case.name}")
        seconds[name] = harness.once(call)
    limit = max(FAR_BEHIND * seconds["irloom"], 0.02)
    close = {name: call for name, call in calls.items() if seconds[name] < limit}
    moved = sum(array.nbytes for array in (*arrays, expected))
    seconds |= harness.race(close | {"copy": threaded_copy(moved // 2)})
    return Result(case, seconds, seconds.pop("copy"))


def race_loop(loop: Loop) -> list[str]:
    """A line of the table. The pause lets BLAS's threads, which numba's `@` uses, go to sleep."""
    arguments = loop.draw(np.random.default_rng(0), 1 << 20)
    ours = partial(vectorize(loop.function, signature=loop.signature), *arguments)
    theirs = partial(numba.njit(loop.function), *arguments)
    first = harness.once(ours)
    tolerance = 0.02 if loop.name.startswith("Monte Carlo") else 1e-4
    np.testing.assert_allclose(ours(), theirs(), tolerance, err_msg=loop.name)
    seconds = harness.race({"irloom": ours, "numba": theirs}, rounds=2, samples=2, pause=0.15)
    name = f"{loop.name} (stencil)" if loop.is_stencil else loop.name
    ratio = f"**{seconds['numba'] / seconds['irloom']:.2f}**"
    return [name, harness.duration(seconds["irloom"]), ratio, harness.duration(first)]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[20, 24], help="powers of two")
    parser.add_argument("--only", default="", help="the kernels whose names contain this")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    arguments = parser.parse_args()
    names = ["irloom", *arguments.peers]
    cases = [case for case in CASES if arguments.only in case.name]
    for power in arguments.sizes:
        results = [measure(case, 1 << power, names) for case in cases]
        harness.publish(f"rows-{power}", report(results, names), write=arguments.write)
    lines = [race_loop(loop) for loop in LOOPS if arguments.only in loop.name]
    table = harness.table(["loop", "irloom", "numba.njit", "first call"], lines)
    harness.publish("loops", table, write=arguments.write)


if __name__ == "__main__":
    main()
