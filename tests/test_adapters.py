"""Every adapter keeps the core's contract, and one algorithm gives the same answer through each."""

import onnx
import pytest
import torch
from torch import nn

import fx_analysis as fa
import graph_protocol as gp
import onnx_analysis as oa
from gpu_vectorize._internal import expand, ir, parse_source, translate, vjp
from graph_protocol.testing import check_conformance

# In each IR: a loop whose body branches, and whose branches read `x` from two scopes away.
PYTHON = """
def f(x):
    total = x * x
    while total < 100:
        if total > x:
            total = total + np.sin(x)
        else:
            total = total * np.cos(x)
    return total
"""
ONNX = """
<ir_version: 9, opset_import: ["": 18]>
f (float x) => (float result) <float limit = {100}> {
    start = Mul(x, x)
    first = Less(start, limit)
    result = Loop("", first, start)
    <body = body (int64 i, bool go, float total) => (bool more, float next) {
        above = Greater(total, x)
        next = If(above) <
            then_branch = yes () => (float sum) { sine = Sin(x) sum = Add(total, sine) },
            else_branch = no () => (float scaled) { cosine = Cos(x) scaled = Mul(total, cosine) }
        >
        more = Less(next, limit)
    }>
}
"""


class Torch(nn.Module):
    def forward(self, x):
        def body(total):
            return (torch.cond(total > x, lambda: total + x.sin(), lambda: total * x.cos()),)

        return torch.while_loop(lambda total: total < 100, body, (x * x,))[0]


def kernel():
    return translate(parse_source(PYTHON), [ir.f32]).kernel


def fx_adapter():
    program = torch.export.export(Torch(), (torch.tensor(2.0),))
    return lambda: fa.FxGraph(program)


def onnx_adapter():
    model = oa.load(onnx.parser.parse_model(ONNX))
    return lambda: oa.OnnxGraph(model.graph)


def kernel_adapter(transform=lambda kernel: kernel):
    transformed = transform(kernel())
    return lambda: transformed


def table_adapter():
    calls = {"main": ["even"], "even": ["odd"], "odd": ["even"], "unused": ["odd"]}
    return lambda: gp.DependencyGraph(calls, outputs=["main"])


PROGRAMS = {"fx": fx_adapter, "onnx": onnx_adapter, "kernel": kernel_adapter}
ADAPTERS = {
    **PROGRAMS,
    "kernel with inlined math": lambda: kernel_adapter(lambda kernel: expand(kernel, fma=True)),
    "kernel of the gradient": lambda: kernel_adapter(lambda kernel: vjp(kernel, [0])),
    "dependency table": table_adapter,
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_conforms(name):
    check_conformance(ADAPTERS[name]())


def depth(graph):
    inner = [depth(body) for node in graph.nodes() for body in graph.subgraphs(node)]
    return 1 + max(inner, default=0)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_core_sees_one_program_in_every_ir(name):
    graph = PROGRAMS[name]()()
    assert depth(graph) == 3
    assert gp.dead_nodes(graph) == []
    for scope in gp.walk(graph):
        assert gp.topological_order(scope) == list(scope.nodes())
