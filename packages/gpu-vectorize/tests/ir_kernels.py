"""Building kernels straight in the IR, and running them on NumPy arrays."""

import numpy as np

from gpu_vectorize._ir import Builder, Value, combiner
from gpu_vectorize._targets.cpu import Cpu
from gpu_vectorize._tensor.ir.layout import Layout, broadcast_strides


def build(function, *types):
    """The kernel that `function(builder, *parameters)` emits."""
    builder = Builder()
    results = function(builder, *(builder.parameter(type_) for type_ in types))
    return builder.finish([results] if isinstance(results, Value) else results)


def reduce(opcode, x):
    """`x` reduced along its row."""
    return x.builder.reduce(combiner(opcode, x.type), x)[0]


def layout_of(shape, arrays):
    strides = [broadcast_strides(array.shape, array.strides, len(shape)) for array in arrays]
    return Layout(tuple(shape), tuple(strides))


def run(kernel, *arrays, target=None, out=None):
    """The kernel's result on broadcast arrays, or a list if it has several."""
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    out = out or [np.empty(shape, result.type.dtype) for result in kernel.results]
    operands = [*arrays, *out]
    (target or Cpu()).compile(kernel).bind(layout_of(shape, operands))(*operands)
    return out[0] if len(out) == 1 else out
