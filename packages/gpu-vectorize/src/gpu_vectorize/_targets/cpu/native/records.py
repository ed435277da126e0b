"""Records of 64-bit words, which Python writes and machine code reads. Each is declared once:

    class Axis(NamedTuple):
        count: Size
        steps: Sequence[Size]

`encode(Axis(3, [4, 8]))` gives the words `[3, 2, 4, 8]`, and in a `NativeFunction`,
`view(Axis, address).steps[1]` loads the 8. A field that holds a sequence or another record is the
distance in words from its own record to that, so encoded words can lie anywhere.
"""

from __future__ import annotations

import ctypes
import functools
import typing
from collections.abc import Sequence
from typing import Any

from gpu_vectorize._targets.cpu.native.words import Int, NativeFunction, Word
from gpu_vectorize._tensor.ir.sizes import Size


def encode(record: tuple[Any, ...]) -> list[Size]:
    """The words of a record, and of all that it refers to. A shared part stands once."""
    words: list[Size] = []
    starts: dict[int, int] = {}

    def place(value: Sequence[Any]) -> int:
        if id(value) not in starts:
            starts[id(value)] = start = len(words)
            records = [value] if _is_record(type(value)) else value
            if not (records and _is_record(type(records[0]))):
                words.extend(value)
                return start
            words.extend(field for each in records for field in each)
            for each in records:
                for number, field in enumerate(each):
                    if isinstance(field, tuple | list):
                        words[start + number] = place(field) - start
                start += len(each)
        return starts[id(value)]

    place(record)
    return words


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")


@functools.cache
def _fields(kind: type) -> dict[str, tuple[int, Any]]:
    """Each field's position and type."""
    return {name: (n, x) for n, (name, x) in enumerate(typing.get_type_hints(kind).items())}


def view(kind: type, address: Word) -> Any:
    """A record in memory. Reading or assigning a field emits a load or a store."""
    return _View(kind, address)


def copied(f: NativeFunction, record: Any) -> Any:
    """A view of a copy on the stack, whose words may be assigned. It shares the record's parts."""
    fields = _fields(record._kind)
    copy = f.array(len(fields))
    for position, kind in fields.values():
        moved = 0 if kind is int else record.address // 8 - copy // 8
        copy[position] = record.address[position] + moved
    return _View(record._kind, copy)


class _View:
    _kind: type
    address: Word

    def __init__(self, kind: type, address: Word) -> None:
        vars(self).update(_kind=kind, address=address)

    def __getattr__(self, name: str) -> Any:
        position, kind = _fields(self._kind)[name]
        word = self.address[position]
        if kind is int:
            return word
        if _is_record(kind):
            return _View(kind, self.address.at(word))
        item = next(iter(typing.get_args(kind)), None)
        return _Table(item, self.address.at(word)) if _is_record(item) else self.address.at(word)

    def __setattr__(self, name: str, value: Int) -> None:
        self.address[_fields(self._kind)[name][0]] = value

    def at(self, name: str) -> Word:
        """The address of a field, for atomic operations."""
        return self.address.at(_fields(self._kind)[name][0])


class _Table:
    def __init__(self, kind: Any, address: Word) -> None:
        self._kind, self._address = kind, address

    def __getitem__(self, index: Int) -> _View:
        return _View(self._kind, self._address.at(index * len(_fields(self._kind))))


def structure(kind: type, address: int) -> Any:
    """A record of plain words in this process's memory, for Python to read and assign."""
    members = {"_fields_": [(name, ctypes.c_int64) for name in _fields(kind)]}
    return type(kind.__name__, (ctypes.Structure,), members).from_address(address)  # type: ignore[attr-defined]
