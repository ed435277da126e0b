"""What the tests that compile C++ share."""

import os
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples" / "operators"
COMPILER = shlex.split(os.environ.get("CXX") or "c++")

needs_compiler = pytest.mark.skipif(not shutil.which(COMPILER[0]), reason="needs a C++ compiler")


@contextmanager
def cache_in(folder):
    """Build afresh, unless whoever runs the tests has chosen a cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", os.environ.get("TORCH_EXTENSIONS_DIR", str(folder)))
        yield


def nvcc():
    from kernel_codegen._template._native import find_nvcc

    return find_nvcc() or pytest.skip("needs nvcc")


def needs_cuda_torch():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    nvcc()


def with_inductor(model):
    """Inductor's own kernels are not the subject, and are much quicker to compile without SIMD."""
    import torch

    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    return torch.compile(model, fullgraph=True, dynamic=True, options=options)
