"""A Hypothesis strategy for programs that mix views, copies, iteration and writes.

A program is `f(x, k)`, where `x` is a vector of even length and `k` an index below 4. All its
vectors have that length and one type, and its arithmetic is exact. So Python is the reference.
"""

from hypothesis import strategies as st

HELPERS = """
def bump(v):
    v[0] += 5
    return v[1]

def flip(v):
    v[:] = v[::-1]
    return v
"""
# Slices of equal length, which may overlap.
WINDOWS = [
    (":", "::-1"), ("1:", ":-1"), ("k + 1:", "k:-1"), (":k", "len(x) - k:"), ("k::-1", ":k + 1"),
    ("::2", "1::2"), ("1:3", "2:0:-1"), ("k:k + 1", ":1"),
]  # fmt: skip


class _Writer:
    def __init__(self, draw, kind):
        self.draw, self.kind = draw, kind
        self.vectors, self.numbers, self.indices = ["a", "b"], ["s", "2"], ["0", "-1", "2", "k"]
        self.serial = 0

    def pick(self, options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def fresh(self):
        self.serial += 1
        return f"t{self.serial}"

    def fill(self, forms, depth):
        """One of these templates, with something of the right sort in each of its fields."""
        fields = {
            "V": lambda: self.vector(depth - 1),
            "W": lambda: self.writable(depth - 1),
            "N": lambda: self.number(depth - 1),
            "I": lambda: self.pick(self.indices),
            "C": lambda: self.pick(["k > 1", "k % 2", "x[0].real > 0"]),
            "O": lambda: self.pick("+-"),
        }
        return "".join(fields[c]() if c in fields else c for c in self.pick(forms))

    def writable(self, depth):
        """A vector that the program has made, or a view of one."""
        if depth <= 0:
            return self.pick(self.vectors)
        forms = ["W", "W", "W[::-1]", "W[...]", "W.T", "np.asarray(W)", "(W if C else W)"]
        forms += ["m[I % 2]", "m.T[:, 1]", "flip(W)", "V.copy()", "(V O V)", "(W, W)[k % 2]"]
        return self.fill(forms + ["W.real", "W.conj()"] * (self.kind != "c"), depth)

    def vector(self, depth):
        if depth <= 0:
            return self.pick([*self.vectors, *self.vectors, "x"])
        forms = ["W", "V", "(V O V)", "(V O N)", "(V * 2 O N)", "(-V)", "np.array(V)", "V[::-1]"]
        forms += ["(V if C else V)", "np.where(x.real > 0, V, V)", "V[(np.arange(n) + k) % n]"]
        forms += ["np.cumsum(V)", "sum(u O N for u in (V, V))", "np.transpose([V, V])[:, 0]"]
        forms += ["(V.imag + V)", "np.array([N, N, s, s])[np.arange(n) % 4]"]
        return self.fill(forms + ["np.divmod(V, 3)[1]"] * (self.kind == "i"), depth)

    def number(self, depth):
        if depth <= 0:
            return self.pick([*self.numbers, "bump(a)"])
        return self.fill(
            ["N", "V[I]", "V.sum()", "bump(W)", "V[k:].sum()", "sum(u + bump(W) for u in V)"], depth
        )

    def statement(self, depth, in_loop):
        kinds = ["write", "write", "window", "name", "delay", *["for", "for", "if"] * (depth > 0)]
        return getattr(self, f"{self.pick(kinds)}_")(depth, in_loop)

    def write_(self, depth, in_loop):
        forms = ["W[I] = N", "W[I] O= N", "W[:] = V", "W[:] O= V", "s = s O N", "m[:] = V, V"]
        forms += [
            "W[I], W[I] = N, N",
            "m[0], m[1] = m[1], V",
            "m O= V",
            "W[int(np.real(N)) * 0:] = V",
        ]
        if self.kind == "c":
            forms += ["W.real[:] = V.imag", "W.imag = V.real", "np.imag(W)[I] O= 1", "W.real O= 1"]
        return [self.fill(forms, self.pick([1, 2, 3]))]

    def window_(self, depth, in_loop):
        to, source = self.pick(WINDOWS)[:: self.pick([1, -1])]
        sides = self.writable(1), self.vector(self.pick([0, 0, 1]))
        operator, factor = self.pick(["=", "=", "+="]), self.pick(["", "", " * 2"])
        return [f"{sides[0]}[{to}] {operator} {sides[1]}[{source}]{factor}"]

    def name_(self, depth, in_loop):
        value = self.writable(self.pick([1, 2]))
        if not in_loop and self.pick([0, 1]):
            return [self.pick([f"a = {value}", f"b = {value}", f"a, b = {value}, a"])]
        self.vectors.append(self.fresh())
        return [f"{self.vectors[-1]} = {value}"]

    def delay_(self, depth, in_loop):
        """An expression is kept in something that is not an array while others are written."""
        keep, use = self.pick(
            [
                ("@ = V.sum", "s = s + @()"),
                ("@ = lambda v=(V O V): bump(v) + v[0]", "s = s + @() - 2 * @()"),
                ("@ = zip(V, V)", "s = s + sum(p - 2 * q for p, q in @)"),
                ("@ = (2 * u for u in V)", "s = s + sum(@)"),
                ("@ = [u * 2 for u in (V, V)]", "W[:] = @[0] - flip(@[1])"),
            ]
        )
        name = self.fresh()
        first, last = (self.fill([form], 2).replace("@", name) for form in (keep, use))
        return [first, *self.write_(depth, in_loop), last]

    def for_(self, depth, in_loop):
        name, scopes = self.fresh(), (self.vectors[:], self.numbers[:], self.indices[:])
        head, *added = self.pick(
            [
                ("@ in V", [], ["@"], []),
                ("@ in reversed(V)", [], ["@"], []),
                ("@i, @ in enumerate(V)", [], ["@"], ["@i", "n - 1 - @i"]),
                ("@, @u in zip(V, V[k:])", [], ["@", "@u"], []),
                ("@ in range(k)", [], [], ["@"]),
                ("@ in m", ["@"], [], []),
                ("@i, @ in enumerate(m + V)", ["@"], [], ["@i"]),
                ("@i, @ in enumerate((W, W))", ["@"], [], ["@i"]),
            ]
        )
        line = f"for {self.fill([head], 2).replace('@', name)}:"
        for known, new in zip((self.vectors, self.numbers, self.indices), added, strict=True):
            known += [f"({each.replace('@', name)})" for each in new] * 2
        body = self.block(depth - 1, True)
        self.vectors, self.numbers, self.indices = scopes
        return [line, *body, *self.pick([[], [], [], [self.fill(["    if C: break"], 0)]])]

    def if_(self, depth, in_loop):
        lines = [self.fill(["if C:"], 0), *self.block(depth - 1, in_loop)]
        return lines + (["else:", *self.block(0, in_loop)] if self.pick([0, 1]) else [])

    def block(self, depth, in_loop, sizes=(1, 1, 2)):
        outer = self.vectors[:]
        lines = [x for _ in range(self.pick(sizes)) for x in self.statement(depth, in_loop)]
        self.vectors = outer
        return [f"    {line}" for line in lines]


@st.composite
def array_programs(draw, kind):
    """`kind` is that of the dtype. The results are two vectors, a matrix of two, and a number."""
    writer = _Writer(draw, kind)
    second = writer.pick(["x * 3", "a + 1", "np.ones_like(x)", "a[::-1]"])
    start = ["a = x.copy()", f"b = {second}", "m = np.array([x, -x])", "s, n = x[1], len(x)"]
    body = writer.block(2, False, (1, 2, 3))
    lines = [HELPERS, "def f(x, k):", *(f"    {line}" for line in start), *body]
    return "\n".join([*lines, "    return a, b, m, s", ""])


# Each gives a name a vector of some new length. A is `y` or `z`, and B is the other one.
_RESIZINGS = [
    "A = A[1:].copy()", "A = np.append(A, i)", "A = np.concatenate((A, B))[:6].copy()", "A = x * i",
    "A = np.ones(len(A) + k, x.dtype)", "A = B[::2] + 1", "A, B = B, A", "A = A[A % 2 == 0]",
    "A[:1] += i", "s += (A * np.arange(len(A))).sum()", "A = first", "A = -A",
]  # fmt: skip
_CONDITIONS = ["k > i", "len(A) < 4", "len(A) > len(B)", "A.sum() % 3", "(i + k) % 2"]


@st.composite
def resizing_programs(draw):
    """`f(x, k)` on integers. Its vectors change length on some paths through its loops."""

    def filled(forms):
        a, b = draw(st.permutations("yz"))
        return draw(st.sampled_from(forms)).replace("A", a).replace("B", b)

    def statement(depth):
        kind = draw(st.sampled_from(["plain", "plain", "exit", *["if", "else", "for"] * depth]))
        if kind == "plain":
            return [filled(_RESIZINGS)]
        if kind == "exit":
            return [f"if {filled(_CONDITIONS)}: {filled(['break', 'continue'])}"]
        head = "for i in range(k):" if kind == "for" else f"if {filled(_CONDITIONS)}:"
        return [head, *block(depth - 1), *(["else:", *block(depth - 1)] if kind == "else" else [])]

    def block(depth):
        return [f"    {x}" for _ in range(draw(st.integers(1, 2))) for x in statement(depth)]

    body = [
        "first = x[:2].copy()",
        "y, z, s = first, x + 1, 0",
        "for i in range(k + 2):",
        *block(2),
    ]
    body.append("return s + (y * y[::-1].cumsum()).sum() + z.sum(), 100 * len(y) + len(z)")
    return "\n    ".join(["def f(x, k):", *body])
