"""Importing this lets a script run in a bare checkout, and use the tests' stand-in for CuPy."""

import sys
from pathlib import Path

_PACKAGES = Path(__file__).resolve().parent.parent / "packages"
sys.path += map(str, [*_PACKAGES.glob("*/src"), _PACKAGES / "gpu-vectorize" / "tests"])
