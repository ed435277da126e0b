"""Each schedule is chosen where it should be, and gives NumPy's answers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cuda_emulator import Emulator, Gpu
from gpu_vectorize._ir import TYPES, Failure, combiner, f32, f64, i32
from gpu_vectorize._targets.cuda import sharing
from gpu_vectorize._targets.cuda.plan import Access
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.layout import Layout
from gpu_vectorize._tensor.library.arrays import indexing, statistics
from gpu_vectorize._tensor.passes import splitting
from gpu_vectorize._tensor.schedule.codegen import Compiler
from ir_kernels import build, reduce, run
from tensor_runs import evaluate
from test_cuda_kernels import aligned


@pytest.fixture(params=[Emulator, pytest.param(Gpu, marks=pytest.mark.cuda(stand_in=True))])
def target(request):
    return request.param()


def numbers(*shape, dtype=np.int32, past=0):
    x = aligned(np.prod(shape), dtype, past).reshape(shape)
    x[...] = np.random.default_rng(0).integers(-99, 99, shape)
    return x


def group_size(plan):
    return plan.variant.sharing.group


@pytest.mark.parametrize("name", ["i8", "f32", "c128"])
def test_a_transposed_input_goes_through_shared_memory(target, name):
    type_ = TYPES[name]
    kernel = build(lambda b, x, y: [y, x], type_, type_)
    for shape in ((64, 64), (33, 17), (40, 2, 3, 72)):
        x, y = numbers(*shape, dtype=type_.dtype), numbers(*shape[::-1], dtype=type_.dtype).T
        assert_array_equal(run(kernel, x, y, target=target), [y, x])
        assert target.plans[-1].variant.accesses[:2] == (Access.PACKED, Access.TILED)


@pytest.mark.parametrize("name", ["i8", "i32", "i64"])
def test_rows_of_odd_length_keep_wide_accesses(target, name):
    type_ = TYPES[name]
    program = build(lambda b, x, row: x - reduce("add", x * row), type_, type_)
    for past in (0, 1):
        x, out = (numbers(19, 131, dtype=type_.dtype, past=past) for _ in range(2))
        row = numbers(131, dtype=type_.dtype)
        run(program, x, row, target=target, out=[out])
        assert_array_equal(out, x - (x * row).sum(1, x.dtype, keepdims=True))
        variant = target.plans[-1].variant
        assert variant.lanes * type_.itemsize == 16
        assert variant.accesses[::2] == (Access.PACKED, Access.PACKED)


def test_a_broadcast_over_odd_rows_keeps_wide_accesses(target):
    x, row = numbers(9, 101, dtype=np.float64), numbers(101, dtype=np.float64)
    assert_array_equal(run(build(lambda b, x, y: x + y, f64, f64), x, row, target=target), x + row)
    assert target.plans[-1].variant.lanes == 2


@pytest.mark.parametrize(
    ("shape", "axis", "threads"),
    [((70, 3), 1, 4), ((9, 131), 1, 32), ((2, 9001), 1, 512), ((700, 12), 0, 64)],
)
def test_threads_share_a_scan(target, shape, axis, threads):
    x = numbers(*shape)
    running = evaluate(
        lambda x: ops.scan(combiner("add", i32), [x], axis), x, compiler=Compiler(target)
    )
    assert_array_equal(running, x.cumsum(axis))
    assert list(map(group_size, target.plans)) == [threads]


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1), (0, 2)])
def test_threads_share_a_reduction_over_any_axes(target, axes):
    x = numbers(70, 90, 12)
    total = evaluate(lambda x: statistics.reduce("add", x, axes), x, compiler=Compiler(target))
    assert_array_equal(total, x.sum(axes, keepdims=True))
    assert group_size(target.plans[0]) > 1


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: statistics.reduce("add", x, [0, 1]), np.sum),
        (lambda x: statistics.reduce("add", x, [1]), lambda x: x.sum(1, keepdims=True)),
        (lambda x: statistics.arg_extreme(x, [0, 1], greatest=True), np.argmax),
        (lambda x: ops.scan(combiner("add", i32), [x], 1), lambda x: x.cumsum(1)),
    ],
    ids=["total", "sum", "argmax", "cumsum"],
)
def test_a_few_long_rows_are_spread_over_many_blocks(target, monkeypatch, function, reference):
    monkeypatch.setattr(splitting, "_ROW_CHUNK", 128)
    monkeypatch.setattr(splitting, "_GPU_ROW_CHUNK", 128)
    x = numbers(40, 1300)  # the CPU would leave this many rows whole
    assert_array_equal(evaluate(function, x, compiler=Compiler(target)), reference(x))
    assert max(plan.numbers["count"] for plan in target.plans if group_size(plan) > 1) > 300


@pytest.mark.parametrize(("width", "past"), [(64, 0), (64, 1), (66, 0), (7, 0)])
def test_a_look_up_reads_rows_of_any_width_and_alignment(target, width, past):
    def look_up(table, words):
        rows = indexing.checked(words, 11, Failure(IndexError, "outside"))
        return indexing.gather(table, {0: rows.unsqueeze(1)})

    table, words = numbers(11, width, past=past), np.arange(50) * 7 % 11
    assert_array_equal(evaluate(look_up, table, words, compiler=Compiler(target)), table[words])
    if width == 64:
        assert target.plans[-1].variant.lanes == 4


@pytest.mark.parametrize(
    ("rows", "length", "expected"),
    [
        (100_000, 16, (4, 1, 1, True)),
        (100_000, 768, (64, 1, 3, True)),
        (8, 768, (256, 1, 1, True)),
        (100, 50_000, (512, 1, 4, False)),
    ],
)
def test_how_rows_are_shared(rows, length, expected):
    kernel = build(lambda b, x: x - reduce("add", x), f32)
    assert sharing.share_rows(kernel, rows, length // 4, 4, are_columns=False) == expected


def test_a_resident_row_is_read_once_and_each_exponential_is_taken_once():
    def softmax(b, x):
        terms = b.op("exp", x - reduce("maximum", x))
        return terms / reduce("add", terms)

    program = Emulator().compile(build(softmax, f32))
    code = program.inspect("llvm", Layout((100_000, 768), ((3072, 4),) * 2))
    assert code.count("load <4 x float>") == 3
    assert code.count('call float @"__nv_expf"') == 3 * 4


@pytest.mark.parametrize("is_scan", [False, True], ids=["reduce", "scan"])
@pytest.mark.parametrize("axis", [0, 1], ids=["columns", "rows"])
@pytest.mark.parametrize("length", [5, 37, 100, 260, 1000, 1030])
def test_a_batch_that_ends_outside_its_row(target, monkeypatch, length, axis, is_scan):
    """In place and with a check, so that a pack that is read again or run twice would show."""

    def centre(b, x):
        total = b.scan(combiner("add", i32), x)[0] if is_scan else reduce("add", x)
        b.check(x > 0, ValueError, "not positive")
        return x - total

    monkeypatch.setattr(sharing, "_ENOUGH_THREADS", 64)
    monkeypatch.setattr(sharing, "_LARGEST_BLOCK", 64 if axis else 256)
    for resident in (32, 4):
        monkeypatch.setattr(sharing, "_RESIDENT_ELEMENTS", resident)
        x = numbers(9, length) if axis else numbers(length, 9).T
        x[...] = abs(x) + 1
        expected = x - (x.cumsum(1) if is_scan else x.sum(1, keepdims=True))
        run(build(centre, i32), x, target=target, out=[x])
        assert_array_equal(x, expected)


def test_a_total_takes_two_launches_where_its_chunks_can_be_even(target):
    x = numbers(150, 1000)
    total = evaluate(lambda x: statistics.reduce("add", x, [0, 1]), x, compiler=Compiler(target))
    assert total == x.sum()
    assert [plan.numbers["count"] for plan in target.plans] == [50, 1]
