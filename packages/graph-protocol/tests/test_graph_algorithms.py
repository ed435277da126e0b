"""Every algorithm against networkx or brute force, on random graphs."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import graph_protocol as gp
from graph_protocol.testing import check_conformance, graphs

nx = pytest.importorskip("networkx")

ACYCLIC = graphs(shuffled=True)
ANY = graphs(shuffled=True, cycles=True)


def free_values(graph):
    own = {*graph.arguments, *(value for node in graph.body for value in node.defines)}
    used = [*(value for node in graph.body for value in uses(node)), *graph.results]
    return list(dict.fromkeys(value for value in used if value not in own))


def uses(node):
    return [*node.reads, *(value for child in node.subgraphs for value in free_values(child))]


def scopes(graph):
    return [graph, *(s for n in graph.body for child in n.subgraphs for s in scopes(child))]


def digraph(graph, ordering=True, stop=()):
    result = nx.DiGraph()
    result.add_nodes_from(graph.body)
    for a, b in itertools.product(graph.body, repeat=2):
        if set(a.defines) & set(uses(b)) - set(stop) or (ordering and a in b.after):
            result.add_edge(a, b)
    return result


def subset(data, items):
    return [item for item in items if data.draw(st.booleans())]


@given(ANY)
def test_random_graphs_conform(graph):
    check_conformance(lambda: graph)


@given(ANY)
def test_captures_and_flat_views(graph):
    assert gp.walk(graph) == scopes(graph)
    assert list(gp.captures(graph).items()) == [(s, tuple(free_values(s))) for s in scopes(graph)]
    for scope, flat in gp.flatten(graph).items():
        assert gp.walk(flat) == [flat]
        assert [list(flat.reads(node)) for node in flat.nodes()] == [uses(n) for n in scope.body]


@given(ANY)
def test_dependencies(graph):
    found = [(a, b) for b, before in gp.dependencies(graph).items() for a in before]
    assert len(found) == len(set(found))
    assert set(found) == set(digraph(graph).edges)


@given(ACYCLIC)
def test_topological_order_is_the_stable_one(graph):
    expected = nx.lexicographical_topological_sort(digraph(graph), key=graph.body.index)
    assert gp.topological_order(graph) == list(expected)


@given(ANY)
def test_find_cycle(graph):
    reference, cycle = digraph(graph), gp.find_cycle(graph)
    if cycle is None:
        assert nx.is_directed_acyclic_graph(reference)
        return
    cycles = list(nx.simple_cycles(reference))
    assert nx.is_path(reference, [*cycle, cycle[0]])
    assert cycle[0] is min(itertools.chain(*cycles), key=graph.body.index)
    assert len(cycle) == min(len(other) for other in cycles if cycle[0] in other)
    with pytest.raises(gp.CycleError) as caught:
        gp.topological_order(graph)
    assert caught.value.cycle == cycle


@given(ANY)
def test_components(graph):
    reference, found = digraph(graph), gp.strongly_connected_components(graph)
    expected = nx.strongly_connected_components(reference)
    assert sorted(map(str, found)) == sorted(str(sorted(c, key=graph.body.index)) for c in expected)
    place = {node: i for i, component in enumerate(found) for node in component}
    assert all(place[a] <= place[b] for a, b in reference.edges)


@given(ANY, st.data())
def test_reachability(graph, data):
    roots = subset(data, graph.body[:3])
    for ours, theirs in ((gp.ancestors, nx.ancestors), (gp.descendants, nx.descendants)):
        expected = set(roots).union(*(theirs(digraph(graph), root) for root in roots))
        assert ours(graph, roots) == [node for node in graph.body if node in expected]


@given(ANY, st.data())
def test_backward_slice(graph, data):
    defined = [value for node in graph.body for value in node.defines]
    stop = subset(data, defined[::2])
    reference = digraph(graph, stop=stop)
    roots = [node for node in graph.body if set(node.defines) & set(graph.results) - set(stop)]
    expected = set(roots).union(*(nx.ancestors(reference, root) for root in roots))
    found = gp.backward_slice(graph, graph.results, stop)
    assert list(found.nodes) == [node for node in graph.body if node in expected]
    used = set(graph.results).union(*map(uses, expected))
    assert sorted(found.inputs) == sorted(used & {*stop, *graph.arguments})


@given(ANY, st.data())
def test_dead_nodes(graph, data):
    nodes = [node for scope in scopes(graph) for node in scope.body]
    effects = subset(data, nodes[::3])
    live = {
        node
        for node in nodes
        if node in effects
        or any(n in effects for child in node.subgraphs for s in scopes(child) for n in s.body)
    }
    for _ in nodes:
        needed = set(graph.results).union(*(node.reads for node in live))
        needed.update(*(child.results for node in live for child in node.subgraphs))
        live.update(node for node in nodes if needed & set(node.defines))
    entered = [graph, *(child for node in live for child in node.subgraphs)]
    expected = [n for s in scopes(graph) if s in entered for n in s.body if n not in live]
    assert gp.dead_nodes(graph, effects.__contains__) == expected


def dominator_tree(reference, entries):
    reference.add_node("root")
    reference.add_edges_from(("root", node) for node in entries)
    found = nx.immediate_dominators(reference, "root")
    return {node: None if d == "root" else d for node, d in found.items() if node != "root"}


@given(graphs(max_nodes=25, max_depth=1, cycles=True))
def test_dominators(graph):
    forward, backward = digraph(graph), digraph(graph).reverse()
    entries = [n for n in graph.body if not forward.pred[n] or {*uses(n)} & {*graph.arguments}]
    exits = [n for n in graph.body if not backward.pred[n] or {*n.defines} & {*graph.results}]
    assert gp.dominators(graph) == dominator_tree(forward, entries)
    assert gp.post_dominators(graph) == dominator_tree(backward, exits)


@pytest.mark.parametrize("seed", range(20))
def test_dominators_of_tangled_graphs(seed):
    reference = nx.gnm_random_graph(60, 100, seed=seed, directed=True)
    graph = gp.DependencyGraph({node: list(reference[node]) for node in reference}, outputs=[0])
    exits = [0, *(node for node in reference if not reference.pred[node])]
    assert gp.post_dominators(graph) == dominator_tree(reference, exits)


@given(ACYCLIC, st.booleans(), st.data())
def test_memory_profile_matches_a_simulation(graph, free_inputs, data):
    order = gp.topological_order(graph)
    values = [*graph.arguments, *(value for node in order for value in node.defines)]
    size = {value: data.draw(st.sampled_from([1, 10, 100, 1000, 0, 7, None])) for value in values}
    bases = {value: subset(data, node.reads[:2]) for node in order for value in node.defines}
    extra = {node: data.draw(st.integers(0, 50)) for node in order}

    def owners(value):
        return set().union(*map(owners, bases[value])) if bases.get(value) else {value}

    options = {"aliases": lambda value: bases.get(value, ()), "free_inputs": free_inputs}
    profile = gp.memory_profile(graph, size.get, extra=extra.get, **options)
    ranges = gp.live_ranges(graph, **options)
    for step, node in enumerate(order):
        exists = set(graph.arguments).union(*(n.defines for n in order[: step + 1]))
        wanted = set(graph.results).union(node.defines, *map(uses, order[step:]))
        wanted.update(() if free_inputs else graph.arguments)
        alive = set().union(*map(owners, exists & wanted))
        assert alive == {v for v in values if step in ranges[v] and not bases.get(v)}
        sizes = [size[value] for value in alive]
        assert profile.timeline[node] == (None if None in sizes else sum(sizes) + extra[node])
        if node is profile.peak_node:
            assert set(profile.peak_values) == {value for value in alive if size[value] != 0}
    if order:
        timeline = list(profile.timeline.values())
        assert profile.peak_bytes == (None if None in timeline else max(timeline))
        assert bool(profile.unknown) == (profile.peak_bytes is None)


def stays_acyclic(reference, regions):
    leader = {node: region[0] for region in regions for node in region}
    edges = [(leader.get(a, a), leader.get(b, b)) for a, b in reference.edges]
    return nx.is_directed_acyclic_graph(nx.DiGraph([(a, b) for a, b in edges if a != b]))


def check_partition(reference, flow, colour, regions, *, maximal):
    assert sorted(map(str, itertools.chain(*regions))) == sorted(map(str, colour))
    assert stays_acyclic(reference, regions)
    for region in regions:
        assert len({colour[node] for node in region}) == 1
        assert nx.is_weakly_connected(flow.subgraph(region))
        assert all(region.index(a) < region.index(b) for a, b in reference.subgraph(region).edges)
    for a, b in itertools.permutations(regions if maximal else (), 2):
        if colour[a[0]] == colour[b[0]] and any(nx.edge_boundary(flow, a, b)):
            assert not stays_acyclic(reference, [a + b, *(r for r in regions if r not in (a, b))])


@given(graphs(max_nodes=20, max_depth=1, shuffled=True), st.none() | st.integers(1, 4), st.data())
def test_partition(graph, max_size, data):
    colour = {node: data.draw(st.sampled_from("aaab-")) for node in graph.body}
    colour = {node: c for node, c in colour.items() if c != "-"}
    regions = gp.partition(graph, colour.__contains__, key=colour.get, max_size=max_size)
    maximal = max_size is None and not any(node.after for node in graph.body)
    check_partition(digraph(graph), digraph(graph, False), colour, regions, maximal=maximal)
    assert max_size is None or all(len(region) <= max_size for region in regions)


@given(st.randoms(use_true_random=True))
def test_partition_of_larger_graphs_is_maximal(random):
    reach = random.choice([4, 12, 60])
    table = {i: [max(0, i - random.randint(1, reach)) for _ in range(2)] for i in range(1, 60)}
    colour = {i: None for i in range(60) if random.random() < 0.75}
    reference = nx.DiGraph([(a, b) for b in table for a in table[b]])
    regions = gp.partition(gp.DependencyGraph(table), colour.__contains__)
    check_partition(reference, reference, colour, regions, maximal=True)
