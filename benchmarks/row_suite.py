"""The kernels that `rows.py` races: each as irloom takes it, and as each peer does best."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numbagg
import numpy as np
import scipy.signal
import scipy.spatial.distance
import scipy.special
import torch

from gpu_vectorize import vectorize
from loop_suite import moving_mean

WINDOW, DECAY = 20, 0.1
GREY = np.float32([0.299, 0.587, 0.114])
MEAN, DEVIATION = np.float32([124, 116, 104]), np.float32([58, 57, 57.5])


@dataclass(frozen=True)
class Case:
    """`loop` is numba's types, layout and function. The peers take the arrays that `draw` makes.

    `view` turns those into the arguments of irloom and of numba, which both get `keywords`.
    """

    name: str
    dtype: str
    draw: Callable[[Callable[..., np.ndarray], int], tuple[np.ndarray, ...]]
    ours: Callable[..., Any]
    loop: tuple[str, str, Callable[..., Any]]
    peers: Mapping[str, Callable[..., Any]]
    view: Callable[..., tuple[Any, ...]] = lambda *arrays: arrays
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self, size: int) -> tuple[np.ndarray, ...]:
        random = np.random.default_rng(0)

        def array(*shape: int, dtype: str = self.dtype) -> np.ndarray:
            return random.uniform(0, 256 if dtype == "uint8" else 1, shape).astype(dtype)

        return self.draw(array, size)


@vectorize(signature="(n),(n)->()")
def distance(a, b):
    return np.sqrt(((a - b) ** 2).sum())


def distance_loop(a, b, out):
    total = np.float32(0)
    for i in range(len(a)):
        total += (a[i] - b[i]) ** 2
    out[0] = math.sqrt(total)


@vectorize(signature="(n),(n)->()")
def cosine(a, b):
    ab = aa = bb = 0.0
    for i in range(len(a)):
        ab += a[i] * b[i]
        aa += a[i] * a[i]
        bb += b[i] * b[i]
    return 1 - ab / math.sqrt(aa * bb)


def cosine_loop(a, b, out):
    ab = aa = bb = np.float32(0)
    for i in range(len(a)):
        ab += a[i] * b[i]
        aa += a[i] * a[i]
        bb += b[i] * b[i]
    out[0] = 1 - ab / math.sqrt(aa * bb)


def cosine_arrays(a, b):
    return 1 - (a * b).sum(-1) / ((a * a).sum(-1) * (b * b).sum(-1)) ** 0.5


@vectorize(signature="(n)->()")
def norm(a):
    return np.linalg.norm(a)


def norm_loop(a, out):
    total = 0.0
    for i in range(len(a)):
        total += a[i] * a[i]
    out[0] = math.sqrt(total)


@vectorize(signature="(n)->(n)")
def softmax(a):
    e = np.exp(a - a.max())
    return e / e.sum()


def softmax_loop(a, out):
    peak, total = a.max(), np.float32(0)
    for i in range(len(a)):
        out[i] = math.exp(a[i] - peak)
        total += out[i]
    for i in range(len(a)):
        out[i] /= total


def moving_mean_loop(a, window, out):
    total = 0.0
    for i in range(len(a)):
        total += a[i]
        if i >= window:
            total -= a[i - window]
        out[i] = total / min(i + 1, window)


def moving_mean_jax(a):
    totals = jax.lax.reduce_window(
        a, 0.0, jax.lax.add, (1, WINDOW), (1, 1), ((0, 0), (WINDOW - 1, 0))
    )
    return totals / jnp.minimum(jnp.arange(1, a.shape[1] + 1), WINDOW)


def moving_mean_torch(a):
    totals = a.cumsum(1)
    totals[:, WINDOW:] -= totals[:, :-WINDOW].clone()
    return totals.div_(torch.arange(1, a.shape[1] + 1).clamp(max=WINDOW))


@vectorize(signature="(n),()->(n)")
def smooth(a, decay):
    out, level = np.empty_like(a), 0.0
    for i in range(len(a)):
        level = decay * a[i] + (1 - decay) * level
        out[i] = level
    return out


def smooth_loop(a, decay, out):
    level = 0.0
    for i in range(len(a)):
        level = decay * a[i] + (1 - decay) * level
        out[i] = level


def smooth_jax(a):
    def step(level, x):
        return (DECAY * x + (1 - DECAY) * level,) * 2

    return jax.lax.scan(step, jnp.zeros_like(a[0]), a)[1]


@vectorize(signature="(n)->()")
def gaussian_mass(a):
    return np.exp(-0.5 * a * a).sum()


def gaussian_mass_loop(a, out):
    total = 0.0
    for i in range(len(a)):
        total += math.exp(np.float32(-0.5) * a[i] * a[i])
    out[0] = total


@vectorize(excluded=["table"])
def look_up(index, table):
    return table[index]


def look_up_loop(indices, table, out):
    for i in range(len(indices)):
        out[i] = table[indices[i]]


@vectorize(signature="(3)->()")
def grey(pixel):
    return GREY[0] * pixel[0] + GREY[1] * pixel[1] + GREY[2] * pixel[2]


def grey_loop(line, out):
    """numba is given whole lines of pixels, since it is slow to call a function for each."""
    for i in range(len(line)):
        out[i] = GREY[0] * line[i, 0] + GREY[1] * line[i, 1] + GREY[2] * line[i, 2]


def grey_arrays(image):
    return (
        float(GREY[0]) * image[..., 0]
        + float(GREY[1]) * image[..., 1]
        + float(GREY[2]) * image[..., 2]
    )


@vectorize
def standardise(x, mean, deviation):
    return (x - mean) / deviation


def standardise_loop(line, mean, deviation, out):
    for i in range(len(line)):
        for channel in range(3):
            out[i, channel] = (line[i, channel] - mean[channel]) / deviation[channel]


def _rows(length: int, count: int = 1) -> Callable[..., tuple[np.ndarray, ...]]:
    return lambda array, size: tuple(array(size // length, length) for _ in range(count))


def _image(array: Callable[..., np.ndarray], size: int) -> np.ndarray:
    return array(math.isqrt(size), math.isqrt(size), 3)


def _norms(name: str, length: int) -> Case:
    peers = {
        "jax.jit": partial(jnp.linalg.norm, axis=-1),
        "torch": partial(torch.linalg.vector_norm, dim=-1),
        "SciPy": lambda a: np.sqrt(np.einsum("ij,ij->i", a, a)),
    }
    return Case(
        name, "float64", _rows(length), norm, ("f8[::1], f8[:]", "(n)->()", norm_loop), peers
    )


def _table(dtype: str, code: str) -> Case:
    return Case(
        "look-up table", dtype,
        lambda array, size: (array(size // 1024, 1024, dtype="uint8"), array(256)), look_up,
        (f"u1[::1], {code}[::1], {code}[::1]", "(n),(m)->(n)", look_up_loop),
        {
            "jax.jit": lambda index, table: table[index],
            "torch": lambda index, table: table.index_select(0, index.int().ravel()).view_as(index),
            "SciPy": lambda index, table: table.take(index),
        },
    )  # fmt: skip


_DISTANCE = "f4[::1], f4[::1], f4[:]", "(n),(n)->()", distance_loop
_FILTER = partial(scipy.signal.lfilter, [DECAY], [1, DECAY - 1])

CASES = [
    Case(
        "row distances", "float32", _rows(128, 2), distance, _DISTANCE,
        {
            "jax.jit": lambda a, b: jnp.linalg.norm(a - b, axis=-1),
            "torch": partial(torch.nn.functional.pairwise_distance, eps=0),
            "SciPy": lambda a, b: np.linalg.norm(a - b, axis=-1),
        },
    ),
    Case(
        "cosine distances by a loop", "float32", _rows(100, 2), cosine,
        (*_DISTANCE[:2], cosine_loop), dict.fromkeys(("jax.jit", "torch", "SciPy"), cosine_arrays),
    ),
    _norms("row norms", 512),
    _norms("norms of 3-vectors", 3),
    Case(
        "pairwise distances", "float32",
        lambda array, size: tuple(array(math.isqrt(size // 4), 32) for _ in range(2)),
        distance, _DISTANCE,
        {
            "jax.jit": lambda a, b: jnp.linalg.norm(a[:, None] - b, axis=-1),
            "torch": torch.cdist,
            "SciPy": scipy.spatial.distance.cdist,
        },
        view=lambda a, b: (a[:, None], b),
    ),
    Case(
        "softmax", "float32", _rows(1024), softmax, ("f4[::1], f4[::1]", "(n)->(n)", softmax_loop),
        {
            "jax.jit": jax.nn.softmax,
            "torch": partial(torch.softmax, dim=-1),
            "SciPy": partial(scipy.special.softmax, axis=-1),
        },
    ),
    Case(
        "moving mean", "float64", _rows(1024), vectorize(moving_mean, signature="(n),()->(n)"),
        ("f8[::1], i8, f8[::1]", "(n),()->(n)", moving_mean_loop),
        {
            "numbagg": partial(numbagg.move_mean, window=WINDOW, min_count=1),
            "jax.jit": moving_mean_jax,
            "torch": moving_mean_torch,
        },
        view=lambda a: (a, WINDOW),
    ),
    Case(
        "recurrence, time last", "float64", _rows(1024), smooth,
        ("f8[::1], f8, f8[::1]", "(n),()->(n)", smooth_loop),
        {"jax.jit": lambda a: smooth_jax(a.T).T, "SciPy": _FILTER},
        view=lambda a: (a, DECAY),
    ),
    Case(
        "recurrence, time first", "float64", lambda array, size: (array(1024, size // 1024),),
        smooth, ("f8[:], f8, f8[:]", "(n),()->(n)", smooth_loop),
        {"jax.jit": smooth_jax, "SciPy": partial(_FILTER, axis=0)},
        view=lambda a: (a, DECAY), keywords={"axes": [0, (), 0]},
    ),
    Case(
        "map and sum of one array", "float32", lambda array, size: (array(size),), gaussian_mass,
        ("f4[::1], f4[:]", "(n)->()", gaussian_mass_loop),
        {
            "jax.jit": lambda a: jnp.exp(-0.5 * a * a).sum(),
            "torch": lambda a: a.square().mul_(-0.5).exp_().sum(),
            "SciPy": lambda a: np.exp(-0.5 * a * a).sum(),
        },
    ),
    _table("uint8", "u1"),
    _table("float32", "f4"),
    Case(
        "RGB to grey", "uint8", lambda array, size: (_image(array, size),), grey,
        ("u1[:, ::1], f4[::1]", "(n,c)->(n)", grey_loop),
        {
            "jax.jit": lambda image: grey_arrays(image.astype("float32")),
            "torch": grey_arrays,
            "SciPy": lambda image: image @ GREY,
        },
    ),
    Case(
        "RGB standardised", "uint8", lambda array, size: (_image(array, size), MEAN, DEVIATION),
        standardise,
        ("u1[:, ::1], f4[::1], f4[::1], f4[:, ::1]", "(n,c),(c),(c)->(n,c)", standardise_loop),
        dict.fromkeys(("jax.jit", "torch", "SciPy"), standardise.pyfunc),
    ),
]  # fmt: skip
