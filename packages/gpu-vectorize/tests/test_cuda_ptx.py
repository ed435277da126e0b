"""The PTX of device kernels, checked by reading it and by ptxas."""

import re

import numpy as np
import pytest

import libdevice_lowering as ld
from gpu_vectorize._ir import MATH, TYPES, ArrayType, Builder, f16, f32, f64, i32, i64
from gpu_vectorize._targets.cuda import ptx_target
from gpu_vectorize._targets.cuda.cupy_device import architecture
from gpu_vectorize._tensor.ir.layout import Layout
from graph_protocol import InputError
from ir_kernels import build, layout_of, reduce
from libdevice_lowering import _backend
from libdevice_modules import needs_libdevice, needs_ptxas

pytestmark = needs_libdevice


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Our own kernels must never need libdevice-lowering's slow path."""
    monkeypatch.setattr(_backend, "emit_in_child", None)


def to_ptx(kernel, layout=None, arch="sm_90"):
    return ptx_target(arch).compile(kernel).inspect("ptx", layout)


def instructions(ptx):
    return set(re.findall(r"^\t([a-z][\w.]+)", ptx, re.MULTILINE))


@pytest.mark.parametrize("name", TYPES)
def test_contiguous_operands_of_every_width_move_128_bits_at_once(name):
    found = instructions(to_ptx(build(lambda b, x: x, TYPES[name])))
    for access in ("ld", "st"):
        assert found & {f"{access}.global.v4.b32", f"{access}.global.v2.b64"}


@pytest.mark.parametrize("type_", [f32, f64], ids=str)
def test_arithmetic_is_rounded_step_by_step_and_keeps_subnormals(type_):
    """ptxas may fuse a plain `mul` and `add`, but never ones that name their rounding."""
    kernel = build(lambda b, x, y: b.op("sqrt", (x * y + x) / y - y), type_, type_)
    found = {each for each in instructions(to_ptx(kernel)) if each.endswith(type_.name)}
    assert found == {f"{op}.rn.{type_.name}" for op in ("mul", "add", "div", "sub", "sqrt")}


def test_fastmath_contracts():
    b = Builder(fastmath=True)
    x = b.parameter(f32)
    assert "fma.rn.f32" in instructions(to_ptx(b.finish([x * x + 3])))


@needs_ptxas
@pytest.mark.parametrize("size", [64, 1 << 20], ids=["32-bit", "64-bit"])
def test_strides_need_no_division(size):
    layout = Layout((5, size, size), ((4, 0, 20), (0, 4, 0), (4 * size * size, 4 * size, 4)))
    ptx = to_ptx(build(lambda b, x, y: x + y, f32, f32), layout)
    assert not [each for each in instructions(ptx) if each.startswith(("div", "rem"))]
    assert ("mul.hi.u32" if size == 64 else "mul.hi.u64") in instructions(ptx)
    ld.assemble(ptx)


def everything(b, table, n, x, y):
    b.check(n < b.dim(table, 0), IndexError, "out of range")
    small = n.cast(i32)
    integers = [b.op(op, small, small >> 1) for op in ("quot", "rem", "shl", "minimum")]
    integers += [b.op(op, small) for op in ("abs", "clz", "popcount")]
    floats = [b.op(op, *[v] * MATH[op].arity) for op in MATH for v in (x, y)]
    floats += [b.op(op, x) for op in ("floor", "rint", "trunc", "abs")]
    (loop,) = b.while_([x], lambda x: x < 100, lambda x: [b.op("fma", x, x, 1)])
    total = b.lookup([1, 2, 4], n, f64) + b.load(table, [n]) + loop.cast(f64)
    for value in (*integers, *floats):
        total += value.cast(f64)
    return [total, *(y.cast(to) for to in TYPES.values() if to.kind != "complex")]


def layer_norm(b, x, weight):
    x, count = x.cast(f32), reduce("add", b.const(1, f32))
    centred = x - reduce("add", x) / count
    variance = reduce("add", (centred * centred).cast(f64)).cast(f32) / count
    return (centred / b.op("sqrt", variance + 1e-5) * weight.cast(f32)).cast(f16)


@needs_ptxas
@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_every_op_assembles_without_spills(arch):
    x = np.empty((8, 768), np.float16)
    rows = to_ptx(build(layer_norm, f16, f16), layout_of(x.shape, [x, x[0], x]), arch)
    assert {"shfl.sync.bfly.b32", "barrier.sync", "ld.global.v4.b32"} <= instructions(rows)
    elements = to_ptx(build(everything, ArrayType(f64, 1, True), i64, f32, f64), arch=arch)
    for ptx in (rows, elements):
        assert ld.assemble(ptx).kernels["irloom_kernel"].spill_bytes == 0


def test_bulky_functions_are_inlined_only_a_few_times():
    assert ".func" not in to_ptx(build(lambda b, x: b.op("sin", x), f32))
    assert to_ptx(build(lambda b, x: b.op("sin", b.op("sin", x)), f32)).count("sin_f32,") == 10


@pytest.mark.parametrize("name", ["<lambda>", "k.1<a>", "größe", "", '"\n'])
def test_any_name_becomes_a_symbol(name):
    b = Builder(name)
    assert ".entry irloom_" in to_ptx(b.finish([b.parameter(f32)]))


def test_too_many_arguments_are_refused():
    with pytest.raises(InputError, match="601 operands"):
        to_ptx(build(lambda b, *xs: xs[0], *[f32] * 600))


def test_a_newer_gpu_gets_the_newest_known_architecture():
    assert list(map(architecture, (75, 89, 90, 107))) == ["sm_75", "sm_89", "sm_90", "sm_103"]
    with pytest.raises(RuntimeError, match=r"7\.0 or more, not 6\.1"):
        architecture(61)
