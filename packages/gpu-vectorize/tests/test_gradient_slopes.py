"""Each ufunc's slope against NumPy's finite differences, at points that its loop may single out."""

import numpy as np
import pytest

from gpu_vectorize import from_source
from gpu_vectorize._python.ufuncs import UFUNCS
from gpu_vectorize._vectorize.calls.execute import launch
from gpu_vectorize._vectorize.calls.libraries import NUMPY

REALS = np.array([-2, -1, -0.5, 0, 0.37, 0.5, 1, 2, 3])
COMPLEXES = (REALS[:, None] + 1j * REALS).ravel()
FROM_BITS = ("frexp", "nextafter", "spacing")
STEP = 1e-6

CASES = [
    pytest.param(ufunc, code, id=f"{ufunc.__name__}-{code}")
    for ufunc in UFUNCS
    for code in "dD"
    if ufunc.__name__ not in FROM_BITS
    and any(
        loop.startswith((code * ufunc.nin + "->d", code * ufunc.nin + "->D"))
        for loop in ufunc.types
    )
]


@pytest.mark.parametrize(("ufunc", "code"), CASES)
@np.errstate(all="ignore")
def test_slope(ufunc, code):
    points = REALS if code == "d" else COMPLEXES[:: ufunc.nin**2]
    grid = np.reshape(np.meshgrid(*[points] * ufunc.nin), (ufunc.nin, -1))
    names = ", ".join("ab"[: ufunc.nin])
    function = from_source(f"lambda {names}: np.{ufunc.__name__}({names})")
    routine = function._specializer.preview(grid, ()).tangent(tuple(range(ufunc.nin)))
    for direction in ([1, 0.3], [-0.3, 1]) if code == "d" else ([1, 0.3j], [1j, -0.3]):
        tangent = np.broadcast_to(np.array(direction[: ufunc.nin], code)[:, None], grid.shape)
        values = [np.atleast_2d(ufunc(*grid + tangent * STEP * step)) for step in range(-2, 3)]
        slopes = np.diff(values, axis=0) / STEP
        is_smooth = np.isclose(slopes, slopes[0], 1e-3, 1e-4).all(0) & np.isfinite(slopes).all(0)
        if ufunc.__name__ in ("copysign", "power", "float_power"):
            is_smooth &= grid[0] != 0  # smooth along this line, but not along every one
        assert is_smooth.any()
        found = np.array(launch(routine, NUMPY, [*grid, *tangent])[0])
        np.testing.assert_allclose(found[is_smooth], slopes.mean(0)[is_smooth], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("expression", "slopes"),
    [
        ("np.interp(x, [0, 1, 2], [0, 10, 30])", [0, 10, 20, 20]),
        ("special.logsumexp([x, 1.0, 1.0])", [1 / (1 + 2 * np.exp(1 - x)) for x in (-1, 0, 1, 2)]),
    ],
)
def test_a_library_function_has_a_slope_at_its_special_points(expression, slopes):
    pytest.importorskip("scipy")
    x = np.array([-1.0, 0, 1, 2])
    function = from_source(f"from scipy import special\nlambda x: {expression}")
    routine = function._specializer.preview([x], ()).tangent((0,))
    np.testing.assert_allclose(launch(routine, NUMPY, [x, np.ones(4)])[0][0], slopes)
