"""The words that the threads share: those of one job, and those of the whole process."""

from __future__ import annotations

import ctypes
import threading
from enum import IntEnum
from typing import Any, NamedTuple

from gpu_vectorize._targets.cpu.native import system
from gpu_vectorize._targets.cpu.native.grid import MOST_THREADS
from gpu_vectorize._targets.cpu.native.records import structure, view
from gpu_vectorize._targets.cpu.native.words import NativeFunction, keep_for_ever

LINE_WORDS = 8
JOB_LINES = 2


class Job(NamedTuple):
    """It fills `JOB_LINES` cache lines. Then each share has one, with its next tile's number."""

    program: int
    bases: int
    work: int  # the function that each thread calls with the job
    shares: int  # until the job is dealt, the most threads that it may use
    stop: int
    float_mode: int  # the caller's rounding mode and treatment of subnormals
    python_thread: int  # the caller's state, if it has released the GIL
    next_poll: int  # when to look for signals again
    arrived: int
    failure: int
    finished: int  # the tiles that have run


class Stop(IntEnum):
    """Why all threads are to leave a job at once."""

    OUT_OF_MEMORY = 1
    RAISED = 2  # by a signal's handler


class Process(NamedTuple):
    """The first cache line of the state. The pool's worker `n`, counted from 1, has line `n`."""

    threads: int
    has_forked: int  # OpenMP's threads do not survive a fork, and it would wait for them for ever
    main_thread: int
    is_busy: int
    workers: int


# Never freed: a worker may still be spinning on it while the interpreter shuts down.
_MEMORY = (ctypes.c_int64 * (LINE_WORDS * MOST_THREADS))()
keep_for_ever(_MEMORY)
PROCESS = structure(Process, ctypes.addressof(_MEMORY))
PROCESS.main_thread = threading.main_thread().ident or 0
STATE_IMPORT = {"gpu_vectorize.state": ctypes.addressof(_MEMORY)}


def process_state(f: NativeFunction) -> Any:
    return view(Process, f.extern("gpu_vectorize.state"))


def _forget_threads() -> None:
    threads = PROCESS.threads
    ctypes.memset(_MEMORY, 0, ctypes.sizeof(_MEMORY))
    PROCESS.threads, PROCESS.has_forked = threads, True
    PROCESS.main_thread = threading.get_ident()


system.at_fork(after_in_child=_forget_threads)
