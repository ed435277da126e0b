"""Collecting the mistakes of one file, so that its author sees them all at once."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Literal

from graph_protocol import Finding, InputError
from graph_protocol._support import did_you_mean, plural

MAX_FINDINGS = 200
_LONGEST_MESSAGE = 400


class Problems:
    """Findings about `file`. Past `MAX_FINDINGS` errors, reading stops with an `InputError`."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._found: dict[Finding, int] = {}
        self.errors = 0

    @property
    def findings(self) -> list[Finding]:
        """In the order of their lines."""
        return sorted(self._found, key=self._found.__getitem__)

    def error(self, line: int, code: str, message: str, remedy: str) -> None:
        self.errors += self._add("error", line, code, message, remedy)
        if self.errors >= MAX_FINDINGS:
            raise self._failure(f"stopped after {MAX_FINDINGS} errors")

    def warning(self, line: int, code: str, message: str, remedy: str) -> None:
        self._add("warning", line, code, message, remedy)

    def fatal(self, line: int, code: str, message: str, remedy: str) -> InputError:
        """The exception for a mistake that makes the rest of the file unreadable."""
        self._add("error", line, code, message, remedy)
        return self._failure("cannot be read")

    def raise_errors(self) -> None:
        if self.errors:
            raise self._failure(plural(self.errors, "error"))

    def _add(
        self, severity: Literal["error", "warning"], line: int, code: str, message: str, remedy: str
    ) -> bool:
        finding = Finding(severity, code, _cut(message), f"{self.file}:{line}", _cut(remedy))
        is_new = finding not in self._found
        self._found[finding] = line
        return is_new

    def _failure(self, summary: str) -> InputError:
        details = textwrap.indent("\n".join(map(str, self.findings)), "  ")
        return InputError(f"{self.file}: {summary}\n{details}", self.findings)


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """A remedy that offers the known name closest to `name`, if one is close."""
    clause = did_you_mean(name[:100], known)
    return "D" + clause.removeprefix("; d") if clause else otherwise


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
