"""A Hypothesis strategy for functions of rows, of the kind that can run in more ways than one.

A program is `f(a, b, k, t)`, for two rows of one length, a number and a table, all of one type. It
gives a row and a number. Its values are small whole numbers, so a sum is exact in any order, and
Python itself is the reference.
"""

from hypothesis import strategies as st

# V is a vector, N a number, E an element inside a loop over `i`, and C a condition on one.
FORMS = {
    "V": [
        "V", "(V + V)", "(V - N)", "(a * b)", "V[::-1]", "np.maximum(V, N)", "(V % 5)", "abs(V)",
        "np.where(V > N, V, V)", "np.roll(V, 2)", "(V + np.arange(n).astype(a.dtype) % 3)",
        "np.outer(V % 3, V[:3] % 3).sum(1).astype(a.dtype)", "(V + t[(V % 7).astype(np.int64)])",
        "np.concatenate((V[1:], V[:1]))", "(np.cumsum(V % 3) % 9).astype(a.dtype)",
        "(V if N > 3 else V)", "np.array([V, V]).max(0)",
    ],
    "N": [
        "N", "V[0]", "V[-1]", "V[n // 2]", "own(V.sum() % 11)", "V.max()", "V[1::2].min()",
        "own((V % 3) @ (V % 3) % 7)", "own((V > N).any())", "own(np.count_nonzero(V) % 9)",
        "own(V.argmax() % 9)", "t[int(N % 7)]", "max(N, N)", "own(V[2:-1].sum() % 5)", "(N + N)",
    ],
    "E": ["E", "(E + E)", "(E - N)", "(E if C else E)", "max(E, E)", "own(i % 4)", "t[int(E % 7)]"],
    "C": ["E > E", "E > N", "i % 3 == 0", "i < n // 2", "k > 2", "E > 2 and E < 6"],
}  # fmt: skip
ATOMS = {
    "V": ["a", "b", "out"],
    "N": ["k", "s", "t[1]"],
    "E": ["a[i]", "b[i]", "a[n - 1 - i]", "out[i]", "b[i - 1]", "out[i - 1]"],
    "C": ["a[i] > 3"],
}
STATEMENTS = [
    "out = V % 9", "s = N % 9", "out[1:] = V[:-1] % 9", "out[::2] += N % 3", "out[n // 2] = N",
    "if N > 3: out[:] = V % 9", "out[V > 4] = N",
    "for i in R: out[i] = E % 9",
    "for i in R:\n  if C: out[i] = E % 9",
    "for i in R:\n  if C: out[i] = E % 9\n  else: out[i] = own(1)",
    "for i in R: s = max(s, E % 9)",
    "count = 0\n for i in R:\n  if C: count += i\n s = own(count % 9)",
    "total = s * 0\n for i in R: total += E % 2\n s = total % 9",
    "for i in R:\n  if C: break\n  out[i] = E % 9",
    "for i in range(n - 2):\n  for j in range(3): out[i] += a[i + j]\n out %= 9",
    "for i in R: out[int(a[i]) % n] = E % 9",
]  # fmt: skip
RANGES = ["range(n)", "range(n)", "range(1, n - 1)", "range(n - 1, -1, -1)", "range(0, n, 2)"]


@st.composite
def row_programs(draw):
    def fill(form, depth):
        parts = []
        for letter in form:
            if letter in FORMS and depth > 0 and draw(st.booleans()):
                letter = fill(draw(st.sampled_from(FORMS[letter])), depth - 1)
            elif letter in ATOMS or letter == "R":
                letter = draw(st.sampled_from(ATOMS.get(letter, RANGES)))
            parts.append(letter)
        return "".join(parts)

    start = draw(st.sampled_from(["a.copy()", "np.zeros_like(a)", "a + b"]))
    forms = draw(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=3))
    body = [fill(form, draw(st.integers(0, 2))) for form in forms]
    lines = ["n, s, own = len(a), k, a.dtype.type", f"out = {start}", *body, fill("return V, N", 3)]
    return "def f(a, b, k, t):\n " + "\n ".join(lines) + "\n"
