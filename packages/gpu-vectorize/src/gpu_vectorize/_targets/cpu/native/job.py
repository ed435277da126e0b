"""One run of a program, and the native function with which a thread works on it.

The threads stay together from one step to the next. A step's tiles are dealt into equal shares, one
per thread. A thread that has finished its own share goes on to the others', so uneven work and a
thread that is late to wake cost little. It then waits for the step's tiles, and not for the other
threads, which may never come. `FINISHED` is added to with release order and read with acquire
order, so whoever sees a step finished also sees its results and its failure.
"""

from __future__ import annotations

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native.grid import Field, StagingBuffer
from gpu_vectorize._targets.cpu.native.interrupts import is_main_thread, offer_poll, write_poll
from gpu_vectorize._targets.cpu.native.program import Header, StepField
from gpu_vectorize._targets.cpu.native.state import (
    JOB_LINES,
    LINE_WORDS,
    Job,
    Process,
    Stop,
    process_state,
)
from gpu_vectorize._targets.cpu.native.system import yield_core
from gpu_vectorize._targets.cpu.native.words import CACHE_LINE, NativeFunction, Word
from gpu_vectorize._targets.cpu.processor import host
from gpu_vectorize._targets.llvm.values import I32, I64, call

# A failure is recorded as `tile * FAILURE_CODES + code` and the least is kept, so that the error
# raised does not depend on the number of threads. Tiles are numbered through all the steps.
FAILURE_CODES = 1 << 20
NO_FAILURE = -1
_SPINS_BEFORE_YIELDING = 2000


def new_job(f: NativeFunction, program: Word, bases: Word, work: Word) -> Word:
    """A job on the stack, with room for as many shares as the program could use."""
    job = f.array((program[Header.THREADS] + JOB_LINES) * LINE_WORDS)
    job[Job.PROGRAM], job[Job.BASES], job[Job.WORK] = program, bases, work
    job[Job.ARRIVED], job[Job.FAILURE], job[Job.FINISHED] = 0, NO_FAILURE, 0
    job[Job.STOP], job[Job.PYTHON_THREAD], job[Job.NEXT_POLL] = 0, 0, 0
    job[Job.SHARES] = f.least(program[Header.THREADS], process_state(f)[Process.THREADS])
    job[Job.FLOAT_MODE] = _float_mode(f)
    return job


def deal(f: NativeFunction, job: Word, shares: Word) -> None:
    job[Job.SHARES] = shares
    with f.for_(0, shares) as share:
        job[(share + JOB_LINES) * LINE_WORDS] = 0


def write_work(module: ll.Module) -> ll.Function:
    """`work(job)` runs tiles until none is left, in the caller's floating-point mode."""
    run_steps, f = _write_run_steps(module), NativeFunction(module, "work", 1)
    (job,), when = f.arguments, f.builder.if_then
    size, memory = job[Job.PROGRAM][Header.SCRATCH], f.variable(0)
    scratch = f.variable(f.array(LINE_WORDS) + CACHE_LINE)  # a line before it is for `offer_poll`
    with when(size > 0):
        memory.now = f.extern("malloc")(size + 2 * CACHE_LINE)
        with when(memory.now.eq(0)):
            job.at(Job.STOP).replace(0, Stop.OUT_OF_MEMORY)
            f.give()
        scratch.now = memory.now + 2 * CACHE_LINE & -CACHE_LINE

    own_mode = _float_mode(f)
    differs = own_mode.ne(job[Job.FLOAT_MODE])
    with when(differs):
        _set_float_mode(f, job[Job.FLOAT_MODE])
    f.address(run_steps)(job, scratch.now)
    with when(differs):
        _set_float_mode(f, own_mode)
    with when(size > 0):
        f.extern("free")(memory.now)
    f.give()
    return f.function


def _float_mode(f: NativeFunction) -> Word:
    """The thread's floating-point control bits, among them flush-to-zero."""
    b = f.builder
    if host().is_arm:
        return Word(b, call(b, "llvm.aarch64.get.fpcr", I64))
    slot = f.address(f.slot(I32)).pointer
    call(b, "llvm.x86.sse.stmxcsr", ll.VoidType(), slot)
    return Word(b, b.zext(b.load(slot, typ=I32), I64)) & ~0x3F  # less the exception flags


def _set_float_mode(f: NativeFunction, mode: Word) -> None:
    b = f.builder
    if host().is_arm:
        call(b, "llvm.aarch64.set.fpcr", ll.VoidType(), mode.value)
    else:
        slot = f.address(f.slot(I32)).pointer
        b.store(b.trunc(mode.value, I32), slot)
        call(b, "llvm.x86.sse.ldmxcsr", ll.VoidType(), slot)


def _write_run_steps(module: ll.Module) -> ll.Function:
    f = NativeFunction(module, "run_steps", 2)
    (job, scratch), when, poll = f.arguments, f.builder.if_then, f.address(write_poll(module))
    program, failure = job[Job.PROGRAM], job.at(Job.FAILURE)
    addresses, places, held = (f.array(program[Header.OPERANDS] * n) for n in (1, 1, 3))
    own = job.at(Job.ARRIVED).atomic("add", 1)
    offer_poll(scratch, poll, job)

    earlier = f.variable(0)  # the tiles of the steps before this one
    with f.for_(0, program[Header.STEPS]) as number:
        _wait(f, job, poll, earlier.now)
        step = program.at(number * len(StepField) + len(Header))
        plan, finished = program.at(step[StepField.PLAN]), f.variable(0)
        shares = f.least(job[Job.SHARES], plan[Field.THREADS])
        with f.for_(0, plan[Field.STAGED]) as i:
            held[i * 3 + 1] = 0
        with when(own < shares), f.for_(own, own + shares) as turn:
            share, tile = turn % shares, f.variable(0)
            first, end = (earlier.now + plan[Field.TILES] * n // shares for n in (share, share + 1))
            counter = job.at((share + JOB_LINES) * LINE_WORDS)

            def next_tile(
                counter: Word = counter, first: Word = first, end: Word = end
            ) -> ll.Value:
                tile.now = counter.peek()
                return f.greatest(tile.now, first) < end

            with f.while_(next_tile):
                taken = f.greatest(tile.now, first)
                with when(counter.replace(tile.now, taken + 1)):
                    with when(taken > 0), when(poll(job).ne(0)):
                        f.give()
                    rows, columns = _locate(f, job, step, taken - earlier.now, addresses)
                    code = _run(f, plan, addresses, places, held, rows, columns, scratch)
                    with when(code.ne(0)):
                        record = taken * FAILURE_CODES + step[StepField.FIRST_FAILURE] + code
                        failure.atomic("umin", record)
                    finished.now += 1
        with when(finished.now > 0):
            job.at(Job.FINISHED).atomic("add", finished.now)
        earlier.now += plan[Field.TILES]
    with when(job[Job.SHARES] > 1), when(is_main_thread(f)):
        _wait(f, job, poll, earlier.now)  # a pool would wait for the others without polling
    f.give()
    return f.function


def _wait(f: NativeFunction, job: Word, poll: Word, tiles: Word) -> None:
    """Wait until this many tiles have run. Return if one of them has failed, or the job stops."""
    b, spins = f.builder, f.variable(0)
    with f.while_(lambda: job.at(Job.FINISHED).peek() < tiles):
        spins.now += 1
        with b.if_then(spins.now > _SPINS_BEFORE_YIELDING):
            yield_core(f)
            with b.if_then(poll(job).ne(0)):
                f.give()
    first_failure = job.at(Job.FAILURE).peek()
    with b.if_then(b.icmp_unsigned("<", first_failure.value, (tiles * FAILURE_CODES).value)):
        f.give()


def _locate(
    f: NativeFunction, job: Word, step: Word, tile: Word, addresses: Word
) -> tuple[Word, Word]:
    """Set each operand's address in a tile, and return the tile's height and width."""
    program = job[Job.PROGRAM]
    plan, places = (program.at(step[field]) for field in (StepField.PLAN, StepField.PLACES))
    operands, grid = plan[Field.OPERANDS], plan.at(plan[Field.GRID])
    with f.for_(0, operands) as i:
        addresses[i] = job[Job.BASES][places[i * 2]] + places[i * 2 + 1]
    rest = f.variable(tile)
    with f.for_(0, plan[Field.GRID_AXES]) as index:
        axis = grid.at(index * (operands + 1))
        position = rest.now % axis[0]
        rest.now //= axis[0]
        with f.for_(0, operands) as i:
            addresses[i] += position * axis[i + 1]
    height, width = plan[Field.TILE_ROWS], plan[Field.TILE_COLUMNS]
    row, column = tile // grid[0] % grid[operands + 1] * height, tile % grid[0] * width
    return f.least(plan[Field.ROWS] - row, height), f.least(plan[Field.COLUMNS] - column, width)


def _run(
    f: NativeFunction,
    plan: Word,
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
    b, operands = f.builder, plan[Field.STAGED]
    f.extern("memcpy")(places, addresses, plan[Field.OPERANDS] * 8)
    row_strides, buffers = plan.at(plan[Field.STRIDES]), plan.at(plan[Field.BUFFERS])

    def copy(i: Word, *, reads: bool) -> None:
        words = buffers.at(i * len(StagingBuffer._fields))
        copy_in, copy_out, offset, itemsize, *strides, line, height = (
            words[k] for k in range(len(StagingBuffer._fields))
        )
        buffer, operand = (scratch + offset, line, itemsize), (addresses[i], *strides)
        function, ends = (copy_in, buffer + operand) if reads else (copy_out, operand + buffer)
        places[i] = f.choose(itemsize.ne(0), buffer[0], operand[0])
        shape, is_due = (f.choose(height.ne(0), height, rows), columns), function.ne(0)
        if reads:
            is_new = copy_out.ne(0)
            for k, word in enumerate((addresses[i], *shape)):
                is_new = b.or_(is_new, held[i * 3 + k].ne(word))
                held[i * 3 + k] = word
            is_due = b.and_(is_due, is_new)
        with b.if_then(is_due):
            function(*ends, *shape)

    with f.for_(0, operands) as i:
        copy(i, reads=True)

    flat = plan[Field.FLAT].ne(0)
    shape = f.choose(flat, 1, rows), f.choose(flat, rows * columns, columns)
    code = plan[Field.TILE](places, row_strides, *shape, plan.at(plan[Field.CORES]), scratch)

    with f.builder.if_then(code.eq(0)), f.for_(0, operands) as i:
        copy(i, reads=False)
    return code
