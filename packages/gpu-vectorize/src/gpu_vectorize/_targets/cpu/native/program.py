"""A sequence of launches as one array of words, which one native call walks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_vectorize._ir import Failure
from gpu_vectorize._targets.cpu.native.grid import WORK_PER_THREAD, Grid, TilePlan
from gpu_vectorize._targets.cpu.native.records import encode
from gpu_vectorize._tensor.ir.launches import Immediate, Place
from gpu_vectorize._tensor.ir.sizes import Size, Symbolic, maximum
from gpu_vectorize._tensor.ir.templates import Template, template

Operand = Place | np.generic | Immediate | Size


class Step(NamedTuple):
    """The bases of its places are the call's arguments, then the `numbers`, and then zero."""

    grid: Grid
    places: Sequence[Place]
    first_failure: int  # how many failures the steps before it have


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


def assemble(launches: Sequence[PlannedLaunch], arguments: int) -> Program:
    """The program, but for its pool."""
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

    steps, failures = [], 0
    for plan, operands, raised in launches:
        positions = [0] * (plan.grid.operands - len(operands))  # which the tiler has added
        steps.append(Step(plan.grid, [place(x) for x in (*operands, *positions)], failures))
        failures += len(raised)
    plans = {id(x.plan): x.plan for x in launches}.values()  # a model's layers share theirs
    work = sum(x.plan.work for x in launches)
    return Program(
        arguments=arguments,
        threads=maximum(1, *(plan.grid.threads for plan in plans)),
        pool=0,
        unlocks=any(plan.may_loop for plan in plans) or work // WORK_PER_THREAD,
        scratch=maximum(0, *(plan.scratch for plan in plans)),
        operands=max((plan.grid.operands for plan in plans), default=0),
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
