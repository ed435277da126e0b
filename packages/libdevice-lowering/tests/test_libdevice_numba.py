"""The table inside `numba.cuda` kernels, with whichever of numba's CUDA targets is installed."""

import importlib.util

import pytest

import libdevice_lowering as ld
from libdevice_modules import needs_libdevice, needs_ptxas

np = pytest.importorskip("numpy")
numba = pytest.importorskip("numba")
cuda = pytest.importorskip("numba.cuda")
libdevice = pytest.importorskip("libdevice_lowering.numba")

pytestmark = needs_libdevice
FLOATS, DOUBLES = numba.float32[::1], numba.float64[::1]


@pytest.fixture(scope="module", autouse=True)
def toolkit(tmp_path_factory):
    """numba's built-in target does not know CUDA 13's wheels, so lay them out as a toolkit."""
    root = ld.find_libdevice().parents[2]
    with pytest.MonkeyPatch.context() as patch:
        # numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 removed.
        patch.setattr(np, "row_stack", np.vstack, raising=False)
        if not importlib.util.find_spec("numba_cuda") and root.name == "cu13":
            home = tmp_path_factory.mktemp("toolkit")
            (home / "nvvm").mkdir()
            (home / "nvvm/libdevice").symlink_to(root / "nvvm/libdevice")
            for folder in ("lib64", "nvvm/lib64"):
                (home / folder).symlink_to(root / "lib")
            patch.setenv("CUDA_HOME", str(home))
        if not cuda.cudadrv.nvvm.is_available():
            pytest.skip("numba does not find NVVM")
        yield


def to_ptx(kernel, *types):
    return cuda.compile_ptx(kernel, types, cc=(8, 0))[0]


@needs_ptxas
def test_every_function_compiles_and_assembles():
    def source(name, signature):
        arrays = {"float32": "floats", "float64": "doubles"}
        spelled = {"value": "{value}", "array": "{array}", "text": "'1'"}
        arguments = ", ".join(
            spelled[each.role].format(
                value="x" if each.type in arrays else "n", array=arrays.get(each.type)
            )
            for each in signature.inputs
        )
        called = f"libdevice.{name.removeprefix('__nv_')}({arguments})"
        return f"    total += {called if len(signature.results) == 1 else f'{called}[1]'}"

    lines = [source(*item) for item in ld.functions.items()]
    header = "def kernel(floats, doubles, x, n):\n    total = 0.0\n"
    scope = {"libdevice": libdevice}
    exec(header + "\n".join(lines) + "\n    doubles[0] = total", scope)
    ptx = to_ptx(scope["kernel"], FLOATS, DOUBLES, numba.float32, numba.int32)
    assert len(libdevice.__all__) == len(lines) == 349
    assert ".extern" not in ptx
    assert len(ld.assemble(ptx).kernels) == 1


def test_unsigned_results_stay_unsigned():
    def kernel(x, out):
        out[0] = libdevice.float2uint_rn(x[0])

    assert "cvt.rn.f64.u32" in to_ptx(kernel, FLOATS, DOUBLES)


def test_tuples_come_out_and_go_in():
    def function(x):
        return libdevice.frexp(libdevice.norm(3, (*libdevice.sincosf(x), 4)))

    _, result = cuda.compile_ptx(function, (numba.float32,), cc=(8, 0), device=True)
    assert list(map(str, result)) == ["float64", "int32"]


def test_a_wrong_type_names_the_signature():
    def kernel(x):
        x[0] = libdevice.popc(x[0])

    with pytest.raises(Exception, match=r"cannot pass \(float32\) to __nv_popc\(uint32\)"):
        to_ptx(kernel, FLOATS)


@pytest.mark.cuda
def test_on_a_gpu():
    @cuda.jit
    def kernel(out):
        out[0], out[1] = libdevice.sincospi(0.5)
        out[2] = libdevice.norm3d(2.0, 3.0, 6.0)
        out[3] = libdevice.float2uint_rn(3e9)

    out = cuda.to_device(np.zeros(4))
    kernel[1, 1](out)
    np.testing.assert_allclose(out.copy_to_host(), [1, 0, 7, 3e9], rtol=1e-15, atol=1e-300)
