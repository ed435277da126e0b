"""Whole models with their real weights, against eager torch, Inductor, ONNX Runtime and OpenVINO.

Each model is raced in a fresh process, with empty caches.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import fx_analysis
import harness
import irloom
import model_zoo

ENGINES = "ONNX Runtime", "OpenVINO"
OURS = "`fuse`", "`fuse`, frozen", "`InferenceSession`"


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def race(label):
    """Each contender's seconds for a call, the model's MACs, and the seconds of each cold start."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, inputs = model_zoo.MODELS[label]()
    program, tracing = timed(lambda: torch.export.export(model, (), inputs))
    frozen, compiling = timed(lambda: irloom.fuse(program, freeze=True))
    starts = tracing, compiling + timed(lambda: frozen(**inputs))[1]
    inductor = torch.compile(model, dynamic=False, options={"freezing": True})
    starts += (timed(lambda: inductor(**inputs))[1],)
    modules = {"eager": model, "Inductor": inductor, OURS[0]: irloom.fuse(program), OURS[1]: frozen}
    calls = {name: lambda run=run: run(**inputs) for name, run in modules.items()}
    with tempfile.TemporaryDirectory() as folder:
        model_zoo.export(model, inputs, path := Path(folder, "model.onnx"))
        feed = {name: x.numpy() for name, x in inputs.items()}
        calls |= {name: partial(run, feed) for name, run in model_zoo.engines(path).items()}
    for call in calls.values():
        np.testing.assert_allclose(call()[0], model(**inputs)[0], rtol=2e-3, atol=2e-3)
    return harness.race(calls, rounds=6, pause=0.1), fx_analysis.analyze(program).macs, starts


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("only", nargs="*", help="run only models whose label holds one of these")
    arguments = parser.parse_args()
    speeds, starts, ratios, rates, peaks = [], [], [], [], []
    for label in model_zoo.MODELS:
        if arguments.only and not any(word in label for word in arguments.only):
            continue
        seconds, macs, cold = harness.in_fresh_process(race, label)
        engine = min(seconds[name] for name in ENGINES)
        ratios.append([engine / seconds[name] for name in OURS])
        times = [harness.duration(seconds[name]) for name in ("eager", "Inductor", *ENGINES)]
        ours = [f"{harness.duration(seconds[x])} ({engine / seconds[x]:.2f}x)" for x in OURS]
        speeds.append([label, *times, *ours])
        rates.append(macs / seconds[OURS[1]])
        peaks.append(model_zoo.peak_macs_per_second())
        starts.append([label, *map(harness.duration, cold)])
    peak = max(peaks)  # any one reading may be low on a shared machine
    speeds = [[*row, f"{rate / peak:.0%}"] for row, rate in zip(speeds, rates, strict=True)]
    means = [f"**{statistics.geometric_mean(each):.2f}x**" for each in zip(*ratios, strict=True)]
    speeds.append(["geometric mean", "", "", "", "", *means, ""])
    parts = [
        "One call, with irloom's speed against the faster engine. The last column is the frozen"
        f" model's share of the measured FMA peak, {2 * peak / 1e9:.0f} GFLOP/s:",
        harness.table(["model", "eager", "Inductor", *ENGINES, *OURS, "of peak"], speeds),
        "From a loaded model to its first result:",
        harness.table(
            ["model", "`torch.export`", "then `fuse`, frozen", "Inductor in all"], starts
        ),
    ]
    harness.publish("models", "\n\n".join(parts), write=arguments.write)


if __name__ == "__main__":
    main()
