"""Outputs that the caller has bound to buffers of its own.

A plan writes straight into a buffer where that is safe, and updates an input whose very memory that
is. Any other result is copied there later: one that ONNX Runtime computes, or one whose buffer
overlaps an input or another output.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnx_analysis.runtime._api.binding import IOBinding, Spans
from onnx_analysis.runtime._api.values import describe
from onnx_analysis.runtime._errors import InvalidArgument
from onnx_analysis.runtime._import.caches import HIDDEN, Buffers, InPlace, dense
from onnx_analysis.runtime._model.weights import Array

_Span: TypeAlias = tuple[int, int]


def placed(names: Sequence[str], binding: IOBinding, feed: dict[str, Any]) -> Buffers:
    """Where kernels may store the outputs of these names. One without a buffer is hidden.

    In the `feed`, an input that is overwritten becomes its output's buffer.
    """
    buffers = binding._buffers
    found: dict[str, Array | InPlace] = {name: HIDDEN for name in names if name not in buffers}
    readers = _by_span(feed if buffers else {}, binding._input_spans)
    writers = _by_span(buffers, binding._output_spans)
    for span in writers.keys() - _overlapping(readers.keys() | writers):
        (name, *others), sources = writers[span], readers.get(span, [])
        if others or not (buffer := buffers[name]).flags.carray:
            continue
        if not sources:
            found[name] = buffer
        elif len(sources) == 1 and _is_laid_out_like(feed[sources[0]], buffer):
            found[name], feed[sources[0]] = InPlace(sources[0]), buffer
    if not any(isinstance(x, InPlace) for x in found.values()):
        feed.update({name: dense(x) for name, x in feed.items()})
    return {name: found[name] for name in names if name in found}


def _by_span(values: Mapping[str, Any], known: Spans) -> dict[_Span, list[str]]:
    """The names of the arrays that lie between each pair of addresses."""
    names: dict[_Span, list[str]] = {}
    for name, x in values.items():
        if isinstance(x, np.ndarray) and x.size:
            if name not in known or known[name][0] is not x:
                known[name] = x, np.lib.array_utils.byte_bounds(x)
            names.setdefault(known[name][1], []).append(name)
    return names


def _is_laid_out_like(source: Array, buffer: Array) -> bool:
    is_alike = (source.dtype, source.shape) == (buffer.dtype, buffer.shape)
    return is_alike and source.flags.c_contiguous


def _overlapping(spans: Iterable[_Span]) -> set[_Span]:
    found, furthest = set(), (0, 0)
    for span in sorted(spans):
        if span[0] < furthest[1]:
            found.update([span, furthest])
        if span[1] > furthest[1]:
            furthest = span
    return found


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
