"""The call from Python: a built-in function made at run time, since ctypes costs a microsecond."""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.job import (
    FAILURE_CODES,
    NO_FAILURE,
    deal,
    new_job,
    write_work,
)
from gpu_vectorize._targets.cpu.native.program import Header, Step
from gpu_vectorize._targets.cpu.native.state import STATE_IMPORT, Job, Stop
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


def make_launch(program: array.array[int], steps: Sequence[Step]) -> Launch:
    """A built-in function that runs the program, and keeps alive all the code that it points to."""
    errors: list[tuple[type[Exception], str]] = [
        (TypeError, f"this launch takes {program[Header.ARGUMENTS]} operands")
    ]
    errors += ((each.exception, each.message) for step in steps for each in step.failures)
    closure = program.tobytes(), tuple(errors), [step.plan.code for step in steps]
    launch: Launch = _new_builtin(ctypes.addressof(_definition()), closure, None)
    return launch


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

    with b.if_then(program[Header.UNLOCK].ne(0)):
        job[Job.PYTHON_THREAD] = f.extern("PyEval_SaveThread")()
    with b.if_else(program[Header.THREADS] > 1) as (together, alone):
        with together:
            program[Header.POOL](job)
        with alone:
            deal(f, job, f.word(1))
            job[Job.WORK](job)
    with b.if_then(job[Job.PYTHON_THREAD].ne(0)):
        f.extern("PyEval_RestoreThread")(job[Job.PYTHON_THREAD])

    with b.if_then(job[Job.STOP].eq(Stop.RAISED)):
        f.give(0)
    with b.if_then(job[Job.STOP].eq(Stop.OUT_OF_MEMORY)):
        f.give(f.extern("PyErr_NoMemory")())
    with b.if_then(job[Job.FAILURE].ne(NO_FAILURE)):
        raise_(job[Job.FAILURE] % FAILURE_CODES)
    none = f.extern("python.None")
    f.extern("Py_IncRef")(none)
    f.give(none)


def _addresses(f: NativeFunction, operands: Word, count: Word) -> Word:
    """Each operand's address: an int is one, and anything else has a buffer. Two words follow."""
    addresses, view, b = f.array(count + 2), f.array(_PY_BUFFER_WORDS), f.builder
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
            status = f.extern("PyObject_GetBuffer")(operand, view, _PYBUF_STRIDES)
            with b.if_then((status & 0xFFFF_FFFF).ne(0)):
                f.give(0)
            addresses[i] = view[0]
            f.extern("PyBuffer_Release")(view)  # the caller still holds the operand
    return addresses
