"""transformers' sliding-window caches, which ask in Python whether the window is full.

A trace would hold for only one answer, and the other would be exported in the middle of a request.
Here the same sizes are worked out with `min` and `max`, which need no answer.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from irloom._torch.capture.state.authors import Author, author_of_globals

_METHOD = "get_mask_sizes"


@contextlib.contextmanager
def without_branches(caches: Sequence[Any]) -> Iterator[None]:
    """`caches` are a trace's copies of the caches and their layers."""
    layers = [each for each in caches if _is_understood(each)]
    for layer in layers:
        vars(layer)[_METHOD] = functools.partial(_mask_sizes, layer)
    yield
    for layer in layers:
        del vars(layer)[_METHOD]


def _mask_sizes(layer: Any, query_length: Any) -> tuple[Any, Any]:
    """The number of keys that a query meets, and the position of the first."""
    kept = torch.sym_min(layer.cumulative_length, layer.sliding_window - 1)
    return kept + query_length, layer.cumulative_length - kept


def _is_understood(layer: Any) -> bool:
    """Whether the layer has the library's own method, and that agrees on both sides of the edge."""
    method: Any = getattr(type(layer), _METHOD, None)
    if (
        getattr(method, "__qualname__", "") != f"DynamicSlidingWindowLayer.{_METHOD}"
        or method.__code__.co_varnames[:2] != ("self", "query_length")
        or author_of_globals(method.__globals__) is not Author.LIBRARY
        or _METHOD in vars(layer)
        or type(layer.sliding_window) is not int
    ):
        return False
    probe, window = copy.copy(layer), layer.sliding_window
    for probe.cumulative_length in 0, window - 1, window, 2 * window + 1:
        if any(method(probe, length) != _mask_sizes(probe, length) for length in (1, 3)):
            return False
    return True
