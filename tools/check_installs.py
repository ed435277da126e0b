"""Build every distribution into dist/, and try each the way that a user would install it.

Each trial has a fresh environment outside the checkout, with only the declared dependencies. The
git URLs point at this checkout, so they test its last commit.
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
GIT = f"git+{ROOT.as_uri()}"
PACKAGES = {p.parent.name: p.parent for p in sorted(ROOT.glob("packages/*/pyproject.toml"))}
# What a README's install command asks for beyond the package itself.
EXTRAS = {
    "libdevice-lowering": ["cuda13"],
    "kernel-codegen": ["formulas", "torch"],
    "onnx-analysis": ["runtime"],
}


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    print("$", *command, flush=True)
    subprocess.run(command, check=True, cwd=cwd)


def wheel(name: str) -> Path:
    (path,) = DIST.glob(f"{name.replace('-', '_')}-*.whl")
    return path


def with_siblings(name: str) -> list[str]:
    """A package and every sibling that it needs. None is on PyPI, so pip must be given them all."""
    project = tomllib.loads((PACKAGES[name] / "pyproject.toml").read_text())["project"]
    extras = [project["optional-dependencies"][extra] for extra in EXTRAS.get(name, [])]
    needed = [
        line.partition("==")[0] for lines in (project["dependencies"], *extras) for line in lines
    ]
    return sorted(
        {name, *(s for other in needed if other in PACKAGES for s in with_siblings(other))}
    )


def pip(programs: Path, *arguments: str | Path) -> None:
    """Run this Python's pip on another environment, which then needs no pip of its own."""
    run(sys.executable, "-m", "pip", "--python", programs / "python", "--quiet", *arguments)


def install(programs: Path, *requirements: str | Path) -> None:
    # Compiling all of torch to bytecode would take most of the time.
    pip(programs, "install", "--no-compile", "-c", "constraints.txt", *requirements)


@contextmanager
def environment(*requirements: str | Path) -> Iterator[Path]:
    """The `bin` folder of a new environment."""
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        programs = Path(folder, "bin")
        install(programs, *requirements)
        yield programs


def build() -> None:
    """Wheels are built from the sdists, which proves those complete."""
    shutil.rmtree(DIST, ignore_errors=True)
    with environment("build", "hatchling") as programs:
        for name, folder in {**PACKAGES, "irloom": ROOT}.items():
            run(programs / "pyproject-build", "--quiet", "--no-isolation", "-o", DIST, folder)
            files = zipfile.ZipFile(wheel(name)).namelist()
            for module in {file.partition("/")[0] for file in files if file.endswith(".py")}:
                if f"{module}/py.typed" not in files:
                    raise SystemExit(f"{wheel(name).name} has no {module}/py.typed")


def try_package(name: str) -> None:
    extras = f"[{','.join(EXTRAS[name])}]" if name in EXTRAS else ""
    wheels = [f"{wheel(part)}{extras * (part == name)}" for part in with_siblings(name)]
    with environment(*wheels) as programs:
        runner, readme = ROOT / "tools" / "run_examples.py", PACKAGES[name] / "README.md"
        run(programs / "python", runner, readme, cwd=programs)


def try_umbrella() -> None:
    """From its wheel and from git, and then the parts from git in its place."""
    with environment(wheel("irloom")) as programs:
        run(programs / "irloom", "demo", cwd=programs)
        pip(programs, "uninstall", "--yes", "irloom")
        install(programs, GIT)
        run(programs / "irloom", "demo", cwd=programs)
        pip(programs, "uninstall", "--yes", "irloom")
        install(programs, *(f"{GIT}#subdirectory=packages/{name}" for name in PACKAGES))
        modules = ", ".join(name.replace("-", "_") for name in PACKAGES)
        run(programs / "python", "-c", f"import {modules}", cwd=programs)


if __name__ == "__main__":
    build()
    for package in PACKAGES:
        try_package(package)
    try_umbrella()
