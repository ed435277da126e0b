"""What PTX's arithmetic instructions compute, after the PTX ISA, on arrays with an entry a thread.

LLVM has no part in this, so a fault in its optimiser or back end cannot cancel out.
"""

import ctypes
import ctypes.util
import functools

import numpy as np

from ptx_syntax import DTYPES

_U32, _BOOL = DTYPES["u32"], DTYPES["pred"]
_LIBM = ctypes.CDLL(ctypes.util.find_library("m") or "ucrtbase")


@functools.cache
def host_math(name, dtype, arity):
    """The C library's function of this name, on arrays."""
    scalar = np.ctypeslib.as_ctypes_type(dtype)
    name = name if hasattr(_LIBM, name) else f"_{name}"  # Windows has `_hypotf`
    function = np.frompyfunc(ctypes.CFUNCTYPE(scalar, *[scalar] * arity)((name, _LIBM)), arity, 1)
    return lambda *operands: function(*operands).astype(dtype)


def _unsigned(x):
    return x.view(f"u{x.itemsize}")


def _widened(x):
    """With twice the bits. 128 bits take Python's integers."""
    return x.astype(object if x.itemsize == 8 else f"{x.dtype.kind}{2 * x.itemsize}")


def _multiply_high(x, y):
    return (_widened(x) * _widened(y) >> 8 * x.itemsize).astype(x.dtype)


def _multiply_wide(x, y):
    return _widened(x) * _widened(y)


def _fma(x, y, z):
    # A product of halves is exact in a double, and too short for the sum to round twice.
    wide = np.dtype(np.float32 if x.itemsize == 4 else np.float64)
    return host_math("fmaf" if x.itemsize == 4 else "fma", wide, 3)(x, y, z).astype(x.dtype)


def _divide(x, y):
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _extreme(choose, join_signs):
    """Of two zeros, the negative one is less."""
    return lambda x, y: np.where(
        x == y, join_signs(_unsigned(x), _unsigned(y)).view(x.dtype), choose(x, y)
    )


def _count(x, count):
    """A count past the width shifts every bit out, as in NumPy."""
    return np.minimum(count, 64).astype(x.dtype)


def _low_bits(x, count):
    return ~(~np.zeros_like(x) << _count(x, count))


def _extract_field(x, start, length):
    length = np.minimum(length & 255, 8 * x.itemsize)
    spare = _count(x, 8 * x.itemsize - length)
    return np.where(length == 0, 0, x >> _count(x, start & 255) << spare >> spare)


def _insert_field(field, x, start, length):
    start = _count(x, start & 255)
    mask = _low_bits(x, length & 255) << start
    return x & ~mask | field << start & mask


def _joined(low, high):
    return _widened(high) << 32 | low


def _permute_bytes(low, high, selectors):
    result = 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = _joined(low, high) >> 8 * (selector & 7) & 255
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result.astype(_U32)


def _leading_zeros(x):
    for distance in (1, 2, 4, 8, 16, 32):
        x = x | x >> distance
    return np.bitwise_count(~x).astype(_U32)


def _reverse_bits(x):
    bits = np.unpackbits(np.ascontiguousarray(x).view(np.uint8)).reshape(len(x), -1)
    return np.packbits(bits[:, ::-1]).view(x.dtype)


def _either_nan(x, y):
    return (x != x) | (y != y)


_ORDERED = {
    "eq": np.equal,
    "ne": lambda x, y: (x < y) | (x > y),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_COMPARISONS = {
    **_ORDERED,
    **{f"{k}u": lambda x, y, f=f: f(x, y) | _either_nan(x, y) for k, f in _ORDERED.items()},
    "nan": _either_nan,
    "num": lambda x, y: ~_either_nan(x, y),
}

# A letter per source: `t` has the instruction's type, `w` twice its bits, `u` is u32, `p` is pred.
_INSTRUCTIONS = {
    "add": ("tt", np.add),
    "sub": ("tt", np.subtract),
    "mul": ("tt", np.multiply),
    "mul.lo": ("tt", np.multiply),
    "mul.hi": ("tt", _multiply_high),
    "mul.wide": ("tt", _multiply_wide),
    "mad.lo": ("ttt", lambda x, y, z: x * y + z),
    "mad.wide": ("ttw", lambda x, y, z: _multiply_wide(x, y) + z),
    "fma": ("ttt", _fma),
    "div": ("tt", _divide),
    "rem": ("tt", np.fmod),
    "rcp": ("t", np.reciprocal),
    "sqrt": ("t", np.sqrt),
    "neg": ("t", np.negative),
    "abs": ("t", np.abs),
    "copysign": ("tt", lambda sign, x: np.copysign(x, sign)),
    "min": ("tt", _extreme(np.fmin, np.bitwise_or)),
    "max": ("tt", _extreme(np.fmax, np.bitwise_and)),
    "min.NaN": ("tt", _extreme(np.minimum, np.bitwise_or)),
    "max.NaN": ("tt", _extreme(np.maximum, np.bitwise_and)),
    "min.relu": ("tt", lambda x, y: np.maximum(np.minimum(x, y), 0)),
    "max.relu": ("tt", lambda x, y: np.maximum(np.maximum(x, y), 0)),
    "and": ("tt", np.bitwise_and),
    "or": ("tt", np.bitwise_or),
    "xor": ("tt", np.bitwise_xor),
    "not": ("t", np.invert),
    "shl": ("tu", lambda x, count: x << _count(x, count)),
    "shr": ("tu", lambda x, count: x >> _count(x, count)),
    "shf.l.wrap": ("ttu", lambda x, y, n: (_joined(x, y) << (n & 31) >> 32).astype(_U32)),
    "shf.r.wrap": ("ttu", lambda x, y, n: (_joined(x, y) >> (n & 31)).astype(_U32)),
    "bfe": ("tuu", _extract_field),
    "bfi": ("ttuu", _insert_field),
    "prmt": ("ttt", _permute_bytes),
    "popc": ("t", lambda x: np.bitwise_count(x).astype(_U32)),
    "clz": ("t", _leading_zeros),
    "brev": ("t", _reverse_bits),
    "selp": ("ttp", lambda x, y, condition: np.where(condition, x, y)),
    "mov": ("t", lambda x: x),
    "cvta.global": ("t", lambda x: x),
    "cvta.to.global": ("t", lambda x: x),
    **{f"setp.{name}": ("tt", compare) for name, compare in _COMPARISONS.items()},
}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _saturated(x, to):
    limits, wide = np.iinfo(to), x.astype(np.float64)
    inside = np.where(wide <= limits.min, to.type(limits.min), wide.astype(to))
    inside = np.where(wide >= limits.max, to.type(limits.max), inside)
    of_nan = 1 << limits.bits - 1 if 8 in (x.itemsize, to.itemsize) else 0
    return np.where(x != x, np.array(of_nan, np.uint64).astype(to), inside)


def _conversion(modifiers, to, source):
    if to == "f16x2":
        half = lambda x: _unsigned(x.astype(np.float16)).astype(_U32)  # noqa: E731
        return [DTYPES[source]] * 2, lambda high, low: half(high) << 16 | half(low)
    to, source = DTYPES[to], DTYPES[source]
    if not modifiers:
        return [source], lambda x: x.astype(to)
    (whole,) = map(_TO_INTEGER.__getitem__, modifiers)
    return [source], whole if to.kind == "f" else lambda x: _saturated(whole(x), to)


def _on_pairs(function):
    """The same on both halves of each 32-bit word."""

    def halves(word):
        return np.ascontiguousarray(word).view(np.float16)

    return lambda *words: function(*map(halves, np.broadcast_arrays(*words))).view(_U32)


@functools.cache
def semantics(opcode, modifiers, types):
    """The dtype of each source, and the function from the sources to the result."""
    modifiers = [each for each in modifiers if each != "rn"]  # which is how NumPy rounds
    if opcode == "cvt":
        return _conversion(modifiers, *types)
    name = ".".join([opcode, *modifiers])
    if name not in _INSTRUCTIONS:
        raise NotImplementedError(f"the emulator lacks the instruction {name}")
    (letters, function), (type_,) = _INSTRUCTIONS[name], types
    own = DTYPES[type_]
    dtypes = {"t": own, "u": _U32, "p": _BOOL}
    sources = [dtypes.get(each) or _widened(np.zeros(0, own)).dtype for each in letters]
    return sources, _on_pairs(function) if type_ == "f16x2" else function
