"""Running a job on several threads.

The workers are native threads that never take the GIL. After a job they spin for a moment, since
another often follows, and then sleep on a lock. The pool serves one caller at a time; any other
works alone. Kernels on torch's tensors run on torch's OpenMP threads instead, which would
otherwise be spinning on the same cores.

Threads share plain words only through a worker's `state`, which is always written with release
order and read with acquire order. So a worker that sees `ASSIGNED` sees the job and its operands,
and a caller that sees it leave `RUNNING` sees its results, on a weakly ordered processor too.
`is_busy` hands the pool's own words from one caller to the next in the same way.
"""

from __future__ import annotations

import functools
import sys
from enum import IntEnum
from typing import Any, NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native import system
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.job import deal, pause
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.state import (
    LINE_WORDS,
    STATE_IMPORT,
    Job,
    process_state,
)
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word
from gpu_vectorize._targets.llvm.values import I1

# An idle worker pauses for some microseconds, and then yields its core for about 0.1 ms.
_PAUSES, _YIELDS = 200, 400


class _Worker(NamedTuple):
    state: int
    job: int
    lock: int


class _State(IntEnum):
    SPINNING = 0
    SLEEPING = 1
    ASSIGNED = 2
    RUNNING = 3


def pool_function(*, openmp: bool) -> int:
    """The address of `run(job)`, which deals a job and returns when all of it is done."""
    return (_torch_pool if openmp and "torch" in sys.modules else _own_pool)()


@functools.cache
def _own_pool() -> int:
    return runtime_code(Recipe("pool", _write_pool), optimize=False, imports=STATE_IMPORT)["run"]


@functools.cache
def _torch_pool() -> int:
    count, parallel = system.torch_symbols()
    if not count:
        return _own_pool()
    imports = {"torch.threads": count, "torch.parallel": parallel, "own.run": _own_pool()}
    write = functools.partial(_write_torch_pool, has_openmp=bool(parallel))
    recipe = Recipe(f"torch's pool {bool(parallel)}", write)
    return runtime_code(recipe, optimize=False, imports=STATE_IMPORT | imports)["run"]


def _write_torch_pool(*, has_openmp: bool) -> ll.Module:
    f = NativeFunction(ll.Module(), "run", 1)
    job, pool = view(Job, f.arguments[0]), process_state(f)
    # Ask torch and not OpenMP, which in a new thread has torch's count only once torch is asked.
    # The team keeps that size whatever the job's limit, since OpenMP ends the threads left out.
    team = f.extern("torch.threads")() & 0xFFFF_FFFF
    job.shares = f.least(job.shares, team)
    if has_openmp:
        with f.builder.if_then(pool.has_forked.eq(0)):
            deal(f, job, job.shares)
            f.extern("torch.parallel")(job.work, job.address, team, 0)
            f.give()
    f.give(f.extern("own.run")(job.address))
    return f.function.module


def _write_pool() -> ll.Module:
    module = ll.Module()
    _write_run(module, _write_worker(module))
    return module


def _worker(pool: Any, number: Word) -> Any:
    return view(_Worker, pool.address.at(number * LINE_WORDS))


def _write_worker(module: ll.Module) -> ll.Function:
    f = NativeFunction(module, "worker", 1)
    worker, when = view(_Worker, f.arguments[0]), f.builder.if_then
    state, idle = worker.at("state"), f.variable(0)
    with f.while_(lambda: I1(1)):
        with (
            when(state.peek().eq(_State.ASSIGNED)),
            when(state.replace(_State.ASSIGNED, _State.RUNNING)),
        ):
            job = view(Job, worker.job)
            job.work(job.address)
            state.atomic("xchg", _State.SPINNING)
            idle.now = 0
        pause(f)
        idle.now += 1
        with when(idle.now > _PAUSES):
            system.yield_core(f)
        with (
            when(idle.now > _PAUSES + _YIELDS),
            when(state.replace(_State.SPINNING, _State.SLEEPING)),
        ):
            f.extern("PyThread_acquire_lock")(worker.lock, 1)
            idle.now = 0
    f.give()
    return f.function


def _write_run(module: ll.Module, worker_main: ll.Function) -> None:
    f = NativeFunction(module, "run", 1)
    job, when = view(Job, f.arguments[0]), f.builder.if_then
    pool = process_state(f)
    with when(pool.at("is_busy").atomic("xchg", 1).ne(0)):
        deal(f, job, f.word(1))
        f.give(job.work(job.address))

    threads = f.variable(job.shares)
    with f.while_(lambda: pool.workers + 1 < threads.now):
        worker = _worker(pool, pool.workers + 1)
        with when(worker.lock.eq(0)):
            worker.lock = f.extern("PyThread_allocate_lock")()
            f.extern("PyThread_acquire_lock")(worker.lock, 1)
        thread = f.extern("PyThread_start_new_thread")(f.address(worker_main), worker.address)
        refused = (thread & system.THREAD_ID_MASK).eq(system.THREAD_ID_MASK)
        pool.workers += f.choose(refused, 0, 1)
        threads.now = f.choose(refused, pool.workers + 1, threads.now)

    deal(f, job, threads.now)
    with f.for_(1, threads.now) as number:
        worker = _worker(pool, number)
        worker.job = job.address
        with when(worker.at("state").atomic("xchg", _State.ASSIGNED).eq(_State.SLEEPING)):
            f.extern("PyThread_release_lock")(worker.lock)
    job.work(job.address)

    with f.for_(1, threads.now) as number:
        # A worker that has not begun is too late to help, and is not waited for.
        state = _worker(pool, number).at("state")
        state.replace(_State.ASSIGNED, _State.SPINNING)
        with f.while_(lambda: state.peek().eq(_State.RUNNING)):
            system.yield_core(f)
    pool.at("is_busy").atomic("xchg", 0)
    f.give()
