"""What every algorithm in this package knows about a graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Protocol, TypeVar, runtime_checkable

N = TypeVar("N", bound=Hashable)
V = TypeVar("V", bound=Hashable)


@runtime_checkable
class Graph(Protocol[N, V]):
    """Nodes that read and define values, and may hold nested graphs.

    An adapter wraps a foreign graph and does not copy it. Nodes and values are any hashable
    objects, and one object may serve as both. Two adapters of one foreign graph are equal and hash
    alike. Every method gives the same items in the same order on each call.

    A value is defined once: as an input of a graph or by one of its nodes. A nested graph may read
    or return a value of a graph around it, which is a *capture*. The node that holds the nested
    graph then depends on that value, though `reads` does not list it.
    """

    def nodes(self) -> Iterable[N]:
        """This graph's own nodes in program order, which need not be a valid order."""

    def inputs(self) -> Iterable[V]:
        """The values that exist on entry: arguments and constants."""

    def outputs(self) -> Iterable[V]:
        """The values that the graph returns."""

    def reads(self, node: N, /) -> Iterable[V]:
        """The node's operands. A value may repeat."""

    def defines(self, node: N, /) -> Iterable[V]:
        """The node's results."""

    def subgraphs(self, node: N, /) -> Iterable[Graph[N, V]]:
        """The graphs that the node holds, such as branches and loop bodies."""

    def after(self, node: N, /) -> Iterable[N]:
        """Nodes of this graph that must run before `node` for a reason other than data flow."""
