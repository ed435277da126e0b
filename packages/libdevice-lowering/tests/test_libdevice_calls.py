"""The table, look-up by generic name, and the code that `call` emits."""

import ctypes
import math
import re

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

import libdevice_lowering as ld
from graph_protocol import InputError
from libdevice_modules import F32, F64, I32, llvm_type, needs_libdevice, start_kernel


@needs_libdevice
def test_table_matches_the_bitcode():
    module = llvm.parse_bitcode(ld.find_libdevice().read_bytes())
    actual = {
        f.name: str(f.global_value_type) for f in module.functions if f.name.startswith("__nv_")
    }

    def spell(signature):
        types = (llvm_type(p.type) if p.role == "value" else "ptr" for p in signature.parameters)
        result = llvm_type(signature.returns) if signature.returns else "void"
        return f"{result} ({', '.join(map(str, types))})"

    assert {name: spell(signature) for name, signature in ld.functions.items()} == actual
    assert len(actual) == 349


@needs_libdevice
def test_signedness_matches_cudas_headers():
    headers = list((ld.find_libdevice().parents[2] / "include").glob("crt/device_*functions.h"))
    if not headers:
        pytest.skip("needs CUDA's headers")
    text = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in headers), flags=re.S)
    checked = 0
    for result, name, parameters in re.findall(r"builtin__ +([\w ]+?) +(\w+)\((.*?)\);", text):
        if signature := ld.functions.get("__nv_" + name.removeprefix("__")):
            declared = ["unsigned" in each for each in (result, *parameters.split(","))]
            types = [signature.returns or "void", *(each.type for each in signature.parameters)]
            assert [each.startswith("u") for each in types] == declared, name
            checked += 1
    assert checked > 100


def test_pointer_parameters():
    def having(*roles):
        return [f for f in ld.functions.values() if any(p.role in roles for p in f.parameters)]

    assert (len(having("out")), len(having("array", "text"))) == (11, 6)
    assert str(ld.functions["__nv_frexpf"]) == "__nv_frexpf(float32) -> (float32, int32)"
    assert str(ld.functions["__nv_norm"]) == "__nv_norm(int32, float64[]) -> float64"


@pytest.mark.parametrize(
    ("name", "type", "expected"),
    [
        ("sin", "float32", "sinf"),
        ("sin", "f64", "sin"),
        ("sin", F32, "sinf"),
        ("erf", F64, "erf"),
        ("modf", F32, "modff"),
        ("jn", F32, "jnf"),
        ("norm", F64, "norm"),
        ("nan", F32, "nanf"),
        ("isnan", F64, "isnand"),
        ("isfinite", F32, "finitef"),
        ("abs", F32, "fabsf"),
        ("abs", "int64", "llabs"),
        ("min", "uint64", "ullmin"),
        ("sad", "uint32", "usad"),
        ("add_rz", F64, "dadd_rz"),
        ("popc", I32, "popc"),
    ],
)
def test_lookup(name, type, expected):
    assert ld.lookup(name, type).name == f"__nv_{expected}"


def test_lookup_takes_numpy_types():
    np = pytest.importorskip("numpy")
    assert ld.lookup("sin", np.float32) is ld.lookup("sin", np.dtype("f4"))


@pytest.mark.parametrize(
    ("name", "type", "message"),
    [
        ("sinn", F32, "did you mean '__nv_sin'"),
        ("sin", "int32", "no 'sin' for int32; it has __nv_sin"),
        ("min", I32, "ambiguous.*__nv_min.*__nv_umin"),
    ],
)
def test_lookup_errors(name, type, message):
    with pytest.raises(InputError, match=message):
        ld.lookup(name, type)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("__nv_sincsof", [F32(1)], "did you mean '__nv_sincosf'"),
        ("__nv_sinf", [F64(1)], r"cannot pass \(double\).*did you mean '__nv_sin'"),
        ("__nv_powf", [F32(1)], r"__nv_powf\(float32, float32\)"),
        ("__nv_sincosf", [F32(1), F32(1), F32(1)], r"__nv_sincosf\(float32\) ->"),
        ("__nv_sinf", F32(1), "in a list"),
        ("__nv_abs", [1.5], "cannot pass"),
        ("__nv_abs", [2**31], "cannot pass"),
        ("__nv_normf", [3, [1.0, 2.0]], "cannot pass"),
        ("__nv_normf", [I32(1), F64.as_pointer()(None)], "did you mean '__nv_norm'"),
        ("max", [I32(1), I32(2)], "ambiguous"),
    ],
)
def test_a_refused_call_emits_nothing(name, args, message):
    module = ir.Module()
    builder, _ = start_kernel(module, "k", 0)
    before = str(module)
    with pytest.raises(InputError, match=message):
        ld.call(builder, name, args)
    assert str(module) == before


def test_existing_declarations_are_reused_or_refused():
    module = ir.Module()
    builder, _ = start_kernel(module, "k", 0)
    ir.Function(module, ir.FunctionType(F32, [F32, I32.as_pointer()]), "__nv_frexpf")
    ir.Function(module, ir.FunctionType(F64, [F64]), "__nv_sinf")
    assert [value.type for value in ld.call(builder, "__nv_frexpf", [1.0])] == [F32, I32]
    with pytest.raises(InputError, match="already has a __nv_sinf"):
        ld.call(builder, "__nv_sinf", [1.0])


def test_stack_slots_are_in_the_entry_block():
    module = ir.Module()
    builder, _ = start_kernel(module, "k", 0)
    ld.call(builder, "__nv_modf", [1.0])
    loop = builder.append_basic_block("loop")
    builder.branch(loop)
    builder.position_at_end(loop)
    ld.call(builder, "sincos", [F32(1)])
    ld.call(builder, "__nv_nanf", ["7"])
    builder.branch(loop)
    llvm.parse_assembly(str(module)).verify()
    assert [str(block).count("alloca") for block in builder.function.blocks] == [4, 0]


def test_pointer_results_and_arrays_carry_the_right_values():
    """Run the emitted code on the host, against stand-ins written in Python."""
    double, pointer = ctypes.c_double, ctypes.POINTER(ctypes.c_double)

    @ctypes.CFUNCTYPE(None, double, pointer, pointer)
    def sincos(x, sine, cosine):
        sine[0], cosine[0] = math.sin(x), math.cos(x)

    @ctypes.CFUNCTYPE(double, ctypes.c_int, pointer)
    def norm(count, values):
        return sum(values[index] * 10**index for index in range(count))

    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(F64, [F64]), "f")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(ld.call(builder, "norm", [3, [*ld.call(builder, "sincos", function.args), 2.0]]))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    parsed = llvm.parse_assembly(str(module).replace("__nv_", "stand_in_"))
    for name, callback in {"stand_in_sincos": sincos, "stand_in_norm": norm}.items():
        llvm.add_symbol(name, ctypes.cast(callback, ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    run = ctypes.CFUNCTYPE(double, double)(engine.get_function_address("f"))
    assert run(0.5) == math.sin(0.5) + 10 * math.cos(0.5) + 200
