"""Core dimensions, written as for a generalized ufunc: `(n),(n)->()`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpu_vectorize._tensor.ir.sizes import Ints

Dims = tuple[str, ...]  # each is a name, or the digits of a fixed size

_GROUP = r"\((?:\w+(?:,\w+)*,?)?\)"
_SIDE = rf"{_GROUP}(?:,{_GROUP})*"


class Signature(NamedTuple):
    """The core dimensions of each input and each output."""

    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]


def parse_signature(text: str) -> Signature:
    compact = re.sub(r"\s*([(),]|->)\s*", r"\1", text) if isinstance(text, str) else ""
    if not re.fullmatch(f"{_SIDE}->{_SIDE}", compact):
        raise ValueError(f"not a valid signature: {text!r}; write one such as '(n),(n)->()'")
    inputs, outputs = (
        tuple(tuple(re.findall(r"\w+", group)) for group in re.findall(_GROUP, side))
        for side in compact.split("->")
    )
    return Signature(inputs, outputs)


def check_sizes(cores: Sequence[tuple[str, Dims, Ints]]) -> None:
    """Given each array's label, dimensions and core shape, raise unless each name has one size."""
    first: dict[str, tuple[int, str]] = {}
    for label, dims, shape in cores:
        for name, size in zip(dims, shape, strict=True):
            own = (int(name), "the signature") if name.isdecimal() else (size, label)
            expected, source = first.setdefault(name, own)
            if size != expected:
                raise ValueError(
                    f"core dimension {name!r} has size {size} in {label} but {expected} in {source}"
                )
