"""A fused model's record, as text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from irloom._torch.regions.rewrite import Region
from irloom._torch.regions.selection import Unfused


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
        notes = [f"kernel {numbers[kernel]}" for kernel in region.kernels]
        notes += (f"ran eagerly: {reason}" for reason in region.fallbacks)
        copies[region.ops, ", ".join(notes)] += region.copies
    for (names, note), number in copies.items():
        lines.append(f"{number:>5} x {' '.join(names)}" + (f"  [{note}]" if note else ""))

    by_reason: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for _, op, reason in unfused:
        by_reason[reason][op] += 1
    if by_reason:
        lines.append("Left to torch:")
    for reason, tally in by_reason.items():
        listed = ", ".join(f"{n} x {op}" if n > 1 else op for op, n in tally.most_common())
        lines.append(f"    {listed}: {reason}")
    lines += (f"Some calls ran unfused: {reason}." for reason in fallbacks)
    return "\n".join(lines)


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
