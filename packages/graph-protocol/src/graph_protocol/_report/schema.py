"""The JSON form of reports and findings. Its keys are the fields of the dataclasses."""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from graph_protocol._support.findings import Finding

if TYPE_CHECKING:
    from graph_protocol._report.rows import Report

# Raise it when a key is removed or changes its meaning. A new key needs no new version.
VERSION = 1


def report_to_json(report: Report, indent: int | None) -> str:
    return _document("irloom.report", _fields(report), indent)


def findings_to_json(findings: Iterable[Finding]) -> str:
    return _document("irloom.findings", {"findings": list(findings)}, indent=2)


def _document(schema: str, content: Mapping[str, object], indent: int | None) -> str:
    document = {"schema": schema, "schema_version": VERSION, **content}
    separators = (",", ":") if indent is None else None
    return json.dumps(document, indent=indent, separators=separators, default=_plain)


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, Mapping):
        return dict(value)
    return operator.index(value)  # Such as a NumPy integer.


def _fields(row: Any) -> dict[str, object]:
    return {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
