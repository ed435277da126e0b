"""The real `onnxruntime`, which is imported only when it is needed.

A program may have replaced its classes with ours, or put our module in its place in `sys.modules`.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

_NAME = "onnxruntime"
_CLASSES = "onnxruntime.capi.onnxruntime_inference_collection"


class OnnxRuntime(NamedTuple):
    """The package, the module that defines its Python classes, and its native extension."""

    package: Any
    classes: Any
    native: Any


_lock = threading.RLock()
_loaded: list[OnnxRuntime] = []
_settings: dict[str, Callable[[Any], object]] = {}


def is_installed() -> bool:
    if sys.modules.get(_NAME, True) is None:  # the standard way to hide a package
        return False
    try:
        return any(finder.find_spec(_NAME, None) for finder in sys.meta_path)
    except ImportError:
        return False


def load() -> OnnxRuntime:
    with _lock:
        if not _loaded:
            _loaded.append(_import())
            for setting in _settings.values():
                setting(_loaded[0].native)
        return _loaded[0]


def _import() -> OnnxRuntime:
    stand_ins = {name: module for name, module in sys.modules.copy().items() if _stands_in(name)}
    for name in stand_ins:
        del sys.modules[name]
    try:
        package, classes = map(importlib.import_module, (_NAME, _CLASSES))
    finally:
        sys.modules.update(stand_ins)
    return OnnxRuntime(package, classes, classes.C)


def _stands_in(name: str) -> bool:
    if name.partition(".")[0] != _NAME:
        return False
    ours: ModuleType = sys.modules[__spec__.parent or ""]
    return str(getattr(sys.modules[name], "__file__", "")).startswith(ours.__path__[0])


def call_when_loaded(function: str, *arguments: Any) -> None:
    """Change a setting of the whole process, which only ONNX Runtime's own nodes heed."""
    with _lock:
        _settings[function] = lambda native: getattr(native, function)(*arguments)
        if _loaded:
            _settings[function](_loaded[0].native)
