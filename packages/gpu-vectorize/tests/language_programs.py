"""A Hypothesis strategy for whole programs, as source text.

A program is `f(x, y, n)` and perhaps a helper `g`. `x` has a NumPy type, and `n` is a small count.
Every test involves `x`, so none is decided before the run. Types are not considered here:
`language_reference` replaces the operations that NumPy refuses.
"""

from hypothesis import strategies as st

OPERATORS = ["+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>"]
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]
SMALL = ["1", "0", "2", "3", "7", "0.5", "0.1", "2.5", "100"]
LITERALS = [
    *SMALL,
    "-1",
    "-3",
    "8",
    "300",
    "40000",
    "-0.0",
    "1e30",
    "True",
    "math.inf",
    "math.nan",
    "2j",
]
UNARY = [
    "-{}", "+{}", "~{}", "abs({})", "int({})", "float({})", "round({})", "bool({})", "{} ** 2",
    "{} ** 0.5", "{} ** -1", "math.floor({})", "math.ceil({})", "math.sqrt({})", "np.sqrt({})",
    "np.floor({})", "np.rint({})", "np.trunc({})", "np.sign({})", "np.isnan({})", "np.isfinite({})",
    "np.square({})", "np.logical_not({})", "np.float32({})", "np.float16({})", "np.float64({})",
    "np.int8({})", "np.uint8({})", "np.int32({})", "np.uint64({})", "np.real({})", "np.conj({})",
    "math.fabs({})", "math.copysign({}, -1)", "math.ldexp({}, n)", "math.ldexp(1, np.int8({}))",
    "math.fmod({}, 7)", "math.pow({}, 2)", "math.nextafter({}, n)", "math.isinf({})",
]  # fmt: skip
BINARY = [
    "np.minimum", "np.maximum", "np.fmin", "np.fmax", "np.fmod", "np.copysign", "np.logical_xor",
    "np.floor_divide", "np.less", "np.gcd", "np.heaviside", "np.nextafter",
]  # fmt: skip
VARIABLES = ["a", "b", "c"]


class _Writer:
    def __init__(self, draw):
        self.draw = draw
        self.names = ["x", "y", *VARIABLES]
        self.calls = []
        self.outputs = 1

    def pick(self, options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def atom(self):
        return self.pick([*self.names * 5, *LITERALS, *self.calls * 5])

    def varying(self, depth):
        """An expression that has a NumPy type and is not constant."""
        return f"(x {self.pick('+*-')} {self.expression(depth - 1)})" if depth > 0 else "x"

    def comparand(self, depth):
        return self.pick(["y", *SMALL[:4]]) if self.pick([0, 1]) == 0 else self.varying(depth)

    def expression(self, depth):
        if depth <= 0:
            return f"({self.atom()})"

        def sub():
            return self.expression(depth - self.pick([2, 1]))

        forms = [
            sub,
            *[lambda: f"{sub()} {self.pick(OPERATORS)} {sub()}"] * 5,
            *[lambda: self.pick(UNARY).format(sub())] * 3,
            lambda: f"{self.pick(BINARY)}({sub()}, {sub()})",
            lambda: f"{sub()} {self.pick(COMPARISONS)} {sub()}",
            lambda: f"{sub()} if {self.test(depth - 1)} else {sub()}",
            lambda: f"{self.varying(depth - 1)} {self.pick(['and', 'or'])} {sub()}",
            lambda: f"{self.pick(['min', 'max'])}({self.varying(depth - 1)}, {self.comparand(1)})",
            lambda: f"np.where({self.test(0)}, {self.varying(depth - 1)}, {self.comparand(0)})",
        ]
        return f"({self.pick(forms)()})"

    def test(self, depth):
        def comparison():
            return f"{self.varying(depth)} {self.pick(COMPARISONS)} {self.comparand(depth)}"

        forms = [
            *[comparison] * 3,
            lambda: f"n {self.pick(COMPARISONS)} {self.pick('2134')}",
            lambda: self.varying(depth),
            lambda: f"{self.pick(SMALL[:4])} <= {comparison()}",
            lambda: f"not ({self.test(depth - 1)})",
            lambda: f"({self.test(depth - 1)}) {self.pick(['and', 'or'])} ({self.test(depth - 1)})",
        ]
        return self.pick(forms if depth > 0 else forms[:5])()

    def result(self):
        return "return " + ", ".join(
            self.expression(self.pick([0, 1, 2])) for _ in range(self.outputs)
        )

    def block(self, depth, in_loop, may_jump=False):
        lines = []
        for _ in range(self.pick([1, 1, 2])):
            lines += self.statement(depth, in_loop)
        jump = self.pick(["", "", "return", *["break", "continue"] * in_loop]) if may_jump else ""
        lines += [self.result()] if jump == "return" else [jump] if jump else []
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop):
        kind = self.pick(["=", "op=", "swap", *["if", "if", "if", "for", "while"] * (depth > 0)])
        name = self.pick(VARIABLES)
        if kind == "=":
            return [f"{name} = {self.expression(2)}"]
        if kind == "op=":
            return [f"{name} {self.pick(OPERATORS)}= {self.expression(1)}"]
        if kind == "swap":
            return [f"a, (b, c) = {self.expression(1)}, (a, {self.atom()})"]
        if kind == "if":
            lines = []
            for keyword in ["if", "elif"][: self.pick([1, 1, 2])]:
                lines += [f"{keyword} {self.test(1)}:", *self.block(depth - 1, in_loop, True)]
        else:
            lines = self.loop(kind, depth)
        return lines + (["else:", *self.block(0, in_loop, True)] if self.pick([0, 0, 1]) else [])

    def loop(self, kind, depth):
        counter = f"i{depth}"
        if kind == "for":
            span = self.pick(["n", "3", "1, n", "n, -2, -1", "0, 7, n + 1", "-n, n, 2"])
            head = [f"for {counter} in range({span}):"]
        else:
            test = self.pick([f"{counter} < n", f"{counter} < 4 and ({self.test(0)})", "True"])
            head = [f"{counter} = 0", f"while {test}:", f"    {counter} += 1"]
            head += [f"    if {counter} > n:", "        break"] * (test == "True")
        self.names.append(counter)
        body = self.block(depth - 1, True)
        self.names.pop()
        return head + body

    def function(self, name, depth):
        start = [
            "a = x",
            f"b = {self.pick(['y', *SMALL])}",
            self.pick(["c = 0", "c = y", "c = 1.5", "pass"]),
        ]
        body = self.block(depth, False)
        return [
            f"def {name}(x, y, n):",
            *(f"    {line}" for line in start),
            *body,
            f"    {self.result()}",
        ]


@st.composite
def programs(draw):
    writer, lines = _Writer(draw), []
    if writer.pick([0, 0, 0, 0, 1]):
        lines = writer.function("g", 1)
        writer.calls = ["g(x, y, n)"]
    writer.outputs = writer.pick([1, 2, 3])
    return "\n".join(lines + writer.function("f", writer.pick([1, 2, 2, 3]))) + "\n"
