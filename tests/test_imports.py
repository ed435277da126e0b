"""What importing a package brings in, and which private modules siblings may share."""

import ast
import subprocess
import sys

import pytest

THIRD_PARTY = {
    "graph_protocol": set(),
    "libdevice_lowering": {"llvmlite"},
    "gpu_vectorize": {"llvmlite", "numpy", "threadpoolctl"},
    "kernel_codegen": {"yaml"},
    "onnx_analysis": set(),
    "irloom._cli": {"yaml"},
}
OURS = {name.partition(".")[0] for name in THIRD_PARTY} | {"fx_analysis"}
SHARED = (
    "graph_protocol._cli",
    "graph_protocol._internal",
    "graph_protocol._support",
    "gpu_vectorize._internal",
)
FOR_COMMANDS = (
    "fx_analysis._internal",
    "onnx_analysis._cli",
    "onnx_analysis.runtime._internal",
    "kernel_codegen._cli",
)

NEWLY_IMPORTED = """
import sys
before = set(sys.modules)
import {}
print(*(name for name in set(sys.modules) - before if hasattr(sys.modules[name], "__file__")))
"""


@pytest.mark.parametrize("module", THIRD_PARTY)
def test_importing_a_package_imports_no_extra(module):
    output = subprocess.check_output(
        [sys.executable, "-c", NEWLY_IMPORTED.format(module)], text=True
    )
    loaded = {name.partition(".")[0] for name in output.split() if not name.startswith("_")}
    assert loaded - sys.stdlib_module_names - OURS <= THIRD_PARTY[module]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_siblings_share_only_the_modules_meant_for_it(repository):
    intrusions = [
        f"{path.name} imports {name}"
        for package in repository.glob("packages/*/src/*")
        for path in package.rglob("*.py")
        for name in imported_names(path)
        if name.partition(".")[0] in OURS - {package.name}
        and "._" in name
        and not name.startswith(SHARED + FOR_COMMANDS * (package.name == "irloom"))
    ]
    assert not intrusions


def test_importing_the_decorator_loads_no_part_of_the_compiler():
    command = [sys.executable, "-c", NEWLY_IMPORTED.format("gpu_vectorize._vectorize.function")]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert not loaded & {
        "graph_protocol._graph",
        "graph_protocol._report",
        "gpu_vectorize._functions",
        "gpu_vectorize._python.translate",
        "gpu_vectorize._tensor.ir.ops",
        "llvmlite.binding",
        "libdevice_lowering",
    }


@pytest.mark.parametrize("module", ["irloom._torch.capture.module", "onnx_analysis.runtime"])
def test_the_compilers_of_models_do_not_load_the_python_front_end(module):
    command = [sys.executable, "-c", NEWLY_IMPORTED.format(module)]
    assert "gpu_vectorize._python" not in subprocess.check_output(command, text=True).split()
