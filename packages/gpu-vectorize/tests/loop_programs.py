"""A Hypothesis strategy for loop nests over one grid, of the kind that the loop passes rewrite.

A program is `f(a, k)`, for a matrix and a Python int. It gives a matrix and a number. Its values
are small whole numbers, so Python itself is the reference. Some programs index out of range.
"""

from hypothesis import strategies as st

# I and J are indices along each axis, E an element, C a condition, D an offset, P and Q ranges.
FORMS = {
    "I": ["i", "i", "max(i - D, 0)", "min(i + D, n - 1)", "(i + D) % n", "i - 1", "n - 1 - i", "0"],
    "J": [
        "j", "j", "max(j - D, 0)", "min(max(j + D, 0), m - 1)", "(j + D) % m", "(j - D + m) % m",
        "j - D", "j // 2", "min(2 * j, m - 1)", "min(j + D, m - 1)", "m - 1 - j",
        "int(a[i, j]) % m", "max(j - i, 0)", "j + D",
    ],
    "E": [
        "old[I, J]", "old[I, J]", "a[I, J]", "new[i, J]", "(E + E)", "(E if C else E)", "max(E, E)",
        "(old[i, j + 1] if j + 1 < m else 0)", "(old[i - k, j] if 0 <= i - k < n else 1)", "i * j",
    ],
    "C": [
        "j == 0 or j == m - 1", "j > D", "i + j < m", "j != k", "2 * j >= m - D", "i <= j", "k > 1",
        "a[i, j] > 4", "0 < i < n - 1", "j - i >= D",
    ],
    "D": ["1", "2", "k", "-1", "-k"],
    "P": ["range(n)", "range(n)", "range(1, n - 1)", "range(n - 1, -1, -1)", "range(k, n)"],
    "Q": ["range(m)", "range(m)", "range(1, m - 1)", "range(0, m, 2)", "range(m - 1, 0, -1)",
          "range(min(i, m))"],
}  # fmt: skip
STATEMENTS = [
    "new[i, j] = E % 9", "new[i, j] = (E + E) % 9", "new[I, J] = E % 9", "new[i, J] = E % 9",
    "if C: new[i, j] = E % 9", "top = max(top, int(E))", "if C: count += 1", "count += int(E)",
    "count = count + 1 if C else D", "top = j if old[i, j] > old[i, top] else top",
    "count = count // 2 if C else 3 * count % 99",
    "count = (count + int(E)) % 7", "if C: break", "if C: continue",
    "for p in range(-k, k + 1):\n    if 0 <= j + p < m: new[i, j] += old[I, j + p] % 2",
    "for p in range(3): count += int(old[I, min(j + p, m - 1)])",
]  # fmt: skip
ENDINGS = ["pass", "old, new = new, old", "if count % 2: old, new = new, old", "old[:] = new"]

TEMPLATE = """def f(a, k):
 (n, m), old, new, count, top = a.shape, a.copy(), a[::-1].copy(), 0, -1
 for step in range(abs(k) + 1):
  for i in {}:
   for j in {}:
    {}
  {}
 return old + new, count * 100 + top
"""


@st.composite
def loop_programs(draw):
    def fill(form, depth=0):
        if form not in FORMS:
            return "".join(fill(x, depth) if x in FORMS else x for x in form)
        choices = FORMS[form] if depth < 3 else [x for x in FORMS[form] if form not in x]
        return fill(draw(st.sampled_from(choices)), depth + 1)

    forms = draw(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=2))
    body = "\n    ".join(fill(form.replace("\n", "\n ")) for form in forms)
    return TEMPLATE.format(fill("P"), fill("Q"), body, draw(st.sampled_from(ENDINGS)))
