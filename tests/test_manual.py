"""Every example in the manual and the READMEs runs."""

import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import libdevice_lowering as ld
from operator_builds import needs_compiler

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    return "".join(EXAMPLE.findall(page.read_text(encoding="utf-8")))


def case(page):
    marks = [needs_compiler] if "kc.build(" in examples(page) else []
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


def skip_without_optional_parts(code):
    for module in ("dask", "numba", "pandas", "xarray"):
        if re.search(rf"^(import|from) {module}\b", code, re.MULTILINE):
            pytest.importorskip(module)
    uses_backend = re.search(r'^[^#\n]*backend="irloom"', code, re.MULTILINE)
    if uses_backend and not entry_points(group="torch_dynamo_backends", name="irloom"):
        pytest.skip("needs irloom installed, for the backend's entry point")
    if "ptx" in code:
        try:
            ld.find_libdevice()
            ld.find_ptxas()
        except FileNotFoundError:
            pytest.skip("needs NVIDIA's libdevice and ptxas")


@pytest.mark.parametrize("page", [case(page) for page in sorted(PAGES) if examples(page)])
def test_the_examples_of_a_page_run(page):
    skip_without_optional_parts(examples(page))
    command = [sys.executable, ROOT / "tools" / "run_examples.py", page]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
