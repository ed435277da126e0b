"""Running tensor programs on NumPy arrays."""

from unittest import mock

import numpy as np

from gpu_vectorize._ir import type_named
from gpu_vectorize._runtime.arenas import Arena
from gpu_vectorize._runtime.executable import BoundPlan, Executable, Signature, Traced
from gpu_vectorize._targets.cpu import Cpu
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.schedule.codegen import Compiler
from gpu_vectorize._tensor.schedule.plan import Program

CPU = Compiler(Cpu())


class _PoisonedArenas:
    """An arena starts as NaNs, so that reading it too early shows."""

    def take(self, nbytes):
        memory = np.full(nbytes, 255, np.uint8)
        return Arena(memory.ctypes.data, memory)

    def give_back(self, arena):
        pass


class Compiled(Executable):
    """A function of tensors, for arrays. `dims` has a string for each argument, as in "nk"."""

    def __init__(self, function, dims=None, compiler=CPU):
        super().__init__(compiler, arenas=_PoisonedArenas())
        self._function, self._dims = function, dims

    def signature(self, key):
        if not self._dims:
            return Signature(key)
        pairs = zip(self._dims, key, strict=True)
        letters = [pair for dims, (_, shape, _) in pairs for pair in zip(dims, shape, strict=True)]
        names, numbers = zip(*(pair for pair in letters if pair[0] != "."), strict=True)
        fixed = tuple(size for name, size in letters if name == ".")
        return Signature((tuple(dtype for dtype, *_ in key), fixed), numbers, names)

    def trace(self, kind, sizes):
        if self._dims:
            (dtypes, fixed), sizes = kind, iter(sizes)
            fixed = iter(fixed)
            shapes = [
                tuple(next(fixed if x == "." else sizes) for x in dims) for dims in self._dims
            ]
            kind = [(dtype, shape, None) for dtype, shape in zip(dtypes, shapes, strict=True)]
        inputs = [ops.placeholder(type_named(dtype), *layout) for dtype, *layout in kind]
        results = self._function(*inputs)
        results = [results] if isinstance(results, Tensor) else results
        program = Program([x.node for x in inputs], [(x, row_major(x.shape)) for x in results])
        return Traced(program, lambda _: [(x.shape, x.type.dtype) for x in results])

    def wrap(self, plan, interface):
        return plan, interface

    def bound(self, *arrays):
        return self.find(tuple((x.dtype.name, x.shape, _strides(x)) for x in arrays))

    def __call__(self, *arrays):
        plan, interface = self.bound(*arrays)
        results = [np.empty(*each) for each in interface]
        plan([array.ctypes.data for array in (*arrays, *results)])
        return results[0] if len(results) == 1 else results


def _strides(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def placeholder(array):
    return ops.placeholder(type_named(array.dtype.name), array.shape, _strides(array))


def plan_of(function, *arrays, compiler=CPU):
    return Compiled(function, compiler=compiler).bound(*arrays)[0].plan


def evaluate(function, *arrays, compiler=CPU):
    return Compiled(function, compiler=compiler)(*arrays)


def counting_launches():
    """A context whose value counts the plans that are run, by any front end."""
    return mock.patch.object(BoundPlan, "__call__", autospec=True, side_effect=BoundPlan.__call__)
