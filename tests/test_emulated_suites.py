"""The property suites that take no target, with the emulator in the CPU's place.

Each runs a few examples here, and forty times as many under `--hypothesis-profile=long`.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import test_calls as calls
import test_fuse_random_graphs as graphs
import test_gradient_programs as gradients
import test_language_arrays as arrays
import test_language_differential as language
import test_row_programs as rows
from array_programs import array_programs
from cuda_emulator import Emulator
from gpu_vectorize import from_source
from gpu_vectorize._vectorize.arrays.torch.library import real_tensors
from gpu_vectorize._vectorize.calls.libraries import NUMPY
from irloom._torch.regions import devices
from row_schedules import LAYOUTS

# The CUDA target has no products, and the tracer sees only CPU tensors here.
PURE = {name: step for name, step in graphs.PURE.items() if name != "product"}
few = settings(max_examples=settings().max_examples // 8)


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    raising, asserting = Emulator(), Emulator(asserts=True)
    compiler = devices.CudaCompiler(asserting)
    monkeypatch.setattr(NUMPY, "target", raising)
    monkeypatch.setattr(real_tensors(torch.device("cpu")), "target", raising)
    monkeypatch.setattr(devices, "compiler_for", lambda device: compiler)
    yield
    assert raising.plans or asserting.plans


@few
@given(graphs.programs(PURE | graphs.WRITES))
def test_fused_graphs(case):
    graphs.test_inference.hypothesis.inner_test(case)


@few
@given(graphs.programs(PURE))
def test_gradients_of_fused_graphs(case):
    graphs.test_gradients.hypothesis.inner_test(case)


@few
@given(gradients.PROGRAMS)
def test_derivatives_of_functions(source):
    gradients.test_first_and_second_derivatives.hypothesis.inner_test(source)


@few
@given(arrays.ENDS, arrays.ENDS, arrays.INDICES)
def test_index_checks(start, stop, index):
    test = arrays.test_no_check_is_left_out_that_an_index_needs.hypothesis.inner_test
    test(start, stop, "k or 1", index, "t")


@few
@given(language.array_cases())
def test_array_expressions(case):
    language.test_views_copies_and_writes_agree_with_python.hypothesis.inner_test(case)


@few
@given(calls.SHAPES, st.data())
def test_calls_in_any_layout(monkeypatch, shapes, data):
    monkeypatch.setattr(calls, "subtract", from_source("lambda a, b: a - b"))  # with no shortcuts
    calls.test_any_layouts_give_a_ufuncs_values_and_memory_order.hypothesis.inner_test(shapes, data)
    calls.test_out_and_where_in_any_layout.hypothesis.inner_test(shapes, data)


@few
@given(array_programs("i"), st.integers(0, 3), st.sampled_from([*LAYOUTS]))
def test_functions_of_rows(source, k, layout):
    test = rows.test_a_program_of_views_and_writes_in_each_way.hypothesis.inner_test
    test(source, k, layout, 10)
