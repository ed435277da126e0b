"""Running source text on any target, and comparing with NumPy."""

import numpy as np
import pytest

from cuda_emulator import Emulator, Gpu
from gpu_vectorize._ir import type_named
from gpu_vectorize._python.syntax.text import parse_source
from gpu_vectorize._python.translate import translate
from gpu_vectorize._targets.cpu import Cpu
from ir_kernels import run

TARGETS = [Cpu, Emulator, pytest.param(Gpu, marks=pytest.mark.cuda(stand_in=True))]
INTEGERS = [f"{sign}int{bits}" for bits in (64, 8, 32, 16) for sign in ("", "u")]
FLOATS = ["float64", "float32", "float16"]
COMPLEX = ["complex128", "complex64"]
DTYPES = [*FLOATS, *INTEGERS, "bool", *COMPLEX]


def edge_values(dtype):
    """Ordinary values of a type, and those at which arithmetic changes its behaviour."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 10, 64, 100, -1, -2, -7, -100, info.bits - 1, info.bits]
        values += [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, 2**53 + 1]
        return np.array([v for v in dict.fromkeys(values) if info.min <= v <= info.max], dtype)
    if dtype.kind == "c":
        parts = [0.0, -0.0, 1.0, -2.5, 0.1, 7.0, np.inf, np.nan]
        return np.array([complex(re, im) for re in parts for im in parts], dtype)
    info = np.finfo(dtype)
    sizes = [0, 1, 2, 3, 0.5, 0.1, 2.5, 7.25, 100, 1 + info.eps, info.max, info.tiny, np.inf]
    sizes = np.array([*sizes, info.smallest_subnormal], dtype)
    return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])


def kernel_of(source, kinds):
    kinds = [type_named(kind) if isinstance(kind, str) else kind for kind in kinds]
    return translate(parse_source(source), kinds).kernel


def run_source(source, *arrays, target=Cpu):
    """The list of a function's results."""
    results = run(kernel_of(source, [x.dtype.name for x in arrays]), *arrays, target=target())
    return results if isinstance(results, list) else [results]


def differing(actual, expected):
    """Where two arrays do not have the same bits. Any NaN is as good as another."""
    if expected.dtype.kind == "c":
        return differing(actual.real, expected.real) | differing(actual.imag, expected.imag)
    if expected.dtype.kind != "f":
        return actual != expected
    alike = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    return ~(alike | np.isnan(actual) & np.isnan(expected))


def assert_none(wrong, actual, expected, inputs, note):
    assert actual.dtype == expected.dtype, note
    rows = zip(
        *(np.broadcast_to(x, wrong.shape)[wrong][:5] for x in (*inputs, actual, expected)),
        strict=True,
    )
    assert not wrong.any(), f"{note}\n(inputs, got, expected): {list(rows)}"


def assert_same_bits(actual, expected, inputs=(), note=""):
    assert_none(differing(actual, expected), actual, expected, inputs, note)
