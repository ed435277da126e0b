"""The adapter for call graphs and other plain tables of dependencies."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Generic

from graph_protocol._graph.protocol import Graph, N


class DependencyGraph(Generic[N]):
    """A mapping from each key to the keys that it depends on, as a `Graph`.

    A key is both a node and the value that the node defines. One that appears only as a dependency
    is a node too, after the mapping's own keys. `outputs` are the keys wanted for their own sake.
    """

    def __init__(self, depends_on: Mapping[N, Collection[N]], outputs: Iterable[N] = ()) -> None:
        self._depends_on = depends_on
        self._outputs = tuple(outputs)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, DependencyGraph)
            and other._depends_on is self._depends_on
            and other._outputs == self._outputs
        )

    def __hash__(self) -> int:
        return id(self._depends_on)

    def nodes(self) -> Iterable[N]:
        return dict.fromkeys(chain(self._depends_on, *self._depends_on.values())).keys()

    def inputs(self) -> Iterable[N]:
        return ()

    def outputs(self) -> Iterable[N]:
        return self._outputs

    def reads(self, node: N, /) -> Iterable[N]:
        return self._depends_on.get(node, ())

    def defines(self, node: N, /) -> Iterable[N]:
        return (node,)

    def subgraphs(self, node: N, /) -> Iterable[Graph[N, N]]:
        return ()

    def after(self, node: N, /) -> Iterable[N]:
        return ()
