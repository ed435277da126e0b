"""Functions that were written for numba: their signatures, and their calling conventions."""
