"""All the generated files of a project, by their paths in it."""

from __future__ import annotations

import sys
from dataclasses import replace
from importlib import resources

from graph_protocol import InputError
from kernel_codegen._emit.native import native_sources
from kernel_codegen._emit.python import python_sources
from kernel_codegen._library import Library

_NOTICE = "Written by kernel-codegen. Edit the YAML file, and generate again."
_COMMENTS = {"py": "#", "pyi": "#", "toml": "#", "h": "//", "cpp": "//", "cu": "//", "cuh": "//"}

_SHARED = (
    *("_autograd.py", "_native.py", "_private.py", "_registration.py"),
    *("csrc/dispatch.h", "csrc/stream.h"),
)
_FOR_GROUPS = ("_structured.py", "csrc/structured.h")
_FOR_FORMULAS = (
    "_elementwise.py",
    *(f"csrc/{name}.h" for name in ("cpu_loops", "elementwise", "gradient", "loops", "scalars")),
    *(f"csrc/{name}.cuh" for name in ("cuda_loops", "narrow_floats")),
)

_PYPROJECT = """\
[build-system]
# PyTorch is left out on purpose: the library must be compiled against the one that will run it.
requires = ["setuptools>=70.1"]
build-backend = "setuptools.build_meta"

[project]
name = "{distribution}"
version = "0.1.0"
readme = "README.md"
requires-python = ">=3.10"
dependencies = ["torch>=2.11"]

[tool.setuptools]
packages = {{ find = {{ include = ["{package}", "{package}.*"] }} }}
package-data = {{ "*" = ["*.pyi", "py.typed", "csrc/*", "kernels/**/*"] }}
"""

_SETUP = '''\
"""Puts the compiled library in the wheel if PyTorch is here, or leaves it to the first import."""

import importlib.util
import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

HAS_TORCH = importlib.util.find_spec("torch") is not None


class Build(build_py):
    def run(self):
        source = Path(__file__).resolve().with_name("{package}")
        target = Path(self.build_lib, source.name)
        shutil.rmtree(target, ignore_errors=True)  # Nothing of an earlier build may be shipped.
        super().run()
        if HAS_TORCH and not self.editable_mode:
            build = runpy.run_path(str(source / "_native.py"))["build"]
            build(source, target, Path(self.get_finalized_command("build").build_temp))


class Native(Distribution):
    def has_ext_modules(self):
        return HAS_TORCH


setup(cmdclass={{"build_py": Build}}, distclass=Native)
'''

_README = """\
# {package}

PyTorch operators: {names}.

    pip install --no-build-isolation .

This needs PyTorch, setuptools and a C++20 compiler, and nvcc for the CUDA kernels. Without the
flag, the library is compiled on the first `import {package}` instead.

The files in `{package}/kernels`, if there are any, are written by hand. All others are generated.
"""


def package_name(library: Library) -> str:
    """The library's one namespace, unless a module of that name would hide the package."""
    namespace = library.entries[0].name.namespace
    is_hidden = namespace in sys.stdlib_module_names or namespace in ("setup", "build", "numpy")
    return f"{namespace}_ops" if is_hidden else namespace


def project_files(library: Library) -> dict[str, str]:
    """Raises `InputError` if some entry is valid, but no code can be generated for it."""
    _check_generable(library)
    namespace, package = library.entries[0].name.namespace, package_name(library)
    formulas, groups = library.formulas, list(library.structured_groups.values())
    copied = _SHARED + _FOR_FORMULAS * bool(formulas) + _FOR_GROUPS * bool(groups)
    template = resources.files("kernel_codegen._template")
    inside = {name: template.joinpath(name).read_text(encoding="utf-8") for name in copied}
    inside |= python_sources(namespace, formulas, groups) | {"py.typed": ""}
    inside |= {f"csrc/{n}": text for n, text in native_sources(namespace, formulas, groups).items()}
    names = ", ".join(dict.fromkeys(f"`{entry.name.base}`" for entry in library.entries))
    files = {
        "pyproject.toml": _PYPROJECT.format(package=package, distribution=package.strip("_")),
        "setup.py": _SETUP.format(package=package),
        "README.md": _README.format(package=package, names=names),
        **{f"{package}/{name}": text for name, text in inside.items()},
    }
    return {path: _with_notice(path, text) for path, text in sorted(files.items())}


def _with_notice(path: str, text: str) -> str:
    comment = _COMMENTS.get(path.rpartition(".")[2])
    return f"{comment} {_NOTICE}\n{text}" if comment else text


def _check_generable(library: Library) -> None:
    obstacles = [
        replace(finding, severity="error")
        for finding in library.warnings
        if finding.code == "cannot-generate"
    ]
    if obstacles:
        details = "\n".join(map(str, obstacles))
        raise InputError(f"{library.path}: no project can be generated\n{details}", obstacles)
    first = library.entries[0]
    for entry in library.entries:
        place = f"{library.path}:{entry.line}"
        if entry.name.namespace == "aten":
            remedy = f"write `mylib::{entry.name}`"
            raise InputError(f"{place}: {entry.name} has no namespace of its own; {remedy}")
        if entry.name.namespace != first.name.namespace:
            both = f"{first.name.namespace} and {entry.name.namespace}"
            raise InputError(f"{place}: a project has one namespace, not {both}; split the file")
