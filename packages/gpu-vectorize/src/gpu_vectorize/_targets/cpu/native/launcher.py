"""The call from Python: a built-in function made at run time, since ctypes costs a microsecond."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir as ll
from numpy.typing import NDArray

from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.job import (
    FAILURE_CODES,
    NO_FAILURE,
    deal,
    new_job,
    write_work,
)
from gpu_vectorize._targets.cpu.native.program import PlannedLaunch, Program
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.state import STATE_IMPORT, Stop
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word, keep_for_ever
from gpu_vectorize._tensor.ir.launches import Launch

_METH_FASTCALL = 0x80
_PYBUF_STRIDES = 0x18
_PY_BUFFER_WORDS = 10
_OB_TYPE = object.__basicsize__ // 8 - 1  # the last word of every object's header
_NDARRAY_DATA = _OB_TYPE + 1  # part of NumPy's ABI, and quicker to read than its buffer

_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def launch_maker(
    arguments: int, launches: Sequence[PlannedLaunch]
) -> Callable[[NDArray[np.int64]], Launch]:
    """From an encoded program to a built-in function that runs it, and keeps its code alive."""
    failures = ((each.exception, each.message) for x in launches for each in x.failures)
    errors = (TypeError, f"this launch takes {arguments} operands"), *failures
    definition, code = ctypes.addressof(_definition()), [x.plan.code for x in launches]
    return lambda program: _new_builtin(definition, (program, errors, code), None)


@functools.cache
def _definition() -> _MethodDef:
    objects = {"None": None, "int": int, "ndarray": np.ndarray}
    imports = STATE_IMPORT | {f"python.{name}": id(each) for name, each in objects.items()}
    code = runtime_code(Recipe("launcher", _write_launcher), imports=imports)
    definition = _MethodDef(b"launch", code["launch"], _METH_FASTCALL, None)
    keep_for_ever(definition)  # a built-in function points to it without owning it
    return definition


def _write_launcher() -> ll.Module:
    module = ll.Module()
    _write_launch(module, write_work(module))
    return module


def _write_launch(module: ll.Module, work: ll.Function) -> None:
    f = NativeFunction(module, "launch", 3)
    (closure, operands, count), b = f.arguments, f.builder
    item = f.extern("PyTuple_GetItem")
    program = view(Program, item(closure, 0)[_NDARRAY_DATA])

    def raise_(number: Word) -> None:
        error = item(item(closure, 1), number)
        f.extern("PyErr_SetObject")(item(error, 0), item(error, 1))
        f.give(0)

    with b.if_then(count.ne(program.arguments)):
        raise_(f.word(0))
    bases = _addresses(f, operands, count)
    bases[count], bases[count + 1] = program.numbers, 0
    job = new_job(f, program, bases, f.address(work))

    with b.if_then(program.unlocks.ne(0)):
        job.python_thread = f.extern("PyEval_SaveThread")()
    with b.if_else(program.threads > 1) as (together, alone):
        with together:
            program.pool(job.address)
        with alone:
            deal(f, job, f.word(1))
            job.work(job.address)
    with b.if_then(job.python_thread.ne(0)):
        f.extern("PyEval_RestoreThread")(job.python_thread)

    with b.if_then(job.stop.eq(Stop.RAISED)):
        f.give(0)
    with b.if_then(job.stop.eq(Stop.OUT_OF_MEMORY)):
        f.give(f.extern("PyErr_NoMemory")())
    with b.if_then(job.failure.ne(NO_FAILURE)):
        raise_(job.failure % FAILURE_CODES)
    none = f.extern("python.None")
    f.extern("Py_IncRef")(none)
    f.give(none)


def _addresses(f: NativeFunction, operands: Word, count: Word) -> Word:
    """Each operand's address: an int is one, and anything else has a buffer. Two words follow."""
    addresses, buffer, b = f.array(count + 2), f.array(_PY_BUFFER_WORDS), f.builder
    with f.for_(0, count) as i:
        operand = operands[i]
        is_int, is_array = (
            operand[_OB_TYPE].eq(f.extern(name)) for name in ("python.int", "python.ndarray")
        )
        with b.if_then(is_int):
            addresses[i] = f.extern("PyLong_AsUnsignedLongLongMask")(operand)
        with b.if_then(is_array):
            addresses[i] = operand[_NDARRAY_DATA]
        with b.if_then(b.not_(b.or_(is_int, is_array))):
            status = f.extern("PyObject_GetBuffer")(operand, buffer, _PYBUF_STRIDES)
            with b.if_then((status & 0xFFFF_FFFF).ne(0)):
                f.give(0)
            addresses[i] = buffer[0]
            f.extern("PyBuffer_Release")(buffer)  # the caller still holds the operand
    return addresses
