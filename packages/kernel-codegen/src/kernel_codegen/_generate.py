"""Writing a project, again and again, without losing anything that a person wrote."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from graph_protocol import InputError
from graph_protocol._support import atomic_path, check_outputs
from kernel_codegen._emit.structured import meta_name, skeletons
from kernel_codegen._library import Library, load
from kernel_codegen._project import package_name, project_files
from kernel_codegen._schema.groups import StructuredGroup

# Holds the digest of each file as it was written, which tells whether someone has edited it.
MANIFEST = ".kernel-codegen.json"
_SOURCE_SUFFIXES = frozenset({".cpp", ".cu", ".cuh", ".h", ".hpp", ".inl", ".py"})


def generate(
    path: str | os.PathLike[str],
    directory: str | os.PathLike[str],
    *,
    kernels: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> list[Path]:
    """Write a pip-installable project for the operators of a file, and return its files.

    The bodies of structured operators are copied from the folder `kernels`, by default the one of
    that name beside the file. An operator that has no bodies yet gets skeletons to fill in.

    A file in the project's own `kernels` folder that was edited is never replaced. Any other file
    that was edited, or that was not generated, is refused unless `force` is set.
    """
    library, root = load(path), Path(directory)
    generated = {name: text.encode() for name, text in project_files(library).items()}
    if root.exists() and not root.is_dir():
        raise InputError(f"{root}: is not a folder")
    project = _Project(root)
    folder = f"{package_name(library)}/kernels"
    copies = read_kernels(library, kernels)
    edited = {
        name: data
        for name, data in _read_sources(root / folder).items()
        if not project.wrote(f"{folder}/{name}")
    }
    for name, data in edited.items():
        source = copies.get(name, data)
        if source != data and _digest(source) != project.digests.get(f"{folder}/{name}"):
            raise InputError(
                f"{root / folder / name}: differs from the file that it would be copied from, and "
                "both have changed; merge it into that one, and delete it"
            )
    untouched = unwritten(library, copies | edited)
    for group in unwritten(library, copies):
        for name, text in skeletons(group).items():
            # Once work on an operator has begun, a skeleton that was deleted stays deleted.
            if group in untouched or (root / folder / name).exists():
                copies.setdefault(name, text.encode())
    wanted = generated | {f"{folder}/{name}": data for name, data in copies.items()}
    project.write(wanted, {f"{folder}/{name}" for name in edited}, library.path, force)
    return [root / name for name in sorted(wanted)]


def kernels_folder(library: Library, given: str | os.PathLike[str] | None) -> Path:
    if given is not None and not Path(given).is_dir():
        raise InputError(f"{os.fspath(given)}: is not a folder")
    return library.path.parent / "kernels" if given is None else Path(given)


def read_kernels(library: Library, given: str | os.PathLike[str] | None) -> dict[str, bytes]:
    """The user's sources, by their paths in the folder. A file of formulas alone has none."""
    return _read_sources(kernels_folder(library, given)) if library.structured_groups else {}


def unwritten(library: Library, sources: Mapping[str, bytes]) -> list[StructuredGroup]:
    """The groups that have neither a file of their own name nor a `meta` in another."""
    text = b"\n".join(sources.values()).decode(errors="replace")
    macros = re.findall(r"META_FUNC2?\s*\(\s*(\w+)\s*(?:,\s*(\w+)\s*)?\)", text)
    defined = {"_".join(filter(None, words)) for words in macros}
    defined.update(re.findall(r"structured_(\w+)::meta\b", text))
    defined.update(name.removesuffix(".cpp") for name in sources)
    return [g for g in library.structured_groups.values() if meta_name(g) not in defined]


def _read_sources(folder: Path) -> dict[str, bytes]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix in _SOURCE_SUFFIXES)
    names = {path.relative_to(folder): path for path in paths if path.is_file()}
    return {
        name.as_posix(): path.read_bytes()
        for name, path in names.items()
        if not any(part.startswith(".") for part in name.parts)
    }


class _Project:
    """A folder, and the record of what was last generated in it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        try:
            recorded = dict(json.loads((root / MANIFEST).read_bytes()))
            inside = (n for n in recorded if (root / n).resolve().is_relative_to(root.resolve()))
            self.digests: dict[str, str] = {name: recorded[name] for name in inside}
        except (OSError, TypeError, ValueError):
            self.digests = {}  # Then every file counts as a person's, which loses nothing.

    def wrote(self, name: str) -> bool:
        """Whether the file is still as it was generated."""
        path = self._root / name
        return path.is_file() and _digest(path.read_bytes()) == self.digests.get(name)

    def write(self, wanted: Mapping[str, bytes], kept: set[str], source: Path, force: bool) -> None:
        """Bring the folder up to date. Everything is checked before anything is written."""
        changed = {
            n: data for n, data in wanted.items() if n not in kept and self._differs(n, data)
        }
        foreign = [n for n in changed if os.path.lexists(self._root / n) and not self.wrote(n)]
        if foreign and not force:
            raise InputError(
                f"{self._root}: {', '.join(foreign)} would be replaced, but was edited or not "
                "generated; pass --force to replace it"
            )
        check_outputs([self._root / name for name in foreign], [source], force=True)
        for name in changed:
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        for name in self.digests.keys() - wanted.keys():
            if self.wrote(name):
                (self._root / name).unlink()
        manifest = json.dumps({name: _digest(wanted[name]) for name in sorted(wanted)}, indent=2)
        for name, data in (changed | {MANIFEST: f"{manifest}\n".encode()}).items():
            if self._differs(name, data):
                with atomic_path(self._root / name) as scratch:
                    scratch.write_bytes(data)

    def _differs(self, name: str, data: bytes) -> bool:
        path = self._root / name
        return not path.is_file() or path.read_bytes() != data


def _digest(data: bytes) -> str:
    # A checkout may turn the line ends of a generated file into Windows', which is no edit.
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()
