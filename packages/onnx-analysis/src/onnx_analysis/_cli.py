"""The `onnx-analysis` command.

Each command has a function that adds its options to a parser, and one that runs it on the path in
`arguments.model`, so that another program can mount it whole or in parts.
"""

from __future__ import annotations

import argparse
import ast
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx_analysis as oa
from graph_protocol import Finding, InputError
from graph_protocol._cli import (
    Commands,
    add_report_options,
    check_report_outputs,
    emit_findings,
    emit_report,
    progress,
    run_commands,
)
from graph_protocol._support import check_outputs, format_table, plural, printable

if TYPE_CHECKING:
    import onnx_ir as ir


def add_pin_options(parser: argparse.ArgumentParser) -> None:
    """Add `--shape` and `--value`."""
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=SIZES",
        help="an input's shape, as in input=1,576, or a named dimension's size; may be repeated",
    )
    parser.add_argument(
        "--value",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an input's value, as in sr=16000, flag=true or scales=0.6,1,0.8; may be repeated",
    )


def add_analyze_options(parser: argparse.ArgumentParser) -> None:
    add_pin_options(parser)
    add_report_options(parser)


def has_onnx_name(path: Path) -> bool:
    from onnx_analysis._files.load import TEXT_FORMATS

    return "onnx" in path.name.lower() or path.suffix.lower() in (".ort", ".pb", *TEXT_FORMATS)


def load_for_report(arguments: argparse.Namespace) -> ir.Model:
    """The model, having made sure that no report would replace it or its weights."""
    from onnx_analysis._files.save import sources

    model = oa.load(arguments.model)
    check_report_outputs(arguments, sources(model))
    return model


def run_analyze(arguments: argparse.Namespace) -> int:
    pins = read_pins(arguments)
    with progress(f"Analysing {arguments.model}"):
        report = oa.analyze(load_for_report(arguments), **pins)
    return emit_report(report, arguments)


def add_fix_options(parser: argparse.ArgumentParser) -> None:
    """Add `--fix`, `--output` and `--force`."""
    parser.add_argument("--fix", action="store_true", help="write a repaired copy of an ONNX model")
    _add_output_options(parser, default="MODEL.fixed.onnx")


def add_check_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--strict", action="store_true", help="exit with 1 on warnings too")
    add_fix_options(parser)


def run_check(arguments: argparse.Namespace) -> int:
    if arguments.output and not arguments.fix:
        raise InputError("--output names the repaired copy, so it needs --fix")
    repaired = _fix(arguments) if arguments.fix else None
    with progress(f"Checking {arguments.model}"):
        findings = oa.check(repaired or oa.load(arguments.model))
    return emit_findings(findings, arguments.json, strict=arguments.strict)


def _fix(arguments: argparse.Namespace) -> ir.Model:
    changes: list[Finding] = []
    output = arguments.output or Path(arguments.model).with_suffix(".fixed.onnx")
    model, files = _rewrite(arguments, output, lambda model: oa.repair(model, changes.append))
    lines = [f"{change.location}: fixed: {change.message} [{change.code}]" for change in changes]
    lines.append(f"Wrote {' and '.join(map(str, files))} with {plural(len(changes), 'change')}.")
    print(*map(printable, lines), sep="\n", file=sys.stderr if arguments.json else sys.stdout)
    return model


def add_extract_options(parser: argparse.ArgumentParser) -> None:
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    parser.add_argument("--inputs", **names, help="where to start (default: the model's inputs)")
    parser.add_argument("--outputs", **names, required=True, help="the values to compute")
    _add_output_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_extract(arguments: argparse.Namespace) -> int:
    def cut(model: ir.Model) -> ir.Model:
        outputs = _names(arguments.outputs, model)
        if arguments.inputs is not None:
            return oa.extract(model, _names(arguments.inputs, model), outputs)
        inputs = [str(value.name) for value in model.graph.inputs if value.const_value is None]
        part = oa.extract(model, inputs, outputs)
        part.graph.inputs[:] = [v for v in part.graph.inputs if v.uses() or v.is_graph_output()]
        return part

    return _describe(*_rewrite(arguments, arguments.output, cut), as_json=arguments.json)


def add_specialize_options(parser: argparse.ArgumentParser) -> None:
    add_pin_options(parser)
    _add_output_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_specialize(arguments: argparse.Namespace) -> int:
    pins = read_pins(arguments)
    result = _rewrite(arguments, arguments.output, lambda model: oa.specialize(model, **pins))
    return _describe(*result, as_json=arguments.json)


class Command(NamedTuple):
    summary: str
    add_options: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]


COMMANDS = {
    "analyze": Command("report shapes, MACs and memory", add_analyze_options, run_analyze),
    "check": Command("list a model's problems, or mend them", add_check_options, run_check),
    "extract": Command(
        "cut an ONNX model between named values, at any depth", add_extract_options, run_extract
    ),
    "specialize": Command(
        "pin an ONNX model's inputs, and inline the branches that this decides",
        add_specialize_options,
        run_specialize,
    ),
}


def add_commands(commands: Commands, names: Sequence[str] = tuple(COMMANDS)) -> None:
    for name in names:
        summary, add_options, run = COMMANDS[name]
        description = f"{summary[0].upper()}{summary[1:]}."
        parser = commands.add_parser(name, help=summary, description=description)
        parser.add_argument("model", type=Path, metavar="MODEL", help="a .onnx or ONNX text file")
        add_options(parser)
        parser.set_defaults(run=run)


def main(argv: Sequence[str] | None = None) -> int:
    description = "Understand and cut ONNX models through If, Loop, Scan and functions."
    return run_commands("onnx-analysis", description, add_commands, argv)


def _add_output_options(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    help_ = "the model to write" + (f" (default: {default})" if default else "")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", required=not default, help=help_
    )
    parser.add_argument("--force", action="store_true", help="replace files that exist")


def _rewrite(
    arguments: argparse.Namespace, output: Path, rewrite: Callable[[ir.Model], ir.Model]
) -> tuple[ir.Model, list[Path]]:
    check_outputs([output], [arguments.model], force=arguments.force)
    with progress(f"Rewriting {arguments.model}"):
        model = rewrite(oa.load(arguments.model))
        return model, oa.save(model, output, force=arguments.force)


def _describe(model: ir.Model, files: Sequence[Path], *, as_json: bool) -> int:
    from onnx_analysis._program import ModelIndex
    from onnx_analysis._propagation.facts import declared, show_shape

    operators = [node.op_type for _, node in ModelIndex(model).nodes()]
    sides = {"inputs": model.graph.inputs, "outputs": model.graph.outputs}
    facts = {side: [(v.name, declared(v)) for v in values] for side, values in sides.items()}
    if as_json:
        summary = {
            "files": list(map(str, files)),
            "nodes": len(operators),
            "ifs": operators.count("If"),
        }
        interface = {
            side: [{"name": name, "dtype": f.type_name, "shape": f.shape} for name, f in rows]
            for side, rows in facts.items()
        }
        print(json.dumps(summary | interface, indent=2))
    else:
        counts = f"{plural(len(operators), 'node')}, {plural(operators.count('If'), 'If')}"
        print(printable(f"Wrote {' and '.join(map(str, files))}: {counts}."))
        print(
            format_table(
                (side[:-1], name, fact.type_name or "", show_shape(fact.shape))
                for side, rows in facts.items()
                for name, fact in rows
            )
        )
    return 0


def _names(words: Sequence[str], model: ir.Model) -> list[str]:
    """Names, which may also be joined by commas unless that is how the model spells one."""
    from onnx_analysis._program import ModelIndex

    known = {value.name for scope in ModelIndex(model).scopes for value in scope.values()}
    parts = ([word] if word in known else word.split(",") for word in words)
    return [name for part in parts for name in part if name]


def read_pins(arguments: argparse.Namespace) -> dict[str, Any]:
    """`--shape` and `--value`, as the keywords `shapes` and `values`."""
    return {
        "shapes": _assignments("--shape", arguments.shape, _parse_shape, "input=1,576"),
        "values": _assignments("--value", arguments.value, _parse_value, "sr=16000"),
    }


def _assignments(
    option: str, texts: Sequence[str], parse: Callable[[str], object], example: str
) -> dict[str, object]:
    found = {}
    for text in texts:
        name, _, right = (part.strip() for part in text.rpartition("="))
        if name in found:
            raise InputError(f"{option} is given twice for {name!r}")
        try:
            if not name:
                raise ValueError
            found[name] = parse(right)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise InputError(f"cannot read {option} {text!r}; write it like {example}") from None
    return found


def _parse_shape(text: str) -> list[int | None]:
    """`1,576`, `1x576` or `[1, 576]`; `?` leaves a size open, and nothing is a scalar."""
    sizes = text.strip("[]()").strip().removesuffix(",")
    return [None if s.strip() == "?" else int(s) for s in re.split("[,x]", sizes)] if sizes else []


def _parse_value(text: str) -> object:
    return ast.literal_eval(re.sub("(?i)true|false", lambda word: word[0].capitalize(), text))
