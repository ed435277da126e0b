"""A fused model's record, as text."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from irloom._torch.regions.choosing.selection import Unfused
from irloom._torch.regions.rewrite import Region

_MOST_LISTED, _WIDTH = 12, 100


def explain(regions: Sequence[Region], unfused: Iterable[Unfused], fallbacks: Iterable[str]) -> str:
    kernels = dict.fromkeys(kernel for region in regions for kernel in region.kernels)
    numbers = {kernel: number for number, kernel in enumerate(kernels, 1)}
    count = sum(region.copies for region in regions)
    ops = sum(region.copies * len(region.ops) for region in regions)
    lines = [f"Fused {_some(ops, 'op')} into {_some(count, 'region')}."]
    if kernels:
        lines[0] = f"{lines[0][:-1]}, with {_some(len(kernels), 'distinct kernel')}."

    # Regions that differ only in their views read alike, so they share a line.
    copies: Counter[tuple[tuple[str, ...], str]] = Counter()
    for region in regions:
        used = ", ".join(str(numbers[kernel]) for kernel in region.kernels)
        noun = "kernels" if len(region.kernels) > 1 else "kernel"
        notes = [f"{noun} {used}"] if used else []
        notes += (f"ran eagerly: {reason}" for reason in region.fallbacks)
        copies[region.ops, ", ".join(notes)] += region.copies
    for (names, note), number in copies.items():
        is_long = len(names) > _MOST_LISTED
        listed = f"{len(names)} ops: {_tally(Counter(names))}" if is_long else " ".join(names)
        line = f"{number:>5} x {listed}" + (f"  [{note}]" if note else "")
        lines += textwrap.wrap(line, _WIDTH, subsequent_indent=" " * 8, break_on_hyphens=False)

    by_reason: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for _, op, reason in unfused:
        by_reason[reason][op] += 1
    if by_reason:
        lines.append("Left to torch:")
    for reason, tally in by_reason.items():
        lines.append(f"    {_tally(tally)}: {reason}")
    lines += (f"Some calls ran unfused: {reason}." for reason in fallbacks)
    return "\n".join(lines)


def _tally(ops: Counter[str]) -> str:
    return ", ".join(f"{n} x {op}" if n > 1 else op for op, n in ops.most_common())


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
