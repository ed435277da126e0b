"""Transposing copies, with the blocks of every processor and not only of this one."""

import ctypes

import numpy as np
import pytest

from gpu_vectorize._targets.cpu.tiling import staging

COPY = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 8)


@pytest.mark.parametrize(
    ("itemsize", "side"), [(1, 16), (2, 8), (2, 16), (4, 2), (4, 8), (4, 16), (8, 8), (16, 4)]
)
@pytest.mark.parametrize("reads", [True, False])
def test_transposition(itemsize, side, reads):
    copy = COPY(staging._compiled(staging.emit_transpose, itemsize, side, reads)["copy"])
    random = np.random.default_rng(0)
    for shape in [(side, side), (2 * side + 1, 3 * side - 1), (5, 40), (40, 3), (1, 1)]:
        source = np.frombuffer(random.bytes(np.prod(shape) * itemsize), f"V{itemsize}")
        source = source.reshape(shape, order="F" if reads else "C")
        target = np.zeros(shape, source.dtype, order="C" if reads else "F")
        copy(target.ctypes.data, *target.strides, source.ctypes.data, *source.strides, *shape)
        assert target.tobytes() == source.tobytes()
