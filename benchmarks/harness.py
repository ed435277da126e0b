"""Timing and publishing, shared by every benchmark."""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from llvmlite import binding

from graph_protocol._support import write_text

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
_SHORTEST_SAMPLE = 2e-3


def parser(description: str | None) -> argparse.ArgumentParser:
    """A command line with the `--write` flag that `publish` obeys."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    return result


def once(call: Callable[[], object], repeat: int = 1) -> float:
    """The seconds that one call takes, averaged over `repeat` calls in a row."""
    start = time.perf_counter()
    for _ in range(repeat):
        call()
    return (time.perf_counter() - start) / repeat


def race(
    calls: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 3,
    samples: int = 3,
    pause: float = 0.02,
) -> dict[str, float]:
    """The best seconds per call of each contender.

    Contenders take turns, so that drift in the machine's speed falls on all alike. The pause
    before a turn lets the previous contender's worker threads stop spinning.
    """
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(pause)
            call()
            repeat = math.ceil(_SHORTEST_SAMPLE / max(once(call), 1e-7))
            best[name] = min(best[name], *(once(call, repeat) for _ in range(samples)))
    return best


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function in a new process, whose caches of compiled code are empty."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under the temporary folder.
        settings = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR", "XDG_CACHE_HOME"), folder)
        with (
            mock.patch.dict(os.environ, settings),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            return pool.submit(function, *arguments).result()


def duration(seconds: float) -> str:
    """Three significant digits in a fitting unit."""
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(section: str, text: str, *, write: bool) -> None:
    """Print a result, and with `write` put it between the page's markers for `section`."""
    text = f"{text.strip()}\n\nMeasured on {_machine()}."
    print(text, end="\n\n", flush=True)
    if write:
        start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
        before, _, rest = PAGE.read_text(encoding="utf-8").partition(start)
        _, found, after = rest.partition(end)
        if not found:
            raise SystemExit(f"{PAGE} needs the markers {start} and {end}")
        write_text(PAGE, f"{before}{start}\n\n{text}\n\n{end}{after}")


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.machine()
    name += f" ({binding.get_host_cpu_name()})"  # a virtual machine may give only the brand
    return f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}"
