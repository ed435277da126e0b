"""`compile_ptx`, checked by reading the PTX and by ptxas."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import pytest

import libdevice_lowering as ld
from graph_protocol import InputError
from libdevice_lowering import _backend
from libdevice_modules import calling, kernel_text, needs_libdevice, needs_ptxas

pytestmark = needs_libdevice


def instructions(ptx):
    return re.findall(r"^\t([a-z][\w.]+)", ptx, re.MULTILINE)


@needs_ptxas
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_every_function_assembles(arch):
    ptx = ld.compile_ptx(calling(*ld.functions), arch=arch)
    assert ".extern" not in ptx
    assert set(ld.assemble(ptx).kernels) == {f"call{name}" for name in ld.functions}


def test_every_architecture_is_known_to_llvm(capfd):
    module = calling("__nv_fast_tanhf", "__nv_half2float")
    for arch in ld.architectures:
        assert f".target {arch}\n" in ld.compile_ptx(module, arch=arch)
    assert capfd.readouterr().err == ""


def test_only_what_is_reachable_is_linked(monkeypatch):
    unused = """
    declare float @__nv_no_such_thing(float)
    define internal float @unused(float %x) {
      %y = call float @__nv_no_such_thing(float %x)
      ret float %y
    }"""
    assert not re.search(r"\.func|\n\.global", ld.compile_ptx(calling("__nv_expf")))
    monkeypatch.setattr("libdevice_lowering._compile.find_libdevice", None)
    assert "unused" not in ld.compile_ptx(kernel_text("fadd float %x, %y", extra=unused))


def test_two_functions_share_their_helpers():
    ptx = ld.compile_ptx(calling("__nv_sin", "__nv_cos"))
    assert len(re.findall(r"^\.global .*i2opi", ptx, re.MULTILINE)) == 1
    assert len(re.findall(r"^\.(visible|weak)", ptx, re.MULTILINE)) == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "sqrt.rn.f32"),
        ({"ftz": True}, "sqrt.rn.ftz.f32"),
        ({"precise_sqrt": False}, "sqrt.approx.f32"),
        ({"ftz": True, "precise_sqrt": False}, "sqrt.approx.ftz.f32"),
    ],
)
def test_sqrt(options, expected):
    assert expected in instructions(ld.compile_ptx(calling("__nv_sqrtf"), **options))


def test_ftz_reaches_the_modules_own_arithmetic():
    text = kernel_text("fdiv float %x, %y")
    assert "div.rn.f32" in instructions(ld.compile_ptx(text))
    assert "div.rn.ftz.f32" in instructions(ld.compile_ptx(text, ftz=True))


def test_arithmetic_is_marked_so_that_ptxas_does_not_contract_it():
    text = kernel_text("fadd float %x, %y").replace("%z =", "%w = fmul float %x, %x\n%z =")
    found = instructions(ld.compile_ptx(text.replace("fadd float %x", "fadd float %w")))
    assert {"mul.rn.f32", "add.rn.f32"} <= set(found)


def test_loads_get_the_gpus_alignment():
    found = instructions(ld.compile_ptx(kernel_text("add i64 %x, %y", "i64")))
    assert found.count("ld.global.b64") == 2


def test_input_is_left_alone_in_each_form():
    module = calling("__nv_sinf")
    parsed = llvm.parse_assembly(str(module))
    before = str(module), str(parsed)
    saved = "\ufeff" + str(module).replace("\n", "\r\n")
    assert ld.compile_ptx(module) == ld.compile_ptx(saved)
    assert ".entry call__nv_sinf" in ld.compile_ptx(parsed)
    assert (str(module), str(parsed)) == before


def test_concurrent_callers():
    modules = [calling(f"__nv_{name}") for name in ("cbrt", "j0f", "cbrt", "erfc")]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ld.compile_ptx, modules)) == list(map(ld.compile_ptx, modules))


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        *((f"call float @llvm.{f}.f32(float %x)", f) for f in ("sin", "exp", "exp2", "tanh")),
        ("call float @llvm.pow.f32(float %x, float %y)", "pow"),
        ("frem float %x, %y", "fmod"),
        ("frem nsz float %x, %y, !note !{}", "fmod"),
    ],
)
def test_llvms_own_math_becomes_libdevices(expression, name):
    operands = "float %x, float %y" if "%y" in expression else "float %x"
    declared = f"declare float @__nv_{name}f({operands})"
    direct = kernel_text(f"call float @__nv_{name}f({operands})", extra=declared)
    lowered = ld.compile_ptx(kernel_text(expression))
    assert sorted(instructions(lowered)) == sorted(instructions(ld.compile_ptx(direct)))


@needs_ptxas
@pytest.mark.parametrize(
    ("expression", "type", "result"),
    [
        ("call half @llvm.log.f16(half %x)", "half", None),
        ("call bfloat @llvm.sin.bf16(bfloat %x)", "bfloat", None),
        ("call {bfloat, i32} @llvm.frexp.bf16.i32(bfloat %x)", "bfloat", "{bfloat, i32}"),
        ("frem <2 x bfloat> %x, %y", "<2 x bfloat>", None),
        ("call <2 x double> @llvm.exp.v2f64(<2 x double> %x)", "<2 x double>", None),
        ("frem <2 x float> %x, <float 1.0, float 3.0>", "<2 x float>", None),
        ("frem <2 x half> splat (half 7.0), %y", "<2 x half>", None),
        ("call i32 @llvm.lround.i32.f32(float %x)", "float", "i32"),
        ("call {float, i32} @llvm.frexp.f32.i32(float %x)", "float", "{float, i32}"),
        ("call {float, float} @llvm.sincos.f32(float %x)", "float", "{float, float}"),
        ("atomicrmw add ptr addrspace(1) %p, i32 %x seq_cst", "i32", None),
    ],
)
def test_other_forms_assemble(expression, type, result):
    assert "k" in ld.assemble(ld.compile_ptx(kernel_text(expression, type, result))).kernels


def test_routine_modules_need_no_second_process(monkeypatch):
    monkeypatch.setattr(_backend, "emit_in_child", None)
    assert ".entry" in ld.compile_ptx(calling("__nv_sincosf", "__nv_powi"))


ADD = kernel_text("fadd float %x, %y")
SINF = "declare float @__nv_sinf(float)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ADD.replace("@k", '@"k.1<a>"'), "PTX does not allow this name"),
        ('@"a.b" = addrspace(1) global i32 0', "PTX does not allow this name"),
        ("define ptx_kernel i32 @k() { ret i32 0 }", "must return void"),
        ('target triple = "x86_64-linux-gnu"' + ADD, "is for x86_64"),
        ("\n\ndefine oops", "(?s)invalid module.*:3:"),
        (kernel_text("fadd float %z, %y"), "invalid module"),
        (
            kernel_text("call float @__nv_sin_f(float %x)", extra=SINF.replace("sinf", "sin_f")),
            "did you mean '__nv_sinf'",
        ),
        (
            kernel_text("call float @__nv_sin(float %x)", extra=SINF.replace("sinf", "sin")),
            r"used as float \(float\), but is double \(double\)",
        ),
        (kernel_text("call float @__nv_sinf(double 1.0)", extra=SINF), "@k: error: __nv_sinf is"),
        (
            kernel_text(
                "call float @__nv_nanf(ptr addrspace(1) %p)", extra="declare float @__nv_nanf(ptr)"
            ),
            r"used as float \(ptr addrspace\(1\)\)",
        ),
        # Each of these ends the process that LLVM runs in.
        (kernel_text("fadd fp128 %x, %y", "fp128"), "LLVM cannot compile"),
        (kernel_text("sitofp i128 %x to double", "i128", "double"), "LLVM cannot compile"),
        (kernel_text("call i32 @llvm.nvvm.shfl.bfly.i32(i32 %x, i32 1, i32 31)", "i32"), "shfl"),
        ("define ptx_kernel void @k({} %x) { ret void }", "Empty parameter"),
        ("define ptx_kernel void @k() sspreq { ret void }", "stackguard"),
        ("@h = global half 1.0", "unsupported fp type"),
        ("@s = addrspace(3) global i32 1" + ADD, "initial value of 's'"),
        ("@c = addrspace(1) global ptr addrspace(1) @c" + ADD, "Circular"),
    ],
)
def test_bad_modules_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        ld.compile_ptx(text)


def test_an_error_kept_in_a_cycle_can_be_collected():
    try:
        ld.compile_ptx("define ptx_kernel i32 @k() { ret i32 0 }")
    except InputError as error:
        error.itself = error
    assert gc.collect() > 0


@pytest.mark.parametrize("arch", ["sm_99", "90", "compute_90", 90])
def test_unknown_architecture(arch):
    with pytest.raises(InputError, match=r"unknown architecture .*sm_90"):
        ld.compile_ptx(ADD, arch=arch)


@pytest.mark.parametrize("size", [0, 1000])
def test_damaged_libdevice(tmp_path, size):
    path = tmp_path / "libdevice.10.bc"
    path.write_bytes(b"BC\xc0\xde" + bytes(size))
    with pytest.raises(InputError, match="damaged"):
        ld.compile_ptx(calling("__nv_sinf"), libdevice=path)


@needs_ptxas
def test_assemble_reports_resources_and_errors():
    ptx = ld.compile_ptx(calling("__nv_sin"))
    assembly = ld.assemble(ptx)
    assert assembly.cubin.startswith(b"\x7fELF")
    assert 8 < assembly.kernels["call__nv_sin"].registers < 64
    assert assembly.kernels["call__nv_sin"].spill_bytes == 0
    with pytest.raises(InputError, match="ptxas"):
        ld.assemble(ptx.replace("ret;", "oops;"))
