"""Running the chunks of one loop on several threads, from inside a launch that has one tile.

    run_chunks(pool, threads, scratch, function, captured, count) -> the first failure, or 0

It calls `function(captured, chunk)` for each chunk. They are dealt as a step's tiles are, so that a
loop which runs again finds its part of the arrays in each core's cache.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native import system
from gpu_vectorize._targets.cpu.native.interrupts import is_main_thread, offered_poll
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.job import (
    FAILURE_CODES,
    NO_FAILURE,
    float_mode,
    pause,
    set_float_mode,
)
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.state import (
    JOB_LINES,
    LINE_WORDS,
    STATE_IMPORT,
    Job,
    process_state,
)
from gpu_vectorize._targets.cpu.native.words import NativeFunction

RUN_CHUNKS = "gpu_vectorize.run_chunks"
_PAUSES = 2000


class _Loop(NamedTuple):
    """What the job has in the place of a program."""

    function: int
    captured: int
    chunks: int
    scratch: int


@functools.cache
def run_chunks_address() -> int:
    return runtime_code(Recipe("chunks", _write_run), imports=STATE_IMPORT)["run"]


def _write_run() -> ll.Module:
    work = _write_work(module := ll.Module())
    f = NativeFunction(module, "run", 6)
    pool, threads, scratch, *fields = f.arguments
    loop = view(_Loop, f.array(len(_Loop._fields)))
    loop.function, loop.captured, loop.chunks, loop.scratch = *fields, scratch
    shares = f.least(f.least(threads, loop.chunks), process_state(f).threads)
    job = view(Job, f.array((shares + JOB_LINES) * LINE_WORDS))
    job.program, job.work, job.shares = loop.address, f.address(work), shares
    job.arrived, job.failure, job.finished, job.float_mode = 0, NO_FAILURE, 0, float_mode(f)
    pool(job.address)
    f.give(f.choose(job.failure.eq(NO_FAILURE), 0, job.failure % FAILURE_CODES))
    return module


def _write_work(module: ll.Module) -> ll.Function:
    f = NativeFunction(module, "work", 1)
    job, b = view(Job, f.arguments[0]), f.builder
    loop, shares, own = view(_Loop, job.program), job.shares, job.at("arrived").atomic("add", 1)
    with b.if_then(own >= shares):  # OpenMP's team may be larger than the job
        f.give()
    own_mode, chunk, finished = float_mode(f), f.variable(0), f.variable(0)
    with f.seldom(own_mode.ne(job.float_mode)):
        set_float_mode(f, job.float_mode)

    with f.for_(own, own + shares) as visit:
        first, end = (loop.chunks * (visit % shares + n) // shares for n in (0, 1))
        taken = job.address.at((visit % shares + JOB_LINES) * LINE_WORDS)

        def take_chunk() -> ll.Value:
            chunk.now = first + taken.atomic("add", 1)
            return chunk.now < end

        with f.while_(take_chunk):
            record = chunk.now * FAILURE_CODES
            with b.if_then(b.icmp_unsigned("<", record.value, job.at("failure").peek().value)):
                code = loop.function(loop.captured, chunk.now)
                with f.seldom(code.ne(0)):
                    job.at("failure").atomic("umin", record + code)
            finished.now += 1
    job.at("finished").atomic("add", finished.now)
    with f.seldom(own_mode.ne(job.float_mode)):
        set_float_mode(f, own_mode)

    # A pool would wait for the other threads without looking for Ctrl-C.
    spins, (poll, launch) = f.variable(0), offered_poll(loop.scratch)
    with b.if_then(is_main_thread(f)), f.while_(lambda: job.at("finished").peek() < loop.chunks):
        pause(f)
        spins.now += 1
        with f.seldom(spins.now > _PAUSES):
            system.yield_core(f)
            poll(launch)
    f.give()
    return f.function
