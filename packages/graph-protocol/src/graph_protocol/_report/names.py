"""Shortening a list of names without making two of them look alike.

`assets/names.js` does the same for the page.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby
from typing import TypeAlias

from graph_protocol._support.text import shorten

# A run of letters or of digits, with the separator before it.
_WORD = re.compile(r"[\W_]?(?:[^\W\d_]{1,12}|\d{1,12})|.", re.DOTALL)
_GAP = "..."

_Trie: TypeAlias = dict[str, "_Trie"]


def abbreviate(names: Iterable[str], width: int) -> list[str]:
    """Each name with words left out until it fits `width`.

    The words at which names part ways always stay, as in `...0/query` and `...1/query`, even if
    that takes up to three times the width. Of the others, those nearest the end stay.
    """
    split = [_WORD.findall(name) for name in names]
    root: _Trie = {}
    for words in split:
        trie = root
        for word in (*words, ""):
            trie = trie.setdefault(word, {})
    return [shorten(_fit(words, root, width), 3 * width) for words in split]


def _fit(words: list[str], trie: _Trie, width: int) -> str:
    if sum(map(len, words)) <= width:
        return "".join(words)
    kept = []
    for word in words:
        kept.append(len(trie) > 1)
        trie = trie[word]
    for index in reversed(range(len(words))):
        wider = [*kept[:index], True, *kept[index + 1 :]]
        if len(_spell(words, wider)) > width and any(kept):
            break
        kept = wider
    return _spell(words, kept)


def _spell(words: list[str], kept: list[bool]) -> str:
    runs = groupby(zip(words, kept, strict=True), key=lambda pair: pair[1])
    return "".join("".join(word for word, _ in run) if stays else _GAP for stays, run in runs)
