"""One launch under way, and the native routine with which a thread works on it.

The tiles are dealt into equal shares, one per thread. A thread that has finished its own share goes
on to the others', so uneven work and a thread that is late to wake cost little.
"""

from __future__ import annotations

from enum import IntEnum

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.plan import Field, Stage
from gpu_vectorize._targets.cpu.words import NativeFunction, Word

LINE_WORDS = 8
# A failure is recorded as `tile * FAILURE_CODES + code` and the least is kept, so that the error
# raised does not depend on the number of threads.
FAILURE_CODES = 1 << 20
NO_FAILURE = -1
OUT_OF_MEMORY = FAILURE_CODES - 1


class Job(IntEnum):
    """The words of a job. After them, each share has a cache line that counts its tiles taken."""

    PLAN = 0
    ADDRESSES = 1
    WORK = 2  # the function that each thread calls with the job
    SHARES = 3
    ARRIVED = 4
    FAILURE = 5


def new_job(f: NativeFunction, plan: Word, addresses: Word, work: Word) -> Word:
    """A job on the stack, with room for as many shares as the plan could use."""
    job = f.array((plan[Field.THREADS] + 1) * LINE_WORDS)
    job[Job.PLAN], job[Job.ADDRESSES], job[Job.WORK] = plan, addresses, work
    job[Job.ARRIVED], job[Job.FAILURE] = 0, NO_FAILURE
    return job


def deal(f: NativeFunction, job: Word, shares: Word) -> None:
    job[Job.SHARES] = shares
    with f.for_(0, shares) as share:
        job[(share + 1) * LINE_WORDS] = 0


def write_work(module: ll.Module) -> ll.Function:
    """`work(job)` runs tiles until none is left."""
    f = NativeFunction(module, "work", 1)
    (job,) = f.arguments
    plan, shares = job[Job.PLAN], job[Job.SHARES]
    failure = job.at(Job.FAILURE)
    addresses, places = (f.array(plan[Field.OPERANDS]) for _ in range(2))

    memory = f.variable(0)
    with f.builder.if_then(plan[Field.SCRATCH] > 0):
        memory.now = f.extern("malloc")(plan[Field.SCRATCH] + 63)
        with f.builder.if_then(memory.now.eq(0)):
            failure.atomic("umin", OUT_OF_MEMORY)
            f.give()
    scratch = memory.now + 63 & -64

    own = job.at(Job.ARRIVED).atomic("add", 1)
    with f.for_(own, own + shares) as turn:
        share = turn % shares
        first, end = (plan[Field.TILES] * edge // shares for edge in (share, share + 1))
        tile = f.variable(0)

        def take_tile() -> ll.Value:
            tile.now = first + job.at((share + 1) * LINE_WORDS).atomic("add", 1)
            return tile.now < end

        with f.while_(take_tile):
            rows, columns = _locate(f, job, tile.now, addresses)
            code = _run(f, plan, addresses, places, rows, columns, scratch)
            with f.builder.if_then(code.ne(0)):
                failure.atomic("umin", tile.now * FAILURE_CODES + code)
    f.extern("free")(memory.now)
    f.give()
    return f.function


def _locate(f: NativeFunction, job: Word, tile: Word, addresses: Word) -> tuple[Word, Word]:
    """Set each operand's address in a tile, and return the tile's height and width."""
    plan = job[Job.PLAN]
    operands, grid = plan[Field.OPERANDS], plan.at(plan[Field.GRID])
    f.extern("memcpy")(addresses, job[Job.ADDRESSES], operands * 8)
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
    rows: Word,
    columns: Word,
    scratch: Word,
) -> Word:
    """Fill the buffers, run the tile function, and empty them. Return the failure's number."""
    operands = plan[Field.OPERANDS]
    row_strides, stages = plan.at(plan[Field.ROW_STRIDES]), plan.at(plan[Field.STAGES])

    def stage(i: Word) -> tuple[Word, Word, tuple[Word, ...], tuple[Word, ...]]:
        words = stages.at(i * len(Stage._fields))
        copy_in, copy_out, offset, itemsize, *strides = (
            words[k] for k in range(len(Stage._fields))
        )
        return (
            copy_in,
            copy_out,
            (scratch + offset, row_strides[i], itemsize),
            (addresses[i], *strides),
        )

    with f.for_(0, operands) as i:
        copy_in, copy_out, buffer, operand = stage(i)
        places[i] = f.choose((copy_in + copy_out).ne(0), buffer[0], operand[0])
        with f.builder.if_then(copy_in.ne(0)):
            copy_in(*buffer, *operand, rows, columns)

    flat = plan[Field.FLAT].ne(0)
    shape = f.choose(flat, 1, rows), f.choose(flat, rows * columns, columns)
    code = plan[Field.TILE](places, row_strides, *shape, plan.at(plan[Field.CORES]), scratch)

    with f.builder.if_then(code.eq(0)), f.for_(0, operands) as i:
        _, copy_out, buffer, operand = stage(i)
        with f.builder.if_then(copy_out.ne(0)):
            copy_out(*operand, *buffer, rows, columns)
    return code
