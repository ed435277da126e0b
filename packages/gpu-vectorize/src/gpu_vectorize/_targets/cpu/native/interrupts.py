"""Stopping a running job with Ctrl-C.

Python's handler for a signal can run only on the main thread, with the GIL. So every thread of a
job calls `poll` between tiles and now and then inside loops. On the main thread, at intervals, it
takes the GIL and runs the handlers that are due. If one raises, it sets the job's `stop`, which the
other threads see at their next poll. If none does, the job goes on.
"""

from __future__ import annotations

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native import system
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.state import Job, Stop, process_state
from gpu_vectorize._targets.cpu.native.words import Int, NativeFunction, Word

# Taking the GIL from a busy thread takes 5 ms, so this must be many times that.
_INTERVAL_MS = 100
# In units of `Op.cost`: some tens of microseconds.
_WORK_BETWEEN_POLLS = 1 << 20
# The words before a thread's scratch memory.
_POLL, _JOB = -1, -2


def write_poll(module: ll.Module) -> ll.Function:
    """`poll(job)` gives the reason to stop, or 0."""
    f = NativeFunction(module, "poll_signals", 1)
    job, b, clock = view(Job, f.arguments[0]), f.builder, f.array(2)
    stop = job.at("stop")
    with b.if_then(b.and_(stop.peek().eq(0), is_main_thread(f))):
        now, due = system.milliseconds(f, clock), job.next_poll
        with b.if_then(now >= due):
            job.next_poll = now + _INTERVAL_MS
        with b.if_then(b.and_(now >= due, due.ne(0))):
            has_released = job.python_thread.ne(0)
            with b.if_then(has_released):
                f.extern("PyEval_RestoreThread")(job.python_thread)
            with b.if_then((f.extern("PyErr_CheckSignals")() & 0xFFFF_FFFF).ne(0)):
                stop.atomic("xchg", Stop.RAISED)
            with b.if_then(has_released):
                f.extern("PyEval_SaveThread")()
    f.give(stop.peek())
    return f.function


def is_main_thread(f: NativeFunction) -> ll.Value:
    thread = f.extern("PyThread_get_thread_ident")() & system.THREAD_ID_MASK
    return thread.eq(process_state(f).main_thread)


def offer_poll(scratch: Word, poll: Word, job: Word) -> None:
    """Let tile functions poll. The scratch memory must have two spare words before it."""
    scratch[_POLL], scratch[_JOB] = poll, job


def offered_poll(scratch: Word) -> tuple[Word, Word]:
    """The function and the job that `offer_poll` has left."""
    return scratch[_POLL], scratch[_JOB]


class Countdown:
    """Makes a tile function poll whenever its loops have done a certain amount of work."""

    def __init__(self, f: NativeFunction, scratch: Word) -> None:
        self._f, self._scratch = f, scratch
        self._left = f.variable(_WORK_BETWEEN_POLLS)

    def spend(self, work: Int) -> None:
        f, left = self._f, self._left
        left.now -= work
        with f.seldom(left.now < 0):
            poll, job = offered_poll(self._scratch)
            with f.seldom(poll(job).ne(0)):
                f.give(1)  # as if a check had failed
            left.now = _WORK_BETWEEN_POLLS
