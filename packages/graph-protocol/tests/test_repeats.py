import random

import pytest
from hypothesis import given, settings

import graph_protocol as gp
from graph_protocol.testing import graphs


def kind(node):
    return node.partition(" ")[0]


def stack(layers, first="embed", tower=""):
    """Blocks with a residual, three projections that look alike, and one mask for all."""
    needs, x = {"mask": [], f"{first} {tower}": []}, f"{first} {tower}"
    for n in (f"{tower}{n}" for n in range(layers)):
        needs[f"norm {n}"] = [x]
        needs |= {f"dense {part}{n}": [f"norm {n}"] for part in "qkv"}
        needs[f"attend {n}"] = [f"dense q{n}", f"dense k{n}", f"dense v{n}", "mask"]
        needs[f"dense o{n}"] = [f"attend {n}"]
        needs[f"add {n}"], x = [x, f"dense o{n}"], f"add {n}"
    return needs | {f"norm {tower}last": [x], f"dense {tower}head": [f"norm {tower}last"]}


def sizes(groups):
    return [(len(group), len(group[0])) for group in groups]


@pytest.mark.parametrize("layers", [2, 3, 12])
@pytest.mark.parametrize("shuffled", [False, True])
def test_every_layer_is_found_whole_in_any_program_order(layers, shuffled):
    items = list(stack(layers).items())
    if shuffled:
        random.Random(layers).shuffle(items)
    group, *_ = gp.repeated_regions(gp.DependencyGraph(dict(items)), kind)
    assert sizes([group]) == [(layers, 7)]
    for role in zip(*group, strict=True):
        assert len({node.rstrip("0123456789") for node in role}) == 1
    assert all(len({node.split()[1].lstrip("qkvo") for node in region}) == 1 for region in group)


def test_two_kinds_of_block():
    needs, x = stack(3), "dense head"
    for n in range(4):
        needs |= {f"conv {n}": [x], f"relu {n}": [f"conv {n}"]}
        x = f"relu {n}"
    graph = gp.DependencyGraph(needs)
    assert sizes(gp.repeated_regions(graph, kind)) == [(3, 7), (4, 2)]
    assert sizes(gp.repeated_regions(graph, kind, min_size=3)) == [(3, 7)]
    with pytest.raises(ValueError, match="min_size"):
        gp.repeated_regions(graph, kind, min_size=0)


def test_the_order_of_operands_matters():
    needs = {f"{op} {n}": [] for n in range(3) for op in "ab"}
    needs |= {"sub 0": ["a 0", "b 0"], "sub 1": ["b 1", "a 1"], "sub 2": ["a 2", "b 2"]}
    (group,) = gp.repeated_regions(gp.DependencyGraph(needs), kind)
    assert group == [["a 0", "b 0", "sub 0"], ["a 2", "b 2", "sub 2"]]


def test_thousands_of_layers_in_two_towers():
    graph = gp.DependencyGraph(stack(1000) | stack(500, "patch", "t"))
    assert sizes(gp.repeated_regions(graph, kind))[0] == (1500, 7)


def check(graph, label, min_size):
    """The regions are disjoint, match value for value, and can be contracted."""
    groups = gp.repeated_regions(graph, label, min_size=min_size)
    flat = gp.flatten(graph)[graph]
    regions = [tuple(region) for group in groups for region in group]
    home = {node: region for region in regions for node in region}
    assert len(home) == sum(map(len, regions))
    for first, *others in groups:
        for other in others:
            twin = {}
            for a, b in zip(first, other, strict=True):
                assert label(a) == label(b)
                for x, y in zip(flat.reads(a), flat.reads(b), strict=True):
                    assert twin.setdefault(x, y) == y
                assert twin.keys().isdisjoint(flat.defines(a))
                twin |= zip(flat.defines(a), flat.defines(b), strict=True)
            assert len(set(twin.values())) == len(twin)
    needs = {}
    for node, earlier in gp.dependencies(graph).items():
        own = home.get(node, node)
        needs.setdefault(own, set()).update({home.get(x, x) for x in earlier} - {own})
    assert gp.find_cycle(gp.DependencyGraph(needs)) is None
    return groups


@settings(max_examples=40)
@given(graphs(shuffled=True))
def test_regions_are_sound_with_captures_and_ordering_edges(graph):
    check(graph, lambda node: len(list(graph.defines(node))), 1)


def test_regions_are_sound_in_tangled_graphs():
    largest = 0
    for chance in map(random.Random, range(40)):
        needs = {n: chance.choices(range(n)[-6:], k=min(n, 1 + n % 2)) for n in range(80)}
        groups = check(gp.DependencyGraph(needs), lambda node: node % 2, 3)
        largest = max([largest, *(len(group[0]) for group in groups)])
    assert largest >= 5
