"""Writing files so that a reader sees the old content or the new, never a part.

Every package imports this module, and `pathlib` is slow to import, so that waits for a call.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from graph_protocol._support.findings import InputError

if TYPE_CHECKING:
    from pathlib import Path


def check_outputs(
    outputs: Iterable[str | os.PathLike[str] | None],
    inputs: Iterable[str | os.PathLike[str]] = (),
    *,
    force: bool = False,
) -> None:
    """Refuse, before the work starts, output files that would destroy something or cannot be made.

    An output may not be an input or another output under any name, and may exist only with
    `force`. None stands for an option that was not given.
    """
    from pathlib import Path

    taken = {_identity(Path(path)): f"the input {os.fspath(path)}" for path in inputs}
    for path in (Path(output) for output in outputs if output is not None):
        identity = _identity(path)
        if identity in taken:
            raise InputError(f"{path}: is the same file as {taken[identity]}; choose another name")
        taken[identity] = f"the output {path}"
        if path.is_dir():
            raise InputError(f"{path}: is a folder; name a file")
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: is not a regular file")
        if os.path.lexists(path) and not force:
            raise InputError(f"{path}: already exists; pass --force to replace it")
        if not path.parent.is_dir():
            raise InputError(f"{path}: there is no folder {path.parent}")
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"{path}: the folder {path.parent} is not writable")


def _identity(path: Path) -> object:
    """A key that two names of one file share, even through links."""
    if not path.exists():
        return os.path.normcase(os.path.realpath(path))
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds, and is removed if not.

    A file that is replaced keeps its mode, and its owner and group where the user may set them.
    """
    from pathlib import Path

    target = Path(path)
    scratch = target.parent / f".{os.urandom(8).hex()}.part"
    try:
        old = target.stat() if target.is_file() else None
        if old is not None:
            scratch.touch(0o600)  # What was private must be so while it is written, too.
        yield scratch
        if old is not None:
            _copy_access(old, scratch)
        scratch.replace(target)
    except OSError as error:
        if error.filename == str(scratch):
            error.filename, error.filename2 = str(target), None
        raise
    finally:
        scratch.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        # Anyone may pick among their own groups, but only root may give a file away.
        with suppress(OSError):
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    path.chmod(stat.S_IMODE(old.st_mode))


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 with Unix line ends, atomically."""
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")
