"""CUDA kernels: the time from a function to PTX with ptxas's report, the cost of a call in Python,
and on a GPU the race.

The race is against cupy.vectorize, cupy.fuse, numba-cuda's vectorize, torch eager and
torch.compile, beside a device-to-device copy.
"""

from __future__ import annotations

import functools
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import checkout  # noqa: F401

# isort: split
import fake_cupy
import harness
import libdevice_lowering as ld
from gpu_vectorize import vectorize
from gpu_vectorize._ir import type_named
from gpu_vectorize._python.functions import parse
from gpu_vectorize._python.translate import translate
from gpu_vectorize._targets.cuda import ptx_target
from gpu_vectorize._tensor.ir.layout import Layout, broadcast_strides

LAUNCHES = 10  # per timing, so that the GPU always has work queued


# Each takes a math module and a maker of constants, since peers would widen a Python float.
def axpy(xp, constant):
    a = constant(3)

    def axpy(x, y):
        return a * x + y

    return axpy


def gelu(xp, constant):
    half, one, scale, cubic = map(constant, (0.5, 1, 0.7978845608028654, 0.044715))

    def gelu(x):
        return half * x * (one + xp.tanh(scale * (x + cubic * x * x * x)))

    return gelu


def swiglu(xp, constant):
    one = constant(1)

    def swiglu(x, gate):
        return x * gate / (one + xp.exp(-gate))

    return swiglu


def wave(xp, constant):
    def wave(x, y):
        return xp.sin(x) * xp.cos(y) + xp.sqrt(x * x + y * y)

    return wave


# Each rearranges two square arrays.
LAYOUTS = {
    "contiguous": lambda x, y: (x, y),
    "matrix and row": lambda x, y: (x, y[0]),
    "matrix and column": lambda x, y: (x, y[0][:, None]),
    "column and row": lambda x, y: (x[0][:, None], y[0]),
    "channels": lambda x, y: (x.reshape(-1, 64, len(x)), y[0, :64, None]),
    "three colours": lambda x, y: (x.reshape(-1)[: x.size // 3 * 3].reshape(-1, 3), y[0, :3]),
    "transposed": lambda x, y: (x, y.T),
}


@dataclass(frozen=True)
class Case:
    make: Callable[..., Any]
    dtype: str
    layout: str = "contiguous"

    def __str__(self) -> str:
        return f"{self.make.__name__}, {self.dtype}, {self.layout}"

    def function(self, xp: Any) -> Any:
        return self.make(xp, np.dtype(self.dtype).type)

    def inputs(self, nbytes: int, move: Callable[[Any], Any] = np.asarray) -> tuple[Any, ...]:
        side = max(math.isqrt(nbytes // np.dtype(self.dtype).itemsize) // 64, 1) * 64
        random = (np.random.default_rng(0).random(100_003) * 8 - 4).astype(self.dtype)
        arrays = LAYOUTS[self.layout](*map(move, np.resize(random, (2, side, side))))
        return arrays[: self.function(np).__code__.co_argcount]


CASES = [
    *(Case(axpy, dtype) for dtype in ("int8", "float16", "float32", "float64", "complex128")),
    *(Case(axpy, "float32", layout) for layout in list(LAYOUTS)[1:]),
    Case(axpy, "int8", "matrix and row"),
    Case(gelu, "float16"),
    Case(gelu, "float32"),
    Case(swiglu, "float32"),
    Case(wave, "float32"),
    Case(wave, "float64"),
]


def to_ptx(case: Case, arrays: tuple[np.ndarray, ...], arch: str) -> str:
    """All that a first call does on the host before the driver takes over."""
    types = [type_named(case.dtype)] * len(arrays)
    kernel = translate(parse(case.function(np)), types).kernel
    out = np.empty(np.broadcast(*arrays).shape, case.dtype)
    strides = [broadcast_strides(each.shape, each.strides, out.ndim) for each in (*arrays, out)]
    return ptx_target(arch).compile(kernel).inspect("ptx", Layout(out.shape, tuple(strides)))


def compile_report(arch: str) -> str:
    cold = harness.once(lambda: to_ptx(CASES[-1], CASES[-1].inputs(1 << 18), arch))
    rows = []
    for case in CASES:
        build = functools.partial(to_ptx, case, case.inputs(1 << 18), arch)
        ptx = build()
        seconds = statistics.median(harness.once(build) for _ in range(5))
        (used,) = ld.assemble(ptx).kernels.values()
        is_wide = "st.global.v4.b32" in ptx or "st.global.v2.b64" in ptx
        wide = "yes" if is_wide else "no"
        rows.append((case, harness.duration(seconds), used.registers, used.spill_bytes, wide))
    header = ("kernel", "function to PTX", "registers", "spilled bytes", "128-bit stores")
    return (
        f"{harness.table(header, rows)}\n\nFor {arch}, once warm. The first kernel of a process, "
        f"which also reads libdevice, took {harness.duration(cold)}."
    )


def call_report() -> str:
    """With the stand-in's launches and allocations left out, what remains is irloom's Python."""
    with fake_cupy.installed() as cupy:
        x, out = (cupy.asarray(np.ones((64, 64), np.int32)) for _ in range(2))
        f = vectorize(axpy(np, np.int32))
        calls = {
            "`f(x, y)`": functools.partial(f, x, x),
            "`f(x, 3)`, which checks that 3 fits int32": functools.partial(f, x, 3),
            "`f(x, y, out=z)`": functools.partial(f, x, x, out=out),
        }
        for call in [*calls.values()] * 2:
            call()
        with fake_cupy.idle(out):
            seconds = harness.race(calls, rounds=10)
    rows = ((name, harness.duration(time)) for name, time in seconds.items())
    return harness.table(("a repeated call on CuPy arrays", "time in Python"), rows)


def cupy_vectorize(case: Case, arrays: tuple[Any, ...]) -> Callable[[], Any]:
    import cupy

    return functools.partial(cupy.vectorize(case.function(cupy)), *arrays)


def cupy_fuse(case: Case, arrays: tuple[Any, ...]) -> Callable[[], Any]:
    import cupy

    return functools.partial(cupy.fuse(case.function(cupy)), *arrays)


def numba_vectorize(case: Case, arrays: tuple[Any, ...]) -> Callable[[], Any]:
    """With its output given, since numba has no memory pool and would call cudaMalloc."""
    import numba
    from numba import cuda

    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it, and NumPy 2.5 lacks it
    signature = f"{case.dtype}({', '.join([case.dtype] * len(arrays))})"
    function = numba.vectorize([signature], target="cuda")(case.function(math))
    out = cuda.device_array(np.broadcast_shapes(*(each.shape for each in arrays)), case.dtype)
    return functools.partial(function, *map(cuda.as_cuda_array, arrays), out=out)


def torch_eager(case: Case, arrays: tuple[Any, ...]) -> Callable[[], Any]:
    import torch

    function = case.make(torch, lambda number: number)
    return functools.partial(function, *map(torch.from_dlpack, arrays))


def torch_compile(case: Case, arrays: tuple[Any, ...]) -> Callable[[], Any]:
    import torch

    torch.compiler.reset()
    eager = torch_eager(case, arrays)
    return functools.partial(torch.compile(eager.func, dynamic=False), *eager.args)


PEERS = {
    "cupy.vectorize": cupy_vectorize,
    "cupy.fuse": cupy_fuse,
    "numba-cuda": numba_vectorize,
    "torch eager": torch_eager,
    "torch.compile": torch_compile,
}


def missed(case: Case, times: dict[str, float], share_of_copy: float) -> Iterator[str]:
    """The targets that a case falls short of."""
    if case.make is axpy and case.layout == "contiguous" and share_of_copy < 0.9:
        yield "90% of a copy's bandwidth"
    is_broadcast = case.layout not in ("contiguous", "transposed")
    least = 1.5 if is_broadcast or np.dtype(case.dtype).itemsize < 4 else 0.95
    if times.get("cupy.vectorize", math.inf) < least * times["irloom"]:
        yield f"{least}x cupy.vectorize"


def race(case: Case, nbytes: int, peers: dict[str, Any], notes: list[str]) -> list[str]:
    import cupy

    arrays = case.inputs(nbytes, cupy.asarray)
    calls = {"irloom": functools.partial(vectorize(case.function(np)), *arrays)}
    ours = calls["irloom"]()
    host = [np.broadcast_to(cupy.asnumpy(each), ours.shape)[::61] for each in arrays]
    expected = case.function(np)(*host)
    tolerance = 64 * np.finfo(ours.dtype).eps if ours.dtype.kind in "fc" else 0

    def agrees(result: Any) -> bool:
        sample = cupy.asnumpy(cupy.asarray(result))[::61]
        return np.allclose(sample, expected, rtol=tolerance, atol=tolerance)

    if not agrees(ours):
        raise SystemExit(f"{case}: irloom disagrees with NumPy")
    for name, prepare in peers.items():
        try:
            call = prepare(case, arrays)
            if not agrees(call()):
                raise ValueError("its results disagree with NumPy")
            calls[name] = call
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:120]
            notes.append(f"- {name} on {case}: {type(error).__name__}: {reason}")
    calls["copy"] = ours.copy

    def finished(call: Callable[[], Any]) -> None:
        for _ in range(LAUNCHES):
            call()
        cupy.cuda.Device().synchronize()

    times = harness.race({name: functools.partial(finished, call) for name, call in calls.items()})
    moved = sum(each.nbytes for each in (*arrays, ours)) * LAUNCHES / times["irloom"]
    limit = 2 * ours.nbytes * LAUNCHES / times["copy"]
    notes += (f"- {case} misses {target}." for target in missed(case, times, moved / limit))
    return [
        str(case),
        harness.duration(times["irloom"] / LAUNCHES),
        f"{moved / limit:.0%} of {limit / 1e9:.0f} GB/s",
        *(f"{times[name] / times['irloom']:.2f}x" if name in times else "n/a" for name in PEERS),
    ]


def race_report(nbytes: int, peers: dict[str, Any]) -> str:
    import cupy

    header, rows, notes = ("kernel", "irloom", "against a copy", *PEERS), [], []
    print(" | ".join(header), file=sys.stderr, flush=True)
    for case in CASES:
        earlier = len(notes)
        rows.append(race(case, nbytes, peers, notes))
        print(" | ".join(rows[-1]), *notes[earlier:], sep="\n", file=sys.stderr, flush=True)
    gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    table = harness.table(header, rows)
    legend = (
        f"On {gpu}, with arrays of {nbytes / 2**20:g} MiB. A ratio above 1 means irloom is faster."
    )
    return "\n\n".join([table, legend, "\n".join(notes)])


def has_gpu() -> bool:
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--arch", default="sm_90", help="the architecture for ptxas's report")
    parser.add_argument("--mebibytes", type=int, default=256, help="the size of a raced array")
    parser.add_argument("--rehearse", action="store_true", help="race on the stand-in for CuPy")
    arguments = parser.parse_args()
    publish = functools.partial(harness.publish, write=arguments.write and not arguments.rehearse)
    try:
        publish("ptx", compile_report(arguments.arch))
    except FileNotFoundError as error:
        print(f"No report from ptxas: {error}", file=sys.stderr)
    publish("cuda calls", call_report())
    if arguments.rehearse:
        with fake_cupy.installed():  # on which no peer runs
            publish("cuda", race_report(1 << 16, {}))
    elif has_gpu():
        publish("cuda", race_report(arguments.mebibytes << 20, PEERS))
    else:
        print("The race was not run: it needs CuPy and an NVIDIA GPU.", file=sys.stderr)


if __name__ == "__main__":
    main()
