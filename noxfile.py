"""Contributors' commands. `nox` runs what CI runs, and `nox --list` shows the rest."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "docs", "tests"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
PACKAGES = sorted(path.parent.name for path in Path().glob("packages/*/pyproject.toml"))
PYTEST = "pytest", "--numprocesses=auto", "--dist=loadfile"
CALLS_THE_RUNTIME = [
    "packages/onnx-analysis/tests/test_onnx_runtime_session.py",
    *(f"tests/test_{name}.py" for name in ("compare_command", "fuse_commands")),
]
TORCH_FREE = [f"packages/{name}" for name in PACKAGES if name not in ("fx-analysis", "irloom")]
TORCH_FREE_NEEDS = [
    *(line for line in PROJECT["project"]["dependencies"] if not line.startswith("torch")),
    *nox.project.dependency_groups(PROJECT, "portable"),
]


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
    install(session, "--no-compile", *group("types"))
    session.run("mypy")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/. Any warning fails."""
    session.install("--quiet", *group("docs"))
    session.run("mkdocs", "build", "--strict")


@nox.session
def tests(session: nox.Session) -> None:
    """Run every test. Arguments after `--` go to pytest."""
    install(session, *group("test"))
    session.run(*PYTEST, *session.posargs)


@nox.session(python="3.11")
def lowest(session: nox.Session) -> None:
    """Run the tests on the oldest versions that the packages accept.

    ONNX Runtime is also the judge of many tests, and its old releases have faults of their own. So
    its oldest comes last, for the tests of what calls it.
    """
    oldest = [line.replace(">=", "==") for line in PROJECT["project"]["dependencies"]]
    (runtime,) = (line for line in oldest if line.startswith("onnxruntime"))
    oldest.remove(runtime)
    session.install("--quiet", "-e", ".", *oldest, *group("test"))
    session.install("--quiet", "--upgrade", "onnxruntime", *oldest)
    session.run(*PYTEST, *session.posargs)
    session.install("--quiet", runtime)
    session.run(*PYTEST, *CALLS_THE_RUNTIME)


@nox.session
def newest(session: nox.Session) -> None:
    """Run the tests on the newest torch, where the other sessions take the pinned one."""
    session.install("--quiet", "--upgrade", "torch", "-e", ".", *group("test"))
    session.run(*PYTEST, *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Run the property tests at length, with new random seeds."""
    install(session, *group("test"))
    session.run(*PYTEST, "--hypothesis-profile=long", "-m", "hypothesis", *session.posargs)


@nox.session
def opinfo(session: nox.Session) -> None:
    """Run all of torch's OpInfo samples through the fuser. Arguments after `--` pick a part."""
    install(session, *group("test"))
    parts = [
        [],
        ["--backward"],
        *(["--order", order] for order in ("reversed", "channels-last")),
        *(["--dtype", dtype] for dtype in ("bfloat16", "float64", "int64", "uint8", "bool")),
    ]
    for arguments in [session.posargs] if session.posargs else parts:
        session.run("python", "tests/opinfo_runs.py", *arguments)


@nox.session
def architectures(session: nox.Session) -> None:
    """Race small models of transformers' types against eager. Arguments after `--` pick some."""
    install(session, *group("test"))
    session.run("python", "tests/architecture_runs.py", *session.posargs)


@nox.session
def numba_corpus(session: nox.Session) -> None:
    """Try the numba functions of public packages unchanged. Arguments after `--` pick packages."""
    install(session, *group("corpus"))
    session.run("python", "tests/numba_corpus.py", *session.posargs)


@nox.session
def drop_in(session: nox.Session) -> None:
    """Run libraries of ONNX Runtime unchanged on our sessions. Arguments after `--` pick some."""
    install(session, *group("drop-in"))
    session.run("python", "tests/drop_in_libraries.py", *session.posargs)


@nox.session
def firefox(session: nox.Session) -> None:
    """Run the report page's tests in the Firefox on PATH, such as Debian's firefox-esr."""
    # Later releases of Playwright send a command that Firefox 153 ESR does not know.
    session.install("--quiet", "playwright==1.62.0", "hypothesis", "pytest")
    tests = "packages/graph-protocol/tests/test_report_page.py"
    session.run("pytest", "--firefox", tests, *session.posargs)


@nox.session
def numba_cuda(session: nox.Session) -> None:
    """Test libdevice's numba functions on numba-cuda, which replaces numba's own CUDA target."""
    parts = "./packages/graph-protocol", "./packages/libdevice-lowering[cuda13]"
    session.install("--quiet", *parts, "numba-cuda[cu13]", "hypothesis", "pytest")
    session.run("pytest", "packages/libdevice-lowering/tests/test_libdevice_numba.py")


@nox.session
def torch_free(session: nox.Session) -> None:
    """Test the packages that need no torch, without it. This suits any platform."""
    session.install("--quiet", *TORCH_FREE_NEEDS)
    session.run("pytest", "-m", "not models", *(session.posargs or TORCH_FREE))


@nox.session
@nox.parametrize("emulator", ["wine", "qemu"], ids=["wine", "qemu"])
def emulated(session: nox.Session, emulator: str) -> None:
    """Run `torch_free` on Windows or AArch64. Arguments after `--` pick the tests."""
    python = "python", "tools/emulate.py", emulator, str(session.cache_dir / emulator)
    session.run_install(*python, "--install", *TORCH_FREE_NEEDS)
    session.run(*python, "-m", "pytest", "-m", "not models", *(session.posargs or TORCH_FREE))


@nox.session
def dist(session: nox.Session) -> None:
    """Build every wheel and sdist, and try each in a fresh environment."""
    session.run("python", "tools/check_installs.py")


@nox.session
@nox.parametrize("name", PACKAGES, ids=PACKAGES)
def package(session: nox.Session, name: str) -> None:
    """Run one package's tests."""
    install(session, *group("test"))
    session.run("pytest", f"packages/{name}", *session.posargs)


@nox.session
def cuda(session: nox.Session) -> None:
    """Check a GPU: the tests, compute-sanitizer and the races. Name steps after `--`."""
    if session.venv_backend != "none":
        install(session, *group("cuda"))
    session.run("python", "tools/check_gpu.py", *session.posargs)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Run the benchmarks named after `--`, or all. `--write` updates docs/benchmarks.md."""
    install(session, *group("benchmark"))
    session.install("--quiet", "--no-deps", "openvino")  # without its telemetry package
    flags = [argument for argument in session.posargs if argument.startswith("-")]
    names = [argument for argument in session.posargs if argument not in flags]
    every = sorted(
        path.stem for path in Path("benchmarks").glob("*.py") if "__main__" in path.read_text()
    )
    every.sort(key=lambda name: name == "headlines")  # which draws what the others have measured
    for name in names or every:
        session.run("python", f"benchmarks/{name}.py", *flags)
