"""Ordinary loops over one large array. `rows.py` gives the same text to irloom and `numba.njit`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Loop(NamedTuple):
    """`draw(random, size)` gives the arguments. A stencil has a target of its own."""

    name: str
    function: Callable[..., Any]
    signature: str
    draw: Callable[[np.random.Generator, int], tuple[Any, ...]]
    is_stencil: bool


LOOPS: list[Loop] = []


def case(name: str, signature: str, draw: Callable[..., Any], *, stencil: bool = False) -> Any:
    def enter(function: Callable[..., Any]) -> Callable[..., Any]:
        LOOPS.append(Loop(name, function, signature, draw, stencil))
        return function

    return enter


def vector(*scalars: Any) -> Callable[..., Any]:
    return lambda random, size: (random.random(size), *scalars)


def grid(*scalars: Any, ndim: int = 2) -> Callable[..., Any]:
    return lambda random, size: (random.random([round(size ** (1 / ndim)) - 3] * ndim), *scalars)


def square(count: int, dtype: str = "float64") -> Callable[..., Any]:
    return lambda random, size: tuple(random.random((count, *[math.isqrt(size) // 3] * 2), dtype))


@case("3 points, clamped", "(n)->(n)", vector(), stencil=True)
def clamped_line(a):
    n, out = len(a), np.empty_like(a)
    for i in range(n):
        out[i] = (a[max(i - 1, 0)] + a[i] + a[min(i + 1, n - 1)]) / 3
    return out


@case("3 x 3 blur, clamped", "(n,m)->(n,m)", grid(), stencil=True)
def blur(a):
    n, m = a.shape
    out = np.empty_like(a)
    for i in range(n):
        for j in range(m):
            total = 0.0
            for di in range(-1, 2):
                for dj in range(-1, 2):
                    total += a[min(max(i + di, 0), n - 1), min(max(j + dj, 0), m - 1)]
            out[i, j] = total / 9
    return out


@case("box filter of any radius", "(n,m),()->(n,m)", grid(2), stencil=True)
def box(a, radius):
    n, m = a.shape
    out = np.empty_like(a)
    for i in range(n):
        for j in range(m):
            total = 0.0
            for p in range(i - radius, i + radius + 1):
                for q in range(j - radius, j + radius + 1):
                    if 0 <= p < n and 0 <= q < m:
                        total += a[p, q]
            out[i, j] = total
    return out


@case("Laplacian, edges by `if`", "(n,m)->(n,m)", grid(), stencil=True)
def laplacian(a):
    n, m = a.shape
    out = np.empty_like(a)
    for i in range(n):
        for j in range(m):
            up = a[i - 1, j] if i > 0 else 0.0
            down = a[i + 1, j] if i < n - 1 else 0.0
            if j == 0 or j == m - 1:
                out[i, j] = 0.0
            else:
                out[i, j] = up + down + a[i, j - 1] + a[i, j + 1] - 4 * a[i, j]
    return out


@case("heat in 1-D, swapped", "(n),()->(n)", vector(20), stencil=True)
def heat_line(start, steps):
    old, new = start.copy(), start.copy()
    for _ in range(steps):
        for i in range(1, len(old) - 1):
            new[i] = old[i] + 0.2 * (old[i - 1] - 2 * old[i] + old[i + 1])
        old, new = new, old
    return old


@case("Jacobi in 2-D, swapped", "(n,m),()->(n,m)", grid(20), stencil=True)
def jacobi(start, steps):
    old, new = start.copy(), start.copy()
    n, m = old.shape
    for _ in range(steps):
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                new[i, j] = 0.25 * (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1])
        old, new = new, old
    return old


@case("Jacobi until it settles", "(n,m),()->(n,m)", grid(0.03), stencil=True)
def settle(start, tolerance):
    old, new, change = start.copy(), start.copy(), 1.0
    while change > tolerance:
        change = 0.0
        for i in range(1, old.shape[0] - 1):
            for j in range(1, old.shape[1] - 1):
                around = old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]
                new[i, j] = 0.2 * (old[i, j] + around)
                change = max(change, abs(new[i, j] - old[i, j]))
        old, new = new, old
    return old


@case("heat in 3-D, by slices", "(n,m,k),()->(n,m,k)", grid(10, ndim=3), stencil=True)
def heat_slices(start, steps):
    u = start.copy()
    for _ in range(steps):
        across = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        u[1:-1, 1:-1, 1:-1] = (across + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]) / 6
    return u


@case("wave, periodic, 3 buffers", "(n),()->(n)", vector(20), stencil=True)
def wave(start, steps):
    n, before, now, after = len(start), start.copy(), start.copy(), np.empty_like(start)
    for _ in range(steps):
        for i in range(n):
            bend = now[(i + 1) % n] - 2 * now[i] + now[(i - 1) % n]
            after[i] = 2 * now[i] - before[i] + 0.25 * bend
        before, now, after = now, after, before
    return now


@case(
    "Life on a torus",
    "(n,m),()->(n,m)",
    lambda random, size: ((grid()(random, size)[0] < 0.3).astype("uint8"), 5),
    stencil=True,
)
def life(start, steps):
    board = start.copy()
    n, m = board.shape
    for _ in range(steps):
        new = np.zeros_like(board)
        for i in range(n):
            for j in range(m):
                count = 0
                for di in (-1, 0, 1):
                    for dj in (-1, 0, 1):
                        count += board[(i + di) % n, (j + dj) % m]
                new[i, j] = 1 if count == 3 or (count == 4 and board[i, j]) else 0
        board = new
    return board


@case("FIR filter", "(n),(m)->(n)", lambda r, size: (r.random(size), r.random(15)), stencil=True)
def fir(x, taps):
    out = np.zeros_like(x)
    for i in range(len(x)):
        for k in range(len(taps)):
            if i - k >= 0:
                out[i] += taps[k] * x[i - k]
    return out


@case("Gauss-Seidel", "(n,m),()->(n,m)", grid(3))
def gauss_seidel(start, steps):
    u = start.copy()
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


@case("moving mean", "(n),()->(n)", vector(20))
def moving_mean(a, window):
    out, total = np.empty_like(a), 0.0
    for i in range(len(a)):
        total += a[i]
        if i >= window:
            total -= a[i - window]
        out[i] = total / min(i + 1, window)
    return out


@case("tridiagonal solver", "(n)->(n)", vector())
def thomas(d):
    n = len(d)
    c, x = np.empty(n), np.empty(n)
    c[0], x[0] = -0.25, d[0] / 4
    for i in range(1, n):
        pivot = 4 + c[i - 1]
        c[i], x[i] = -1 / pivot, (d[i] + x[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return x


@case("greatest drawdown", "(n)->()", vector())
def drawdown(prices):
    peak, worst = prices[0], 0.0
    for price in prices:
        peak = max(peak, price)
        worst = max(worst, peak - price)
    return worst


@case("count of peaks", "(n)->()", vector())
def peaks(a):
    count = 0
    for i in range(1, len(a) - 1):
        if a[i - 1] < a[i] and a[i] > a[i + 1]:
            count += 1
    return count


@case("search with an early exit", "(n),()->()", vector(2.0))
def first_above(a, level):
    for i in range(len(a)):
        if a[i] > level:
            return i
    return -1


@case("position of the greatest", "(n)->()", vector())
def greatest_at(a):
    best = 0
    for i in range(len(a)):
        if a[i] > a[best]:
            best = i
    return best


@case("longest run", "(n)->()", lambda random, size: (random.integers(0, 2, size),))
def longest_run(a):
    best = run = 1
    for i in range(1, len(a)):
        run = run + 1 if a[i] == a[i - 1] else 1
        best = max(best, run)
    return best


@case("merge", "(n),(m)->()", lambda random, size: tuple(np.sort(random.random((2, size // 2)))))
def merge(a, b):
    i, j, total = 0, 0, 0.0
    while i < len(a) and j < len(b):
        if a[i] < b[j]:
            total += a[i]
            i += 1
        else:
            total -= b[j] / 2
            j += 1
    return total


@case("rolling deviation", "(n),()->(n)", lambda random, size: (random.random(size // 16), 30))
def rolling_deviation(a, window):
    out = np.zeros_like(a)
    for i in range(window, len(a)):
        out[i] = a[i - window : i].std()
    return out


@case(
    "nearest centre",
    "(n,d),(k,d)->(n)",
    lambda r, size: (r.random((size // 64, 8)), r.random((16, 8))),
)
def nearest_centre(points, centres):
    out = np.empty(len(points), np.int64)
    for i in range(len(points)):
        least = np.inf
        for k in range(len(centres)):
            squared = 0.0
            for d in range(points.shape[1]):
                squared += (points[i, d] - centres[k, d]) ** 2
            if squared < least:
                least, out[i] = squared, k
    return out


@case("Collatz", "()->()", lambda random, size: (size // 32,))
def longest_collatz(limit):
    best = 0
    for start in range(1, limit):
        x, steps = start, 0
        while x != 1:
            x = x // 2 if x % 2 == 0 else 3 * x + 1
            steps += 1
        best = max(best, steps)
    return best


@case("filter", "(n)->(n)", vector())
def compact(a):
    out, count = np.zeros_like(a), 0
    for x in a:
        if x > 0.5:
            out[count] = x
            count += 1
    return out


@case("histogram", "(n)->(256)", vector())
def histogram(a):
    counts = np.zeros(256, np.int64)
    for x in a:
        counts[int(x * 256)] += 1
    return counts


@case("sieve", "()->()", lambda random, size: (size * 4,))
def sieve(limit):
    is_prime, count = np.ones(limit, np.bool_), 0
    for i in range(2, limit):
        if is_prime[i]:
            count += 1
            for j in range(i * i, limit, i):
                is_prime[j] = False
    return count


@case(
    "edit distance", "(n),(n)->()", lambda r, size: tuple(r.integers(0, 4, (2, math.isqrt(size))))
)
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    for i in range(len(a) + 1):
        for j in range(len(b) + 1):
            if i == 0 or j == 0:
                table[i, j] = i + j
            else:
                change = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
                table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, change)
    return table[-1, -1]


@case("knapsack", "(n),()->()", lambda random, size: (random.integers(1, 99, 200), size // 100))
def knapsack(weights, room):
    best = np.zeros(room + 1)
    for weight in weights:
        for left in range(room, weight - 1, -1):
            best[left] = max(best[left], best[left - weight] + math.sqrt(weight))
    return best[room]


@case("shortest paths", "(n,n)->(n,n)", lambda r, size: (r.random([round(size**0.37)] * 2),))
def floyd_warshall(lengths):
    d, n = lengths.copy(), len(lengths)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                d[i, j] = min(d[i, j], d[i, k] + d[k, j])
    return d


@case("n bodies", "(n,d)->(n,d)", lambda random, size: (random.random((math.isqrt(size), 3)),))
def forces(at):
    out = np.zeros_like(at)
    for i in range(len(at)):
        for j in range(i):
            squared = 0.01
            for k in range(at.shape[1]):
                squared += (at[i, k] - at[j, k]) ** 2
            for k in range(at.shape[1]):
                pull = (at[j, k] - at[i, k]) / (squared * math.sqrt(squared))
                out[i, k] += pull
                out[j, k] -= pull
    return out


def _sparse(random, size):
    starts = np.concatenate([[0], random.integers(0, 16, size // 8).cumsum()])
    columns = random.integers(0, size // 8, starts[-1])
    return starts, columns, random.random(starts[-1]), random.random(size // 8)


@case("sparse matrix by vector", "(p),(z),(z),(n)->(n)", _sparse)
def sparse_product(starts, columns, entries, x):
    out = np.empty_like(x)
    for row in range(len(x)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += entries[k] * x[columns[k]]
        out[row] = total
    return out


@case("union-find", "(n,2)->()", lambda r, size: (r.integers(0, size // 4, (size // 4, 2)),))
def components(edges):
    parent, count = np.arange(len(edges)), len(edges)
    for a, b in edges:
        while parent[a] != a:
            parent[a] = parent[parent[a]]
            a = parent[a]
        while parent[b] != b:
            parent[b] = parent[parent[b]]
            b = parent[b]
        if a != b:
            parent[a] = b
            count -= 1
    return count


@case("insertion sort", "(n)->(n)", lambda random, size: (random.random(2 * math.isqrt(size)),))
def insertion_sort(a):
    out = a.copy()
    for i in range(1, len(out)):
        x, j = out[i], i - 1
        while j >= 0 and out[j] > x:
            out[j + 1] = out[j]
            j -= 1
        out[j + 1] = x
    return out


@case("GARCH likelihood", "(n)->()", vector())
def garch(returns):
    variance, total = 1.0, 0.0
    for r in returns:
        total += math.log(variance) + r * r / variance
        variance = 0.1 + 0.1 * r * r + 0.8 * variance
    return total


@case("Monte Carlo, one option", "()->()", lambda random, size: (size,))
def european_call(paths):
    total = 0.0
    for _ in range(paths):
        total += max(100 * math.exp(0.2 * np.random.normal() - 0.02) - 80, 0.0)
    return total / paths


@case("Monte Carlo, paths of 64 steps", "()->()", lambda random, size: (size // 64,))
def asian_call(paths):
    total = 0.0
    for _ in range(paths):
        price, mean = 100.0, 0.0
        for _ in range(64):
            price *= math.exp(0.01 * np.random.normal())
            mean += price / 64
        total += max(mean - 80, 0.0)
    return total / paths


@case("np.sort", "(n)->(n)", vector())
def sort(a):
    return np.sort(a)


@case("np.sort, 10 values", "(n)->(n)", lambda random, size: (random.integers(0, 10, size),))
def sort_repeats(a):
    return np.sort(a)


@case("np.argsort", "(n)->(n)", vector())
def argsort(a):
    return np.argsort(a)


@case("np.median", "(n)->()", vector())
def median(a):
    return np.median(a)


@case("np.unique", "(n)->()", lambda random, size: (random.integers(0, size, size),))
def distinct(a):
    return len(np.unique(a))


@case(
    "np.isin", "(n),(n)->(n)", lambda random, size: tuple(random.integers(0, size, (2, size // 8)))
)
def isin(a, b):
    return np.isin(a, b)


@case("np.cumsum", "(n)->(n)", vector())
def cumsum(a):
    return np.cumsum(a)


@case("a @ b, float32", "(n,n),(n,n)->(n,n)", square(2, "float32"))
def product32(a, b):
    return a @ b


@case("a @ b, float64", "(n,n),(n,n)->(n,n)", square(2))
def product64(a, b):
    return a @ b


@case("power iteration", "(n,n),()->(n)", grid(10))
def power_iteration(a, steps):
    x = np.ones(len(a))
    for _ in range(steps):
        y = a @ x
        x = y / np.sqrt((y * y).sum())
    return x
