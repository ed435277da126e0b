"""Cutting a model out of another, between named values at any depth."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

import graph_protocol as gp
from graph_protocol._support import collector_paused, did_you_mean
from onnx_analysis._files.convert import MAP_TYPE
from onnx_analysis._graph import OnnxGraph
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.run import Run
from onnx_analysis._rewrite import tidy
from onnx_analysis._rewrite.common import AMBIGUOUS, declare, refuse
from onnx_analysis._rewrite.copier import Body, Copier, fresh, identity

_CHOICES_SHOWN = 6


class _Place(NamedTuple):
    run: Run
    value: ir.Value


@collector_paused()
def extract(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    """The part of `model` that computes `outputs` from `inputs`, as a model of its own.

    The values may lie in branches, loop bodies and functions; write `name@2` for the second of
    several with one name. A value that the outputs' graph captures is computed if it follows from
    `inputs` or from constants, and otherwise becomes a further input. Raises `InputError` with the
    names of any other inputs that are missing.
    """
    program = ModelIndex(model)
    main = propagate(program)
    refuse(program, main, AMBIGUOUS)
    index = _Index(main)
    targets = [index.find(name) for name in _distinct(outputs, "outputs")]
    if not targets:
        raise gp.InputError("name at least one output")
    opened = index.lineage(place.run for place in targets)
    sources = [index.find(name, near=opened) for name in _distinct(inputs, "inputs")]
    visit = index.lineage(place.run for place in (*targets, *sources))
    for run in visit - opened:
        if index.kinds[run] in ("loop", "graph"):
            raise gp.InputError(
                f"an input lies in {run.scope.path()}, where it changes with each iteration; "
                "name an output in that body too, or cut outside it"
            )

    given = {place: _as_input(place) for place in sources}
    calls = {run for run in visit if index.kinds.get(run) == "function"}
    copier = Copier(program, visit, inline=calls, hoist=opened - calls, given=dict(given.items()))
    _, body = copier.main(main)
    results = [_as_output(place, copier, body) for place in targets]
    result = copier.model(body, list(given.values()), results)
    tidy.drop_dead_nodes(ModelIndex(result))
    captures = {
        copier.frames[run].get(value): _Place(run, value)
        for run in dict.fromkeys(place.run for place in targets)
        for value in program.captures[run.scope]
        if copier.frames[run].find(value) is not None
    }
    _close(result.graph, captures)
    _name_interface(result.graph)
    return tidy.finish(result)


class _Index:
    """Every value of every run, by name."""

    def __init__(self, main: Run) -> None:
        self._main = main
        self._places: defaultdict[str, list[_Place]] = defaultdict(list)
        self._parents: dict[Run, list[Run]] = {main: []}
        self.kinds: dict[Run, str] = {}
        for run in main.walk():
            for value in run.scope.values():
                self._places[str(value.name)].append(_Place(run, value))
            for nested in run.nested.values():
                self._parents.update({inner: [run] for inner in nested.runs.values()})
                self.kinds.update(dict.fromkeys(nested.runs.values(), nested.kind))

    def lineage(self, runs: Iterable[Run]) -> set[Run]:
        """`runs` and all those around them."""
        return set(gp.ancestors(gp.DependencyGraph(self._parents), runs))

    def find(self, name: str, near: Collection[Run] = ()) -> _Place:
        """The innermost value of that name in `near`, or the main graph's, or the only one."""
        base, _, number = name.rpartition("@")
        if name not in self._places and number.isdecimal() and base in self._places:
            if not 1 <= int(number) <= len(self._places[base]):
                raise gp.InputError(f"there is no {name!r}: {self._choices(base)}")
            return self._places[base][int(number) - 1]
        if name not in self._places:
            raise gp.InputError(
                f"the model has no value {name!r}{did_you_mean(name, self._places)}"
            )
        places = self._places[name]
        nearby = [place for place in places if place.run in near or place.run is self._main]
        if nearby and self.lineage([nearby[-1].run]) >= {place.run for place in nearby}:
            return nearby[-1]
        if len(places) > 1:
            raise gp.InputError(f"several values are named {name!r}: {self._choices(name)}")
        return places[0]

    def _choices(self, name: str) -> str:
        places = self._places[name]
        shown = enumerate(places[:_CHOICES_SHOWN], start=1)
        choices = ", ".join(f"{name}@{n} in {place.run.scope.path()}" for n, place in shown)
        return f"write {choices}" + (f", up to @{len(places)}" if places[_CHOICES_SHOWN:] else "")


def _distinct(names: Sequence[str], what: str) -> Iterable[str]:
    if isinstance(names, str):
        raise TypeError(f"{what} must be a list of names, not the string {names!r}")
    return dict.fromkeys(names)


def _as_input(place: _Place) -> ir.Value:
    return _typed(fresh(place.value), place)


def _as_output(place: _Place, copier: Copier, body: Body) -> ir.Value:
    value = copier.frames[place.run].get(place.value)
    if value.name != place.value.name:
        # Inlining has merged it with a value of the caller.
        body.nodes.append(identity(value, value := fresh(place.value)))
    return _typed(value, place)


def _typed(copy: ir.Value, place: _Place) -> ir.Value:
    fact = place.run.fact(place.value)
    declare(copy, fact)
    if copy.type is None and MAP_TYPE not in copy.meta:
        raise gp.InputError(
            f"the type of {copy.name!r} is not known, as {fact.origin.reason_unknown}"
        )
    return copy


def _close(graph: ir.Graph, captures: Mapping[ir.Value, _Place]) -> None:
    """Make inputs of the captures that cannot be computed, and refuse any other open value."""
    flat = gp.flatten(OnnxGraph(graph))[OnnxGraph(graph)]
    defined = {*flat.inputs(), *(value for node in graph for value in node.outputs)}
    reads = (value for node in graph for value in flat.reads(node))
    open_ = {value for value in (*reads, *graph.outputs) if value not in defined}
    stranded = set(_downstream(flat, open_)) - set(_downstream(flat, set(graph.inputs)))
    needed = gp.backward_slice(flat, graph.outputs, stop=stranded.intersection(captures)).inputs
    if missing := [repr(v.name) for v in needed if v in open_ and v not in captures]:
        them = "it" if len(missing) == 1 else "them"
        raise gp.InputError(f"the outputs also need {', '.join(missing)}; add {them} to the inputs")
    for value in needed:
        if value in stranded:
            graph.inputs.append(_as_input(captures[value]))
            value.replace_all_uses_with(graph.inputs[-1], replace_graph_outputs=True)


def _downstream(flat: gp.Graph[ir.Node, ir.Value], values: set[ir.Value]) -> Iterator[ir.Value]:
    readers = [node for node in flat.nodes() if not values.isdisjoint(flat.reads(node))]
    yield from values
    yield from (value for node in gp.descendants(flat, readers) for value in flat.defines(node))


def _name_interface(graph: ir.Graph) -> None:
    """Values from different scopes may share a name, which a model's inputs and outputs may not."""
    names = tidy.Names(value.name for value in OnnxGraph(graph).values())
    first: dict[str | None, ir.Value] = {}
    for value in (*graph.inputs, *graph.outputs):
        if first.setdefault(value.name, value) is not value:
            names.rename(value)
