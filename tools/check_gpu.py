"""Check irloom on a GPU: the tests, compute-sanitizer and the races.

It needs no network, and nothing of irloom installed. Each step can be run alone, prints its results
as they come, and is stopped before 8 minutes. Exits with 1 if a step fails, and 2 without a GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_SECONDS = 470

KERNEL_TESTS = "packages/gpu-vectorize/tests"
TESTS = {
    "kernels": [KERNEL_TESTS, "packages/libdevice-lowering"],
    "models": ["tests"],
    "operators": ["packages/kernel-codegen"],
}
SANITIZERS = ("memcheck", "racecheck", "synccheck")
SANITIZED = [f"{KERNEL_TESTS}/test_cuda_{name}.py" for name in ("schedules", "kernels")]
RACES = {
    "race": ["benchmarks/gpu.py"],
    "row-blocks": ["benchmarks/gpu_blocks.py", "--only=rows"],
    "axis-blocks": ["benchmarks/gpu_blocks.py", "--only=axes"],
}
STEPS = ("doctor", *TESTS, *SANITIZERS, *RACES)
# What a machine that is set up for GPU work may lack.
NEEDS = {"doctor": ("yaml", "onnx_ir"), "operators": ("yaml",)}
FIND_GPU = "import cupy, torch; cupy.cuda.Device().synchronize(); torch.cuda.init()"


def command(step: str, *, rehearse: bool, write: bool) -> list[str]:
    if step == "doctor":
        return [sys.executable, "-m", "irloom", "doctor"]
    if step in RACES:
        flags = ["--rehearse"] if rehearse else ["--write"] if write else []
        return [sys.executable, *RACES[step], *flags]
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short"]
    if rehearse and step == "models":  # nothing stands in for CUDA tensors
        return [*pytest, "tests/test_fuse_cuda.py", "-k", "emulator"]
    pytest += ["-m", "cuda", "--stand-in-gpu" if rehearse else "--require-gpu"]
    if step in TESTS:
        return [*pytest, *TESTS[step]]
    pytest += [*SANITIZED, "-k", "not more_elements_than"]  # which would take it minutes
    if rehearse:
        return [*pytest, "--collect-only", "-q"]
    options = f"--tool={step}", "--error-exitcode=1", "--report-api-errors=no"
    return [_sanitizer(), *options, *pytest]


def _sanitizer() -> str:
    from cuda.pathfinder import find_nvidia_binary_utility  # which CuPy brings

    return find_nvidia_binary_utility("compute-sanitizer") or "compute-sanitizer"


def run(arguments: list[str]) -> str:
    """Run a command on the checkout's sources, and say how it ended."""
    paths = [*map(str, ROOT.glob("packages/*/src")), os.environ.get("PYTHONPATH", "")]
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    try:
        child = subprocess.Popen(arguments, cwd=ROOT, env=os.environ | settings, process_group=0)
    except FileNotFoundError:
        return f"failed: {arguments[0]} was not found"
    try:
        return "failed" if child.wait(MOST_SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        return "failed: it ran out of time"
    finally:
        _stop(child)


def _stop(child: subprocess.Popen[bytes]) -> None:
    """End a step with its compilers and workers. After an interrupt, pytest prints its failures."""
    for number in (signal.SIGINT, signal.SIGKILL):
        if child.poll() is None:
            os.killpg(child.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(4)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"by default, all of: {', '.join(STEPS)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="put the figures in docs/benchmarks.md")
    mode.add_argument("--rehearse", action="store_true", help="use a stand-in for the GPU")
    arguments = parser.parse_args(argv)
    if unknown := [step for step in arguments.steps if step not in STEPS]:
        parser.error(f"unknown step {unknown[0]!r}; choose from {', '.join(STEPS)}")
    if not arguments.rehearse:
        probe = subprocess.run([sys.executable, "-c", FIND_GPU], capture_output=True, text=True)
        if probe.returncode:
            reason = probe.stderr.strip().rpartition("\n")[2]
            parser.error(f"CuPy and torch must both find a GPU, or use --rehearse: {reason}")

    outcomes = []
    for step in arguments.steps or STEPS:
        print(f"== {step}", flush=True)
        start = time.monotonic()
        if missing := [x for x in NEEDS.get(step, ()) if not importlib.util.find_spec(x)]:
            outcome = f"skipped: it needs {' and '.join(missing)}"
        else:
            outcome = run(command(step, rehearse=arguments.rehearse, write=arguments.write))
        outcomes.append((step, outcome, round(time.monotonic() - start)))
        print("== {}: {}, in {} s\n".format(*outcomes[-1]), flush=True)
    print("| step | outcome | seconds |\n| --- | --- | --- |")
    print(*("| {} | {} | {} |".format(*outcome) for outcome in outcomes), sep="\n")
    if arguments.rehearse:
        print("\nThis was a rehearsal: nothing ran on a GPU, or under compute-sanitizer.")
    return int(any(outcome.startswith("failed") for _, outcome, _ in outcomes))


if __name__ == "__main__":
    sys.exit(main())
