"""Loading a program with torch's own loader, after importing what it needs."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import pkgutil
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch.export import ExportedProgram

from fx_analysis._archive.container import LEGACY_PROGRAM, PROGRAM, Archive
from fx_analysis._archive.errors import ArchiveError
from fx_analysis._archive.operators import OPERATOR
from fx_analysis._archive.pytrees import is_registered, missing_type
from fx_analysis._archive.text import parse_json
from fx_analysis._private import load_archive


def load_trusted(archive: Archive, file: IO[bytes]) -> ExportedProgram:
    program = archive.json(LEGACY_PROGRAM if archive.is_legacy else PROGRAM)
    for field, text in dict.fromkeys(_strings(program)):
        if field in ("target", "as_operator") and (parts := OPERATOR.fullmatch(text)):
            _import_operator(parts[1], parts[2])
        elif field in ("in_spec", "out_spec"):
            _import_types(parse_json(text)[1])
    file.seek(0)
    return torch.export.load(file) if archive.is_legacy else load_archive(file)


def _strings(data: Any) -> Iterator[tuple[str, str]]:
    """Each string that is the value of a field, with the field's name."""
    if isinstance(data, list):
        for item in data:
            yield from _strings(item)
    elif isinstance(data, dict):
        for field, value in data.items():
            if isinstance(value, str):
                yield field, value
            else:
                yield from _strings(value)


def _import_operator(namespace: str, name: str) -> None:
    """kernel-codegen names a package after its namespace, with `_ops` if that name is taken."""
    operators = getattr(torch.ops, namespace)
    for package in (f"{namespace}_ops", namespace):
        if not hasattr(operators, name) and importlib.util.find_spec(package):
            importlib.import_module(package)
    if not hasattr(operators, name):
        raise ArchiveError(
            f"the program calls the operator {namespace}.{name}, which cannot be found; "
            "install the package that defines it"
        )


def _import_types(spec: Any) -> None:
    name = spec["context"] if spec["type"] == "collections.namedtuple" else spec["type"]
    if name is not None and not is_registered(name):
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            pkgutil.resolve_name(name)
        if not is_registered(name):
            raise missing_type(name)
    for child in spec["children_spec"]:
        _import_types(child)
