"""A pickle names one stable loader, and those of earlier releases still open."""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest

# The first pickle holds three functions:
#   outer(x, scale=3) = (sqrt(x) + OFFSET) * scale + inner(x), with OFFSET = 2 and inner(x) = 2 x
#   total(row) = np.sum(row), with the signature (n)->()
#   from_source("lambda x: x + 1")
FIRST = """
outer, total, increment = pickle.load(sys.stdin.buffer)
print(outer([4.0, 9.0]), total([[1, 2], [3, 4]]), increment([5]))
"""
# The second names every class that its release could:
#   add(a, b) = a / 2 + 2 b + 2 b, through numba.njit, vectorize and np.vectorize, with identity=0
#   slopes(row), which calls the numba.stencil a[1] - a[-1]
#   product(a, b) = a b under numba_compat.vectorize, for int8
#   total(row) under numba_compat.guvectorize
SECOND = """
add, slopes, product, total = pickle.load(sys.stdin.buffer)
import numpy as np
ones, small = np.ones(3, "f"), np.int8([100, 3])
print(add.reduce([1.0, 2.0]), slopes([1, 4, 9, 16]), product(*small), total(ones))
"""
SECOND_OUTPUT = "10.0 [ 0  8 12  0] 300 3.0"


def read(name):
    return Path(__file__).with_name(name).read_bytes()


def run_fresh(script, stored):
    """What a process prints that has not imported the package."""
    command = [sys.executable, "-c", f"import pickle, sys\n{script}"]
    return subprocess.check_output(command, input=stored).decode().strip()


@pytest.mark.parametrize(
    ("name", "script", "output"),
    [
        ("functions_v1.pickle", FIRST, "[20. 33.] [3 7] [6]"),
        ("functions_v2.pickle", SECOND, SECOND_OUTPUT),
    ],
    ids=["v1", "v2"],
)
def test_the_pickles_of_earlier_releases_open(name, script, output):
    assert run_fresh(script, read(name)) == output


def test_a_pickle_names_only_the_stable_loader():
    stored = pickle.dumps(pickle.loads(read("functions_v2.pickle")))
    assert b"gpu_vectorize." not in stored  # also in the inner pickles
    texts = {argument for _, argument, _ in pickletools.genops(stored) if isinstance(argument, str)}
    assert texts == {"gpu_vectorize", "_load_function"}
    assert run_fresh(SECOND, stored) == SECOND_OUTPUT


def test_a_pickle_of_the_stable_format_opens():
    add, slopes, product, total = pickle.loads(read("functions_v3.pickle"))
    assert (add(2.0, 1.0), slopes([1, 4, 9])[1], product.nin, total.nout) == (5, 8, 2, 1)
