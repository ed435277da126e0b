"""Running tensor programs on NumPy arrays."""

import numpy as np

from gpu_vectorize._ir import type_named
from gpu_vectorize._targets.cpu import Cpu
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.pipeline import compile_plan
from gpu_vectorize._tensor.schedule.codegen import Compiler

CPU = Compiler(Cpu())


def placeholder(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return ops.placeholder(type_named(array.dtype.name), array.shape, strides)


def plan_of(function, *arrays, compiler=CPU):
    """The plan of a function of tensors, and an empty array for each of its results."""
    inputs = list(map(placeholder, arrays))
    results = function(*inputs)
    results = [results] if isinstance(results, Tensor) else results
    plan = compile_plan(compiler, inputs, [(x, row_major(x.shape)) for x in results])
    return plan, [np.empty(x.shape, x.type.dtype) for x in results]


def run_plan(plan, arrays):
    """The arena starts as NaNs, so that reading it too early shows."""
    arrays = [*arrays, np.full(plan.arena_bytes, 255, np.uint8)]
    plan.run([array.ctypes.data for array in arrays], arrays)


def evaluate(function, *arrays, compiler=CPU):
    plan, results = plan_of(function, *arrays, compiler=compiler)
    run_plan(plan, [*arrays, *results])
    return results[0] if len(results) == 1 else results
