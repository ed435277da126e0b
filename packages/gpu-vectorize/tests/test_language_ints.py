"""Python's own ints and bools inside a kernel. Python itself is the oracle."""

import math

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from gpu_vectorize import from_source
from gpu_vectorize._ir import ArrayType, type_named
from gpu_vectorize._passes.simplify import simplify
from language_runs import kernel_of

EDGES = [0, 1, -1, 2, 7, -100, 63, 64, 2**31, 3037000500, 2**62, -(2**62), 2**63 - 1, -(2**63)]


def both(body, parameters="a", **options):
    lines = "".join(f" {line}\n" for line in body.strip("\n").splitlines())
    source = f"def f({parameters}):\n{lines}"
    exec(source, scope := {"np": np, "math": math})
    return from_source(source, **options), scope["f"]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ArithmeticError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize(
    "expression",
    [
        "a + b", "a - b", "a * b", "a * 3", "-a", "abs(a)", "~a", "a // b", "a % b", "a % -3",
        "divmod(a, b)[0]", "a << b % 200 - 3", "a >> b", "a ** (b % 70)", "a ** 3", "2 ** (b % 70)",
        "round(a, -2)", "round(a % 1000 * 50, -2)",
        "math.lcm(a, b)", "math.gcd(a, b)", "math.prod((a, b, 2))", "(a > 0) + (b > 0) << 62",
    ],
)  # fmt: skip
def test_an_operator_gives_pythons_answer_or_raises(expression):
    kernel, python = both(f"a, b = int(a), int(b)\nreturn {expression}", "a, b")
    for a in EDGES:
        for b in EDGES:
            expected = outcome(python, a, b)
            if isinstance(expected, int) and not -(2**63) <= expected < 2**63:
                expected = OverflowError
            found = outcome(kernel, [a, a], [b, b])
            if "prod" not in expression or -(2**63) <= a * b < 2**63:
                assert (found if isinstance(found, type) else found[1]) == expected, (a, b)


@pytest.mark.parametrize(
    "body",
    [
        "h = 5381\nfor v in a: h = h * 33 + int(v)\nreturn h & 0xFFFFFFFF",
        "h = 1\nfor v in a: h = (h * 6364136223846793005 + int(v)) % 2**32\nreturn h",
        "h = 1\nfor v in a: h = h * 1103515245 + int(v)\nreturn h >> 16 & 0x7FFF",
        "return int(a[0]) ** 40 & (1 << len(a) % 50) - 1",
        "h = 14695981039346656037\nfor v in a: h = (h ^ int(v)) * 1099511628211 % 2**64\nreturn h",
        """
z = int(np.int32(a[0]))
for _ in range(3):
    z = z + 0x9E3779B97F4A7C15 & 2**64 - 1
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & 2**64 - 1
return z % len(a) + (z > 2**63) + int(z / 2**64 * 1000) + z // 2**40
""",
    ],
)
def test_an_int_may_overflow_if_only_its_low_bits_are_used(body):
    kernel, python = both(body, signature="(n)->()")
    rows = np.random.default_rng(0).integers(0, 256, (70, 40), "u1")
    assert kernel(rows).tolist() == [*map(python, rows)]


@pytest.mark.parametrize(
    "body",
    [
        "p = 1\nfor k in range(1, len(a)): p *= k\nreturn 1 / p",
        "p = 1\nfor k in range(1, len(a)): p *= k\nreturn p % 1000",
        "p = 1\nfor k in range(1, len(a)): p *= k\nreturn p >> 60 & 0xFF",
        "w = [1]\nfor _ in a: w[0] *= 10\nreturn w[0]",
        "return sum(2**62 for _ in a)",
        "t = 0\nfor i in range(len(a)):\n for j in range(i): t += 2**55\nreturn t",
        "return int(a[0] * 1e30)",
        "return math.floor(a[0] * math.inf)",
        "out = np.zeros_like(a)\nout[0] = int(a[0]) + 300\nreturn out[0]",
        "out = np.zeros_like(a)\nout[:2] = 1, len(a) * 10\nreturn out[0]",
        "out = np.zeros(1, np.int8)\nout.fill(a.sum() * 9)\nreturn out[0]",
        "return np.array([i * 10 for i in range(len(a))], np.uint8).sum()",
        "return np.uint8(float(a[0]) * 300)",
    ],
)
def test_an_int_that_does_not_fit_raises(body):
    with pytest.raises(OverflowError):
        both(body, signature="(n)->()")[0](np.ones(30, "u1"))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u8", "f4"])
@pytest.mark.parametrize(
    "body",
    [
        "return sum(a.tolist()) * 1000, a.reshape(2, 2).tolist()[1][0] * 1000",
        "return a.item(1) * 1000 - a[0].item(), int(a[0]) - 1000, round(a[1]) * math.ceil(a[1])",
        "return math.isnan(a[0]) + math.isfinite(a[1]) + math.isclose(a[0], 1), -math.isinf(a[0])",
        "return float(a[0]) * np.float32(0.1), math.frexp(a[0])[1] << 40, int(a[0]) + a[1]",
        "best = -1\nfor v in a:\n if v > best: best = v\nreturn best, best",
        "least = 10**9\nfor v in a: least = min(least, v)\nreturn least, max(-1, a[0])",
        "for v in a:\n if v > 125: return v, 0\nreturn -1000, len(a) * 100 if a[0] else a[1]",
        "n = int(a[2])\nwhile n >= 0: n -= 2\nreturn n, int(a[2]) - int(a[0])",
        "n = most = 0\nfor _ in range(300):\n n += 1\n most = max(n, a[0])\nreturn most, n",
        "w = [-1] * 3\nw[1] = a[0]\nreturn w[0], w[1]",
    ],
)
def test_pythons_functions_and_sentinels_give_pythons_values(body, dtype):
    row = np.array([100, 120, 3, 127], dtype)
    with np.errstate(all="ignore"):
        expected = both(body)[1](row)
    signature = "(n)->" + ",".join(["()"] * len(expected))
    found = both(body, signature=signature)[0](row)
    assert [x.item() for x in found] == [np.asarray(x).item() for x in expected]


def test_a_sentinel_may_need_all_64_bits():
    body = "least = 2**64 - 1\nfor v in a: least = min(least, v)\nreturn least"
    assert both(body, signature="(n)->()")[0](np.uint8([200, 100])) == 100


def test_a_python_int_that_fits_takes_the_narrow_type():
    body = "best = total = 0\nfor v in a:\n best = max(best, v)\n total += v\nreturn best, total"
    found = both(body, signature="(n)->(),()")[0](np.uint8([200, 100]))
    assert [*map(repr, found)] == ["np.uint8(200)", "np.uint8(44)"]


def test_a_branch_that_is_not_taken_cannot_overflow():
    kernel, _ = both("n = int(a)\nreturn n * n if abs(a) < 100 else 0")
    assert kernel([5, 2**62] * 20).tolist() == [25, 0] * 20


@pytest.mark.parametrize(
    ("body", "longest"),
    [
        ("n = 0\nfor v in a:\n if v > 3: n += 1\nreturn n", 2**56),
        ("n, x = 0, a[0] * 1.0\nwhile x > 1:\n x /= 2\n n += 2\nreturn n", 2**56),
        ("n = 0\nfor u in a:\n for v in a:\n  n += int(u > v)\nreturn n", 2**56),
        ("i = len(a)\nwhile i > 0 and a[i - 1] > 0: i -= 1\nreturn i", 2**56),
        ("t = 0\nfor v in a: t += int(v) * int(v)\nreturn t", 2**30),
        ("t = 0\nfor i in range(0, len(a), 2): t += i\nreturn t", 2**31),
        (
            "t, n = 0, len(a)\nfor i in range(n):\n for j in range(i): t += i * n + j\nreturn t",
            2**15,
        ),
    ],
)
def test_ranges_prove_that_ordinary_loops_need_no_check(body, longest):
    source = "def f(a):\n " + body.replace("\n", "\n ")
    kernel = kernel_of(source, [ArrayType(type_named("int16"), 1, shared=True)])

    def can_overflow(longest):
        return any(x.exception is OverflowError for x in simplify(kernel, longest=longest).failures)

    assert not can_overflow(longest)
    assert can_overflow(2**56) == (longest < 2**56)


@st.composite
def int_programs(draw):
    """Loops that accumulate Python ints. Each value that is computed is also used whole."""

    def term(names):
        atom = st.sampled_from([*names, "1", "-3", "2**20", "2**55", "len(a)"])
        forms = [
            "{}",
            "{}",
            "{} * {}",
            "{} - {}",
            "abs({})",
            "({} >> 3)",
            "{} % 7",
            "({} & 2**40 - 1)",
        ]
        return draw(st.sampled_from([*forms, "max({}, {})", "{} // 5", "-{}"])).format(
            f"({draw(atom)})", f"({draw(atom)})"
        )

    def block(depth, names):
        kind, name = draw(st.integers(0, 3 if depth else 0)), draw(st.sampled_from("st"))
        counter = f"i{depth}"
        if kind == 0:
            return [f"{name} = seen({name} {draw(st.sampled_from('++-*^'))} seen({term(names)}))"]
        if kind == 1:
            head = f"if a[seen({term(names[2:])}) % len(a)] > 0:"
            return [head, *indented(block(depth - 1, names))]
        span = draw(st.sampled_from(["len(a)", "3", "1, len(a), 2", "len(a) - 1, -1, -1"]))
        inner = [*names, counter, f"int(a[{counter}])"]
        body = block(depth - 1, inner) + block(0, inner) * (kind - 2)
        return [f"for {counter} in range({span}):", *indented(body)]

    def indented(lines):
        return [f" {line}" for line in lines]

    names = ["s", "t", "int(a[0])"]
    return "\n".join(["s, t = 1, int(a[1])", *block(3, names), *block(2, names), "return s, t"])


@settings(max_examples=settings.default.max_examples // 2)
@given(int_programs(), st.sampled_from(["u1", "i2", "i4", "i8"]), st.sampled_from([3, 12]))
def test_generated_loops_are_right_or_raise(body, dtype, length):
    """The kernel may raise only where Python's ints leave int64, and is otherwise right."""
    note(body)

    def seen(x):
        is_large.append(not -(2**63) <= x < 2**63)
        if abs(x) > 2**5000:
            raise OverflowError
        return x

    kernel, python = both(body.replace("seen", ""), signature="(n)->(),()")[0], both(body)[1]
    python.__globals__["seen"], limits = seen, np.iinfo(dtype)
    random = np.random.default_rng(0)
    for row in random.choice(np.array([limits.min, limits.max, 1, 2], dtype), (4, length)):
        is_large = []
        expected, found = outcome(python, row), outcome(kernel, row)
        if found is OverflowError or expected is OverflowError:
            assert any(is_large)
        else:
            assert tuple(x.item() for x in found) == expected
