"""Statements, calls and constants: a kernel gives what Python gives for each element."""

import collections
import dataclasses
import enum
import functools
import math

import numpy as np
import pytest

from gpu_vectorize import from_source, vectorize
from gpu_vectorize._ir import f32, i8, i64
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._python.syntax.text import parse_source
from gpu_vectorize._python.translate import translate

MIN, NAN = -(2**63), math.nan
NUMBERS = np.arange(-6, 31)

COEFFICIENTS = [1, -2, 3]
PRIMES = np.array([2, 3, 5, 7, 11])
GRID = np.arange(6).reshape(2, 3)
SETTINGS = {"scale": 3, "offsets": (1, 2)}
POINT = collections.namedtuple("Point", "x y")(4, [5, 6])
Level = enum.IntEnum("Level", "LOW HIGH")


def array(values, dtype=None):
    return np.array(values, dtype)


@pytest.mark.parametrize(
    ("source", "arguments", "expected"),
    [
        ("lambda a, b: a % b", ([-135, 7], [360, -2]), array([225, -1])),
        ("lambda a, b: a // b", ([-135, 7], [360, -2]), array([-1, -4])),
        ("lambda a, b: a // b", ([MIN, 7, 7], [-1, -1, 0]), array([MIN, -7, 0])),
        ("lambda a, b: a % b", ([MIN, 7, 7], [-1, -1, 0]), array([0, 0, 0])),
        ("lambda x: x ** -2.0", ([1, 2, 4],), array([1, 0.25, 0.0625])),
        ("lambda a, b: a >= b + 1", [array([2**60], "u8")] * 2, array([False])),
        ("lambda x: x + x", (array([100], "i1"),), array([-56], "i1")),
        ("lambda x, h: x * (2.0 * h)", (array([1, 2], "f4"), 1.0), array([2, 4], "f4")),
        ("lambda x: 10 if x > 10 else x", ([10.3, 9.5],), array([10.0, 9.5])),
        ("lambda a, b: max(a, b)", ([NAN, 1], [2, NAN]), array([NAN, 1])),
        ("lambda a, b: np.maximum(a, b)", ([NAN, 1], [2, NAN]), array([NAN, NAN])),
        ("lambda a, b: np.fmax(a, b)", ([NAN, 1], [2, NAN]), array([2.0, 1])),
        ("lambda a, b: 0.0 if b == 0 else a / b", (np.ones(64), np.zeros(64)), np.zeros(64)),
        # Python's functions keep a Python number weak, and NumPy's do not.
        ("lambda x: x * math.sqrt(4)", (array([1], "f4"),), array([2], "f4")),
        ("lambda x: x * np.sqrt(4)", (array([1], "f4"),), array([2], "f8")),
        ("lambda x, k: x * math.sqrt(k)", (array([1], "f4"), 4), array([2], "f4")),
        ("lambda x: math.sqrt(x)", (array([-1], "f4"),), array([NAN], "f4")),
        ("lambda x: x - math.floor(x)", (array([1.5], "f4"),), array([0.5], "f4")),
        ("lambda x: round(x)", ([0.5, 1.5, -2.5],), array([0, 2, -2])),
        ("lambda x: x * 10 ** -1", ([5],), array([0.5])),
        ("lambda x: x & (2 ** 64 - 1)", (array([5], "u8"),), array([5], "u8")),
        ("lambda x: x + 1.0 / 0", ([1.0],), array([math.inf])),
        ("lambda x: min(x, float('inf'))", (array([1], "f2"),), array([1], "f2")),
        ("lambda x: x + np.finfo(x.dtype).eps", (array([0], "f4"),), array([2**-23], "f4")),
        ("lambda x: x.dtype.type(3)", (array([0], "u2"),), array([3], "u2")),
        # A constant goes straight to the type that all the paths share.
        ("lambda x, y: y if x > 1 else x if x else 0.1", (array([0], "f4"), [1.0]), array([0.1])),
        ("lambda x: 100 if x < 0 else x", (array([5], "i1"),), array([5], "i1")),
        ("lambda x: 300 if x < 0 else x", (array([5, -5], "i1"),), array([5, 300])),
        ("lambda x, k: min(x, k - 1)", (array([5, 200], "u1"), 8), array([5, 7], "u1")),
        ("lambda x: x + 300 if x < 0 else x", (array([5], "i1"),), array([5], "i1")),
        ("lambda x: 2 ** x if x >= 0 else 0", ([3, -2],), array([8, 0])),
        ("lambda x, k: x < k", (array([5], "i1"), 300), array([True])),
        ("lambda x, k: x > k", (array([2**63], "u8"), -1), array([True])),
        ("lambda x: (5, 7)[x > 0]", ([0, 1],), array([5, 7])),
        ("lambda x: (not x) + (not x)", ([0],), array([2])),
        ("lambda x: (x > 0) + (x > 1)", ([2],), array([True])),
    ],
)
def test_answers(source, arguments, expected):
    with np.errstate(all="raise"):
        actual = from_source(source)(*arguments)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("body", "arguments", "error", "message"),
    [
        ("return 2 ** x", ([3, -2], 0), ValueError, "negative integer powers"),
        ("return x + 300", (array([1], "i1"), 0), OverflowError, "300 out of bounds for int8"),
        ("return x + k", (array([1], "i1"), 300), OverflowError, "out of bounds for int8"),
        ("return k if x else x", (array([1], "u1"), -1), OverflowError, "uint8"),
        ("return (1, 2)[x]", ([2], 0), IndexError, "<source>:2"),
        ("return sum(range(0, 5, x))", ([0], 0), ValueError, "must not be zero"),
        ("return max(range(x))", ([0], 0), ValueError, "empty"),
        ("return math.factorial(x)", ([21], 0), OverflowError, "int64"),
        ("return math.comb(x, 40)", ([80], 0), OverflowError, "int64"),
        ("return math.isqrt(x)", ([-1], 0), ValueError, "negative"),
        ("if x: y = 1\n return y", ([1, 0], 0), UnboundLocalError, "'y'.*<source>:3"),
        ("for i in range(x): pass\n return i", ([1, 0], 0), UnboundLocalError, "'i'"),
        ("if x: return 1", ([1, 0], 0), TypeError, "returned None"),
        ("y = 1 if x else None\n return y + 1", ([1, 0], 0), TypeError, "None"),
        ("assert x > 0, 'too small'\n return x", ([1, 0], 0), AssertionError, "too small"),
        ("if x: raise KeyError(f'bad {x}')\n return x", ([0, 1], 0), KeyError, "bad {x}"),
        ("raise NotImplementedError", ([0], 0), NotImplementedError, None),
    ],
)
def test_errors_at_run_time(body, arguments, error, message):
    with pytest.raises(error, match=message):
        from_source(f"def f(x, k):\n {body}")(*arguments)


def collatz(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def smallest_factor(n):
    for d in range(2, n):
        if n % d == 0:
            break
    else:
        return -1
    return d


def nested_jumps(n):
    total = 0
    for i in range(n):
        for j in range(i, -1, -2):
            if (i + j) % 3 == 0:
                continue
            if j > 12:
                break
            if i * j == 35:
                return -total
            total += j
        else:
            if i % 4:
                continue
            total += 100
    return total


def tuples(n):
    (a, b), *rest, c = (0, 1), n, 2, 3
    pair = a, b
    for _ in range(n):
        pair = pair[1], pair[0] + pair[1]
    return (*pair, *rest[::-1], c)[n % 5], len([*rest, 1])


def walrus(n):
    count = 0
    while (n := n // 2) > 0 and (odd := n % 2) >= 0:
        count += odd
    return count + n


def starts_as_none(n):
    best = None
    for i in range(n):
        if best is None or i * 7 % 11 > best:
            best = i * 7 % 11
    return -1 if best is None else best


def uses_the_turn_before(n):
    total = 0
    for i in range(n):
        if i:
            total += previous  # noqa: F821
        previous = i * n  # noqa: F841
    return total


def inner_functions(n):
    def scaled(x, by=n + 1, *more, shift=0):
        return x * by + sum(more) + shift + late

    late = 5
    twice = lambda f, x: f(f(x))  # noqa: E731
    return twice(scaled, 1) + scaled(n, 2, 3, 4, shift=n) + twice(lambda y: twice(abs, y), n)


def comprehensions(n):
    squares = [c * n**k for k, c in enumerate(COEFFICIENTS)]
    odd = sum(i * j for i in range(n) if i % 2 for j in range(i) if j != 3)
    return sum(squares), odd, any(n % p == 0 for p in PRIMES), all(i < 9 for i in range(n))


def constants(n):
    global PRIMES
    entry = PRIMES[n % 5] + PRIMES[-1] + GRID[n % 2, -(n % 3)] + COEFFICIENTS[n % 3]
    return entry * SETTINGS["scale"] + SETTINGS["offsets"][1] + POINT.y[n % 2] + Level.HIGH


def memberships(n):
    return n in (1, 5, 9), n not in PRIMES, n in {2, 4}, n in range(3, 20, 4), (n, 1) == (2, 1)


def iterators(n):
    total = 0
    for k, (p, i) in enumerate(zip(reversed(PRIMES), range(n), strict=False), 1):
        total += k * p * i
    for step in (1, n, 3):
        if step > 20:
            break
        total += step
    return total + min(n, 3, 7 - n) + max([n, 4]) + len(range(n, 40, 3))


def static_flags(n, mode="fast", scale=None):
    import math as m

    if mode == "slow" or scale is not None:
        print("never translated")
    with np.errstate(all="ignore"):
        result: int = m.gcd(n, 12)
    return 0 < result <= 4 < n or -n


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
def decorated(n, offset=1):
    return n + offset


@dataclasses.dataclass
class Line:
    slope: int

    def __call__(self, n):
        return self.at(n) + self.double

    def at(self, n):
        return self.slope * n

    @property
    def double(self):
        return 2 * self.slope


VECTORIZED = vectorize(collatz, otypes=[np.int16])
NUMPY_VECTORIZED = np.vectorize(smallest_factor)


def calls(n):
    return VECTORIZED(n) + NUMPY_VECTORIZED(n) + decorated(n, offset=n) + decorated(n=n)


@pytest.mark.parametrize(
    "function",
    [
        *(collatz, smallest_factor, nested_jumps, tuples, walrus, starts_as_none),
        *(uses_the_turn_before, inner_functions, comprehensions, constants, memberships),
        *(iterators, static_flags, decorated, calls, Line(3), Line(4).at, abs, np.negative),
        *(functools.partial(decorated, offset=5), functools.lru_cache(collatz)),
    ],
    ids=lambda function: getattr(function, "__name__", type(function).__name__),
)
def test_agrees_with_python(function):
    expected = np.array([function(n) for n in NUMBERS.tolist()])
    np.testing.assert_array_equal(np.transpose(vectorize(function)(NUMBERS)), expected)


def test_a_range_near_the_ends_of_int64_does_not_wrap():
    count = from_source("lambda a, b, step: sum(1 for i in range(a, b, step))")
    top = 2**63 - 1
    cases = [(top - 5, top, 3), (top, MIN, 1), (MIN, top, top), (top, MIN, MIN), (MIN + 4, MIN, -3)]
    assert count(*np.array(cases).T).tolist() == [len(range(*case)) for case in cases]


def test_a_hash_starts_from_a_constant_beyond_int64():
    def fnv(x):
        h = 0xCBF29CE484222325
        for shift in range(0, 64, 8):
            h = (h ^ (x >> shift) & 0xFF) * 0x100000001B3
        return h

    x = np.array([0, 1, 2**64 - 1], "u8")
    np.testing.assert_array_equal(vectorize(fnv)(x), fnv(x), strict=True)


def test_a_variable_that_is_never_read_again_cannot_overflow():
    def f(x):
        t = 300
        for _ in range(2):
            t = x
            x = t + 1
        return x

    assert vectorize(f)(array([1], "i1")).tolist() == [3]


def test_a_variable_never_narrows_in_a_loop():
    def f(small, single, double):
        a, b = small, 0.5
        for i in range(2):
            b = a if i else double
            a = single
        return b

    arguments = array([1], "u2"), array([1], "f4"), array([1.0])
    assert vectorize(f)(*arguments).dtype == np.float64


def test_otypes_take_each_path_directly():
    f = from_source("lambda x: -1 if x > 5 else x", otypes=[np.int64])
    assert f(array([1, 9], "u1")).tolist() == [1, -1]


def opcodes(source, *kinds, **options):
    kernel = simplify(translate(parse_source(source), kinds, **options).kernel)
    return [op.opcode for op in kernel.walk() if op.opcode != "const"]


@pytest.mark.parametrize(
    ("source", "kind", "expected"),
    [
        ("lambda x: x // 8", i64, ["shr"]),
        ("lambda x: x % 8", i64, ["and"]),
        ("lambda x: x ** 2", f32, ["mul"]),
        ("lambda x: max(x, x + 1)", i8, ["add", "gt", "select"]),
        ("lambda x: 0 < x < 5", f32, ["gt", "lt", "and"]),
    ],
)
def test_simple_code_gives_simple_ir(source, kind, expected):
    assert len(opcodes(source, kind)) == len(expected)
    assert opcodes(source, kind)[-1] == expected[-1]


def test_a_counter_that_is_known_to_fit_is_not_checked():
    source = "def f(x):\n for i in range(100):\n  x = x + i\n return x"
    assert opcodes(source, i8) == ["while", "lt", "add", "cast", "add"]


def test_fastmath_marks_the_arithmetic_of_the_user_and_no_other():
    kernel = translate(parse_source("lambda x: x * x // 3.0"), [f32], fastmath=True).kernel
    assert [op.opcode for op in kernel.walk() if op.attribute == "fast"] == ["mul"]
