"""The paths at which a program keeps its weights and nested graphs.

Generated code reads each as `self.<path>`. One that led through a tensor, a graph or a member of
`Module` itself would hand the program a method, which `cond` would then call.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx, nn

from fx_analysis._archive.errors import NeedsTrust, quoted

# What `ExportedProgram.module()` adds to a `GraphModule`.
_ADDED = ("_guards_fn", "_in_spec", "_out_spec", "range_constraints", "validate_inputs")
_PATH_FIELDS = ("parameter_name", "buffer_name", "tensor_constant_name")


def check_attributes(module: Any, weights: Iterable[str]) -> None:
    """`module` is the schema's `GraphModule`, and `weights` the names of the stored tensors."""
    paths = set(weights)
    for spec in (*module.signature.input_specs, *module.signature.output_specs):
        paths.update(getattr(spec.value, x) for x in _PATH_FIELDS if hasattr(spec.value, x))
    _check_graph(module.graph, paths)


def _check_graph(graph: Any, weights: set[str]) -> None:
    nested = [each for node in graph.nodes for x in node.inputs for each in _graphs_in(x.arg)]
    paths = weights | {each.name for each in nested}
    for path in paths:
        parts = path.split(".")
        owners = (".".join(parts[:count]) for count in range(1, len(parts)))
        if _is_a_member(parts) or not paths.isdisjoint(owners):
            raise NeedsTrust(f"the name {quoted(path)} leads to something other than a weight")
    for each in nested:
        _check_graph(each.graph, set())


def _graphs_in(argument: Any) -> Iterator[Any]:
    if argument.type == "as_graph":
        yield argument.value
    elif argument.type == "as_string_to_argument":
        for item in argument.value.values():
            yield from _graphs_in(item)


def _is_a_member(parts: list[str]) -> bool:
    of_root, of_others = _members()
    is_special = any(part.startswith("__") and part.endswith("__") for part in parts)
    return is_special or parts[0] in of_root or not of_others.isdisjoint(parts[1:])


@functools.cache
def _members() -> tuple[set[str], set[str]]:
    return {*dir(fx.GraphModule(nn.Module(), fx.Graph())), *_ADDED}, set(dir(nn.Module()))
