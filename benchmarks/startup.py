"""From the start of a process to its first result, imports included: time and peak memory."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

sys.path.append(str(Path(__file__).parent.parent / "packages" / "onnx-analysis" / "tests"))
import onnx_downloads

ROUNDS = 9
SESSION = """
import numpy as np
import {module} as ort
ids = np.arange(1000, 1128)[None]
feed = dict(input_ids=ids, attention_mask=np.sign(ids), token_type_ids=0 * ids)
ort.InferenceSession({path!r}).run(None, feed)
"""
# `getrusage` would count the parent's memory too.
PEAK = """
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line), flush=True)
"""


def measured(code, cache):
    """The seconds until a new process has run some code, and its peak of resident bytes."""
    command, settings = [sys.executable, "-c", code + PEAK], os.environ | {"XDG_CACHE_HOME": cache}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=settings) as process:
        peak = 1024 * int(process.stdout.readline())
        return time.perf_counter() - start, peak


def medians(programs, cache):
    """The programs take turns. A first round fills the caches of bytecode, files and kernels."""
    rounds = [[measured(code, cache) for code in programs] for _ in range(1 + ROUNDS)][1:]
    return [
        [statistics.median(figures) for figures in zip(*trials, strict=True)]
        for trials in zip(*rounds, strict=True)
    ]


def rows(labels, results):
    """The ratios are to the first row."""
    first_seconds, first_peak = results[0]
    for label, (seconds, peak) in zip(labels, results, strict=True):
        times = harness.duration(seconds), f"{seconds / first_seconds:.2f}x"
        yield [label, *times, f"{peak / 2**20:.0f} MiB", f"{peak / first_peak:.2f}x"]


def main():
    arguments = harness.parser(__doc__).parse_args()
    path = str(onnx_downloads.minilm())
    modules = "onnxruntime", "onnx_analysis.runtime"
    sessions = [SESSION.format(module=module, path=path) for module in modules]
    imports = "import numpy", "from gpu_vectorize import vectorize"
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as empty:
        firsts = [*medians(sessions, cache), measured(sessions[1], empty)]
        loads = medians(imports, cache)
    labels = "ONNX Runtime", "irloom, warm disk cache", "irloom, empty disk cache"
    columns = "time", "ratio", "peak memory", "ratio"
    parts = [
        harness.table(["MiniLM's first result, 128 tokens", *columns], rows(labels, firsts)),
        harness.table(["an import", *columns], rows([f"`{x}`" for x in imports], loads)),
    ]
    harness.publish("startup", "\n\n".join(parts), write=arguments.write)


if __name__ == "__main__":
    main()
