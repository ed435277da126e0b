"""Reading a file of operator entries."""

from __future__ import annotations

import importlib.util
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from graph_protocol import Finding
from kernel_codegen._emit.structured import check_generable
from kernel_codegen._schema.dispatcher import check_names
from kernel_codegen._schema.document import Node, read_document
from kernel_codegen._schema.entries import Entry, EntryReader
from kernel_codegen._schema.groups import StructuredGroup, find_groups
from kernel_codegen._schema.model import OperatorName
from kernel_codegen._schema.problems import Problems
from kernel_codegen._schema.signatures import check_signature

if TYPE_CHECKING:
    from kernel_codegen._formulas import Formula

NEEDS_FORMULAS = "Install gpu-vectorize, which is the `formulas` extra of kernel-codegen."


@dataclass(frozen=True, repr=False)
class Library:
    """The operators of one file.

    `structured_groups` is keyed by the name of the out operator, such as `gather.out`. A key may
    be given with its namespace, and needs it only if two namespaces share the name.
    """

    path: Path
    entries: tuple[Entry, ...]
    structured_groups: Mapping[str, StructuredGroup]
    formulas: tuple[Formula, ...]
    warnings: tuple[Finding, ...]

    def __repr__(self) -> str:
        return f"<Library of {len(self.entries)} entries from {self.path}>"


def load(path: str | os.PathLike[str]) -> Library:
    """Read a file in the dialect of PyTorch's `native_functions.yaml`.

    Raises one `InputError` for all its mistakes, which `findings` lists one by one.
    """
    problems = Problems(os.fspath(path))
    library = read(Path(path), problems)
    problems.raise_errors()
    return library


def check(path: str | os.PathLike[str]) -> list[Finding]:
    """Every mistake and warning in a file. Raises `InputError` if it cannot be read as YAML."""
    problems = Problems(os.fspath(path))
    read(Path(path), problems)
    return problems.findings


def read(path: Path, problems: Problems) -> Library:
    """As much of the library as can be made out."""
    named = _read_entries(read_document(path, problems), problems)
    entries = [entry for entry in named.values() if entry]
    groups = find_groups(named, problems)
    for entry in entries:
        _check_entry(entry, problems)
    by_formula = [entry for entry in entries if entry.formula]
    own_groups = [group for group in groups if group.out.name.namespace != "aten"]
    check_names([e for e in by_formula if e.schema.kind == "functional"], own_groups, problems)
    if not problems.errors:
        check_generable(own_groups, problems)
    formulas = tuple(_lower(by_formula, problems))
    return Library(path, tuple(entries), _Groups(groups), formulas, tuple(problems.findings))


def _read_entries(root: Node, problems: Problems) -> dict[OperatorName, Entry | None]:
    """The entries by name. One whose schema is broken is None, so that it can still be named."""
    remedy = "Start each entry with `- func: namespace::name(Tensor self) -> Tensor`."
    if not isinstance(root.value, list):
        problems.error(root.line, "not-a-list", "the file is not a list of entries", remedy)
    elif not root.value:
        problems.error(root.line, "empty-file", "the file has no entries", remedy)
    entries: dict[OperatorName, Entry | None] = {}
    lines: dict[OperatorName, int] = {}
    for item in root.value if isinstance(root.value, list) else []:
        reader = EntryReader(item, problems)
        entry = reader.entry()
        name = entry.name if entry else reader.name()
        if name in entries:
            message = f"{name.qualified} is already defined on line {lines[name]}"
            overload = f"Remove one, or give one an overload name, such as `{name.name}.Tensor`."
            problems.error(
                entry.line if entry else item.line, "duplicate-operator", message, overload
            )
        elif name:
            entries[name], lines[name] = entry, entry.line if entry else item.line
    return entries


def _check_entry(entry: Entry, problems: Problems) -> None:
    if entry.structured:
        check_signature(entry.schema.arguments, entry.line, problems)
        if "precomputed" in entry.lines:
            check_signature(entry.precomputed.values, entry.lines["precomputed"], problems)
    elif entry.name.namespace != "aten" and not {"formula", "structured_delegate"} & {*entry.lines}:
        message = f"no code can be generated for {entry.name}"
        remedy = "Give it a `formula`, a `structured_delegate` or `structured: True`."
        problems.warning(entry.line, "cannot-generate", message, remedy)


def _lower(entries: list[Entry], problems: Problems) -> Iterator[Formula]:
    if entries and importlib.util.find_spec("gpu_vectorize") is None:
        message = "formulas cannot be checked or generated here"
        problems.warning(entries[0].lines["formula"], "cannot-generate", message, NEEDS_FORMULAS)
    elif entries:
        from kernel_codegen._formulas import lower

        yield from filter(None, (lower(entry, problems) for entry in entries))


class _Groups(Mapping[str, StructuredGroup]):
    def __init__(self, groups: Iterable[StructuredGroup]) -> None:
        self._qualified = {group.out.name.qualified: group for group in groups}
        counts = Counter(str(group.out.name) for group in self._qualified.values())
        self._groups = {
            str(group.out.name) if counts[str(group.out.name)] == 1 else qualified: group
            for qualified, group in self._qualified.items()
        }

    def __getitem__(self, name: str) -> StructuredGroup:
        return self._qualified[name] if name in self._qualified else self._groups[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)
