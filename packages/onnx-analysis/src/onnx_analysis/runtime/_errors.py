"""ONNX Runtime's exceptions, and raising errors that a handler for either runtime catches.

A session's error is an instance of a class here, of Python's own class for the fault, and, if the
program has imported ONNX Runtime, of its class of the same name.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from graph_protocol import InputError

_THEIR_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"


class Error(Exception):
    """The base of the others."""


class Fail(Error):
    """A run failed, or was terminated."""


class InvalidArgument(Error, InputError):
    """A name, a type, a shape, an index or an option is wrong."""


class InvalidGraph(Error, InputError):
    """No runtime could run the model."""


class InvalidProtobuf(Error, InputError):
    """The file holds no model."""


class NoSuchFile(Error):
    """The model's file does not exist."""


class NotImplemented(Error, InputError):
    """An operator has no kernel, or only ONNX Runtime can honour an option."""


CLASSES = {each.__name__: each for each in Error.__subclasses__()}
# Only the nodes that ONNX Runtime runs raise these.
_OTHERS = """DeviceReset EPFail EngineError ModelLoadCanceled ModelLoaded ModelRequiresCompilation
    NoModel NotFound RuntimeException"""
CLASSES |= {name: type(name, (Error,), {}) for name in _OTHERS.split()}

_NAMES_FOR: dict[type[Exception], str] = {
    FileNotFoundError: "NoSuchFile",
    IndexError: "InvalidArgument",
    ZeroDivisionError: "Fail",
    InputError: "Fail",
}


def translated(error: Exception, *also: type[Exception]) -> Exception:
    """The error to raise in the place of one that has reached the session's caller."""
    kinds = type(error).__mro__
    names = [
        kind.__name__
        for kind in kinds
        if kind.__name__ in CLASSES and kind.__module__ in (__name__, _THEIR_MODULE)
    ]
    names += [_NAMES_FOR[kind] for kind in kinds if kind in _NAMES_FOR]
    if not names:
        return error
    plain = [kind for kind in (*_NAMES_FOR, RuntimeError) if isinstance(error, kind)]
    arguments = error.__reduce__()[1] if isinstance(error, OSError) else (str(error),)
    return _rebuilt(names[0], (*plain, *also), arguments, vars(error))


def _rebuilt(name: str, plain: Any, arguments: Any, attributes: dict[str, Any]) -> Exception:
    theirs: Any = getattr(sys.modules.get(_THEIR_MODULE), name, Exception)
    error = _combined(name, plain, theirs)(*arguments)
    vars(error).update(attributes)
    return error


@functools.cache
def _combined(
    name: str, plain: tuple[type[Exception], ...], theirs: type[Exception]
) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:
        return _rebuilt, (name, plain, error.args, vars(error))

    # Python's own classes come first, since `OSError` must make the instance.
    kinds = list(dict.fromkeys([*plain, CLASSES[name], theirs]))
    bases = [x for x in kinds if not any(y is not x and issubclass(y, x) for y in kinds)]
    return type(name, tuple(bases), {"__module__": "onnx_analysis.runtime", "__reduce__": reduce})
