"""Tracers, and random programs with views, writes and random draws."""

import operator

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, *inputs):
    return torch.export.export(Function(function), tuple(x.clone() for x in inputs))


def dynamo(function, *inputs, **options):
    graphs = []

    def backend(module, _):
        graphs.append(module)
        return module

    torch.compiler.reset()
    torch.compile(function, backend=backend, fullgraph=True, **options)(*inputs)
    return graphs[0]


TRACERS = {
    "symbolic_trace": lambda f, *inputs: fx.symbolic_trace(f),
    "make_fx": lambda f, *inputs: make_fx(f)(*(x.clone() for x in inputs)),
    "dynamo": lambda f, *inputs: dynamo(f, *(x.clone() for x in inputs)),
    "export": lambda f, *inputs: export(f, *inputs).module(),
}


def calls(graph):
    return [node for node in graph.nodes if node.op.startswith("call")]


def is_add(node):
    return node.target in (operator.add, torch.ops.aten.add.Tensor)


def names(nodes):
    return [node.name for node in nodes]


def opaque(x):
    """A function that the analyses know nothing about."""
    return x.sub_(torch.rand(()))


aten = torch.ops.aten

# Each step maps two 2x2 tensors to another.
STEPS = {
    "add": lambda g, a, b: g.call_function(operator.add, (a, b)),
    "mul": lambda g, a, b: g.call_function(aten.mul.Tensor, (a, b)),
    "sin": lambda g, a, b: g.call_method("sin", (a,)),
    "linear": lambda g, a, b: g.call_module("linear", (a,)),
    "transpose": lambda g, a, b: g.call_function(aten.t.default, (a,)),
    "T": lambda g, a, b: g.call_function(getattr, (a, "T")),
    "slice": lambda g, a, b: g.call_function(operator.getitem, (a, slice(None))),
    "chunk": lambda g, a, b: g.call_function(operator.getitem, (g.call_method("chunk", (a, 1)), 0)),
    "contiguous": lambda g, a, b: g.call_method("contiguous", (a,)),
    "float": lambda g, a, b: g.call_method("float", (a,)),
    "type_as": lambda g, a, b: g.call_function(aten.type_as.default, (a, b)),
    "idle dropout": lambda g, a, b: g.call_function(F.dropout, (a,), {"training": False}),
    "identity": lambda g, a, b: g.call_module("identity", (a,)),
    "weight": lambda g, a, b: g.get_attr("linear.weight"),
    "mul_": lambda g, a, b: g.call_method("mul_", (a, -1.5)),
    "add_": lambda g, a, b: g.call_function(aten.add_.Tensor, (a, 1)),
    "iadd": lambda g, a, b: g.call_function(operator.iadd, (a, 2)),
    "setitem": lambda g, a, b: g.call_function(operator.setitem, (a, 0, 3)) and b,
    "out": lambda g, a, b: g.call_function(torch.cos, (g.call_method("clone", (b,)),), {"out": a}),
    "relu_": lambda g, a, b: g.call_function(F.relu, (a,), {"inplace": True}),
    "relu layer": lambda g, a, b: g.call_module("relu", (a,)),
    "norm layer": lambda g, a, b: g.call_module("norm", (a,)),
    "rand": lambda g, a, b: g.call_function(torch.rand_like, (a,)),
    "randn": lambda g, a, b: g.call_function(aten.randn.default, ([2, 2],)),
    "uniform_": lambda g, a, b: g.call_method("uniform_", (a,)),
    "dropout layer": lambda g, a, b: g.call_module("dropout", (a,)),
    "opaque": lambda g, a, b: g.call_function(opaque, (a,)),
}


@st.composite
def programs(draw):
    root = nn.ModuleDict(
        {
            "linear": nn.Linear(2, 2).requires_grad_(False),
            "identity": nn.Identity(),
            "relu": nn.ReLU(inplace=True),
            "norm": nn.BatchNorm1d(2, affine=False),
            "dropout": nn.Dropout(),
        }
    )
    graph = fx.Graph()
    values = [graph.placeholder("x"), graph.placeholder("y")]
    random = draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 25))):
        step = random.choice(["add", "mul", "sin"] if random.random() < 0.4 else list(STEPS))
        values.append(STEPS[step](graph, random.choice(values), random.choice(values)))
    graph.output(tuple(random.choices(values, k=3)))
    return fx.GraphModule(root, graph)


def behaviour(module, state, *, same_input=False):
    """Run `module` from fixed inputs and `state`, and return all that a caller could see."""
    for tensor in state:
        tensor.copy_(torch.linspace(1, 2, tensor.numel()).view(tensor.shape))
    torch.manual_seed(0)
    x = torch.randn(2, 2)
    y = x.t() if same_input else torch.randn(2, 2)
    return [tensor.clone() for tensor in (*module(x, y), x, y, *state, torch.rand(1))]
