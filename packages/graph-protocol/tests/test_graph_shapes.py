"""Graphs that break recursive or quadratic code, and adapters that break the contract."""

import pickle
import sys

import pytest

import graph_protocol as gp
from graph_protocol.testing import PlainGraph, PlainNode, check_conformance

DEEP = 5 * sys.getrecursionlimit()


def test_a_long_chain():
    graph = gp.DependencyGraph({i: [i - 1] for i in range(DEEP, 0, -1)}, outputs=[DEEP])
    order = list(range(DEEP + 1))
    assert gp.topological_order(graph) == order
    assert gp.strongly_connected_components(graph) == [[i] for i in order]
    assert gp.partition(graph, lambda node: True) == [order]
    assert gp.ancestors(graph, [DEEP]) == gp.descendants(graph, [0]) == order[::-1]
    assert gp.dominators(graph) == {0: None} | {i: i - 1 for i in order[1:]}
    assert gp.dead_nodes(graph) == []
    profile = gp.memory_profile(graph, lambda value: 8, aliases=lambda value: [value - 1][:value])
    assert (profile.peak_bytes, profile.peak_values) == (8, (0,))


def test_deep_nesting():
    effect = PlainNode("effect", reads=["y"])
    graph = PlainGraph(body=[effect])
    for level in range(DEEP):
        graph = PlainGraph(body=[PlainNode(f"n{level}", subgraphs=[graph])])
    holder, source = graph.body[0], PlainNode("source", defines=["y"])
    graph.body = [holder, source]
    check_conformance(lambda: graph)
    assert list(gp.captures(graph).values()) == [(), *[("y",)] * DEEP]
    assert gp.topological_order(graph) == [source, holder]
    assert not any(map(gp.find_cycle, gp.flatten(graph).values()))
    assert gp.dead_nodes(graph) == [holder, source]
    assert gp.dead_nodes(graph, lambda node: node is effect) == []


def test_a_graph_that_many_nodes_hold_is_visited_once():
    graph = PlainGraph(results=["x"])
    for level in range(100):
        graph = PlainGraph(body=[PlainNode(f"n{level}", subgraphs=[graph, graph])])
    assert list(gp.captures(graph).values()) == [("x",)] * 101


def test_partition_stays_acyclic_when_its_searches_run_out():
    # Every skip connection passes over the unsupported node in the middle.
    table = {i: [i - 1, *[2 * DEEP - i] * (i > DEEP)] for i in range(1, 2 * DEEP + 1)}
    regions = gp.partition(gp.DependencyGraph(table), lambda node: node % 4 != 0)
    assert regions == [[i, i + 1, i + 2] for i in range(1, 2 * DEEP, 4)]


def test_an_empty_graph():
    graph = PlainGraph(["x"], [], ["x"])
    assert gp.topological_order(graph) == gp.partition(graph, bool) == gp.dead_nodes(graph) == []
    assert (gp.find_cycle(graph), gp.dominators(graph)) == (None, {})
    assert gp.memory_profile(graph, lambda value: 4) == gp.MemoryProfile({}, 4, None, ("x",), ())


def test_errors_name_the_cause():
    ring = gp.DependencyGraph({i: [(i - 1) % 20] for i in range(20)})
    with pytest.raises(gp.CycleError, match=r"0 -> 1 -> .* -> 7 -> \(12 more\) -> 0$") as caught:
        gp.partition(ring, bool)
    assert pickle.loads(pickle.dumps(caught.value)).cycle == list(range(20))
    with pytest.raises(ValueError, match="'x' is not a node"):
        gp.ancestors(ring, ["x"])
    with pytest.raises(ValueError, match="max_size"):
        gp.partition(ring, bool, max_size=0)


def test_a_mapping_conforms():
    table = {"main": ["helper", "sqrt"], "helper": ["helper"]}
    check_conformance(lambda: gp.DependencyGraph(table, outputs=["main"]))


A = PlainNode("a", defines=["x"])
BROKEN = {
    "lacks a method": object(),
    "same items on each call": PlainGraph(body=[PlainNode("a", reads=iter("x"))]),
    "listed twice": PlainGraph(body=[A, A]),
    "defined twice": PlainGraph(["x"], [A]),
    "leaves the node's graph": PlainGraph(body=[PlainNode("b", after=[A])]),
    "no graph around it defines": PlainGraph(
        body=[PlainNode("b", subgraphs=[PlainGraph(body=[A])])], results=["x"]
    ),
}


@pytest.mark.parametrize("complaint", BROKEN)
def test_conformance_catches(complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_conformance(lambda: BROKEN[complaint])


def test_conformance_needs_equal_adapters():
    with pytest.raises(AssertionError, match="must be equal"):
        check_conformance(PlainGraph)
