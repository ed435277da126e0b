"""Grouping the functional, in-place and out variants of structured operators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest

from graph_protocol import DependencyGraph, dependencies, strongly_connected_components
from kernel_codegen._schema.entries import Entry
from kernel_codegen._schema.model import TENSOR, Argument, OperatorName, Schema
from kernel_codegen._schema.problems import Problems, suggest


@dataclass(frozen=True)
class StructuredGroup:
    """The entries that share one `meta` and one `impl` for each device."""

    functional: Entry
    inplace: Entry | None
    out: Entry

    @property
    def tags(self) -> frozenset[str]:
        """All the variants run one kernel, so each has the tags of any."""
        return self.functional.tags | self.out.tags | (self.inplace or self.out).tags


def find_groups(
    entries: Mapping[OperatorName, Entry | None], problems: Problems
) -> list[StructuredGroup]:
    """The groups, in the file's order. An entry is None if it is too broken to judge by."""
    delegates = {name: [e.delegate] for name, e in entries.items() if e and e.delegate}
    graph = DependencyGraph(delegates)
    cyclic = _report_cycles(graph, entries, problems)
    variants: defaultdict[OperatorName, list[Entry]] = defaultdict(list)
    for name, targets in dependencies(graph).items():
        if (entry := entries.get(name)) and targets and name not in cyclic:
            _check_target(entry, targets[0], entries, problems)
            variants[targets[0]].append(entry)

    # A variant that is broken, or that points elsewhere, has been reported already.
    astray = {
        (name.namespace, name.base)
        for name, entry in entries.items()
        if not entry or _is_astray(entry, entries)
    }
    groups = []
    for out in filter(None, entries.values()):
        if not out.structured:
            continue
        _check_out(out, problems)
        members = _members(out, variants[out.name], problems)
        if "functional" in members:
            groups.append(StructuredGroup(members["functional"], members.get("in-place"), out))
        elif (out.name.namespace, out.name.base) not in astray:
            remedy = f"Give `{_functional_of(out.schema)}` a `structured_delegate: {out.name}`."
            message = f"no functional variant delegates to {out.name}"
            problems.error(out.line, "missing-variant", message, remedy)
    return groups


def _is_astray(entry: Entry, entries: Mapping[OperatorName, Entry | None]) -> bool:
    target = entries.get(entry.delegate) if entry.delegate else None
    return "structured_delegate" in entry.lines and not (target and target.structured)


def _report_cycles(
    graph: DependencyGraph[OperatorName],
    entries: Mapping[OperatorName, Entry | None],
    problems: Problems,
) -> set[OperatorName]:
    cyclic: set[OperatorName] = set()
    for names in strongly_connected_components(graph):
        first = entries.get(names[0])
        if first and (len(names) > 1 or first.delegate == first.name):
            cyclic.update(names)
            path = [first.name]
            for _ in names:
                path += graph.reads(path[-1])
            message = f"the delegates form a cycle: {' -> '.join(map(str, path))}"
            remedy = "Let each delegate to an out variant that has `structured: True`."
            problems.error(first.lines["structured_delegate"], "delegate-cycle", message, remedy)
    return cyclic


def _check_target(
    entry: Entry,
    target: OperatorName,
    entries: Mapping[OperatorName, Entry | None],
    problems: Problems,
) -> None:
    line = entry.lines["structured_delegate"]
    if target not in entries:
        near = [str(name) for name in entries if name.base == entry.name.base != str(name)]
        remedy = suggest(str(target), near, "Add the out variant, with `structured: True`.")
        message = f"{entry.name} delegates to {target.qualified}, which is not in the file"
        problems.error(line, "unknown-delegate", message, remedy)
    elif (found := entries[target]) and not found.structured:
        remedy = f"Add `structured: True` at line {found.line}, or name the out variant."
        message = f"{entry.name} delegates to {target}, which is not structured"
        problems.error(line, "unstructured-delegate", message, remedy)


def _check_out(out: Entry, problems: Problems) -> None:
    schema = out.schema
    if schema.kind == "mutable":
        return  # The `*` is missing, which has been reported.
    if schema.kind != "out":
        remedy = "Only the variant that ends in `*, Tensor(a!) out` has `structured: True`."
        problems.error(out.line, "bad-variant", f"{out.name} has no out argument", remedy)
    elif schema.arguments != (*schema.inputs, *schema.outs):
        problems.error(out.line, "bad-variant", "an input follows an out argument", "Move it up.")
    elif any(argument.type != TENSOR or argument.default for argument in schema.outs):
        remedy = "Write each as `Tensor(a!) name`."
        problems.error(out.line, "bad-variant", "an out argument is not one tensor", remedy)
    elif _kinds(schema.returns) != _kinds(schema.outs):
        returns = ", ".join(str(replace(argument, name="")) for argument in schema.outs)
        message = f"{out.name} must return its out arguments"
        problems.error(out.line, "bad-variant", message, f"End it with `-> ({returns})`.")


def _members(out: Entry, variants: list[Entry], problems: Problems) -> dict[str, Entry]:
    members: dict[str, Entry] = {}
    for variant in variants:
        kind = variant.schema.kind
        if kind not in ("functional", "in-place"):
            message = f"{variant.name} writes to an argument, but is not in-place"
            remedy = "The name of an in-place variant ends in `_`. No other variant may write."
            problems.error(variant.line, "bad-variant", message, remedy)
        elif (first := members.setdefault(kind, variant)) is not variant:
            message = f"{out.name} already has a {kind} variant, on line {first.line}"
            problems.error(variant.line, "duplicate-operator", message, "Keep one of them.")
        elif out.schema.kind == "out":
            for message in _differences(variant.schema, out.schema):
                remedy = f"Make it agree with {out.name} on line {out.line}."
                problems.error(variant.line, "variants-disagree", message, remedy)
    return members


def _differences(variant: Schema, out: Schema) -> Iterator[str]:
    if (variant.name.namespace, variant.name.base) != (out.name.namespace, out.name.base):
        yield f"{variant.name.qualified} is not named like {out.name.qualified}"
    expected = _functional_of(out) if variant.kind == "functional" else _in_place_of(out)
    if len(expected.returns) != len(out.outs):
        yield f"{variant.name} is in-place, but {out.name} has {len(out.outs)} outputs"
    for mine, theirs in zip_longest(variant.arguments, expected.arguments):
        if _unaliased(mine) != _unaliased(theirs):
            yield f"{variant.name} has {_described(mine)} where {_described(theirs)} belongs"
            break
    if [(r.type, r.is_written) for r in variant.returns] != [
        (r.type, r.is_written) for r in expected.returns
    ]:
        yield f"{variant.name} must return {str(expected).rpartition(' -> ')[2]}"


def _functional_of(out: Schema) -> Schema:
    name = replace(out.name, overload="")
    return Schema(name, out.inputs, (Argument("", TENSOR),) * max(len(out.outs), 1))


def _in_place_of(out: Schema) -> Schema:
    first = [replace(argument, type=TENSOR, alias="a!") for argument in out.inputs[:1]]
    written = first or [Argument("self", TENSOR, "a!")]
    return Schema(out.name, (*written, *out.inputs[1:]), (Argument("", TENSOR, "a!"),))


def _kinds(arguments: tuple[Argument, ...]) -> list[tuple[str, str]]:
    return [(str(argument.type), argument.alias) for argument in arguments]


def _unaliased(argument: Argument | None) -> Argument | None:
    """Which letter an annotation uses makes no difference."""
    return argument and replace(argument, alias="!" * argument.is_written)


def _described(argument: Argument | None) -> str:
    if argument is None:
        return "no argument"
    return f"{'keyword-only ' * argument.keyword_only}`{argument}`"
