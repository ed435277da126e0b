"""Outputs that the caller has bound to buffers of its own.

A plan writes straight into a buffer where that is safe. Any other result is copied there later: one
that ONNX Runtime computes, or one whose buffer shares memory with an input or another output.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnx_analysis.runtime._api.values import describe
from onnx_analysis.runtime._errors import InvalidArgument
from onnx_analysis.runtime._import.compiled import Buffers
from onnx_analysis.runtime._model.weights import Array


def writable(buffers: Mapping[str, Array], inputs: Iterable[Any]) -> Buffers:
    """The buffers that a kernel can write, and that share no memory with any other array."""
    if not buffers:
        return {}
    named: list[tuple[str, Array]] = [("", x) for x in inputs if isinstance(x, np.ndarray)]
    named += buffers.items()
    spans = sorted((*_bounds(array), name) for name, array in named if array.size)
    shared, reach, furthest = set(), 0, ""
    for start, end, name in spans:
        if start < reach:
            shared.update([name, furthest])
        if end > reach:
            reach, furthest = end, name
    return {name: x for name, x in buffers.items() if name not in shared and x.flags.carray}


def _bounds(array: Array) -> tuple[int, int]:
    return np.lib.array_utils.byte_bounds(array)


def fill(buffers: Mapping[str, Array], results: dict[str, Any]) -> None:
    """Make each buffer the result of its name."""
    copied = {name: x for name, x in buffers.items() if results[name] is not x}
    for name, buffer in copied.items():
        result = results[name]
        found = describe(result) if isinstance(result, np.ndarray) else "no tensor"
        if found != describe(buffer):
            raise InvalidArgument(
                f"the output {name!r} is {found}, and its buffer {describe(buffer)}"
            )
    for name, buffer in copied.items():
        buffer[...] = results[name]
    results.update(copied)
