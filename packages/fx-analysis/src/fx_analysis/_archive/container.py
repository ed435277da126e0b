"""The zip file. It is opened once and by one parser, so what is screened is what is loaded."""

from __future__ import annotations

import mmap
import re
import shutil
import zipfile
from collections import Counter
from typing import IO, Any

from fx_analysis._archive.errors import ArchiveError, inside, quoted
from fx_analysis._archive.text import MOST_JSON_BYTES, parse_json

PROGRAM = "models/model.json"
LEGACY_PROGRAM = "serialized_exported_program.json"  # up to torch 2.7

_HOW_TO_SAVE = "save one with torch.export.save(torch.export.export(model, inputs), path)"
# Why a file is no readable archive, by its first bytes.
_CAUSES = {
    b"PK": "the archive is truncated or damaged",
    b"version https://git-lfs": "a Git LFS pointer, not the model; fetch it with `git lfs pull`",
    b"": f"not an exported program; {_HOW_TO_SAVE}",
}
_PROGRAM_ENTRY = re.compile(rf"([^/]*/){re.escape(PROGRAM)}|{re.escape(LEGACY_PROGRAM)}")


class NotAProgram(Exception):
    """The file is something other than an archive with an exported program."""


class Archive:
    """The entries of an open `.pt2` file, by their names below its one top folder."""

    def __init__(self, file: IO[bytes]) -> None:
        self._zip = _open_zip(file)
        names = self._zip.namelist()
        program = next(filter(None, map(_PROGRAM_ENTRY.fullmatch, names)), None)
        if program is None:
            pickled = any(name.endswith("/data.pkl") for name in names)
            kind = "a torch.save or TorchScript file" if pickled else "an archive"
            raise NotAProgram(f"{kind} with no exported program in it; {_HOW_TO_SAVE}")
        self.is_legacy = program[0] == LEGACY_PROGRAM
        self._root = program[1] or ""
        self._names = set(names)
        if len(self._names) < len(names):
            ((name, _),) = Counter(names).most_common(1)
            raise ArchiveError(f"the archive has several entries named {quoted(name)}")

    def __contains__(self, name: str) -> bool:
        return self._root + name in self._names

    def size(self, name: str) -> int:
        return self._entry(name).file_size

    def json(self, name: str) -> Any:
        entry = self._entry(name)
        with inside(name):
            if entry.file_size > MOST_JSON_BYTES:
                raise ArchiveError(f"the JSON is larger than {MOST_JSON_BYTES >> 20} MiB")
            with self._zip.open(entry) as source:
                return parse_json(source.read(entry.file_size).decode())

    def copy(self, name: str, target: IO[bytes] | mmap.mmap) -> None:
        """Write an entry's bytes, a piece at a time."""
        with self._zip.open(self._entry(name)) as source:
            shutil.copyfileobj(source, target, 1 << 20)

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if name not in self:
            raise ArchiveError(f"the archive has no entry {quoted(name)}")
        entry = self._zip.getinfo(self._root + name)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ArchiveError(f"{quoted(name)} is compressed in a way that torch does not read")
        return entry


def _open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    start = file.read(32)
    try:
        archive = zipfile.ZipFile(file)
        # In a file that was cut short, zipfile may find one of the archives stored inside it.
        if archive.infolist() and all(entry.header_offset for entry in archive.infolist()):
            raise zipfile.BadZipFile
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        cause = next(cause for prefix, cause in _CAUSES.items() if start.startswith(prefix))
        raise NotAProgram(cause if start else "the file is empty") from error
    return archive
