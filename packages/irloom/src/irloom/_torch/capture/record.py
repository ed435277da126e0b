"""What the graphs of one fused model share."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from irloom._torch.capture.graph import CapturedGraph
from irloom._torch.regions.rewrite import Fuser, Fusion


class Record:
    """`latest` is the graph that was captured last. `fallbacks` is an ordered set of reasons."""

    def __init__(self, freeze: bool) -> None:
        self.freeze = freeze
        self.fuser = Fuser()
        self.latest: CapturedGraph | None = None
        self.fallbacks: dict[str, None] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Record:
        clone = copy.copy(self)
        clone.fallbacks = dict(self.fallbacks)
        return clone

    def fusion(self) -> Fusion:
        """What became of the latest graph."""
        return self.latest.compile() if self.latest else Fusion()

    def note(self, reason: str) -> None:
        """Say, once for each reason, that a call ran unfused."""
        if reason not in self.fallbacks:
            self.fallbacks[reason] = None
            warnings.warn(f"irloom ran this call unfused: {reason}", RuntimeWarning, stacklevel=2)
