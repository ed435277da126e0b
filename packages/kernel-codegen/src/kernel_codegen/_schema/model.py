"""Operator schemas, as `native_functions.yaml` spells them. `str` gives the canonical text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

_IN_PLACE_DUNDERS = frozenset(
    f"__i{name}__"
    for name in ("add", "sub", "mul", "div", "mod", "pow", "lshift", "rshift", "and", "xor", "or")
)
ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}


@dataclass(frozen=True)
class Symbol:
    """A default that is spelled as a name, such as `contiguous_format`."""

    name: str


Constant: TypeAlias = "bool | int | float | str | Symbol | tuple[Constant, ...] | None"


@dataclass(frozen=True)
class Default:
    """An argument's default. Two are equal if their values are, however they were written."""

    value: Constant

    def __str__(self) -> str:
        match self.value:
            case Symbol(name):
                return name
            case str(text):
                return '"' + "".join(map(_escaped, text)) + '"'
            case tuple(items):
                return "[" + ",".join(str(Default(item)) for item in items) + "]"
        return repr(self.value)


@dataclass(frozen=True)
class Type:
    """A base type and its suffixes, innermost first: `int[2]?` is `Type("int", ("[2]", "?"))`."""

    base: str
    suffixes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.base + "".join(self.suffixes)

    @property
    def is_optional(self) -> bool:
        return self.suffixes[-1:] == ("?",)

    @property
    def is_list(self) -> bool:
        return bool(self.suffixes) and not self.is_optional

    @property
    def inner(self) -> Type:
        """What an optional or a list holds."""
        return Type(self.base, self.suffixes[:-1])

    @property
    def size(self) -> int | None:
        """The length that a list declares."""
        return int(self.suffixes[-1][1:-1]) if self.is_list and self.suffixes[-1] != "[]" else None

    @property
    def unsized(self) -> str:
        """The text without lengths, such as `int[]?`, which tables are keyed by."""
        return self.base + "".join("?" if suffix == "?" else "[]" for suffix in self.suffixes)


TENSOR = Type("Tensor")


@dataclass(frozen=True)
class Argument:
    """An argument or a return, whose name may be empty. `alias` is the `a!` of `Tensor(a!)`."""

    name: str
    type: Type
    alias: str = ""
    default: Default | None = None
    keyword_only: bool = False

    def __str__(self) -> str:
        alias = f"({self.alias})" if self.alias else ""
        text = f"{self.type.base}{alias}{''.join(self.type.suffixes)} {self.name}".rstrip()
        return f"{text}={self.default}" if self.default else text

    @property
    def is_written(self) -> bool:
        return "!" in self.alias

    @property
    def is_out(self) -> bool:
        return self.keyword_only and self.is_written


@dataclass(frozen=True)
class OperatorName:
    """`namespace::name.overload`. `str` leaves the namespace out, as torchgen does."""

    namespace: str
    name: str
    overload: str = ""

    def __str__(self) -> str:
        return f"{self.name}.{self.overload}" if self.overload else self.name

    @property
    def qualified(self) -> str:
        return f"{self.namespace}::{self}"

    @property
    def is_in_place(self) -> bool:
        return self.name in _IN_PLACE_DUNDERS if self.name.endswith("__") else self.name[-1] == "_"

    @property
    def base(self) -> str:
        """The name that the functional, in-place and out variants share."""
        if self.name in _IN_PLACE_DUNDERS:
            return f"__{self.name[3:]}"
        return self.name[:-1] if self.is_in_place else self.name


@dataclass(frozen=True)
class Schema:
    """One overload of an operator. `str` leaves the namespace out."""

    name: OperatorName
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...] = ()

    def __str__(self) -> str:
        words = [str(argument) for argument in self.arguments if not argument.keyword_only]
        if keywords := [str(argument) for argument in self.arguments if argument.keyword_only]:
            words += ["*", *keywords]
        returns = ", ".join(map(str, self.returns))
        if len(self.returns) != 1:
            returns = f"({returns})"
        return f"{self.name}({', '.join(words)}) -> {returns}"

    @property
    def inputs(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if not argument.is_out)

    @property
    def outs(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if argument.is_out)

    @property
    def kind(self) -> Literal["functional", "in-place", "out", "mutable"]:
        if self.name.is_in_place:
            return "in-place"
        if self.outs:
            return "out"
        return "mutable" if any(a.is_written for a in self.arguments) else "functional"


def _escaped(character: str) -> str:
    if character in '"\\':
        return f"\\{character}"
    return f"\\{ord(character):03o}" if character < " " or character == "\x7f" else character
