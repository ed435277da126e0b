"""Bernoulli trials from the Mersenne Twister MT19937, a vector of words at a time.

Laid end to end, the generator's states are one sequence in which
`x[k + 624] = x[k + 397] ^ twist(x[k], x[k + 1])`. No word depends on the 226 before it, so the
sequence can be extended by whole vectors. A trial tempers two words, and compares their low 53 bits
with the probability.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir as ll
from numpy.typing import NDArray

from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.values import I32, I64, like

STATE_WORDS, _MIDDLE = 624, 397
_LANES, _WORD_BYTES, _FRACTION_BITS = 16, 4, 53
_WORDS = ll.VectorType(I32, _LANES)
# Each round's words fit the second-level cache.
_TRIALS_PER_ROUND = 96 * STATE_WORDS


def draw_trials(
    state: NDArray[np.uint32], used: int, probability: float, out: NDArray[np.bool_]
) -> int:
    """Fill the vector `out` and advance `state`. `used`, like the result, counts spent words."""
    words = np.empty(STATE_WORDS + 2 * _TRIALS_PER_ROUND, np.uint32)
    trials = np.empty(_TRIALS_PER_ROUND, np.bool_)
    limit = math.ceil(probability * 2**_FRACTION_BITS)
    for start in range(0, out.size, trials.size):
        count = min(trials.size, out.size - start)
        words[:STATE_WORDS] = state
        states = -(-2 * count // STATE_WORDS)
        _native()(words.ctypes.data, states * STATE_WORDS, used, limit, trials.ctypes.data)
        out[start : start + count] = trials[:count]
        passed, last = divmod(used + 2 * count - 1, STATE_WORDS)
        state[:], used = words[passed * STATE_WORDS :][:STATE_WORDS], last + 1
    return used


@functools.cache
def _native() -> Callable[..., object]:
    code = runtime_code(Recipe("twister", _write_draw))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 5)(code["draw"])


def _write_draw() -> ll.Module:
    """Extend the sequence by `count` words, and make trials of as many after the first `used`."""
    f = NativeFunction(ll.Module(), "draw", 5)
    (words, count, used, limit, trials), b = f.arguments, f.builder

    def load(index: Word) -> ll.Value:
        return b.load((words + index * _WORD_BYTES).pointer, typ=_WORDS, align=_WORD_BYTES)

    with f.for_(0, count, _LANES) as k:
        new = b.xor(load(k + _MIDDLE), _twist(b, load(k), load(k + 1)))
        b.store(new, (words + (k + STATE_WORDS) * _WORD_BYTES).pointer, align=_WORD_BYTES)
    with f.for_(0, count, _LANES) as k:
        tempered = _temper(b, load(used + k))
        # The first word of each pair is the high one.
        swapped = values.shuffle(b, tempered, tempered, (lane ^ 1 for lane in range(_LANES)))
        pairs = b.bitcast(swapped, ll.VectorType(I64, _LANES // 2))
        fractions = b.and_(pairs, like(pairs, 2**_FRACTION_BITS - 1))
        hits = b.icmp_signed("<", fractions, values.splat(b, limit.value, _LANES // 2))
        flags = b.zext(hits, ll.VectorType(ll.IntType(8), _LANES // 2))
        b.store(flags, (trials + k // 2).pointer, align=1)
    f.give()
    return f.function.module


def _twist(b: ll.IRBuilder, x: ll.Value, following: ll.Value) -> ll.Value:
    y = b.or_(b.and_(x, like(x, 0x80000000)), b.and_(following, like(x, 0x7FFFFFFF)))
    is_odd = b.neg(b.and_(y, like(y, 1)))
    return b.xor(b.lshr(y, like(y, 1)), b.and_(is_odd, like(y, 0x9908B0DF)))


def _temper(b: ll.IRBuilder, y: ll.Value) -> ll.Value:
    y = b.xor(y, b.lshr(y, like(y, 11)))
    y = b.xor(y, b.and_(b.shl(y, like(y, 7)), like(y, 0x9D2C5680)))
    y = b.xor(y, b.and_(b.shl(y, like(y, 15)), like(y, 0xEFC60000)))
    return b.xor(y, b.lshr(y, like(y, 18)))
