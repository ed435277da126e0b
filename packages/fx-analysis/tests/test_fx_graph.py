"""Operands, cycles, effects, dead code and order."""

import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fx_analysis as fa
import graph_protocol as gp
from fx_programs import TRACERS, calls, names, opaque

aten = torch.ops.aten


def chain(length):
    graph = fx.Graph()
    nodes = [graph.placeholder("x")]
    for _ in range(length):
        nodes.append(graph.call_function(operator.neg, (nodes[-1],)))
    graph.output(nodes[-1])
    return graph, nodes


def test_flat_args():
    graph = fx.Graph()
    a, b, c, d, e = map(graph.placeholder, "abcde")
    node = graph.call_function(print, (b, [1, (a, slice(c, None, b))]), {"key": {"deep": [d]}})
    assert fa.flat_args(node) == [b, a, c, b, d]
    assert fa.flat_args(node, {node: [e, a], a: [b]}) == [b, a, c, b, d, e, a]
    assert fa.unique_flat_args(node, {node: [e, a]}) == [b, a, c, d, e]
    assert fa.flat_args(a, {node: [e]}) == []


def test_a_cycle_behind_a_long_tail_is_only_its_own_nodes():
    graph, nodes = chain(10_002)
    assert fa.find_cycle(graph) is None
    assert fa.find_cycle(graph, {nodes[1]: [nodes[2]]}) == nodes[1:3]
    nodes[-2].args = (nodes[-1],)
    assert fa.find_cycle(graph) == nodes[-2:]


def test_extra_dependencies_may_name_any_node():
    graph, (x, neg) = chain(1)
    output = graph.output_node()
    assert fa.find_cycle(graph, {x: [output]}) == [x, neg, output]
    assert fa.find_cycle(graph, {neg: [neg]}) == [neg]
    with pytest.raises(gp.CycleError, match="x -> neg -> x"):
        fa.sort(graph, {x: [neg]})


def describe(node):
    found = fa.effects(node)
    if found.unknown:
        return "unknown"
    flags = [flag for flag in ("writes_state", "random", "observable") if getattr(found, flag)]
    views = [node for node in found.aliases if node not in found.writes]
    return " ".join([*(f"{n}!" for n in found.writes), *names(views), *flags])


@torch.library.custom_op("fx_tests::fill_second", mutates_args=["b"])
def fill_second(a: torch.Tensor, b: torch.Tensor) -> None:
    b.copy_(a)


# `x!` is written, and a bare `x` may be aliased.
CALLS = [
    (lambda x, y: x + y, ""),
    (lambda x, y: x.sort(), ""),
    (lambda x, y: x.size(0), ""),
    (lambda x, y: torch.special.erf(x), ""),
    (lambda x, y: F.layer_norm(x, (2,), y), ""),
    (lambda x, y: F.interpolate(x, 2), ""),
    (lambda x, y: x.view_as(y), "x"),
    (lambda x, y: x[y], "x"),
    (lambda x, y: x.half(), "x"),
    (lambda x, y: torch.transpose(input=x, dim0=0, dim1=1), "x"),
    (lambda x, y: torch.split(x, 1), "x"),
    (lambda x, y: x.new(y), "x y"),
    (lambda x, y: x.resize(4), "x"),
    (lambda x, y: x.resize_as(y), "x y"),
    (lambda x, y: aten.index.Tensor(x, [y]), ""),
    (lambda x, y: aten.sparse_coo_tensor.indices(x, y), "x y"),
    (lambda x, y: x.chunk(2) + y.unbind()[1:], "chunk getitem"),
    (lambda x, y: x.chunk(2) * 2 + (y,), "mul y"),
    (lambda x, y: x.add_(y), "x!"),
    (lambda x, y: x.set_(y), "x! y"),
    (lambda x, y: torch.relu_(x), "x!"),
    (lambda x, y: F.silu(x, True), "x!"),
    (lambda x, y: torch.add(x, 1, out=y), "y!"),
    (lambda x, y: torch.max(x, 0, out=(x, y)), "x! y!"),
    (lambda x, y: aten.max(x, 0, max=x, max_values=y), "x! y!"),
    (lambda x, y: aten.sin.out(x, out=y), "y!"),
    (lambda x, y: aten._foreach_add_.Scalar([x, y], 1), "x! y!"),
    (lambda x, y: torch.ops.fx_tests.fill_second.default(x, y), "y!"),
    (lambda x, y: F.batch_norm(x, y, y, training=True), "y!"),
    (lambda x, y: F.batch_norm(x, y, y), ""),
    (lambda x, y: F.embedding(x, y, max_norm=1.0), "y!"),
    (lambda x, y: x.normal_(), "x! random"),
    (lambda x, y: torch.multinomial(x, 1), "random"),
    (lambda x, y: F.dropout2d(x), "x random"),
    (lambda x, y: aten.dropout.default(x, 0.5, False), "x"),
    (lambda x, y: F.scaled_dot_product_attention(x, y, y), ""),
    (lambda x, y: F.scaled_dot_product_attention(x, y, y, dropout_p=0.1), "random"),
    (lambda x, y: aten._assert_async.msg(x, "no"), "observable"),
    (lambda x, y: x.no_such_method(), "unknown"),
    (lambda x, y: x.backward(), "unknown"),
]


@pytest.mark.parametrize(("function", "expected"), CALLS)
def test_effects_of_calls(function, expected):
    assert describe(calls(fx.symbolic_trace(function).graph)[-1]) == expected


@pytest.mark.filterwarnings("ignore")
def test_effects_name_every_operand_that_a_method_returns_or_writes():
    """Eager torch is the oracle, for each method of a tensor and a few kinds of argument."""
    methods = [n for n in dir(torch.Tensor) if n[0] != "_" and callable(getattr(torch.Tensor, n))]
    shared = set()
    for name, rest in itertools.product(methods, [(), ("y",), (0,), (2, 2), (torch.float32,)]):
        graph = fx.Graph()
        nodes = {key: graph.placeholder(key) for key in "xy"}
        found = fa.effects(graph.call_method(name, tuple(nodes.get(a, a) for a in ("x", *rest))))
        if found.unknown:
            continue
        tensors = {key: torch.ones(2, 2) for key in "xy"}
        try:
            result = getattr(tensors["x"], name)(*(tensors.get(a, a) for a in rest))
        except Exception:
            continue
        results = result if isinstance(result, tuple) else [result]
        dense = [r for r in results if getattr(r, "layout", 0) == torch.strided]
        for key, tensor in tensors.items():
            assert not tensor._version or nodes[key] in found.writes, name
            if any(r.untyped_storage() is tensor.untyped_storage() for r in dense):
                shared.add(name)
                assert nodes[key] in found.aliases, name
    assert shared >= {"new", "view", "float", "unbind"}


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Linear(1, 1), ""),
        (nn.ReLU(inplace=True), "x!"),
        (nn.Flatten(), "x"),
        (nn.Dropout(), "x random"),
        (nn.Dropout().eval(), "x"),
        (nn.LSTM(1, 1, 2, dropout=0.5), "random"),
        (nn.TransformerEncoderLayer(2, 1, 2), "random"),
        (nn.TransformerEncoderLayer(2, 1, 2).eval(), ""),
        (nn.BatchNorm1d(1), "writes_state"),
        (nn.BatchNorm1d(1).eval(), ""),
        (fx.symbolic_trace(lambda x: x.clone().mul_(2)), ""),
        (fx.symbolic_trace(lambda x: x.t().mul_(2)), "x!"),
        (hooked(), "unknown"),
        (type("ReLU", (nn.ReLU,), {})(), "unknown"),
    ],
)
def test_effects_of_modules(layer, expected):
    graph = fx.Graph()
    node = graph.call_module("layer", (graph.placeholder("x"),))
    assert describe(node) == "unknown"
    fx.GraphModule({"layer": layer}, graph)
    assert describe(node) == expected


def test_a_namesake_of_a_torch_function_is_unknown():
    def relu(x):
        return opaque(x)

    graph, (x,) = chain(0)
    assert describe(graph.call_function(relu, (x,))) == "unknown"


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_write_to_an_input_is_live(tracer):
    def program(x):
        x.mul_(0)
        return x

    assert fa.dead_nodes(TRACERS[tracer](program, torch.ones(2))) == []


def test_dead_nodes():
    def program(x):
        x.sin().cos()
        x.clone().add_(1)
        torch.rand_like(x)
        kept, late = x.exp(), x.tanh()
        kept.t().mul_(2)
        result = late.neg()
        late.zero_()
        return kept, result

    dead = fa.dead_nodes(fx.symbolic_trace(program))
    assert names(dead) == ["sin", "cos", "clone", "add_", "zero_"]


def test_sorting_keeps_a_read_ahead_of_a_write():
    def program(x):
        before = x + 1
        x.mul_(2)
        return before

    module = fx.symbolic_trace(program)
    x, add, _, output = module.graph.nodes
    with module.graph.inserting_before(output):
        add.args = (x, module.graph.call_function(torch.ones, (1,)))
    fa.sort(module)
    assert names(module.graph.nodes) == ["x", "ones", "add", "mul_", "output"]
    assert module(torch.ones(1)).item() == 2


def test_sorting_lets_data_flow_overrule_the_program_order():
    module = fx.symbolic_trace(lambda x: x.add_(1).neg())
    x, add, neg, output = module.graph.nodes
    output.append(add)
    assert fa.topological_order(module) == [x, add, neg, output]


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="not Linear"):
        fa.find_cycle(nn.Linear(1, 1))
