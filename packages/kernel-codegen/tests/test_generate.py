"""Projects on disk: what is written, and what is left alone."""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("yaml")

import kernel_codegen as kc
from graph_protocol import InputError
from kernel_codegen._cli import main
from operator_builds import EXAMPLES, needs_compiler

EMA = (EXAMPLES / "ema/ops.yaml").read_text()
SWIGLU = (EXAMPLES / "swiglu.yaml").read_text().replace("mylib::", "series::")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "ops.yaml").write_text(EMA + SWIGLU)
    return tmp_path / "ops.yaml"


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_project_is_deterministic_and_needs_no_torch_to_generate(file, tmp_path):
    kc.generate(file, tmp_path / "a")
    script = (
        "import sys; sys.modules['torch'] = None; import kernel_codegen as kc;"
        "kc.generate('ops.yaml', 'b')"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_project_imports_only_torch_and_has_stubs(file, tmp_path):
    files = kc.generate(file, tmp_path / "project")
    imported = set()
    for path in (path for path in files if path.suffix in (".py", ".pyi")):
        ast.parse(text := path.read_text())
        imported.update(re.findall(r"^\s*(?:from|import) (\w+)", text, re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"torch", "setuptools"}
    assert (
        "def swiglu(self: torch.Tensor, gate: torch.Tensor, beta: float = 1.0, *, "
        "out: torch.Tensor | None = None) -> torch.Tensor: ..."
    ) in (tmp_path / "project/series/__init__.pyi").read_text()


def test_a_formula_still_reads_as_one(file, tmp_path):
    kc.generate(file, tmp_path / "project")
    text = (tmp_path / "project/series/csrc/formulas.h").read_text()
    assert "out[0] = self * gate / (1.0 + math.exp(-beta * gate));" in text


@pytest.mark.parametrize("force", [False, True])
def test_generating_again_leaves_the_users_files_alone(file, tmp_path, force):
    project = tmp_path / "project"
    kc.generate(file, project)
    mine = [
        project / "series/kernels/ema.cpp",
        project / "series/kernels/more.h",
        project / "notes",
    ]
    for path in mine:
        path.write_text("// mine")
    for text in (EMA.replace("decay", "rate"), SWIGLU):
        file.write_text(text)
        kc.generate(file, project, force=force)
        assert [path.read_text() for path in mine] == ["// mine"] * 3
        assert (project / "series/kernels/ema.cu").exists() == (text != SWIGLU)
        assert (project / "series/csrc/formulas.h").exists() == (text == SWIGLU)


def test_an_edited_or_foreign_file_is_replaced_only_by_force(file, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    for name in ("README.md", "series/__init__.py"):
        (project / name).write_text("mine")
        before = contents(project)
        assert main(["generate", str(file), str(project)]) == 2
        assert contents(project) == before
        assert main(["generate", str(file), "-o", str(project), "--force"]) == 0
        assert (project / name).read_text() != "mine"


def test_kernels_beside_the_file_are_copied_until_both_sides_change(file, tmp_path):
    shutil.copytree(EXAMPLES / "ema/kernels", tmp_path / "kernels")
    source, copy = tmp_path / "kernels/scan.h", tmp_path / "project/series/kernels/scan.h"
    kc.generate(file, tmp_path / "project")
    source.write_text("// second")
    kc.generate(file, tmp_path / "project")
    assert copy.read_text() == "// second"
    copy.write_text("// edited")
    kc.generate(file, tmp_path / "project")
    source.write_text("// third")
    with pytest.raises(InputError, match="both have changed"):
        kc.generate(file, tmp_path / "project", force=True)
    assert copy.read_text() == "// edited"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EMA.replace("series::", ""), "no namespace"),
        (EMA + SWIGLU.replace("series::", "other::"), "one namespace"),
        (EMA.replace("CUDA:", "MPS:"), "MPS"),
        (EMA.replace("ema_out_cpu", "ema"), "structured_ema is already needed"),
        ("- func: lib::f(Tensor self) -> Tensor", "Give it a `formula`"),
    ],
    ids=lambda value: value[:20],
)
def test_what_loads_but_cannot_be_generated_says_why(file, tmp_path, text, message):
    file.write_text(text)
    kc.load(file)
    with pytest.raises(InputError, match=message):
        kc.generate(file, tmp_path / "project")


def test_building_explains_what_is_missing(file, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    with pytest.raises(InputError, match="no bodies for ema"):
        kc.build(file)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match="no C\\+\\+ compiler named 'no-such-compiler'"):
        kc.build(file, kernels=EXAMPLES / "ema/kernels")
    assert not list(tmp_path.glob("cache/libraries/*"))


@needs_compiler
def test_skeletons_compile(file, tmp_path):
    pytest.importorskip("torch")
    from kernel_codegen._template._native import compile_command

    file.write_text(EMA.replace("series::", "namespace::").replace("decay", "double"))
    kc.generate(file, tmp_path / "project")
    package = tmp_path / "project/namespace"
    command = compile_command(package, package / "kernels/ema.cpp", None)
    subprocess.run([*command, "-fsyntax-only", "-include", package / "kernels/ema.cu"], check=True)
