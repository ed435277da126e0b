"""Which names and strings torch can paste into Python source, and JSON within limits."""

from __future__ import annotations

import itertools
import json
import keyword
import re
import unicodedata
from typing import Any

from fx_analysis._archive.errors import ArchiveError, NeedsTrust, quoted

MOST_JSON_BYTES = 128 << 20
MOST_LEVELS = 200

# What generated code reaches its weights and functions through.
_RESERVED = ("self", "torch", "getattr", "pytree", "fx_pytree")
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def parse_json(text: str) -> Any:
    """`json.loads`, once the depth is known to be within the limit."""
    brackets = _JSON_STRING.sub(b"", text.encode(errors="replace")).translate(None, _NOT_BRACKETS)
    depths = itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if any(depth > MOST_LEVELS for depth in depths):
        raise ArchiveError(f"the JSON is nested more than {MOST_LEVELS} levels deep")
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArchiveError(f"the JSON is invalid: {error}") from error


def identifier(text: str) -> str:
    """The name of an argument or a field."""
    # Python reads an identifier in its normal form, which could be another name.
    if not (text.isidentifier() and unicodedata.is_normalized("NFKC", text)):
        raise NeedsTrust(f"the name {quoted(text)} is not an identifier")
    return text


def variable(text: str) -> str:
    """The name of a local variable in a generated `forward`."""
    if text in _RESERVED or keyword.iskeyword(text):
        raise NeedsTrust(f"the name {text!r} is reserved")
    return identifier(text)


def module_path(text: str) -> str:
    """A path such as `blocks.0.weight`. torch writes a part of it as `getattr(blocks, "0")`."""
    if not text.isprintable() or '"' in text or "\\" in text:
        raise NeedsTrust(f"the name {quoted(text)} could end a string literal")
    return text


def guard_string(text: str) -> str:
    """A string input or a key of the inputs.

    A guard has it between single quotes, and the guard's message between double quotes. torch finds
    the inputs in a guard by searching its text for `L[`.
    """
    if not text.isprintable() or any(part in text for part in ("'", '"', "\\", "L[")):
        raise NeedsTrust(f"the string {quoted(text)} could become code in a guard")
    return text
