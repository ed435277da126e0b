"""What a vectorized function costs besides its work: import, first call, each call, memory."""

from __future__ import annotations

import functools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import harness
from kernel_suite import CASES, axpy

FIRST_CALLS = [CASES[i] for i in (0, 5, 6, 11, 14)]


def in_new_process(function: Callable[..., float], *arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def decorator(library: str) -> Callable[..., Callable[..., np.ndarray]]:
    return __import__(library).vectorize


def first_call(library: str, index: int, warm: bool) -> float:
    """Seconds to decorate and call. A warm process has compiled some other function before."""
    case, vectorize = FIRST_CALLS[index], decorator(library)
    arrays = case.inputs(1 << 12)
    if warm:
        vectorize(square)(np.ones(8))
    return harness.once(lambda: vectorize(case.scalar)(*arrays))


def square(x):
    return x * x


def import_time(statement: str) -> float:
    """The least seconds in a new Python. It keeps bytecode, as an installed package has."""
    script = f"import time; start = time.perf_counter(); {statement}; "
    command = [sys.executable, "-c", script + "print(time.perf_counter() - start)"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return min(float(subprocess.check_output(command, env=environment)) for _ in range(7))


def import_table(numpy: float) -> str:
    statements = (
        "import numpy, llvmlite.binding",
        "from gpu_vectorize import vectorize",
        "from numba import vectorize",
    )
    seconds = {"import numpy": numpy} | {each: import_time(each) for each in statements}
    rows = ([f"`{s}`", harness.duration(t), f"{t / numpy:.1f}x"] for s, t in seconds.items())
    return harness.table(["in a new process", "time", "of NumPy's import"], rows)


def first_call_table(numpy: float) -> str:
    def row(index: int) -> list[str]:
        cold = harness.in_fresh_process(first_call, "gpu_vectorize", index, False)
        cells = [f"{FIRST_CALLS[index].name}, {FIRST_CALLS[index].dtype}", harness.duration(cold)]
        in_new_process(first_call, "gpu_vectorize", index, False)  # caches the shared runtime
        for warm in (False, True):
            own, peer = (
                statistics.median(in_new_process(first_call, name, index, warm) for _ in range(3))
                for name in ("gpu_vectorize", "numba")
            )
            cells += [harness.duration(own), *[f"{own / numpy:.2f}x"] * (not warm)]
            cells.append(harness.duration(peer))
        return cells

    header = ["first call", "empty cache", "new process", "of NumPy's import", "numba"]
    header += ["later function", "numba"]
    return harness.table(header, map(row, range(len(FIRST_CALLS))))


def small_call_table() -> str:
    x = np.arange(8.0)
    functions = {"np.square": np.square}
    functions |= {name: decorator(name)(square) for name in ("gpu_vectorize", "numba")}
    for function in functions.values():
        np.testing.assert_array_equal(function(x), x * x)
    calls = {name: functools.partial(function, x) for name, function in functions.items()}
    seconds = harness.race(calls, rounds=10)
    rows = (
        [name, harness.duration(time), f"{time / seconds['np.square']:.1f}x"]
        for name, time in seconds.items()
    )
    return harness.table(["a call on 8 elements", "time", "of np.square"], rows)


def peak_growth() -> float:
    """How much a call on a transposed and a reversed input raises the peak, in outputs."""
    function = decorator("gpu_vectorize")(axpy)
    x, y = np.ones((4096, 4096)), np.ones((4096, 4096))
    function(x[:512, :512].T, y[:512, 511::-1])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = function(x.T, y[:, ::-1])
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / result.nbytes


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    memory = (
        "A call on 2^24 elements, with one input transposed and one reversed, raises peak memory "
        f"by {in_new_process(peak_growth):.2f}x the size of its output."
    )
    numpy = import_time("import numpy")
    text = "\n\n".join([import_table(numpy), first_call_table(numpy), small_call_table(), memory])
    harness.publish("overhead", text, write=arguments.write)


if __name__ == "__main__":
    main()
