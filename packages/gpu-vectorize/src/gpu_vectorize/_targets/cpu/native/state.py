"""The words that the threads share: those of one job, and those of the whole process."""

from __future__ import annotations

import ctypes
import threading
from enum import IntEnum

from gpu_vectorize._targets.cpu.native import system
from gpu_vectorize._targets.cpu.native.grid import MOST_THREADS
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word, keep_for_ever

LINE_WORDS = 8
JOB_LINES = 2


class Job(IntEnum):
    """The words of a job. After them, each share has a cache line with its next tile's number."""

    PROGRAM = 0
    BASES = 1
    WORK = 2  # the function that each thread calls with the job
    SHARES = 3  # until the job is dealt, the most threads that it may use
    STOP = 4
    FLOAT_MODE = 5  # the caller's rounding mode and treatment of subnormals
    PYTHON_THREAD = 6  # the caller's state, if it has released the GIL
    NEXT_POLL = 7  # when to look for signals again
    ARRIVED = 8
    FAILURE = 9
    FINISHED = 10  # the tiles that have run


class Stop(IntEnum):
    """Why all threads are to leave a job at once."""

    OUT_OF_MEMORY = 1
    RAISED = 2  # by a signal's handler


class Process(IntEnum):
    """The first cache line of `STATE`. The pool's worker `n`, counted from 1, has line `n`."""

    THREADS = 0
    FORKED = 1  # OpenMP's threads do not survive a fork, and it would wait for them for ever
    MAIN_THREAD = 2
    BUSY = 3
    WORKERS = 4


# Never freed: a worker may still be spinning on it while the interpreter shuts down.
STATE = (ctypes.c_int64 * (LINE_WORDS * MOST_THREADS))()
keep_for_ever(STATE)
STATE[Process.MAIN_THREAD] = threading.main_thread().ident or 0
STATE_IMPORT = {"gpu_vectorize.state": ctypes.addressof(STATE)}


def process_state(f: NativeFunction) -> Word:
    return f.extern("gpu_vectorize.state")


def _forget_threads() -> None:
    threads = STATE[Process.THREADS]
    ctypes.memset(STATE, 0, ctypes.sizeof(STATE))
    STATE[Process.THREADS], STATE[Process.FORKED] = threads, True
    STATE[Process.MAIN_THREAD] = threading.get_ident()


system.at_fork(after_in_child=_forget_threads)
