"""Contributors' commands. `nox` runs what CI runs, and `nox --list` shows the rest."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
PACKAGES = sorted(path.name for path in Path("packages").iterdir())


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def install(session: nox.Session, *requirements: str) -> None:
    """Install the checkout in editable mode, with the pinned torch."""
    session.install("--quiet", "-c", "constraints.txt", "-e", ".", *requirements)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and the import contracts."""
    session.install("--quiet", *group("lint"))
    session.install("--quiet", "--no-deps", "-e", ".")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Type-check the sources."""
    install(session, *group("types"))
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run every test. Arguments after `--` go to pytest."""
    install(session, *group("test"))
    session.run("pytest", "--numprocesses=auto", "--dist=loadfile", *session.posargs)


@nox.session
@nox.parametrize("name", PACKAGES, ids=PACKAGES)
def package(session: nox.Session, name: str) -> None:
    """Run one package's tests."""
    install(session, *group("test"))
    session.run("pytest", f"packages/{name}", *session.posargs)


@nox.session
def cuda(session: nox.Session) -> None:
    """Run the GPU tests, and fail if there is no GPU. With `--no-venv` it installs nothing."""
    if session.venv_backend != "none":
        install(session, *group("cuda"))
    session.run("python", "-m", "pytest", "--require-gpu", "-m", "cuda", *session.posargs)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Run the benchmarks named after `--`, or all. `--write` updates docs/benchmarks.md."""
    install(session, *group("benchmark"))
    flags = [argument for argument in session.posargs if argument.startswith("-")]
    names = [argument for argument in session.posargs if argument not in flags]
    every = sorted(
        path.stem for path in Path("benchmarks").glob("*.py") if "__main__" in path.read_text()
    )
    for name in names or every:
        session.run("python", f"benchmarks/{name}.py", *flags)
