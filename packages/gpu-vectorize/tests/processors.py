"""Processors whose code runs on this one, though it is shaped as another's."""

import dataclasses

from gpu_vectorize._targets.cpu import PROCESSORS
from gpu_vectorize._targets.cpu.processor import Processor, host


@dataclasses.dataclass(frozen=True)
class WideRegisters(Processor):
    """With the vectors and the register tiles of AVX-512. They are split into real registers."""

    vector_bits = 512
    registers = 32


WIDE = host() if host().is_arm else WideRegisters(*dataclasses.astuple(host()))


def without(*features):
    kept = (x for x in host().features.split(",") if not x.endswith(features))
    return dataclasses.replace(host(), features=",".join([*kept, *(f"-{x}" for x in features)]))


def integer_processors():
    """One for each way to multiply bytes that this processor has."""
    if host().is_arm:
        return [host(), without("dotprod")]
    found = [host(), WIDE, PROCESSORS["x86-64-v2"]]
    if host().has_dot_products:
        found.append(without("avxvnni", "avx512vnni"))
    if host().has("avx512f"):
        found.append(PROCESSORS["x86-64-v3"])
    return found
