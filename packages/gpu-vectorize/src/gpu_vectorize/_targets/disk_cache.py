"""Machine code on disk, shared between processes. Sessions also keep what they infer here.

An entry is named after a hash of everything that determines the code, and begins with a hash of
that name and the code. So a file that is damaged, or that belongs under another name, is never
loaded. Files appear atomically, so there is nothing to lock.

Eviction lists the whole folder, so it must be rare. It leaves an eighth of the limit free, and runs
again only when the writes of all processes together have used that up.
"""

from __future__ import annotations

import hashlib
import importlib.util
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import llvmlite
import numpy as np

from graph_protocol._support import atomic_path

MOST_BYTES = 256 << 20
_FORMAT = "gpu-vectorize 2"
# The packages whose code runs between a key and its entry.
_GENERATORS = ("gpu_vectorize", "graph_protocol", "libdevice_lowering")
# A file that grows by a byte for each block written since the last eviction. Appends are atomic.
_TALLY = "tally"
_DIGEST_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096  # the least that a file takes
# Entries, and what a killed writer left behind. Nothing else in the folder is ours to delete.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.code|\.[0-9a-f]{16}\.part")


def _source_files(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:  # a frozen application has no folder
        for entry in entries:
            if entry.name.endswith(".py"):
                yield entry.path
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _source_files(entry.path)


def source_version(packages: Iterable[str], libraries: Iterable[str] = ()) -> str:
    """Changes with any source file of our `packages`, and when one of the `libraries` is installed.

    As for bytecode, a file's size and time stand for its text. Nothing is imported.
    """
    stamps = [sys.version, llvmlite.__version__, np.__version__]
    paths = [sys.executable]
    for package in packages:
        spec = importlib.util.find_spec(package)
        assert spec and spec.submodule_search_locations
        paths += sorted(_source_files(spec.submodule_search_locations[0]))
    paths += [str(spec.origin) for spec in map(importlib.util.find_spec, libraries) if spec]
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116
            stamps.append(f"{path!a} {status.st_size} {status.st_mtime_ns}")
    return hashlib.sha256("\n".join(stamps).encode()).hexdigest()


# Part of every key, which otherwise names only the compiler's input.
SOURCE_VERSION = source_version(_GENERATORS)


def cache_folder() -> Path:
    """`gpu-vectorize` in the user's cache folder, as the XDG standard names it."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "gpu-vectorize"


def disk_cache(key: str, build: Callable[[], bytes]) -> bytes:
    """The code that `key` determines. An unusable folder only costs a warning."""
    return _fetch(key, build, _warn)


def quiet_disk_cache(key: str, build: Callable[[], bytes]) -> bytes:
    """The same cache, for code that nobody asked to have cached. It never warns."""
    return _fetch(key, build, lambda error: None)


def _fetch(key: str, build: Callable[[], bytes], report: Callable[[Exception], None]) -> bytes:
    name = hashlib.sha256(f"{_FORMAT}\n{key}".encode()).hexdigest() + ".code"
    try:
        path = _private_folder() / name
    except (OSError, RuntimeError) as error:  # `Path.home` raises the second
        report(error)
        return build()
    code = _read(path)
    if code is None:
        code = build()
        try:
            with atomic_path(path) as scratch:
                scratch.write_bytes(_seal(name, code) + code)
            _count_write(path.parent, _DIGEST_BYTES + len(code))
        except OSError as error:
            # Windows does not replace an entry that another process has just written, and reads.
            if _read(path) is None:
                report(error)
    return code


def _private_folder() -> Path:
    """Entries are run, so whoever can write them can run code as this user."""
    folder = cache_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            seal, code = file.read(_DIGEST_BYTES), file.read(min(path.stat().st_size, MOST_BYTES))
    except OSError:
        return None
    if seal != _seal(path.name, code):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by the last use
    return code


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _count_write(folder: Path, size: int) -> None:
    """Tally an entry that is already in place, and evict if the free space is used up."""
    tally, headroom = folder / _TALLY, MOST_BYTES // 8
    is_tallied = tally.exists()
    with tally.open("ab", buffering=0) as file:
        file.write(bytes(math.ceil(size / _BLOCK_BYTES)))
        if is_tallied and file.tell() * _BLOCK_BYTES <= headroom:
            return
        # First, so that another process's entry is in the listing or in the new tally, or in both.
        file.truncate(0)
    _evict(folder, MOST_BYTES - headroom)


def _evict(folder: Path, most_bytes: int) -> None:
    """Delete the entries that have gone unused the longest, until the rest fit."""
    entries = []
    for entry in os.scandir(folder):
        if _OUR_NAMES.fullmatch(entry.name):
            with suppress(FileNotFoundError):  # another process got there first
                status = entry.stat()
                entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > most_bytes:
            Path(path).unlink(missing_ok=True)


def _warn(error: Exception) -> None:
    message = f"compiled code is not being cached: {error}; XDG_CACHE_HOME chooses the folder"
    warnings.warn(message, RuntimeWarning, stacklevel=4)
