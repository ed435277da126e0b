"""The frame of every command line: exit 0 is success, 1 findings or a mismatch, 2 bad input."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import TypeAlias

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
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name in a model may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python flushes again on exit, so give it a sink.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except InputError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    else:
        return status
    print(printable(f"{program}: {message}", keep="\n\t"), file=sys.stderr)
    return 2
