"""The shortcuts that a trace takes until a module proves them wrong."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Shortcuts:
    """A module's traces share it, so each shortcut is given up only once."""

    # The ids of the objects that the replica must not copy.
    uncopied: set[int] = field(default_factory=set)
    # Whether a fake tensor may be a copy of one that has the same layout.
    copies_fakes: bool = True
    # Whether an input with gaps between its rows may be traced as a contiguous one.
    closes_gaps: bool = True


class Retrace(BaseException):
    """A shortcut that this trace took has been given up, so it must start again."""
