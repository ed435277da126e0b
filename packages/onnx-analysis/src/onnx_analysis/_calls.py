"""What a call of one of a model's functions means, and how many calls a model may make.

Shape propagation, the inliner and the compiler's importer all bind calls here. Each has its own
kind of attribute, value and function, so none is named.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import graph_protocol as gp

MAX_DEPTH = 100
MAX_NODES = 2_000_000
# The most nodes that calls may add, where each call takes memory of its own.
MAX_INLINED = 100_000


class _Attribute(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def ref_attr_name(self) -> str | None: ...


A = TypeVar("A", bound=_Attribute)
Home = TypeVar("Home")
Parameter = TypeVar("Parameter")
Operand = TypeVar("Operand")
Function = TypeVar("Function", bound=Hashable)


class Argument(NamedTuple, Generic[A, Home]):
    """An attribute, and where it was written. A graph in it captures the values of that place."""

    attribute: A
    home: Home


def resolve_attributes(
    attributes: Iterable[A], home: Home, call: Mapping[str, Argument[A, Home]] | None
) -> dict[str, Argument[A, Home]]:
    """A node's attributes, with each reference replaced by the argument of the `call` around it.

    A reference to an argument that the call lacks is dropped. Without a call, references stay.
    """
    resolved = {}
    for attribute in attributes:
        if call is None or not attribute.ref_attr_name:
            resolved[attribute.name] = Argument(attribute, home)
        elif attribute.ref_attr_name in call:
            resolved[attribute.name] = call[attribute.ref_attr_name]
    return resolved


def bind_attributes(
    defaults: Iterable[A], home: Home, given: Mapping[str, Argument[A, Home]]
) -> dict[str, Argument[A, Home]]:
    """What the references in a function's body stand for in one call."""
    return {**{default.name: Argument(default, home) for default in defaults}, **given}


def bind_operands(
    parameters: Iterable[Parameter], operands: Iterable[Operand | None]
) -> dict[Parameter, Operand | None]:
    """Each parameter's operand, or None if the call omits it or stops short of it."""
    remaining = iter(operands)
    return {parameter: next(remaining, None) for parameter in parameters}


def opset_versions(imports: Iterable[tuple[str, int]]) -> dict[str, int]:
    """The version of each domain that a model or function imports. The default one is `""`."""
    return {"" if domain == "ai.onnx" else domain: version for domain, version in imports}


def recursive_functions(
    calls: Mapping[Function | None, Sequence[Function | None]],
) -> list[Function]:
    """`calls` has the callee of each call in each function. None stands for the main graph."""
    groups = gp.strongly_connected_components(gp.DependencyGraph(calls))
    cyclic = (group for group in groups if len(group) > 1 or group[0] in calls[group[0]])
    return [function for group in cyclic for function in group if function is not None]


def expanded_size(
    calls: Mapping[Function | None, Sequence[Function | None]],
    own_sizes: Mapping[Function | None, int],
    *,
    inlining: bool,
) -> int:
    """How many nodes the main graph would have with every call inlined, up to `MAX_NODES`.

    For a caller that is `inlining` them, at most `MAX_INLINED` more than the model holds.
    """
    sizes = dict(own_sizes)
    for function, *others in gp.strongly_connected_components(gp.DependencyGraph(calls)):
        if not others:
            sizes[function] += sum(sizes[callee] for callee in calls[function])
    if sizes[None] > MAX_NODES:
        raise gp.InputError(f"the model has over {MAX_NODES:,} nodes once its calls are expanded")
    if inlining and sizes[None] > sum(own_sizes.values()) + MAX_INLINED:
        raise too_many_calls()
    return sizes[None]


def too_many_calls() -> gp.InputError:
    return gp.InputError(f"the model's calls add over {MAX_INLINED:,} nodes once they are expanded")


def too_deep() -> gp.InputError:
    return gp.InputError(f"the model nests graphs and calls more than {MAX_DEPTH} deep")
