"""Reading `.pt2` files, with one clear line for each way that can fail."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch.export import ExportedProgram

from fx_analysis._archive.container import Archive, NotAProgram
from fx_analysis._archive.errors import ArchiveError, NeedsTrust
from fx_analysis._archive.screened import load_screened
from fx_analysis._archive.trusted import load_trusted
from graph_protocol import InputError

_HOW_TO_TRUST = "if you trust the file's author to run code, pass trust=True or --trust"


def load(path: str | os.PathLike[str], trust: bool = False) -> ExportedProgram:
    """Read a program that `torch.export.save` wrote. Raises `InputError` for any other file.

    The file can run no code of its own, now or when the program is used. One with a pickled object,
    a custom operator or anything else that is not known to be harmless is refused. With `trust`,
    torch's own loader reads it, after the packages of its operators and types are imported.
    """
    path = Path(path)
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    try:
        with file, quiet():
            archive = Archive(file)
            return load_trusted(archive, file) if trust else load_screened(archive)
    except NotAProgram as error:
        raise InputError(f"{path}: {error}") from error
    except NeedsTrust as error:
        raise InputError(f"{path}: {error}; {_HOW_TO_TRUST}") from error
    except ArchiveError as error:
        raise InputError(f"{path}: cannot load the program: {error}") from error
    except Exception as error:  # A damaged archive can fail anywhere in torch's deserializer.
        raise InputError(f"{path}: cannot load the program: {first_line(error)}") from error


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
