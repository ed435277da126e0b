"""Generated programs give NumPy's bits, and raise what NumPy raises, on every target.

`pytest --hypothesis-profile=long` runs many more of them.
"""

import contextlib

import numpy as np
import pytest
from hypothesis import assume, example, given, note, reject, settings
from hypothesis import strategies as st

from array_programs import array_programs, resizing_programs
from gpu_vectorize import CompileError, from_source
from gpu_vectorize._python.kinds import Weak
from gpu_vectorize._targets.cpu import Cpu
from ir_kernels import layout_of
from language_programs import programs
from language_reference import Reference, Undecided, Unspecified
from language_runs import DTYPES, TARGETS, assert_same_bits, edge_values, kernel_of

ELEMENTS = 21

LAYOUTS = {
    "contiguous": lambda x: x,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "strided": lambda x: np.repeat(x, 3)[::3],
    "broadcast": lambda x: np.broadcast_to(x[:, None], (len(x), 2)),
}

# These repeat the elements, up to the sizes at which the CPU cuts and copies tiles in other ways.
LARGE_LAYOUTS = {
    "threads": lambda x: np.resize(x, 70_001),
    "staged": lambda x: np.resize(x, (9001, 3))[:, 1],
    "short rows": lambda x: np.resize(x, (700, 5))[:, :3],
    "transposed": lambda x: np.resize(x, (300, 70)).T,
    "one register": lambda x: np.resize(x, (1500, 50))[:, :48],
    "columns": lambda x: np.broadcast_to(np.resize(x, (90, 1)), (90, 130)),
}


def check(target, source, x_dtype, y_kind, layouts, seed):
    weak = isinstance(y_kind, type)
    try:
        kinds = np.dtype(x_dtype), y_kind if weak else np.dtype(y_kind), np.dtype("int8")
        reference = Reference(source, kinds)
    except Undecided:
        reject()  # test_language_ints.py has such programs
    note(reference.source)
    kernel = kernel_of(reference.source, [x_dtype, Weak(y_kind) if weak else y_kind, "int8"])
    assert [result.type.dtype for result in kernel.results] == reference.dtypes
    program = target().compile(kernel)

    random = np.random.default_rng(seed)
    inputs = [random.choice(edge_values(dtype), ELEMENTS) for dtype in (x_dtype, y_kind)]
    inputs.append(random.integers(0, 6, ELEMENTS, dtype="int8"))
    answers, errors = {}, {}
    for index in range(ELEMENTS):
        x, y, n = (array[index : index + 1] for array in inputs)
        with contextlib.suppress(Unspecified):
            try:
                answers[index] = reference(x, y.item() if weak else y, n)
            except (ArithmeticError, ValueError, UnboundLocalError) as error:
                errors[index] = type(error)

    def launch(indices, arrange):
        arrays = [arrange(array[indices]) for array in inputs]
        outputs = [np.empty(arrays[0].shape, dtype) for dtype in reference.dtypes]
        program.bind(layout_of(arrays[0].shape, arrays + outputs))(*arrays, *outputs)
        return arrays, outputs

    for arrange in layouts:
        if answers:
            arrays, outputs = launch(list(answers), arrange)
            for output, column in zip(outputs, zip(*answers.values(), strict=True), strict=True):
                assert_same_bits(output, arrange(np.array(column)), arrays)
        for index, error in list(errors.items())[:2]:
            if index in arrange(np.array([*answers, index])):
                with pytest.raises(error):
                    launch([*answers, index], arrange)


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=3 * settings.default.max_examples)
@given(
    source=programs(),
    x_dtype=st.sampled_from(DTYPES),
    y_kind=st.sampled_from([*DTYPES, int, float, bool]),
    layout=st.sampled_from(list(LAYOUTS)),
    seed=st.integers(0, 2**16),
)
def test_programs_agree_with_numpy(target, source, x_dtype, y_kind, layout, seed):
    check(target, source, x_dtype, y_kind, [LAYOUTS[layout]], seed)


@settings(max_examples=settings.default.max_examples // 2)
@given(programs(), st.sampled_from(DTYPES), st.sampled_from([*DTYPES, int]), st.integers(0, 2**16))
def test_programs_agree_with_numpy_in_each_kind_of_tile(source, x_dtype, y_kind, seed):
    check(Cpu, source, x_dtype, y_kind, LARGE_LAYOUTS.values(), seed)


@st.composite
def array_cases(draw):
    dtype = np.dtype(draw(st.sampled_from(["int64", "float64", "complex128"])))
    return draw(array_programs(dtype.kind)), dtype


@settings(max_examples=settings.default.max_examples)
@given(array_cases())
def test_views_copies_and_writes_agree_with_python(case):
    source, dtype = case
    note(source)
    real, imag = np.random.default_rng(0).integers(-20, 20, (2, 8, 4))
    x, k = (real + 1j * imag if dtype.kind == "c" else real).astype(dtype), np.arange(8) % 4
    exec(source, scope := {"np": np})
    with np.errstate(all="ignore"):
        columns = [*map(np.array, zip(*map(scope["f"], x, k), strict=True))]
    assume(dtype.kind == "i" or all(abs(column).max() < 2**40 for column in columns))
    results = from_source(source, signature="(n),()->(p),(q),(r,s),()")(x, k)
    for result, column in zip(results, columns, strict=True):
        np.testing.assert_array_equal(result, column, strict=True)


@settings(max_examples=settings.default.max_examples // 3)
@given(resizing_programs())
@example("""def f(x, k):
    kept = np.zeros(1, x.dtype)
    for i in range(k + 1):
        if i == len(kept):
            kept = np.concatenate((kept, kept))
        kept[i] = x[i]
    return kept.sum(), len(kept)""")
def test_arrays_that_change_length_in_a_loop_agree_with_python(source):
    note(source)
    x, k = np.random.default_rng(0).integers(-20, 20, (8, 4)), np.arange(8) % 4
    exec(source, scope := {"np": np})
    try:
        results = from_source(source, signature="(n),()->(),()")(x, k)
    except CompileError as error:
        assume("may share memory" not in error.reason)
        raise
    np.testing.assert_array_equal(np.transpose(results), [*map(scope["f"], x, k)])


@pytest.mark.parametrize("target", TARGETS)
def test_an_element_with_two_errors_raises_the_first(target):
    kernel = kernel_of("def f(x):\n if x > 5: c = x\n return c + -1", ["uint32"])
    x, out = np.ones((2, ELEMENTS), "uint32")
    with pytest.raises(UnboundLocalError):
        target().compile(kernel).bind(layout_of(x.shape, [x, out]))(x, out)


@pytest.mark.parametrize("part", ["real", "imag"])
@pytest.mark.parametrize("flag", [True, np.True_])
def test_the_parts_of_a_bool_have_the_type_that_they_have_in_python(part, flag):
    expected = np.asarray(getattr(flag, part))
    np.testing.assert_array_equal(from_source(f"lambda x: x.{part}")(flag), expected, strict=True)
