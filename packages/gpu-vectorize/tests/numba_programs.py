"""Hypothesis strategies for programs that numba compiles, as source text.

They avoid what numba leaves undefined: a shift past the width, and a float too large for its cast.
"""

from hypothesis import strategies as st

LITERALS = ["1", "2", "7", "-3", "100", "300", "0.5", "0.1", "2.0", "True"]
OPERATORS = ["+", "-", "*", "+", "-", "*", "/", "//", "%", "<", ">=", "=="]
BITS = ["{} & {}", "{} | {}", "{} ^ {}", "{} << 3", "{} >> 2", "~{}"]
UNARY = [
    "-{}", "abs({})", "{} ** 2", "{} ** 3", "float({} * 1)", "np.float32({})", "np.abs({})",
    "math.sqrt(abs({}))", "np.sqrt(np.abs({}))", "np.square({})", "math.fabs({})",
    "np.sign(np.float32({}))",  # numba takes a large unsigned integer for a negative one
]  # fmt: skip
BINARY = ["min", "max", "np.minimum", "np.add", "np.multiply", "math.copysign"]
OF_ARRAYS = ["-{}", "{} ** 2", "np.abs({})", "np.sqrt(np.abs({}))", "np.maximum({}, {})"]


class _Writer:
    def __init__(self, draw, has_integers):
        self.draw, self.has_integers = draw, has_integers

    def pick(self, options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def fill(self, form, make):
        return "(" + form.format(*(make() for _ in range(form.count("{}")))) + ")"

    def integer(self, depth):
        if depth <= 0:
            return self.pick(["n", "x"] if self.has_integers else ["n"])
        form = self.pick([*BITS, "{} + {}", "{} * {}", "int({})", "{} + 1", "({} > 2)"])
        return self.fill(form, lambda: self.integer(depth - 1))

    def varying(self, depth):
        """An expression that is not a constant."""
        if depth <= 0:
            return self.pick(["x", "y", "a", "b"])

        def sub():
            return self.varying(depth - self.pick([1, 2]))

        def other():
            return f"({self.pick(LITERALS)})" if self.pick([0, 1]) else sub()

        forms = [
            *[lambda: f"({sub()} {self.pick(OPERATORS)} {other()})"] * 3,
            lambda: f"({other()} {self.pick(OPERATORS)} {sub()})",
            *[lambda: self.fill(self.pick(UNARY), sub)] * 2,
            lambda: f"{self.pick(BINARY)}({sub()}, {other()})",
            lambda: f"({sub()} if {self.test()} else {other()})",
            lambda: self.integer(2),
        ]
        return self.pick(forms)()

    def test(self):
        return f"{self.pick('xyn')} {self.pick(['<', '>', '!='])} {self.pick(['y', '2', '0.5'])}"

    def statement(self, depth):
        name = self.pick("ab")
        kind = self.pick(["=", "+=", "*=", *["if", "for"] * (depth > 0)])
        if kind not in ("if", "for"):
            return [f"{name} {kind} {self.varying(2)}"]
        head = f"if {self.test()}:" if kind == "if" else "for i in range(np.int64(n)):"
        return [head, *(f"    {line}" for line in self.statement(depth - 1))]

    def array(self, depth):
        if depth <= 0:
            return self.pick("xy")
        operator = self.pick(["+", "-", "*", "/"])
        forms = [f"{{}} {operator} {{}}", f"{{}} {operator} ({self.pick(LITERALS[:-1])})"]
        return self.fill(self.pick([*forms * 3, *OF_ARRAYS]), lambda: self.array(depth - 1))


@st.composite
def scalar_programs(draw, has_integers):
    """`f(x, y, n)` for a small count `n`. `has_integers` says that `x` is an integer."""
    writer = _Writer(draw, has_integers)
    lines = ["a = x", f"b = {writer.pick(['y', '0', '0.0'])}"]
    lines += [line for _ in range(writer.pick([0, 1, 2])) for line in writer.statement(2)]
    lines.append("return " + ", ".join(["a", "b", *(writer.varying(3) for _ in range(3))]))
    return "def f(x, y, n):\n" + "".join(f"    {line}\n" for line in lines)


@st.composite
def array_programs(draw):
    """`f(x, y)`, from two vectors to a third."""
    writer = _Writer(draw, False)
    return f"def f(x, y):\n    x = {writer.array(1)}\n    return {writer.array(3)}\n"
