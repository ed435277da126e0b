"""The call from Python: a built-in function made at run time, since ctypes costs a microsecond."""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.jit import Code
from gpu_vectorize._targets.cpu.job import (
    FAILURE_CODES,
    NO_FAILURE,
    OUT_OF_MEMORY,
    Job,
    deal,
    new_job,
    write_work,
)
from gpu_vectorize._targets.cpu.program import Header, Step
from gpu_vectorize._targets.cpu.words import NativeFunction, Word, keep_for_ever
from gpu_vectorize._targets.protocol import Launch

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


def make_launch(program: array.array[int], steps: Sequence[Step], *, optimize: bool) -> Launch:
    """A built-in function that runs the program, and keeps alive all the code that it points to.

    The first call with `optimize` compiles three times as long, and tiles then start faster.
    """
    errors: list[tuple[type[Exception], str]] = [
        (TypeError, f"this launch takes {program[Header.ARGUMENTS]} operands")
    ]
    errors += ((each.exception, each.message) for step in steps for each in step.failures)
    closure = program.tobytes(), tuple(errors), [step.plan.code for step in steps]
    launch: Launch = _new_builtin(ctypes.addressof(_definition(optimize)), closure, None)
    return launch


@functools.cache
def _definition(optimize: bool) -> _MethodDef:
    module = ll.Module()
    _write_launch(module, write_work(module))
    code = Code(module, optimize=optimize)
    definition = _MethodDef(b"launch", code["launch"], _METH_FASTCALL, None)
    # A built-in function points to both without owning them, so they must never be freed.
    keep_for_ever((definition, code))
    return definition


def _write_launch(module: ll.Module, work: ll.Function) -> None:
    f = NativeFunction(module, "launch", 3)
    (closure, operands, count), b = f.arguments, f.builder
    item = f.extern("PyTuple_GetItem")
    program = f.extern("PyBytes_AsString")(item(closure, 0))

    def raise_(number: Word) -> None:
        error = item(item(closure, 1), number)
        f.extern("PyErr_SetObject")(item(error, 0), item(error, 1))
        f.give(0)

    with b.if_then(count.ne(program[Header.ARGUMENTS])):
        raise_(f.word(0))
    bases = _addresses(f, operands, count)
    bases[count], bases[count + 1] = program, 0
    job = new_job(f, program, bases, f.address(work))

    thread = f.variable(0)
    with b.if_then(program[Header.UNLOCK].ne(0)):
        thread.now = f.extern("PyEval_SaveThread")()
    with b.if_else(program[Header.THREADS] > 1) as (together, alone):
        with together:
            program[Header.POOL](job)
        with alone:
            deal(f, job, f.word(1))
            job[Job.WORK](job)
    with b.if_then(thread.now.ne(0)):
        f.extern("PyEval_RestoreThread")(thread.now)

    with b.if_then(job[Job.FAILURE].eq(OUT_OF_MEMORY)):
        f.give(f.extern("PyErr_NoMemory")())
    with b.if_then(job[Job.FAILURE].ne(NO_FAILURE)):
        raise_(job[Job.FAILURE] % FAILURE_CODES)
    f.extern("Py_IncRef")(id(None))
    f.give(id(None))


def _addresses(f: NativeFunction, operands: Word, count: Word) -> Word:
    """Each operand's address: an int is one, and anything else has a buffer. Two words follow."""
    addresses, view, b = f.array(count + 2), f.array(_PY_BUFFER_WORDS), f.builder
    with f.for_(0, count) as i:
        operand = operands[i]
        is_int, is_array = (operand[_OB_TYPE].eq(id(type_)) for type_ in (int, np.ndarray))
        with b.if_then(is_int):
            addresses[i] = f.extern("PyLong_AsUnsignedLongLongMask")(operand)
        with b.if_then(is_array):
            addresses[i] = operand[_NDARRAY_DATA]
        with b.if_then(b.not_(b.or_(is_int, is_array))):
            status = f.extern("PyObject_GetBuffer")(operand, view, _PYBUF_STRIDES)
            with b.if_then((status & 0xFFFF_FFFF).ne(0)):
                f.give(0)
            addresses[i] = view[0]
            f.extern("PyBuffer_Release")(view)  # the caller still holds the operand
    return addresses
