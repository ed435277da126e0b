"""Running a job on several threads.

The workers are native threads that never take the GIL. After a job they spin for a moment, since
another often follows, and then sleep on a lock. The pool serves one caller at a time; any other
works alone. Kernels on torch's tensors run on torch's OpenMP threads instead, which would
otherwise be spinning on the same cores.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import os
from enum import IntEnum

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.jit import Code
from gpu_vectorize._targets.cpu.job import LINE_WORDS, Job, deal
from gpu_vectorize._targets.cpu.plan import MOST_THREADS
from gpu_vectorize._targets.cpu.program import Header
from gpu_vectorize._targets.cpu.words import NativeFunction, Word, keep_for_ever, process_symbol
from gpu_vectorize._targets.llvm.values import I1

_SPINS = 400  # each yields the core, so together they last about 0.1 ms


class _Pool(IntEnum):
    """The first cache line of the pool's state. Worker `n`, counted from 1, has line `n`."""

    THREADS = 0
    FORKED = 1  # OpenMP's threads do not survive a fork, and it would wait for them for ever
    BUSY = 2
    WORKERS = 3


class _Worker(IntEnum):
    STATE = 0
    JOB = 1
    LOCK = 2


class _State(IntEnum):
    SPINNING = 0
    SLEEPING = 1
    ASSIGNED = 2
    RUNNING = 3


# Never freed: a worker may still be spinning on it while the interpreter shuts down.
_state = (ctypes.c_int64 * (LINE_WORDS * MOST_THREADS))()
keep_for_ever(_state)


def set_num_threads(count: int) -> None:
    """Set the most threads that a CPU kernel uses. The default is the number of usable cores.

    Results do not depend on it. Kernels on torch tensors also keep to `torch.get_num_threads()`.
    """
    if not 1 <= operator.index(count) <= MOST_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MOST_THREADS}, not {count}")
    _state[_Pool.THREADS] = count


def get_num_threads() -> int:
    """The most threads that a CPU kernel uses."""
    return int(_state[_Pool.THREADS])


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _forget_workers() -> None:
    threads = _state[_Pool.THREADS]
    ctypes.memset(_state, 0, ctypes.sizeof(_state))
    _state[_Pool.THREADS], _state[_Pool.FORKED] = threads, True


set_num_threads(min(_usable_cores(), MOST_THREADS))
os.register_at_fork(after_in_child=_forget_workers)


def pool_function(*, openmp: bool) -> int:
    """The address of `run(job)`, which deals a job and returns when all of it is done."""
    return (
        _openmp_code()["run"] if openmp and process_symbol("GOMP_parallel") else _own_code()["run"]
    )


def _immortal(module: ll.Module) -> Code:
    code = Code(module, optimize=False)
    keep_for_ever(code)
    return code


def _threads_for(f: NativeFunction, pool: Word, job: Word) -> Word:
    return f.least(job[Job.PROGRAM][Header.THREADS], pool[_Pool.THREADS])


@functools.cache
def _openmp_code() -> Code:
    f = NativeFunction(ll.Module(), "run", 1)
    (job,), pool = f.arguments, f.word(ctypes.addressof(_state))
    with f.builder.if_then(pool[_Pool.FORKED].ne(0)):
        f.give(f.word(_own_code()["run"])(job))
    # The team keeps torch's size even for a small job, since OpenMP ends the threads left out.
    team = f.least(f.extern("omp_get_max_threads")() & 0xFFFF_FFFF, pool[_Pool.THREADS])
    deal(f, job, f.least(_threads_for(f, pool, job), team))
    f.extern("GOMP_parallel")(job[Job.WORK], job, team, 0)
    f.give()
    return _immortal(f.function.module)


@functools.cache
def _own_code() -> Code:
    module = ll.Module()
    _write_run(module, _write_worker(module))
    return _immortal(module)


def _write_worker(module: ll.Module) -> ll.Function:
    f = NativeFunction(module, "worker", 1)
    (worker,), when = f.arguments, f.builder.if_then
    state, idle = worker.at(_Worker.STATE), f.variable(0)
    with f.while_(lambda: I1(1)):
        with (
            when(state.peek().eq(_State.ASSIGNED)),
            when(state.replace(_State.ASSIGNED, _State.RUNNING)),
        ):
            job = worker[_Worker.JOB]
            job[Job.WORK](job)
            state.atomic("xchg", _State.SPINNING)
            idle.now = 0
        f.extern("sched_yield")()
        idle.now += 1
        with when(idle.now > _SPINS), when(state.replace(_State.SPINNING, _State.SLEEPING)):
            f.extern("PyThread_acquire_lock")(worker[_Worker.LOCK], 1)
            idle.now = 0
    f.give()
    return f.function


def _write_run(module: ll.Module, worker_main: ll.Function) -> None:
    f = NativeFunction(module, "run", 1)
    (job,), when = f.arguments, f.builder.if_then
    pool = f.word(ctypes.addressof(_state))
    with when(pool.at(_Pool.BUSY).atomic("xchg", 1).ne(0)):
        deal(f, job, f.word(1))
        f.give(job[Job.WORK](job))

    threads = f.variable(_threads_for(f, pool, job))
    with f.while_(lambda: pool[_Pool.WORKERS] + 1 < threads.now):
        worker = pool.at((pool[_Pool.WORKERS] + 1) * LINE_WORDS)
        with when(worker[_Worker.LOCK].eq(0)):
            worker[_Worker.LOCK] = f.extern("PyThread_allocate_lock")()
            f.extern("PyThread_acquire_lock")(worker[_Worker.LOCK], 1)
        refused = f.extern("PyThread_start_new_thread")(f.address(worker_main), worker).eq(-1)
        pool[_Pool.WORKERS] += f.choose(refused, 0, 1)
        threads.now = f.choose(refused, pool[_Pool.WORKERS] + 1, threads.now)

    deal(f, job, threads.now)
    with f.for_(1, threads.now) as number:
        worker = pool.at(number * LINE_WORDS)
        worker[_Worker.JOB] = job
        with when(worker.at(_Worker.STATE).atomic("xchg", _State.ASSIGNED).eq(_State.SLEEPING)):
            f.extern("PyThread_release_lock")(worker[_Worker.LOCK])
    job[Job.WORK](job)

    with f.for_(1, threads.now) as number:
        # A worker that has not begun is too late to help, and is not waited for.
        state = pool.at(number * LINE_WORDS + _Worker.STATE)
        state.replace(_State.ASSIGNED, _State.SPINNING)
        with f.while_(lambda: state.peek().eq(_State.RUNNING)):
            f.extern("sched_yield")()
    pool.at(_Pool.BUSY).atomic("xchg", 0)
    f.give()
