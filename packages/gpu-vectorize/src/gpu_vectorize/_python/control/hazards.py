"""Finding the array expressions that must be stored.

An expression such as `a * 2` is computed where its elements are read, and not where it stands.
That is wrong if `a` is written in between (a write-after-read hazard), or if the expression itself
is assigned into. Either shows only later in the program. So an attempt at translation notes the
sites of such expressions, and the next attempt stores them where they stand.

    b = a * 2       a temporary that reads `a`
    a[0] = 0        a later write to `a`
    return b[0]     a read of `b` after that write, so its site is noted
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Temporary:
    """One evaluation of an array expression. A site is a place in the inlined program."""

    site: Hashable
    sources: frozenset[Hashable]  # the buffers that it reads
    time: int


class Hazards:
    """Follows reads and writes in program order. It takes every branch for one that runs."""

    def __init__(self) -> None:
        self.sites: set[Hashable] = set()  # of the temporaries that need memory
        self._clock = itertools.count()
        self._last_write: dict[Hashable, int] = {}
        self._reads: list[Temporary] = []
        self._names: dict[Hashable, set[Hashable]] = {}
        self._updated: set[Hashable] = set()

    def evaluate(self, site: Hashable, sources: frozenset[Hashable]) -> Temporary:
        return Temporary(site, sources, next(self._clock))

    def write(self, buffer: Hashable) -> None:
        self._last_write[buffer] = next(self._clock)

    def move(self, temporary: Temporary) -> None:
        """A copy takes the temporary's place, which is sound only if it is not used again."""
        self.write(temporary)

    def assign_into(self, temporary: Temporary) -> None:
        self.sites.add(temporary.site)

    def name(self, site: Hashable, name: Hashable) -> None:
        """An array with no axes gets a name; see `zero_dimensional`."""
        self._names.setdefault(site, set()).add(name)
        if site in self._updated and len(self._names[site]) > 1:
            self.sites.add(site)

    def update(self, site: Hashable) -> None:
        """Such an array is updated in place. The name that it is updated by is noted next."""
        self._updated.add(site)

    def read(self, temporary: Temporary) -> None:
        self._reads.append(temporary)
        self._check(temporary)

    @contextmanager
    def loop(self) -> Iterator[None]:
        """A read in a loop also follows the writes that stand after it in the body."""
        start, first = next(self._clock), len(self._reads)
        yield
        for temporary in set(self._reads[first:]):
            if temporary.time < start:
                self._check(temporary)

    def _check(self, temporary: Temporary) -> None:
        writes = (self._last_write.get(each, -1) for each in (temporary, *temporary.sources))
        if max(writes) > temporary.time:
            self.sites.add(temporary.site)
