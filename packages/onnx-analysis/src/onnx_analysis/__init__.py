"""Captures, checks, costs and surgery for ONNX models, through If, Loop, Scan and functions."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx_analysis._analyze import analyze
    from onnx_analysis._captures import analyze_implicit_usage
    from onnx_analysis._checks import check
    from onnx_analysis._files.load import load
    from onnx_analysis._files.save import save
    from onnx_analysis._graph import OnnxGraph
    from onnx_analysis._rewrite.extract import extract
    from onnx_analysis._rewrite.repair import repair
    from onnx_analysis._rewrite.specialize import specialize

__all__ = [
    "OnnxGraph",
    "analyze",
    "analyze_implicit_usage",
    "check",
    "extract",
    "load",
    "repair",
    "save",
    "specialize",
]

# Each name is imported on first use, so that a command's `--help` need not wait for onnx.
_MODULES = {
    "OnnxGraph": "_graph",
    "analyze": "_analyze",
    "analyze_implicit_usage": "_captures",
    "check": "_checks",
    "extract": "_rewrite.extract",
    "load": "_files.load",
    "repair": "_rewrite.repair",
    "save": "_files.save",
    "specialize": "_rewrite.specialize",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
