"""A sequence of launches as one array of words, which one native call walks."""

from __future__ import annotations

import array
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpu_vectorize._ir import Failure
from gpu_vectorize._targets.cpu.native.grid import Field, TilePlan
from gpu_vectorize._tensor.ir.launches import Place


class Header(IntEnum):
    """The first words of a program. Its steps follow, and then what they refer to."""

    ARGUMENTS = 0
    STEPS = 1
    THREADS = 2  # the most that any step is worth
    POOL = 3  # the function that runs a job on several threads, if THREADS is above 1
    UNLOCK = 4  # whether to release the GIL
    SCRATCH = 5  # bytes per thread
    OPERANDS = 6  # the most that any step has


class StepField(IntEnum):
    """The words of a step. A place is a base and an offset in bytes.

    The bases are the call's arguments, then the program's own address, and then zero.
    """

    PLAN = 0  # where its plan begins
    PLACES = 1  # where its operands' places begin
    FIRST_FAILURE = 2  # the failures of the steps before it


class Step(NamedTuple):
    plan: TilePlan
    operands: Sequence[Place | np.generic | int]
    failures: Sequence[Failure]


def encode_program(steps: Sequence[Step], arguments: int) -> array.array[int]:
    """The program, but for its pool."""
    words = array.array("q", bytes(8 * (len(Header) + len(steps) * len(StepField))))
    plans = [step.plan for step in steps]
    words[Header.ARGUMENTS], words[Header.STEPS] = arguments, len(steps)
    words[Header.THREADS] = max((plan.words[Field.THREADS] for plan in plans), default=1)
    words[Header.UNLOCK] = any(plan.is_long for plan in plans)
    words[Header.SCRATCH] = max((plan.scratch for plan in plans), default=0)
    words[Header.OPERANDS] = max((plan.words[Field.OPERANDS] for plan in plans), default=0)

    def place(operand: Place | np.generic | int) -> tuple[int, int]:
        if isinstance(operand, Place):
            return operand
        if isinstance(operand, int):
            return arguments + 1, operand
        words.frombytes(operand.tobytes().ljust(16, b"\0"))
        return arguments, 8 * (len(words) - 2)

    starts: dict[int, int] = {}  # a model's layers share their plans
    failures = 0
    for number, (plan, operands, raised) in enumerate(steps):
        if id(plan) not in starts:
            starts[id(plan)] = len(words)
            words.extend(plan.words)
        positions = [0] * (plan.words[Field.OPERANDS] - len(operands))  # that a plan has added
        places = [word for operand in (*operands, *positions) for word in place(operand)]
        at = len(Header) + number * len(StepField)
        words[at : at + len(StepField)] = array.array("q", (starts[id(plan)], len(words), failures))
        words.extend(places)
        failures += len(raised)
    return words
