"""The emulator catches faults planted in the code generator, and reaches indices past 2**32."""

import dataclasses
import math

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir as ll

import test_cuda_kernels
from cuda_emulator import Emulator
from cuda_machine import compile_for_emulator
from cuda_memory import READ, WRITE_ONCE, EmulatorFault
from gpu_vectorize._ir import f32, u8
from gpu_vectorize._targets.cuda import emitter, target, threads
from gpu_vectorize._targets.cuda.plan import plan
from gpu_vectorize._targets.cuda.sharing import BLOCK
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import Emitter
from gpu_vectorize._tensor.ir.layout import Layout
from ir_kernels import build, reduce, run
from test_cuda_kernels import aligned


def double(x):
    """Run on the emulator, which finds the fault; the values are not looked at."""
    run(build(lambda b, x: x * 2, f32), x, target=Emulator(), out=[aligned(len(x), np.float32)])


def plant_in_plan(monkeypatch, **changes):
    def faulty(*arguments):
        sound = plan(*arguments)
        numbers = {name: sound.numbers[name] + change for name, change in changes.items()}
        return dataclasses.replace(sound, numbers=sound.numbers | numbers)

    monkeypatch.setattr(target, "plan", faulty)


def test_a_wide_load_that_ignores_alignment(monkeypatch):
    monkeypatch.setattr(target, "plan", lambda k, layout, _, n: plan(k, layout, [0, 0], n))
    with pytest.raises(EmulatorFault, match="misaligned"):
        double(aligned(64, np.float32, past=1))


@pytest.mark.parametrize("name", ["count", "length"])
def test_running_past_the_end(monkeypatch, name):
    plant_in_plan(monkeypatch, **{name: 1})
    with pytest.raises(EmulatorFault, match="out of bounds"):
        double(aligned(66, np.float32))


def test_reading_between_the_elements_of_a_view(monkeypatch):
    plant_in_plan(monkeypatch, step0=np.uint32(2**32 - 4))
    with pytest.raises(EmulatorFault, match="out of bounds"), np.errstate(over="ignore"):
        double(aligned(64, np.float32)[::2])


@pytest.mark.parametrize(("change", "message"), [(-BLOCK, "written twice"), (1, "never written")])
def test_a_wrong_grid_stride(monkeypatch, change, message):
    sound = threads.place_in_grid

    def faulty(b, type_):
        place, stride = sound(b, type_)
        return place, b.add(stride, stride.type(change))

    monkeypatch.setattr(threads, "place_in_grid", faulty)
    with pytest.raises(EmulatorFault, match=message):
        double(aligned(10_000, np.float32))


def test_a_result_that_overlaps_a_parameter():
    x = aligned(4000, np.float32)
    with pytest.raises(EmulatorFault, match="read after it was overwritten"):
        run(build(lambda b, x: x * 2, f32), x[4:], target=Emulator(), out=[x[:-4]])


@pytest.mark.skipif(llvm.llvm_version_info[0] != 22, reason="the fault is LLVM 22's")
def test_a_shift_that_the_back_end_miscompiles(monkeypatch):
    """Its LLVM IR is right, so only running the PTX can show this."""
    monkeypatch.setattr(emitter.DeviceEmitter, "op", Emitter.op)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        test_cuda_kernels.test_a_shift_uses_all_64_bits_of_its_count(Emulator(), "u64")


def test_an_aligned_barrier_after_a_thread_has_left(monkeypatch):
    def aligned_barrier(b):
        values.call(b, "llvm.nvvm.barrier.cta.sync.aligned.all", ll.VoidType(), values.I32(0))

    monkeypatch.setattr(threads, "barrier", aligned_barrier)
    with pytest.raises(EmulatorFault, match="aligned barrier"):
        test_cuda_kernels.test_a_failure_in_a_row_does_not_hang_its_partners(Emulator(), 5000)


def centre(length):
    x = np.ones((2, length), np.float32)
    run(build(lambda b, x: x - reduce("add", x), f32), x, target=Emulator())


def test_a_missing_barrier(monkeypatch):
    monkeypatch.setattr(threads, "barrier", lambda b: None)
    with pytest.raises(EmulatorFault, match="race in shared memory"):
        centre(8192)


def test_a_shuffle_that_leaves_its_group(monkeypatch):
    sound = threads.exchange
    monkeypatch.setattr(threads, "exchange", lambda b, x, far: sound(b, x, b.add(far, far.type(8))))
    with pytest.raises(EmulatorFault, match="takes no part"):
        centre(16)


@pytest.mark.parametrize("shape", [(2**33 + 4096,), (2**21 + 1, 4096), (3, 2**20 + 5, 4096)])
def test_the_last_block_of_a_huge_launch(shape):
    """Only that block runs, with addresses chosen so that its 4096 elements fall on real memory."""
    dense = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
    padded = tuple(stride + 16 * (len(shape) - 1 - n) for n, stride in enumerate(dense))
    kernel, layout = build(lambda b, x: x + 1, u8), Layout(shape, (padded, dense))
    planned = plan(kernel, layout, [0, 0], max_blocks=2**30)
    assert (planned.variant.index_bits, planned.variant.axes) == (64, len(shape))

    x, out = aligned(4096, np.uint8), aligned(4096, np.uint8)
    corner = [*(size - 1 for size in shape[:-1]), shape[-1] - 4096]
    starts = [
        np.uint64((array.ctypes.data - int(np.dot(corner, strides))) % 2**64)
        for array, strides in ((x, padded), (out, dense))
    ]
    areas = [(x.ctypes.data, (), (), 4096, READ), (out.ctypes.data, (), (), 4096, WRITE_ONCE)]
    function = compile_for_emulator(target.emit(kernel, planned), emitter.symbol(kernel))
    arguments = [*starts, *planned.numbers.values()]
    function.run(planned.blocks, planned.threads, arguments, areas, only=[planned.blocks - 1])
    np.testing.assert_array_equal(out, x + 1)
