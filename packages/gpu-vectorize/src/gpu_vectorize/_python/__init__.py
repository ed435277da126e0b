"""The front end: from a Python function to a kernel."""

from gpu_vectorize._python.control.buffers import Buffer, Outgrown
from gpu_vectorize._python.errors import CompileError, ShapeError
from gpu_vectorize._python.functions import Function, Vectorized, parse
from gpu_vectorize._python.snapshots import Snapshot, take_snapshot
from gpu_vectorize._python.syntax.text import FORMULA_NAMES, parse_formula, parse_source
from gpu_vectorize._python.translate import (
    ArgumentKind,
    Constant,
    Translation,
    translate,
    written_arguments,
)
from gpu_vectorize._python.ufuncs import Weak

__all__ = [
    "FORMULA_NAMES",
    "ArgumentKind",
    "Buffer",
    "CompileError",
    "Constant",
    "Function",
    "Outgrown",
    "ShapeError",
    "Snapshot",
    "Translation",
    "Vectorized",
    "Weak",
    "parse",
    "parse_formula",
    "parse_source",
    "take_snapshot",
    "translate",
    "written_arguments",
]  # fmt: skip
