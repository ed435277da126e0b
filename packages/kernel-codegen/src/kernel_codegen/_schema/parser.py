"""The grammar of schemas. Spacing between tokens never matters."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn, TypeAlias, TypeVar

from kernel_codegen._schema.model import (
    ESCAPES,
    Argument,
    Constant,
    Default,
    OperatorName,
    Schema,
    Symbol,
    Type,
)
from kernel_codegen._schema.problems import suggest

T = TypeVar("T")
# Takes the code, message and remedy of a mistake.
Report: TypeAlias = Callable[[str, str, str], None]

MAX_LENGTH = 10_000
_MAX_SUFFIXES = 4
_LONGEST_LIST = 1024

BASE_TYPES = (
    "Tensor", "int", "float", "bool", "str", "Scalar", "SymInt", "SymBool", "ScalarType", "Layout",
    "Device", "DeviceIndex", "MemoryFormat", "Generator", "DimVector", "QScheme", "Storage",
    "Stream", "GraphModule", "Dimname",
)  # fmt: skip
_OTHER_LANGUAGES = {
    "double": "float",
    "int64_t": "int",
    "long": "int",
    "string": "str",
    "dtype": "ScalarType",
    "IntArrayRef": "int[]",
    "TensorList": "Tensor[]",
    "TensorOptions": "ScalarType? dtype=None, Device? device=None",
}

_TOKEN = re.compile(
    r"""->|::|[A-Za-z_]\w*|-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"""
    r"""|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|(?u:\S)""",
    re.ASCII | re.DOTALL,
)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_NUMBER = re.compile(r"-?\.?\d", re.ASCII)
_ALIAS = re.compile(r"[a-z](\|[a-z])*!?( -> (\*|[a-z](\|[a-z])*))?")
_ESCAPE = re.compile(r"\\([01][0-7]{2}|.)", re.DOTALL)
_WORDS: dict[str, Constant] = {"None": None, "True": True, "False": False}
_FORM = "A schema reads `namespace::name(Tensor self, float alpha=1.0) -> Tensor`."


class _Unreadable(Exception):
    """The rest of the text cannot be parsed. The mistake has been reported."""


def parse_schema(text: str, report: Report) -> Schema | None:
    """The schema, or None if it cannot be made out. Each mistake goes to `report`."""
    return _parse(text, report, _Parser.schema)


def parse_name(text: str, report: Report, namespace: str = "aten") -> OperatorName | None:
    """An operator's name, which is in `namespace` unless it names another."""
    return _parse(text, report, lambda parser: parser.name(namespace))


def parse_precomputed(text: str, report: Report) -> tuple[str, list[Argument]] | None:
    """One line of `precomputed`: the name that it replaces, which may be empty, and the values."""
    return _parse(text, report, _Parser.precomputed)


def _parse(text: str, report: Report, rule: Callable[[_Parser], T]) -> T | None:
    if len(text) > MAX_LENGTH:
        report("too-large", f"the text is longer than {MAX_LENGTH} characters", "Shorten it.")
        return None
    parser = _Parser(text, report)
    try:
        result = rule(parser)
        parser.expect("")
    except _Unreadable:
        return None
    return result


class _Parser:
    def __init__(self, text: str, report: Report) -> None:
        self._tokens: list[str] = [*_TOKEN.findall(text), "", ""]
        self._at = 0
        self._report = report

    def schema(self) -> Schema:
        name = self.name("aten")
        self.expect("(")
        arguments = self._arguments()
        self.expect("->")
        returns = self._listed(self._return, ")") if self._accept("(") else [self._return()]
        return Schema(name, tuple(arguments), tuple(returns))

    def name(self, namespace: str) -> OperatorName:
        name = self._name("an operator's name")
        if self._accept("::"):
            namespace, name = name, self._name("an operator's name")
        return OperatorName(namespace, name, self._name("an overload") if self._accept(".") else "")

    def precomputed(self) -> tuple[str, list[Argument]]:
        replaced = ""
        if self._tokens[1] == "->":
            replaced = self._name("an argument's name")
            self.expect("->")
        values = [self._argument()]
        while self._accept(","):
            values.append(self._argument())
        return replaced, values

    def expect(self, token: str) -> None:
        if not self._accept(token):
            self._fail(f"`{token}`" if token else "the end")

    def _arguments(self) -> list[Argument]:
        items = self._listed(lambda: None if self._accept("*") else self._argument(), ")")
        if items.count(None) > 1 or items[-1:] == [None]:
            remedy = "Write `*` once, before the first keyword-only argument."
            self._report("bad-schema", "a `*` is out of place", remedy)
        star = items.index(None) if None in items else len(items)
        return [replace(a, keyword_only=True) if i > star else a for i, a in enumerate(items) if a]

    def _argument(self) -> Argument:
        type_, alias = self._type()
        name = self._name("an argument's name")
        return Argument(name, type_, alias, self._default() if self._accept("=") else None)

    def _return(self) -> Argument:
        type_, alias = self._type()
        return Argument(self._take() if _NAME.match(self._next) else "", type_, alias)

    def _type(self) -> tuple[Type, str]:
        base = self._name("a type")
        if base == "__torch__":
            while self._accept("."):
                base += "." + self._name("a class")
        elif base not in BASE_TYPES:
            remedy = suggest(base, BASE_TYPES, f"The types are {', '.join(BASE_TYPES)}.")
            if base in _OTHER_LANGUAGES:
                remedy = f"A schema spells it `{_OTHER_LANGUAGES[base]}`."
            self._report("unknown-type", f"unknown type {base!r}", remedy)
        alias = self._alias() if self._accept("(") else ""
        suffixes: list[str] = []
        while self._next in ("?", "["):
            if len(suffixes) == _MAX_SUFFIXES:
                self._fail("a name")
            suffixes.append("?" if self._take() == "?" else self._size())
        return Type(base, tuple(suffixes)), alias

    def _size(self) -> str:
        size = self._take() if re.fullmatch("[0-9]{1,4}", self._next) else ""
        if size and int(size) > _LONGEST_LIST:
            self._fail(f"a length up to {_LONGEST_LIST}")
        self.expect("]")
        return f"[{int(size)}]" if size else "[]"

    def _alias(self) -> str:
        alias = ""
        while self._next not in ("", ")"):
            alias += self._take().replace("->", " -> ")
        if not _ALIAS.fullmatch(alias):
            remedy = "Write `Tensor(a!)` for a tensor that is written, or `Tensor(a)` for a view."
            self._report("bad-schema", f"`({alias})` is not an alias annotation", remedy)
        self.expect(")")
        return alias

    def _default(self) -> Default:
        if self._accept("["):
            return Default(tuple(self._listed(self._constant, "]")))
        return Default(self._constant())

    def _constant(self) -> Constant:
        token = self._next
        if len(token) > 1 and token[0] in "\"'":
            return _ESCAPE.sub(_unescaped, self._take()[1:-1])
        if _NUMBER.match(token):
            return self._number(self._take())
        return _WORDS.get(self._name("a default"), Symbol(token))

    def _number(self, token: str) -> int | float:
        number = float(token)
        if token.lstrip("-").isdigit():
            if len(token) <= 20 and -(2**63) <= int(token) < 2**63:
                return int(token)
        elif math.isfinite(number) and not 0 < abs(number) < sys.float_info.min:
            return number
        remedy = "A default is a 64-bit integer or a finite, normal float."
        self._report("bad-default", f"{token} is out of range", remedy)
        return 0

    def _listed(self, item: Callable[[], T], end: str) -> list[T]:
        items: list[T] = []
        while not self._accept(end):
            if items and not self._accept(","):
                self._fail(f"`,` or `{end}`")
            items.append(item())
        return items

    @property
    def _next(self) -> str:
        return self._tokens[self._at]

    def _take(self) -> str:
        self._at += 1
        return self._tokens[self._at - 1]

    def _accept(self, token: str) -> bool:
        found = self._next == token
        self._at += found
        return found

    def _name(self, what: str) -> str:
        if not _NAME.match(self._next):
            self._fail(what)
        return self._take()

    def _fail(self, expected: str) -> NoReturn:
        found = repr(self._next) if self._next else "the end"
        place = f" after {self._tokens[self._at - 1]!r}" if self._at else ""
        self._report("bad-schema", f"expected {expected}{place}, found {found}", _FORM)
        raise _Unreadable


def _unescaped(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code, 8)) if len(code) == 3 else ESCAPES.get(code, code)
