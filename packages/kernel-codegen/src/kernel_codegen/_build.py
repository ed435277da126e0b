"""Generating, compiling and importing a library in one step."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from graph_protocol import InputError
from kernel_codegen._generate import kernels_folder, read_kernels, unwritten
from kernel_codegen._library import load
from kernel_codegen._project import package_name, project_files

_IMPORTING = threading.RLock()


def build(
    path: str | os.PathLike[str], *, kernels: str | os.PathLike[str] | None = None
) -> ModuleType:
    """Compile the operators of a file, and return a module with a function for each.

    The bodies of structured operators come from the folder `kernels`, by default the one of that
    name beside the file. The result is cached under `TORCH_EXTENSIONS_DIR`, or else
    `~/.cache/torch_extensions`. A compiler's complaint raises `InputError`.
    """
    library = load(path)
    package, prefix = package_name(library), f"{package_name(library)}/"
    files = {
        name.removeprefix(prefix): text.encode()
        for name, text in project_files(library).items()
        if name.startswith(prefix)
    }
    folder, sources = kernels_folder(library, kernels), read_kernels(library, kernels)
    if missing := unwritten(library, sources):
        raise InputError(
            f"{library.path}:{missing[0].out.line}: {folder} has no bodies for "
            f"{', '.join(str(group.functional.name) for group in missing)}; `generate` writes "
            "skeletons, which you can fill in and move there"
        )
    files |= {f"kernels/{name}": data for name, data in sources.items()}
    if importlib.util.find_spec("torch") is None:
        raise InputError("building needs PyTorch; install it with `pip install torch`")
    from kernel_codegen._template import _native

    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]
    cached = _native.cache_folder() / "packages" / f"{package}_{digest}"
    with _IMPORTING:
        if cached.name in sys.modules:
            return sys.modules[cached.name]
        _store(cached, files)
        try:
            _native.find_or_build(cached)
        except _native.BuildError as error:
            message = str(error).replace(str(cached / "kernels"), str(folder))
            raise InputError(f"{library.path}: cannot be built: {message}") from None
        return _import(cached)


def _store(package: Path, files: Mapping[str, bytes]) -> None:
    """Write the files that are missing or damaged. Other processes may be writing the same."""
    for name, data in files.items():
        file = package / name
        if not file.is_file() or file.read_bytes() != data:
            # The scratch file lies outside the package, whose every file goes into a digest.
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=package.parent) as scratch:
                Path(scratch, file.name).write_bytes(data)
                Path(scratch, file.name).replace(file)


def _import(package: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(package.name, package / "__init__.py")
    assert spec and spec.loader
    module = sys.modules[package.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[package.name]
        raise
    return module
