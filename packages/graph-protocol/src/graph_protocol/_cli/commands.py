"""The frame of every command line: exit 0 is success, 1 findings or a mismatch, 2 bad input."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO, TypeAlias

from graph_protocol._support.findings import InputError
from graph_protocol._support.text import printable

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def run_commands(
    program: str,
    description: str,
    add_commands: Callable[[Commands], None],
    argv: Sequence[str] | None = None,
) -> int:
    """Parse `argv` and run the chosen command.

    `add_commands` adds one parser per command, each with a default `run`: a function from the
    parsed arguments to the exit status.
    """
    parser = argparse.ArgumentParser(prog=program, description=description)
    add_commands(parser.add_subparsers(title="commands", metavar="COMMAND", required=True))
    _prepare_streams()
    try:
        try:
            arguments = parser.parse_args(argv)
            status: int = arguments.run(arguments)
        finally:
            _write(sys.stdout, "")
    except BrokenPipeError:  # The reader, such as `head`, has left.
        return 141
    except KeyboardInterrupt:
        return 130
    except InputError as error:
        message = str(error)
    except OSError as error:
        if os.name == "nt" and error.errno == errno.EINVAL and not error.filename:
            return 141  # how Windows reports a broken pipe
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    else:
        return status
    with suppress(OSError):
        _write(sys.stderr, printable(f"{program}: {message}\n", keep="\n\t"))
    return 2


def _prepare_streams() -> None:
    # Python has None for a stream that the caller closed, as `>&-` does.
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115
    sys.stderr = sys.stderr or Path(os.devnull).open("w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name in a model may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")


def _write(stream: TextIO, text: str) -> None:
    """Write and flush. Python flushes again on exit, so a stream that fails is given a sink."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
