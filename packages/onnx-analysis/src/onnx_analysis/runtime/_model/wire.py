"""Protocol buffers: reading and writing the wire format of messages that are declared as classes.

    class Entry(Message):
        key: str = optional(1, str)

A field that a class does not declare is kept as it is, so a message survives the round trip.

Only sessions use this, since `onnx.load` would double their time to a first result. Importing
`onnx` takes 0.8 s, where ONNX Runtime needs 0.6 s in all for MiniLM. Protobuf's parser also copies
every weight: that model's 86 MiB then peak at 172, where here they are views of the input.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_WIDTHS = {_FIXED32: 4, _FIXED64: 8}
_WIRE_TYPES: dict[object, int] = {int: _VARINT, float: _FIXED32}
_DEFAULTS: dict[object, Any] = {int: 0, float: 0.0, str: "", bytes: b""}
_MOST_NESTED = 320
_CLASSES: dict[str, type[Message]] = {}


class DecodeError(ValueError):
    """The bytes are not a message."""


class _Field(NamedTuple):
    """`kind` is `int`, `float`, `str`, `bytes`, `memoryview` or the name of a message's class.

    A `memoryview` shares the input's memory. A repeated one has the encoded elements of an array of
    numbers, in pieces.
    """

    number: int
    kind: Any
    is_repeated: bool


def optional(number: int, kind: type | str) -> Any:
    """Unless it is set, a number is zero, text is empty and anything else is None."""
    return _Field(number, kind, False)


def repeated(number: int, kind: type | str) -> Any:
    return _Field(number, kind, True)


class Message:
    """Messages compare by identity. The fields that are set are the instance's attributes."""

    _by_number: ClassVar[dict[int, tuple[str, Any, bool]]]
    _undeclared: Sequence[bytes] = ()

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__], cls._by_number = cls, {}
        fields = [(x, name) for name, x in vars(cls).items() if isinstance(x, _Field)]
        for (number, kind, is_repeated), name in sorted(fields):
            cls._by_number[number] = name, kind, is_repeated
            setattr(cls, name, () if is_repeated else _DEFAULTS.get(kind))

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def has(self, name: str) -> bool:
        return name in vars(self)

    def clear(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)

    def replace(self, **fields: Any) -> Self:
        """A shallow copy with other values for some fields."""
        return type(self)(**{**vars(self), **fields})


M = TypeVar("M", bound=Message)


def decode(kind: type[M], data: bytes) -> M:
    message = kind()
    try:
        _merge(message, data, 0, len(data), 0)
    except (IndexError, struct.error) as error:
        raise DecodeError("it is truncated") from error
    return message


def _merge(message: Message, data: bytes, at: int, end: int, depth: int) -> None:
    """Add the fields in `data[at:end]`. Most varints are one byte, which is read without a call."""
    if depth > _MOST_NESTED:
        raise DecodeError("it is nested too deep")
    fields, values = message._by_number, vars(message)
    while at < end:
        first, tag = at, data[at]
        tag, at = (tag, at + 1) if tag < 0x80 else _varint(data, at)
        wire_type, start = tag & 7, at
        if wire_type == _DELIMITED:
            size = data[at]
            size, start = (size, at + 1) if size < 0x80 else _varint(data, at)
            at = start + size
        elif wire_type == _VARINT:
            at = at + 1 if data[at] < 0x80 else _varint(data, at)[1]
        elif wire_type in _WIDTHS:
            at += _WIDTHS[wire_type]
        else:
            raise DecodeError(f"there is no wire type {wire_type}")
        if at > end or tag < 8:
            raise DecodeError("a field is cut short, or has no number")

        name, kind, is_repeated = fields.get(tag >> 3) or ("", None, False)
        value: Any
        if kind is str and wire_type == _DELIMITED:
            value = data[start:at].decode(errors="surrogateescape")
        elif type(kind) is str and wire_type == _DELIMITED:
            value = (None if is_repeated else values.get(name)) or _CLASSES[kind]()
            _merge(value, data, start, at, depth + 1)
        elif kind in _WIRE_TYPES and wire_type == _WIRE_TYPES[kind]:
            (value,) = _numbers(kind, data, start, at)
        elif kind in _WIRE_TYPES and wire_type == _DELIMITED and is_repeated:
            values.setdefault(name, []).extend(_numbers(kind, data, start, at))
            continue
        elif kind is bytes and wire_type == _DELIMITED:
            value = data[start:at]
        elif kind is memoryview and (wire_type == _DELIMITED or is_repeated):
            value = memoryview(data)[start:at]
        else:
            name, value, is_repeated = "_undeclared", data[first:at], True
        if is_repeated:
            values.setdefault(name, []).append(value)
        else:
            values[name] = value


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return number % 2**64, at
    raise DecodeError("a number is too long")


def _numbers(kind: object, data: bytes, at: int, end: int) -> Sequence[float]:
    if kind is float:
        return struct.unpack(f"<{(end - at) // 4}f", data[at:end])
    numbers = []
    while at < end:
        number, at = _varint(data, at)
        numbers.append(number - 2**64 if number >= 2**63 else number)
    if at > end:
        raise DecodeError("a number is cut short")
    return numbers


def encode(message: Message, substitutes: Mapping[Any, Message] = {}) -> bytes:
    """Each message inside it that is a key of `substitutes` is written as that key's value."""
    return b"".join(_pieces(message, substitutes))


def _pieces(message: Message, substitutes: Mapping[Any, Message]) -> Iterator[Any]:
    """The encoding in pieces, so that a weight is copied once and not at every level."""
    values = vars(message)
    for number, (name, kind, is_repeated) in message._by_number.items():
        if name not in values:
            continue
        tag = _encoded_varint(number << 3 | _WIRE_TYPES.get(kind, _DELIMITED))
        for value in values[name] if is_repeated else [values[name]]:
            if kind is int:
                yield tag + _encoded_varint(value % 2**64)
            elif kind is float:
                yield tag + struct.pack("<f", value)
            elif type(kind) is str:
                pieces = list(_pieces(substitutes.get(value, value), substitutes))
                yield tag + _encoded_varint(sum(map(len, pieces)))
                yield from pieces
            else:
                payload = value.encode(errors="surrogateescape") if kind is str else value
                yield tag + _encoded_varint(len(payload))
                yield payload
    yield from message._undeclared


def _encoded_varint(number: int) -> bytes:
    digits = []
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
