"""Reading `.pt2` files, with one clear line for each way that can fail."""

from __future__ import annotations

import contextlib
import logging
import os
import pkgutil
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram

from fx_analysis._private import load_archive
from graph_protocol import InputError

_HOW_TO_SAVE = "save one with torch.export.save(torch.export.export(model, inputs), path)"
# Why a file is no readable archive, by its first bytes.
_CAUSES = {
    b"PK": "the archive is truncated or damaged",
    b"version https://git-lfs": "a Git LFS pointer, not the model; fetch it with `git lfs pull`",
    b"": f"not an exported program; {_HOW_TO_SAVE}",
}
_PROGRAM = re.compile(r"(.*/)?models/model\.json|serialized_exported_program\.json")
_UNREGISTERED_TYPE = re.compile(r"Deserializing ([\w.]+) in pytree is not registered")


def load(path: str | os.PathLike[str]) -> ExportedProgram:
    """Read a program that `torch.export.save` wrote. Raises `InputError` for any other file.

    Loading trusts the file's author: torch may unpickle its contents, and the modules that define
    its input and output types are imported.
    """
    path = Path(path)
    _check_archive(path)
    tried = set()
    while True:
        try:
            return _read(path)
        except Exception as error:  # A damaged archive can fail anywhere in torch's deserializer.
            missing = _UNREGISTERED_TYPE.search(str(error))
            if not missing:
                raise InputError(f"{path}: cannot load the program: {first_line(error)}") from error
            if missing[1] in tried:
                raise InputError(
                    f"{path}: the program takes or returns a {missing[1]}, which cannot be found; "
                    "install the package that defines it, or export a model that uses plain tuples"
                ) from error
            tried.add(missing[1])
            with contextlib.suppress(ImportError, AttributeError, ValueError):
                pkgutil.resolve_name(missing[1])


def first_line(error: BaseException) -> str:
    """The start of the message of the exception that began it all."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back torch's warnings, and the tracebacks that it logs for errors it then raises."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _check_archive(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(32)
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            # In a file that was cut short, zipfile may find one of the archives stored inside it.
            if all(entry.header_offset for entry in archive.infolist()) and names:
                raise zipfile.BadZipFile
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        cause = next(cause for prefix, cause in _CAUSES.items() if start.startswith(prefix))
        raise InputError(f"{path}: {cause if start else 'the file is empty'}") from error
    if not any(map(_PROGRAM.fullmatch, names)):
        pickled = any(name.endswith("/data.pkl") for name in names)
        kind = "a torch.save or TorchScript file" if pickled else "an archive"
        raise InputError(f"{path}: {kind} with no exported program in it; {_HOW_TO_SAVE}")


def _read(path: Path) -> ExportedProgram:
    with quiet(), path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:
            legacy = "serialized_exported_program.json" in archive.namelist()
        file.seek(0)
        return torch.export.load(file) if legacy else load_archive(file)
