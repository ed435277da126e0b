"""Keeping on disk what only `onnx` or the analyses can tell, to spare a process their import."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

from gpu_vectorize._internal import quiet_disk_cache, source_version


def cached(key: str, compute: Callable[[], Any]) -> Any:
    """What `compute` gives, after a round trip through JSON. `key` must determine it."""
    entry = quiet_disk_cache(f"{_version()}\n{key}", lambda: json.dumps(compute()).encode())
    return json.loads(entry)


@functools.cache
def _version() -> str:
    return source_version(["graph_protocol", "onnx_analysis"], ["onnx", "onnx_ir", "sympy"])
