import copy

import onnx_ir as ir
import onnx_ir.analysis
import pytest

import onnx_analysis as oa
import onnx_samples as samples
from graph_protocol.testing import check_conformance

NESTED = """
g (bool c, float[2] x) => (float[2] y) {
  a = Relu(x)
  y = If(c) <else_branch = e () => (float[2] o) { o = Neg(x) },
             then_branch = t () => (float[2] p) {
    b = Abs(x)
    p = If(c) <then_branch = tt () => (float[2] a) {},
               else_branch = te () => (float[2] q) { q = Sum(b, a, x) }>
  }>
}"""


def named(root):
    usage = oa.analyze_implicit_usage(root)
    return {graph.name: [value.name for value in values] for graph, values in usage.items()}


def test_public_names():
    assert sorted(oa.__all__) == [
        *("OnnxGraph", "analyze", "analyze_implicit_usage", "check", "extract"),
        *("load", "repair", "save", "specialize"),
    ]
    assert all(callable(getattr(oa, name)) for name in oa.__all__)


@pytest.mark.parametrize("text", [samples.CAPTURES, samples.LOOP_MATMUL, NESTED])
def test_adapter_conforms(text):
    graph = samples.model(text).graph
    check_conformance(lambda: oa.OnnxGraph(graph))


def test_captures_come_in_order_of_first_use():
    assert named(samples.model(samples.CAPTURES).graph) == {"t": ["a", "w"], "e": ["x"]}
    assert named(samples.model(NESTED).graph) == {
        "e": ["x"],
        "t": ["x", "c", "a"],
        "tt": ["a"],
        "te": ["b", "a", "x"],
    }


def test_drop_in_for_onnx_ir():
    graph = samples.model(samples.CAPTURES).graph
    usage = oa.analyze_implicit_usage(graph)
    assert usage == onnx_ir.analysis.analyze_implicit_usage(graph)
    values = copy.copy(next(iter(usage.values())))
    values.add(graph.inputs[0])
    values.discard(graph.initializers["w"])
    assert isinstance(values, set)
    assert [value.name for value in values] == ["a", "c"]


@pytest.mark.parametrize("load", [oa.load, ir.from_proto])
def test_returning_an_outer_value_captures_that_very_value(load):
    graph = load(samples.parse(samples.RETURNS_OUTER_VALUE)).graph
    branch = graph[1].attributes["then_branch"].value
    assert oa.analyze_implicit_usage(graph)[branch] == {graph[0].outputs[0]}


def test_subgraph_as_root():
    graph = samples.model(NESTED).graph
    branch = graph[1].attributes["then_branch"].value
    assert named(branch) == {"tt": ["a"], "te": ["b", "a", "x"]}
    assert next(iter(oa.analyze_implicit_usage(branch).values())) == {graph[0].outputs[0]}


def test_view_as_root():
    graph = samples.model(samples.CAPTURES).graph
    view = ir.GraphView([graph.inputs[0]], graph[1].outputs, nodes=[graph[1]])
    assert named(view) == {"t": ["a", "w"], "e": ["x"]}


def test_functions_and_references():
    model = samples.model(samples.GRAPH_BY_REFERENCE)
    assert named(model.graph) == {"t": []}
    assert named(*model.functions.values()) == {}

    body = "y = If(c) <then_branch = t () => (p) { p = Neg(x) }, else_branch: graph = @b>"
    text = f"g () => () {{}} {samples.FUNCTION} F <b> (c, x) => (y) {{ {body} }}"
    assert named(*samples.model(text).functions.values()) == {"t": ["x"]}


def test_depth_is_not_limited_by_the_stack():
    x = ir.val("x")
    graph = ir.Graph([], [], nodes=[ir.node("Neg", [x])])
    for _ in range(3000):
        graph = ir.Graph([], [], nodes=[ir.node("Hold", [], {"body": graph})])
    assert list(oa.analyze_implicit_usage(graph).values()) == [{x}] * 3000
    with pytest.raises(ValueError, match="more than 100 deep"):
        oa.check(ir.Model(graph, ir_version=10))
