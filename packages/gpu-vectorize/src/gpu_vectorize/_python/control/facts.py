"""What one attempt at translation learns too late, and the next attempt starts from."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from gpu_vectorize._ir import Type
from gpu_vectorize._python.control.common_kinds import CommonKind


@dataclass
class Facts:
    """Each is about a site, which is a place in the inlined program. Facts only accumulate."""

    # The array expressions that need memory; see `hazards`.
    stored: set[Hashable] = field(default_factory=set)
    # The lists that are assigned into, with the kind of their items, and those that change length.
    lists: dict[Hashable, CommonKind] = field(default_factory=dict)
    resized: set[Hashable] = field(default_factory=set)
    # Each loop and variable in which an array passes to the next iteration; see `carried`. If an
    # iteration makes the array, this has its type and the order of its axes in memory. A `shared`
    # one has an alias.
    carried: dict[Hashable, tuple[Type, tuple[int, ...]] | None] = field(default_factory=dict)
    shared: set[Hashable] = field(default_factory=set)

    def copy(self) -> Facts:
        return Facts(**{name: known.copy() for name, known in vars(self).items()})
