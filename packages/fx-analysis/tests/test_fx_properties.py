"""No transformation changes results, inputs, module state or the random stream."""

import copy
from itertools import pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fx_analysis as fa
import graph_protocol as gp
from fx_programs import behaviour, calls, programs
from graph_protocol.testing import check_conformance

# An example takes milliseconds, and most faults need one particular trio of steps.
many = settings(max_examples=3 * settings().max_examples)
randoms = st.randoms(use_true_random=True)


def assert_preserves(module, transform, same_input):
    state = list(module.state_dict().values())
    expected = behaviour(module, state, same_input=same_input)
    actual = behaviour(transform(), state, same_input=same_input)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@many
@given(programs(), randoms, st.booleans())
def test_outlining_any_partition(module, random, same_input):
    def outlined():
        result = module
        for _ in range(2):
            regions = fa.partition(result.graph, lambda node: random.random() < 0.7)
            result = fa.outline(result, regions)
            result.graph.lint()
            check_conformance(lambda result=result: fa.FxGraph(result))
        return result

    assert_preserves(module, outlined, same_input)


@many
@given(programs(), randoms, st.booleans())
def test_sorting_under_any_legal_extra_dependencies(module, random, same_input):
    def reordered():
        assert fa.topological_order(module.graph) == list(module.graph.nodes)
        before = gp.dependencies(fa.FxGraph(module))
        shuffled = {node: before[node] for node in random.sample(list(before), len(before))}
        wanted = gp.topological_order(gp.DependencyGraph(shuffled))
        fa.sort(module, {b: [a] for a, b in pairwise(wanted)})
        assert calls(module.graph) == wanted
        module.graph.lint()
        return module

    assert_preserves(module, reordered, same_input)


@many
@given(programs(), st.booleans())
def test_erasing_dead_nodes(module, same_input):
    def pruned():
        for node in reversed(fa.dead_nodes(module.graph)):
            module.graph.erase_node(node)
        module.recompile()
        return module

    assert_preserves(module, pruned, same_input)


@given(programs())
def test_analysis_accounts_for_every_byte_and_touches_nothing(module):
    state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    report = fa.analyze(module, (torch.ones(2, 2), torch.ones(2, 2)))
    torch.testing.assert_close((module.state_dict(), torch.get_rng_state()), state)
    assert report.macs == 8 * sum(node.target == "linear" for node in module.graph.nodes)
    assert report.peak_bytes == sum(tensor.nbytes for tensor in report.peak_tensors)
    assert report.peak_bytes == max((node.live_bytes for node in report.nodes), default=32)
