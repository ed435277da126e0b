"""Estimate the area of the Mandelbrot set on a dask.distributed cluster.

    python examples/dask_cluster.py                  # starts two worker processes on this machine
    python examples/dask_cluster.py --scheduler tcp://HOST:8786 --size 100000

Workers need gpu-vectorize installed, but not this file. The function travels as text, with the
constants and functions that it uses, and each worker compiles it for its own processor.
"""

import argparse

import dask.array as da
import numpy as np
from distributed import Client

from gpu_vectorize import vectorize

STEPS = 256


def step(x, y, real, imag):
    return x * x - y * y + real, 2 * x * y + imag


@vectorize
def is_inside(real, imag):
    x, y = real, imag
    for _ in range(STEPS):
        if x * x + y * y > 4:
            return False
        x, y = step(x, y, real, imag)
    return True


def connect(scheduler):
    if scheduler:
        return Client(scheduler)
    local = "127.0.0.1"
    return Client(
        n_workers=2,
        threads_per_worker=1,
        host=local,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": f"{local}:0"},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scheduler", help="the address of a running scheduler")
    parser.add_argument("--size", type=int, default=4000, help="points along each side")
    arguments = parser.parse_args()

    axis = np.linspace(-2, 2, arguments.size)
    chunked = da.from_array(axis, chunks=min(-(-arguments.size // 4), 4000))
    inside = is_inside(chunked, chunked[:, None])  # nothing is computed yet
    middle = arguments.size // 2
    with connect(arguments.scheduler) as client:
        fraction, row = da.compute(inside.mean(), inside[middle])
        print(f"Area: {16 * fraction:.4f}, from {len(client.nthreads())} worker processes")
    print("The same as in one process:", np.array_equal(row, is_inside(axis, axis[middle])))


if __name__ == "__main__":
    main()
