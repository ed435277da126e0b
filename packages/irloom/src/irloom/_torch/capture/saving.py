"""The programs that a pickled model keeps: its exports, their fused graphs, and their plans.

They are a cache. Before them in the file stand the versions of all that went into them, and they
are not even unpickled unless those are today's. A loaded export then checks the module's state as
any other does, so it also notices code that was patched.
"""

from __future__ import annotations

import hashlib
import importlib
import io
import logging
import pickle
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from gpu_vectorize._internal import planning_lock
from graph_protocol._support import collector_paused, progress
from irloom._torch import private
from irloom._torch.capture import source
from irloom._torch.capture.state.portable import GuardReducer
from irloom._torch.regions import pickling

_log = logging.getLogger("irloom")

_OUR_PACKAGES = ("irloom", "fx_analysis", "gpu_vectorize", "graph_protocol")


def _digest(files: Iterable[Path]) -> bytes:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).digest()


def _our_version() -> tuple[Any, ...]:
    folders = [Path(importlib.import_module(name).__path__[0]) for name in _OUR_PACKAGES]
    ours = _digest(file for folder in folders for file in sorted(folder.rglob("*.py")))
    return ours, sys.version, str(torch.__version__), torch.version.git_version, np.__version__


# Taken now, since the files may be replaced while the process runs.
_OUR_VERSION = _our_version()


def _source_of(module: str) -> bytes | None:
    """A script's source is not compared, since another script may load the same classes."""
    file = getattr(importlib.import_module(module), "__file__", None)
    return _digest([Path(file)]) if file and module != "__main__" else None


def save(programs: Any) -> bytes | None:
    """The bytes for `load`, or None if another process could not check the programs."""
    body = io.BytesIO()
    pickler = _Pickler(body)
    try:
        with planning_lock(), progress("Saving the programs"), collector_paused():
            pickler.dump(programs)
        sources = {name: _source_of(name) for name in sorted(pickler.guards.modules)}
    except (TimeoutError, MemoryError):
        raise
    except Exception as error:  # the model's own objects may raise anything
        _log.info("The model is saved without its programs: %s", error)
        return None
    return zlib.compress(pickle.dumps((_OUR_VERSION, sources, body.getvalue())), 1)


def load(saved: bytes | None) -> Any:
    """The programs, or None if they are out of date."""
    if saved is None:
        return None
    try:
        version, sources, body = pickle.loads(zlib.decompress(saved))
        if version != _OUR_VERSION:
            raise ValueError("irloom, torch, NumPy or Python has changed")
        for name, digest in sources.items():
            if _source_of(name) != digest:
                raise ValueError(f"the source of {name} has changed")
        with collector_paused():
            return pickle.loads(body)
    except (TimeoutError, MemoryError):
        raise
    except Exception as error:
        _log.info("The saved programs are dropped: %s", error)
        return None


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.guards = GuardReducer()

    def reducer_override(self, x: Any) -> Any:
        if private.is_fake(x) or isinstance(x, torch.Generator | torch.SymInt | fx.Node):
            raise pickle.PicklingError(f"a graph holds a {type(x).__name__}")
        return self.guards.reduce(x) or source.reduce(x) or pickling.reduce(x) or NotImplemented
