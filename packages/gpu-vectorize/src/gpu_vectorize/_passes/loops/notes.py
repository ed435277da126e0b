"""What the passes did to each loop, and why not more, for `inspect`."""

from __future__ import annotations

from gpu_vectorize._ir import Op
from gpu_vectorize._passes.extents import counted


class Notes:
    """The front end names a loop's counter after its line, as `line12`."""

    def __init__(self) -> None:
        self._notes: dict[tuple[int, str], None] = {}  # an ordered set

    def add(self, loop: Op, text: str) -> None:
        form = counted(loop)
        name = loop.blocks[1].arguments[form.slot].name if form else ""
        if (line := name.removeprefix("line")).isdecimal():
            self._notes[int(line), text] = None

    def lines(self) -> list[str]:
        return [f"line {line}: {text}" for line, text in sorted(self._notes, key=lambda x: x[0])]
