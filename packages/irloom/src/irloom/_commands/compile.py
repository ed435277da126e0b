"""`irloom compile`: show the code that a Python function compiles to."""

from __future__ import annotations

import argparse
import contextlib
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from graph_protocol import InputError
from graph_protocol._cli import Commands
from graph_protocol._support import check_outputs, did_you_mean, write_text

_DESCRIPTION = """
Compile a function for contiguous arrays of the given types, and print its kernel IR, its LLVM IR or
assembly for this processor, or its PTX. No GPU is needed. The file is run, as an import would run
it, so use only files that you trust.
"""
_MODULE = "__irloom_compile__"


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "compile", help="print a function's IR, LLVM, assembly or PTX", description=_DESCRIPTION
    )
    parser.add_argument("function", metavar="FILE.py:FUNCTION", help="plain or under @vectorize")
    parser.add_argument("--types", required=True, help="one per argument, such as f32,f32 or int64")
    parser.add_argument(
        "--emit", choices=("ir", "llvm", "asm", "ptx"), default="ir", help="the stage (default: ir)"
    )
    parser.add_argument("--arch", default="sm_90", help="the GPU for PTX (default: %(default)s)")
    parser.add_argument("-o", "--output", help="write to this file instead of printing")
    parser.add_argument("--force", action="store_true", help="replace an existing output")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from gpu_vectorize import vectorize

    file, _, name = arguments.function.rpartition(":")
    if not file or not name.replace(".", "").isidentifier():
        raise InputError(f"{arguments.function}: name a file and a function, as in gelu.py:gelu")
    check_outputs([arguments.output], [file], force=arguments.force)
    dtypes = _parse_types(arguments.types)
    function = _find(_execute(Path(file)), name, file)
    try:
        compiled = function if isinstance(function, vectorize) else vectorize(function)
        text = compiled.inspect(*dtypes, stage=arguments.emit, arch=arguments.arch)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{arguments.function}: {error}") from None
    if arguments.output:
        write_text(arguments.output, text.rstrip() + "\n")
    else:
        print(text.rstrip())
    return 0


def _parse_types(text: str) -> list[Any]:
    from gpu_vectorize._internal import ir

    parsed = []
    for name in map(str.strip, text.split(",") if text.strip() else ()):
        # Not `np.dtype`, for which `i8` has 8 bytes and `f16` has 16.
        type_ = ir.TYPES.get(name) or ir.type_named(name)
        if type_ is None:
            known = ", ".join(ir.TYPES)
            raise InputError(f"--types: {name!r} is not one of {known}, or a name such as float32")
        parsed.append(type_)
    return parsed


def _execute(path: Path) -> types.ModuleType:
    """Run a file as a module that can import its neighbours. What it prints goes to stderr."""
    source = path.read_bytes()
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except InputError:
        raise
    except SyntaxError as error:
        place = f"{error.filename or path}:{error.lineno}" if error.lineno else path
        raise InputError(f"{place}: {error.msg}") from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [path, *(f"{path}:{f.lineno}" for f in frames if f.filename == str(path))]
        raise InputError(f"{places[-1]}: {type(error).__name__}: {error}") from None
    return module


def _find(module: types.ModuleType, name: str, file: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f"{file}: has no {name!r}{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{file}: {name!r} is a {type(found).__name__}, not a function")
    return found
