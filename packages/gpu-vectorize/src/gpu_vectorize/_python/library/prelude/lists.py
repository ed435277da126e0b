"""The methods of a list, from assignment, `append` and `drop_last`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.ordering import introsort
from gpu_vectorize._python.library.prelude.table import drop_last, implements


@implements(list.extend)
def _extend(items: Any, more: Any, /) -> None:
    for item in list(more):
        items.append(item)


@implements(list.pop)
def _pop(items: Any, index: Any = -1, /) -> Any:
    item = items[index]
    for i in range(index % len(items), len(items) - 1):
        items[i] = items[i + 1]
    drop_last(items)
    return item


@implements(list.insert)
def _insert(items: Any, index: Any, item: Any, /) -> None:
    at = len(items[:index])
    items.append(item)
    for i in range(len(items) - 1, at, -1):
        items[i] = items[i - 1]
    items[at] = item


@implements(list.remove)
def _remove(items: Any, item: Any, /) -> None:
    items.pop(items.index(item))


@implements(list.clear)
def _clear(items: Any, /) -> None:
    for _ in range(len(items)):
        drop_last(items)


@implements(list.reverse)
def _reverse(items: Any, /) -> None:
    for i in range(len(items) // 2):
        items[i], items[-1 - i] = items[-1 - i], items[i]


@implements(list.sort)
def _sort(items: Any, /, *, reverse: Any = False) -> None:
    introsort(items)
    if reverse:
        items.reverse()


@implements(sorted)
def _sorted(iterable: Any, /, *, reverse: Any = False) -> Any:
    items = list(iterable)
    items.sort(reverse=reverse)
    return items


@implements(list.index, tuple.index)
def _index(items: Any, item: Any, /) -> Any:
    for i, each in enumerate(items):
        if each == item:
            return i
    raise ValueError("the item is not in the sequence")


@implements(list.count, tuple.count)
def _count(items: Any, item: Any, /) -> Any:
    return sum(1 for each in items if each == item)


@implements(np.ndarray.tolist)
def _tolist(a: Any, /) -> Any:
    return a.item() if a.ndim == 0 else [each.tolist() for each in a]
