"""The `kernel-codegen` command, which is also `irloom ops`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from graph_protocol import InputError
from graph_protocol._cli import Commands, emit_findings, progress, run_commands
from graph_protocol._support import did_you_mean, plural, printable
from kernel_codegen._build import build
from kernel_codegen._generate import generate
from kernel_codegen._library import Library, check, load
from kernel_codegen._schema.dispatcher import formula_variants
from kernel_codegen._schema.signatures import impl_arguments, meta_arguments, out_arguments

_KERNELS = "the folder with the bodies of structured operators (default: kernels beside FILE)"


def main(argv: Sequence[str] | None = None) -> int:
    description = "Turn YAML entries into PyTorch operators."
    return run_commands("kernel-codegen", description, add_commands, argv)


def add_commands(commands: Commands) -> None:
    def add(
        name: str, run: Callable[[argparse.Namespace], int], summary: str
    ) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.add_argument("file", metavar="FILE", help="a YAML file of operator entries")
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.set_defaults(run=run)
        return parser

    add("check", _check, "list every mistake in a file")

    parser = add("signatures", _signatures, "print the signatures of operators")
    parser.add_argument("names", nargs="*", metavar="NAME", help="such as gather or gather.out")

    parser = add("generate", _generate, "write a pip-installable project")
    parser.add_argument("directory", nargs="?", metavar="DIRECTORY", help="the project's folder")
    parser.add_argument("-o", "--output", metavar="DIRECTORY", help="the same, as an option")
    parser.add_argument("--kernels", metavar="DIRECTORY", help=_KERNELS)
    parser.add_argument("--force", action="store_true", help="replace edited generated files")

    parser = add("build", _build, "compile and load the operators, and cache the result")
    parser.add_argument("--kernels", metavar="DIRECTORY", help=_KERNELS)


def _check(arguments: argparse.Namespace) -> int:
    return emit_findings(check(arguments.file), arguments.json)


def _signatures(arguments: argparse.Namespace) -> int:
    found = list(_describe(load(arguments.file)))
    known = dict.fromkeys(alias for _, aliases, _ in found for alias in aliases)
    for name in arguments.names:
        if name not in known:
            hint = did_you_mean(name, known)
            raise InputError(f"{arguments.file}: no structured or formula operator {name!r}{hint}")
    wanted = set(arguments.names)
    chosen = {key: parts for key, aliases, parts in found if not wanted or wanted & {*aliases}}
    if arguments.json:
        print(json.dumps(chosen, indent=2))
        return 0
    for key, parts in chosen.items():
        print(key)
        for part, items in parts.items():
            for line in items if part == "schemas" else [f"{part}({', '.join(items)})"]:
                print(f"  {printable(line)}")
    return 0


def _describe(library: Library) -> Iterator[tuple[str, list[str], dict[str, list[str]]]]:
    """Each operator's key, the names that select it, and its signatures."""
    functions = {"meta": meta_arguments, "impl": impl_arguments, "out": out_arguments}
    for key, group in library.structured_groups.items():
        names = [entry.name for entry in (group.functional, group.inplace, group.out) if entry]
        aliases = [text for name in names for text in (name.name, str(name), name.qualified)]
        yield key, aliases, {part: [b.decl() for b in f(group)] for part, f in functions.items()}
    for entry in library.entries:
        if entry.formula:
            name, schemas = entry.name, [str(schema) for schema in formula_variants(entry)]
            yield name.qualified, [name.name, str(name), name.qualified], {"schemas": schemas}


def _generate(arguments: argparse.Namespace) -> int:
    if bool(arguments.directory) == bool(arguments.output):
        raise InputError("name one folder for the project: generate FILE DIRECTORY")
    directory = arguments.directory or arguments.output
    files = generate(arguments.file, directory, kernels=arguments.kernels, force=arguments.force)
    if arguments.json:
        print(json.dumps({"files": list(map(str, files))}, indent=2))
        return 0
    print(printable(f"{directory} has {plural(len(files), 'file')}."))
    for file in files:
        if "kernels" in file.relative_to(directory).parts[1:]:
            print(printable(f"  written by hand: {file}"))
    print(
        printable(f"Install it with: pip install --no-build-isolation {Path(directory).absolute()}")
    )
    return 0


def _build(arguments: argparse.Namespace) -> int:
    with progress(f"Building {arguments.file}"):
        module = build(arguments.file, kernels=arguments.kernels)
    if arguments.json:
        print(json.dumps({"functions": module.__all__, "package": module.__path__[0]}, indent=2))
    else:
        print(printable(f"Built {', '.join(module.__all__)} in {module.__path__[0]}"))
    return 0
