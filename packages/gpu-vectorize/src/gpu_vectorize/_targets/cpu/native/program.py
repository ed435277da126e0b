"""A sequence of launches as one array of words, which one native call walks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_vectorize._ir import Failure
from gpu_vectorize._targets.cpu.native.grid import WORK_PER_THREAD, Grid, TilePlan
from gpu_vectorize._targets.cpu.native.records import encode
from gpu_vectorize._tensor.ir.launches import Immediate, Place
from gpu_vectorize._tensor.ir.sizes import Size, Symbolic, maximum
from gpu_vectorize._tensor.ir.templates import Template, template

Operand = Place | np.generic | Immediate | Size
_NO_GRID: Any = ()


class Step(NamedTuple):
    """The bases of its places are the call's arguments, then the `numbers`, and then zero.

    A loop has no grid. It runs its `body` on the places, which advance after each iteration.
    """

    grid: Grid
    places: Sequence[Place]
    first_failure: int  # how many failures the steps before it have
    iterations: Size = 0
    advances: Sequence[Size] = ()
    body: Sequence[Program] = ()


class Program(NamedTuple):
    arguments: int
    threads: Size  # the most that any step is worth
    pool: int  # the function that runs a job on several threads
    unlocks: Size  # the GIL is released unless this is zero
    scratch: Size  # bytes per thread
    operands: int  # the most that any step has
    step_count: int
    steps: Sequence[Step]
    numbers: Sequence[Size]  # the scalars that are passed by value, in two words each


class PlannedLaunch(NamedTuple):
    plan: TilePlan
    operands: Sequence[Operand]
    failures: Sequence[Failure]


class PlannedLoop(NamedTuple):
    iterations: Size
    operands: Sequence[Operand]
    advances: Sequence[Size]
    body: Sequence[PlannedLaunch | PlannedLoop]


def launches_in(steps: Sequence[PlannedLaunch | PlannedLoop]) -> list[PlannedLaunch]:
    """In order, with those of each loop's body once."""
    nested = (launches_in(x.body) if isinstance(x, PlannedLoop) else [x] for x in steps)
    return [launch for launches in nested for launch in launches]


def _work(steps: Sequence[PlannedLaunch | PlannedLoop]) -> Size:
    return sum(
        x.iterations * _work(x.body) if isinstance(x, PlannedLoop) else x.plan.work for x in steps
    )


def assemble(
    planned: Sequence[PlannedLaunch | PlannedLoop], arguments: int, failures: int = 0
) -> Program:
    """The program, but for its pool. That of a loop's body follows so many `failures`."""
    numbers: list[Size] = []

    def place(operand: Operand) -> Place:
        if isinstance(operand, Place):
            return operand
        if isinstance(operand, Immediate):
            numbers.extend([operand.size, 0])
        elif isinstance(operand, np.generic):
            numbers.extend(np.frombuffer(operand.tobytes().ljust(16, b"\0"), np.int64).tolist())
        else:
            return Place(arguments + 1, operand)
        return Place(arguments, 8 * (len(numbers) - 2))

    steps, most_operands = [], 0
    for each in planned:
        if isinstance(each, PlannedLoop):
            body = assemble(each.body, len(each.operands), failures)
            places = [place(x) for x in each.operands]
            steps.append(Step(_NO_GRID, places, failures, each.iterations, each.advances, [body]))
        else:
            grid = each.plan.grid
            positions = [0] * (grid.operands - len(each.operands))  # which the tiler has added
            steps.append(Step(grid, [place(x) for x in (*each.operands, *positions)], failures))
        failures += sum(len(launch.failures) for launch in launches_in([each]))
        most_operands = max(most_operands, len(steps[-1].places))
    plans = {id(x.plan): x.plan for x in launches_in(planned)}.values()  # layers share theirs
    work = _work(planned)
    return Program(
        arguments=arguments,
        threads=maximum(1, *(plan.grid.threads for plan in plans)),
        pool=0,
        unlocks=any(plan.may_loop for plan in plans) or work // WORK_PER_THREAD,
        scratch=maximum(0, *(plan.scratch for plan in plans)),
        operands=most_operands,
        step_count=len(steps),
        steps=steps,
        numbers=numbers,
    )


def program_words(program: Program) -> Template[NDArray[np.int64]]:
    """Encode once. A call's numbers then only fill the words that hold a symbolic size."""
    words = encode(program)
    slots = [n for n, word in enumerate(words) if type(word) is Symbolic]
    sizes = {size: n for n, size in enumerate(dict.fromkeys(words[slot] for slot in slots))}
    fixed = np.array([0 if type(word) is Symbolic else word for word in words], np.int64)
    if not slots:
        return template(fixed)
    places, picks = np.array(slots), np.array([sizes[words[slot]] for slot in slots])
    evaluate = template(tuple(sizes))

    def fill(numbers: Sequence[int]) -> NDArray[np.int64]:
        filled = fixed.copy()
        filled[places] = np.array(evaluate(numbers), np.int64)[picks]
        return filled

    return fill
