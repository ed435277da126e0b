"""One run of a program, and the native function with which a thread works on it.

The threads stay together from one step to the next. A step's tiles are dealt into equal shares, one
per thread. A thread that has finished its own share goes on to the others', so uneven work and a
thread that is late to wake cost little. It then waits for the step's tiles, and not for the other
threads, which may never come. `finished` is added to with release order and read with acquire
order, so whoever sees a step finished also sees its results and its failure.

Each thread goes through a counted loop by itself. Tiles are numbered through all its iterations.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native import system
from gpu_vectorize._targets.cpu.native.interrupts import is_main_thread, offer_poll, write_poll
from gpu_vectorize._targets.cpu.native.program import Program
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.state import (
    JOB_LINES,
    LINE_WORDS,
    Job,
    Stop,
    process_state,
)
from gpu_vectorize._targets.cpu.native.words import CACHE_LINE, NativeFunction, Word, WordVariable
from gpu_vectorize._targets.cpu.processor import host
from gpu_vectorize._targets.llvm.values import I32, I64, call

# A failure is recorded as `tile * FAILURE_CODES + code` and the least is kept, so that the error
# raised does not depend on the number of threads. Tiles are numbered through all the steps.
FAILURE_CODES = 1 << 20
NO_FAILURE = -1
# A thread that waits for a step pauses for some microseconds, yields for about a millisecond, and
# then sleeps. So one that a long step has no use for leaves its core alone.
_PAUSES, _YIELDS = 200, 2000


def new_job(f: NativeFunction, program: Any, bases: Word, work: Word) -> Any:
    """A job on the stack, with room for as many shares as the program could use."""
    job = view(Job, f.array((program.threads + JOB_LINES) * LINE_WORDS))
    job.program, job.bases, job.work = program.address, bases, work
    job.arrived, job.failure, job.finished = 0, NO_FAILURE, 0
    job.stop, job.python_thread, job.next_poll = 0, 0, 0
    job.shares = f.least(program.threads, process_state(f).threads)
    job.float_mode = float_mode(f)
    return job


def deal(f: NativeFunction, job: Any, shares: Word) -> None:
    job.shares = shares
    with f.for_(0, shares) as share:
        job.address[(share + JOB_LINES) * LINE_WORDS] = 0


def pause(f: NativeFunction) -> None:
    """Tell the core that this is a spin, so that its other thread gets the resources."""
    if host().is_arm:
        call(f.builder, "llvm.aarch64.hint", ll.VoidType(), I32(1))
    else:
        call(f.builder, "llvm.x86.sse2.pause", ll.VoidType())


def write_work(module: ll.Module) -> ll.Function:
    """`work(job)` runs tiles until none is left, in the caller's floating-point mode."""
    run_job, f = _write_run_job(module), NativeFunction(module, "work", 1)
    job, when = view(Job, f.arguments[0]), f.builder.if_then
    size, memory = view(Program, job.program).scratch, f.variable(0)
    scratch = f.variable(f.array(LINE_WORDS) + CACHE_LINE)  # a line before it is for `offer_poll`
    with when(size > 0):
        memory.now = f.extern("malloc")(size + 2 * CACHE_LINE)
        with when(memory.now.eq(0)):
            job.at("stop").replace(0, Stop.OUT_OF_MEMORY)
            f.give()
        scratch.now = memory.now + 2 * CACHE_LINE & -CACHE_LINE

    own_mode = float_mode(f)
    differs = own_mode.ne(job.float_mode)
    with when(differs):
        set_float_mode(f, job.float_mode)
    f.address(run_job)(job.address, scratch.now)
    with when(differs):
        set_float_mode(f, own_mode)
    with when(size > 0):
        f.extern("free")(memory.now)
    f.give()
    return f.function


def float_mode(f: NativeFunction) -> Word:
    """The thread's floating-point control bits, among them flush-to-zero."""
    b = f.builder
    if host().is_arm:
        return Word(b, call(b, "llvm.aarch64.get.fpcr", I64))
    slot = f.address(f.slot(I32)).pointer
    call(b, "llvm.x86.sse.stmxcsr", ll.VoidType(), slot)
    return Word(b, b.zext(b.load(slot, typ=I32), I64)) & ~0x3F  # less the exception flags


def set_float_mode(f: NativeFunction, mode: Word) -> None:
    b = f.builder
    if host().is_arm:
        call(b, "llvm.aarch64.set.fpcr", ll.VoidType(), mode.value)
    else:
        slot = f.address(f.slot(I32)).pointer
        b.store(b.trunc(mode.value, I32), slot)
        call(b, "llvm.x86.sse.ldmxcsr", ll.VoidType(), slot)


def _write_run_job(module: ll.Module) -> ll.Function:
    poll = write_poll(module)
    run_steps, f = _write_run_steps(module, poll), NativeFunction(module, "run_job", 2)
    (address, scratch), when = f.arguments, f.builder.if_then
    job, earlier = view(Job, address), f.array(1)
    own = job.at("arrived").atomic("add", 1)
    offer_poll(scratch, f.address(poll), address)
    with when(own >= job.shares):  # OpenMP's team may be larger than the job
        f.give()
    earlier[0] = 0
    is_whole = f.address(run_steps)(address, scratch, job.program, job.bases, own, earlier).ne(0)
    with when(is_whole), when(job.shares > 1), when(is_main_thread(f)):
        _wait(f, job, f.address(poll), earlier[0])  # a pool would wait without polling
    f.give()
    return f.function


def _write_run_steps(module: ll.Module, poll_function: ll.Function) -> ll.Function:
    """It gives 0 if the job is to end early. `earlier` counts the tiles of all steps so far."""
    f = NativeFunction(module, "run_steps", 6)
    (address, scratch, code, bases, own, earlier), b = f.arguments, f.builder
    job, program, poll = view(Job, address), view(Program, code), f.address(poll_function)
    addresses, places, held = (f.array(program.operands * n + 2) for n in (1, 1, 3))

    def run_loop(step: Any) -> None:
        body = step.body[0]
        with f.for_(0, body.arguments) as i:
            addresses[i] = bases[step.places[i].argument] + step.places[i].offset
        addresses[body.arguments], addresses[body.arguments + 1] = body.numbers, 0
        with f.for_(0, step.iterations):
            outcome = f.address(f.function)(address, scratch, body.address, addresses, own, earlier)
            with b.if_then(outcome.eq(0)):
                f.give()
            with f.for_(0, body.arguments) as i:
                addresses[i] += step.advances[i]

    def run_share(step: Any, share: Word, shares: Word, finished: WordVariable) -> None:
        grid, tile, before = step.grid, f.variable(0), earlier[0]
        first, end = (before + grid.tiles * n // shares for n in (share, share + 1))
        counter = address.at((share + JOB_LINES) * LINE_WORDS)

        def next_tile() -> ll.Value:
            tile.now = counter.peek()
            return f.greatest(tile.now, first) < end

        with f.while_(next_tile):
            taken = f.greatest(tile.now, first)
            with b.if_then(counter.replace(tile.now, taken + 1)):
                with b.if_then(taken > 0), b.if_then(poll(address).ne(0)):
                    f.give()
                shape = _locate(f, bases, step, taken - before, addresses)
                failure = _run(f, grid, addresses, places, held, *shape, scratch)
                with b.if_then(failure.ne(0)):
                    record = taken * FAILURE_CODES + step.first_failure + failure
                    job.at("failure").atomic("umin", record)
                finished.now += 1

    def run_launch(step: Any) -> None:
        _wait(f, job, poll, earlier[0])
        grid, finished = step.grid, f.variable(0)
        shares = f.least(job.shares, grid.threads)
        with f.for_(0, grid.buffer_count) as i:
            held[i * 3 + 1] = 0
        with b.if_then(own < shares), f.for_(own, own + shares) as visit:
            run_share(step, visit % shares, shares, finished)
        with b.if_then(finished.now > 0):
            job.at("finished").atomic("add", finished.now)
        earlier[0] += grid.tiles

    with f.for_(0, program.step_count) as number:
        step = program.steps[number]
        with b.if_else(step.iterations > 0) as (is_loop, is_launch):
            with is_loop:
                run_loop(step)
            with is_launch:
                run_launch(step)
    f.give(1)
    return f.function


def _wait(f: NativeFunction, job: Any, poll: Word, tiles: Word) -> None:
    """Wait until this many tiles have run. Return if one of them has failed, or the job stops."""
    b, spins = f.builder, f.variable(0)
    with f.while_(lambda: job.at("finished").peek() < tiles):
        spins.now += 1
        pause(f)
        with b.if_then(spins.now > _PAUSES):
            with b.if_else(spins.now > _PAUSES + _YIELDS) as (long, brief):
                with long:
                    system.nap(f)
                with brief:
                    system.yield_core(f)
            with b.if_then(poll(job.address).ne(0)):
                f.give()
    first_failure = job.at("failure").peek()
    with b.if_then(b.icmp_unsigned("<", first_failure.value, (tiles * FAILURE_CODES).value)):
        f.give()


def _locate(
    f: NativeFunction, bases: Word, step: Any, tile: Word, addresses: Word
) -> tuple[Word, Word]:
    """Set each operand's address in a tile, and return the tile's height and width."""
    grid, places = step.grid, step.places
    operands, axes, rest = grid.operands, grid.axes, f.variable(tile)
    with f.for_(0, operands) as i:
        addresses[i] = bases[places[i].argument] + places[i].offset
    with f.for_(0, grid.axis_count) as index:
        position, steps = rest.now % axes[index].tiles, axes[index].steps
        rest.now //= axes[index].tiles
        with f.for_(0, operands) as i:
            addresses[i] += position * steps[i]
    height, width, across = grid.tile_rows, grid.tile_columns, axes[0].tiles
    row, column = tile // across % axes[1].tiles * height, tile % across * width
    return f.least(grid.rows - row, height), f.least(grid.columns - column, width)


def _run(
    f: NativeFunction,
    grid: Any,
    addresses: Word,
    places: Word,
    held: Word,
    rows: Word,
    columns: Word,
    scratch: Word,
) -> Word:
    """Fill the buffers, run the tile function, and empty them. Return the failure's number.

    `held` has the address and the shape of what was last copied into each buffer. An operand that
    is broadcast may be the same for many tiles.
    """
    b, count = f.builder, grid.buffer_count
    f.extern("memcpy")(places, addresses, grid.operands * 8)

    def copy(i: Word, *, reads: bool) -> None:
        staging = grid.buffers[i]
        buffer = scratch + staging.offset, staging.line, staging.itemsize
        operand = addresses[i], staging.row_stride, staging.column_stride
        function = staging.copy_in if reads else staging.copy_out
        places[i] = f.choose(staging.itemsize.ne(0), buffer[0], operand[0])
        shape = f.choose(staging.height.ne(0), staging.height, rows), columns
        is_due = function.ne(0)
        if reads:
            is_new = staging.copy_out.ne(0)
            for k, word in enumerate((addresses[i], *shape)):
                is_new = b.or_(is_new, held[i * 3 + k].ne(word))
                held[i * 3 + k] = word
            is_due = b.and_(is_due, is_new)
        with b.if_then(is_due):
            function(*(buffer + operand if reads else operand + buffer), *shape)

    with f.for_(0, count) as i:
        copy(i, reads=True)

    is_flat = grid.is_flat.ne(0)
    shape = f.choose(is_flat, 1, rows), f.choose(is_flat, rows * columns, columns)
    code: Word = grid.function(places, grid.strides, *shape, grid.parameters, scratch)

    with f.builder.if_then(code.eq(0)), f.for_(0, count) as i:
        copy(i, reads=False)
    return code
