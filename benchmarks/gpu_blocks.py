"""The fuser against eager torch and Inductor on a GPU, on the blocks of `blocks.py`."""

from __future__ import annotations

import functools
import statistics
import sys
from collections.abc import Callable, Iterable

import torch

import checkout  # noqa: F401

# isort: split
import blocks
import harness
import irloom

LAUNCHES = 20  # per timing, so that the GPU always has work queued
SECTIONS = {"rows": blocks.row_cases, "axes": blocks.axis_cases}
LARGE_BATCH = 32  # at which most blocks outgrow a GPU's cache
HEADER = (
    "block",
    *("called", "against eager", "against Inductor"),
    *("replayed", "against Inductor"),
    *(f"replayed, {LARGE_BATCH}x the batch", "against Inductor"),
)


def repeated(launches: int, call: Callable[[], object]) -> None:
    for _ in range(launches):
        call()


def replayed(run: Callable[[], None]) -> Callable[[], None]:
    """The same launches from a CUDA graph, and so without their Python."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


@torch.no_grad()
def measure(function, inputs, rehearse: bool) -> dict[str, float]:
    torch.compiler.reset()
    contenders = {
        "eager": function,
        "Inductor": torch.compile(function, dynamic=False, disable=rehearse),
        "fuse": irloom.fuse(torch.export.export(blocks.Block(function), inputs)),
    }
    tolerance = 2e-2 if inputs[0].dtype == torch.bfloat16 else 1e-3
    for run in contenders.values():
        torch.testing.assert_close(run(*inputs), function(*inputs), rtol=tolerance, atol=tolerance)
    if not contenders["fuse"].kernels:
        raise SystemExit(f"no kernel ran:\n{contenders['fuse'].explain()}")
    launches = 1 if rehearse else LAUNCHES
    runs = {
        name: functools.partial(repeated, launches, functools.partial(run, *inputs))
        for name, run in contenders.items()
    }
    for name in ("Inductor", "fuse"):
        runs[f"{name}, replayed"] = runs[name] if rehearse else replayed(runs[name])

    def finished(run: Callable[[], None]) -> None:
        run()
        torch.get_device_module(inputs[0].device).synchronize()

    seconds = harness.race({name: functools.partial(finished, run) for name, run in runs.items()})
    return {name: each / launches for name, each in seconds.items()}


def report(cases, rehearse: bool) -> str:
    with torch.device("cpu" if rehearse else "cuda"):
        pairs = list(zip(cases(), cases(1 if rehearse else LARGE_BATCH), strict=True))
    rows, ratios = [], []
    for (label, function, inputs), (*_, large_inputs) in pairs:
        small, large = (measure(function, each, rehearse) for each in (inputs, large_inputs))
        ours = small["fuse"], small["fuse"], small["fuse, replayed"], large["fuse, replayed"]
        theirs = [small["eager"], small["Inductor"]]
        theirs += (each["Inductor, replayed"] for each in (small, large))
        ratios.append([peer / own for peer, own in zip(theirs, ours, strict=True)])
        rows.append(row(label, map(harness.duration, ours[1:]), (f"{x:.2f}x" for x in ratios[-1])))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    means = (f"**{statistics.geometric_mean(each):.2f}x**" for each in zip(*ratios, strict=True))
    rows.append(row("geometric mean", [""] * 3, means))
    gpu = "no GPU: these figures mean nothing" if rehearse else torch.cuda.get_device_name()
    return f"{harness.table(HEADER, rows)}\n\nOn {gpu}. A ratio above 1 means irloom is faster."


def row(label: str, times: Iterable[str], ratios: Iterable[str]) -> list[str]:
    """The cells in the order of the header."""
    (called, small, large), (eager, inductor, of_small, of_large) = times, ratios
    return [label, called, eager, inductor, small, of_small, large, of_large]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=SECTIONS, help="race just these blocks")
    parser.add_argument("--rehearse", action="store_true", help="try the script on the CPU")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        print("The race was not run: it needs torch with CUDA, and a GPU.", file=sys.stderr)
        return
    torch.manual_seed(0)
    for name in [arguments.only] if arguments.only else SECTIONS:
        text = report(SECTIONS[name], arguments.rehearse)
        harness.publish(f"cuda {name}", text, write=arguments.write and not arguments.rehearse)


if __name__ == "__main__":
    main()
