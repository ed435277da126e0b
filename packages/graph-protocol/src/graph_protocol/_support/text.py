"""Plain text for a terminal: tables, sizes, and names that came from someone's file."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence


def printable(text: str, *, keep: str = "") -> str:
    """`text` with control characters spelled out, as in `\\x1b`, apart from those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def shorten(text: str, limit: int) -> str:
    """`text` without its middle, if it is longer than `limit`."""
    if len(text) <= limit:
        return text
    head = (limit - 3) // 3
    return f"{text[:head]}...{text[head + 3 - limit :]}"


def plural(count: int, noun: str) -> str:
    """`1 node` or `1,024 nodes`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: int | None) -> str:
    """`512 B`, `1.50 MiB` or `unknown`."""
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def format_count(count: int | None) -> str:
    """`512`, `1.81 G` or `unknown`."""
    return _scaled(count, 1000, ("", "k", "M", "G", "T", "P"))


def format_seconds(seconds: float) -> str:
    """`12.3 us`, `1.50 ms` or `2.00 s`."""
    if seconds < 0.99995e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 0.999995 else f"{seconds:,.2f} s"


def format_table(
    rows: Iterable[Sequence[object]], *, header: Sequence[str] = (), align: str = ""
) -> str:
    """Rows in aligned columns, with no final newline. Every cell goes through `printable`.

    `align` has a `<` or a `>` for each column; those that it leaves out align left.
    """
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    if header:
        lines.insert(1, ["-" * width for width in widths])
    sides = align.ljust(len(widths), "<")
    return "\n".join("  ".join(map(_pad, line, widths, sides)).rstrip() for line in lines)


def _scaled(count: int | None, base: int, units: Sequence[str]) -> str:
    if count is None:
        return "unknown"
    if abs(count) < base:
        return f"{count} {units[0]}".rstrip()
    for power, unit in enumerate(units[1:], start=1):
        if abs(count) * 1000 < base**power * (base * 1000 - 5):  # Does not round up to `base`.
            return f"{count / base**power:.2f} {unit}"
    return f"{count // base ** (len(units) - 1):,} {units[-1]}"


def _width(text: str) -> int:
    """The terminal columns that `text` takes: two for a CJK character, none for an accent."""
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )


def _pad(text: str, width: int, side: str) -> str:
    padding = " " * (width - _width(text))
    return padding + text if side == ">" else text + padding
