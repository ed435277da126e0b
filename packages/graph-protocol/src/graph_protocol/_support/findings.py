"""How every irloom package says that something is wrong with its input."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One problem, with its place.

    `code` is stable across releases, such as `undefined-name`. `location` is `file:line` or a
    path of scopes that ends in a node.
    """

    severity: Literal["error", "warning"]
    code: str
    message: str
    location: str
    remedy: str | None = None

    def __str__(self) -> str:
        text = f"{self.location}: {self.severity}: {self.message} [{self.code}]"
        return f"{text}\n  {self.remedy}" if self.remedy else text


class InputError(ValueError):
    """Input that cannot be used. The message names the cause and the place.

    Commands print the message and exit with 2. `findings` holds the problems one by one, where
    several were collected.
    """

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = tuple(findings)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause to append to a message, `; did you mean 'x'?`, or nothing if no name is close."""
    import difflib

    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
