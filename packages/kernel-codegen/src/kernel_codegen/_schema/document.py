"""YAML as a tree of text with line numbers. Nothing is constructed, and every size has a limit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from graph_protocol import InputError
from kernel_codegen._schema.problems import Problems

# PyTorch's own file has 0.6 MB, 25 thousand nodes and a depth of 4.
MAX_BYTES = 8 * 2**20
MAX_NODES = 500_000
MAX_DEPTH = 16

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "bool", "seq", "map"))}
_SYNTAX = "Indent with spaces, and quote a value that holds `: ` or starts with punctuation."


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar, a list or a mapping. The line of a mapping's value is that of its key."""

    line: int
    value: str | list[Node] | dict[str, Node]


def read_document(path: Path, problems: Problems) -> Node:
    """The file's one document, which is an empty list if the file is empty."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise problems.fatal(1, "too-large", f"the file is over {MAX_BYTES >> 20} MiB", "Split it.")
    try:
        return _Composer(yaml.parse(data, _LOADER), problems).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        message = " ".join(filter(None, [error.problem, error.context]))
        raise problems.fatal(mark.line + 1 if mark else 1, "bad-yaml", message, _SYNTAX) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise problems.fatal(line, "bad-yaml", error.reason, "Save it as UTF-8 text.") from None


class _Composer:
    """Builds nodes from events. An alias counts for as much as what it stands for."""

    def __init__(self, events: Iterator[Any], problems: Problems) -> None:
        self._events = events
        self._problems = problems
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._nodes = self._characters = 0

    def document(self) -> Node:
        roots: list[Node] = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                root = self._node(next(self._events), 0)
                if root.value and roots:
                    raise self._fatal(event, "bad-yaml", "a second document", "Remove the `---`.")
                roots += [root] if root.value else []
        return roots[0] if roots else Node(1, [])

    def _node(self, event: Any, depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if depth > MAX_DEPTH:
            message = f"the nesting is deeper than {MAX_DEPTH}"
            raise self._fatal(event, "too-large", message, "An entry needs at most 3 levels.")
        if event.tag not in _PLAIN_TAGS:
            raise self._fatal(event, "bad-yaml", f"the tag {event.tag!r} is not read", "Remove it.")
        nodes, characters = self._nodes, self._characters
        self._count(event, 1, len(getattr(event, "value", "")))
        node = Node(event.start_mark.line + 1, self._value(event, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node, self._nodes - nodes, self._characters - characters
        return node

    def _value(self, event: Any, depth: int) -> str | list[Node] | dict[str, Node]:
        if isinstance(event, yaml.ScalarEvent):
            return str(event.value).strip()
        children = []
        while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(child, depth))
        return children if isinstance(event, yaml.SequenceStartEvent) else self._mapping(children)

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key, item in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                self._problems.error(key.line, "bad-yaml", "a key must be text", _SYNTAX)
            elif key.value in own:
                message = f"the key {key.value!r} is already on line {own[key.value].line}"
                remedy = "Keep one of them. A new entry starts with `- `."
                self._problems.error(key.line, "duplicate-key", message, remedy)
            else:
                own[key.value] = Node(key.line, item.value)
        return self._merged(own.pop("<<")) | own if "<<" in own else own

    def _merged(self, merge: Node) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        for source in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                remedy = "Write `<<: *anchor`, for the anchor of a mapping."
                raise self._problems.fatal(merge.line, "bad-yaml", "`<<` needs a mapping", remedy)
            for key, item in source.value.items():
                merged.setdefault(key, item)
        return merged

    def _alias(self, event: Any) -> Node:
        if event.anchor not in self._anchors:
            message = f"the alias *{event.anchor} follows no complete anchor of that name"
            raise self._fatal(event, "bad-yaml", message, "Quote a value that starts with `*`.")
        node, nodes, characters = self._anchors[event.anchor]
        self._count(event, nodes, characters)
        return Node(event.start_mark.line + 1, node.value)

    def _count(self, event: Any, nodes: int, characters: int) -> None:
        self._nodes += nodes
        self._characters += characters
        if self._nodes > MAX_NODES or self._characters > MAX_BYTES:
            limits = f"{MAX_NODES} nodes or {MAX_BYTES >> 20} MiB"
            message = f"the file is too large: with aliases expanded it is over {limits}"
            raise self._fatal(event, "too-large", message, "Split it, or use fewer aliases.")

    def _fatal(self, event: Any, code: str, message: str, remedy: str) -> InputError:
        return self._problems.fatal(event.start_mark.line + 1, code, message, remedy)
