"""Devices, and the lints."""

import operator

import pytest
import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import fx_analysis as fa
from fx_programs import export, names
from graph_protocol import InputError

MODE = FakeTensorMode()


def fake(device, *shape):
    return FakeTensor(MODE, torch.empty(shape, device="meta"), torch.device(device))


def traced(function, *values, key="val"):
    module = fx.symbolic_trace(function)
    for node, value in zip(module.graph.nodes, values, strict=False):
        node.meta[key] = value
    return module


def found(graph):
    return [(finding.code, finding.location) for finding in fa.check(graph)]


def test_the_cpu_is_the_default():
    assert fa.device_type(None) == "cpu"
    assert fa.device_type(fx.Graph()) == "cpu"
    assert fa.device_type(traced(lambda x: x.to(torch.half).cpu(), torch.ones(1)).graph) == "cpu"
    assert fa.device_type(traced(lambda x: x["cuda"].type("torch.FloatTensor")).graph) == "cpu"


@pytest.mark.parametrize("key", ["val", "example_value"])
@pytest.mark.parametrize("first", [ShapeEnv().create_unbacked_symint(), None, torch.tensor(1.0)])
def test_an_accelerator_input_after_another(first, key):
    module = traced(lambda a, b: b * a, first, [fake("cuda:0", 2)], key=key)
    assert fa.device_type(module.graph) == "cuda"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.to("cuda:0"), "cuda"),
        (lambda x: x.to(device="cuda"), "cuda"),
        (lambda x: x.to(torch.device("xpu", 1), torch.half), "xpu"),
        (lambda x: x.relu().cuda(), "cuda"),
        (lambda x: x.cuda(1).cpu(), "cuda"),
        (lambda x: x.xpu(), "xpu"),
        (lambda x: x.type("torch.cuda.FloatTensor"), "cuda"),
        (lambda x: torch.ones(x.shape, device="cuda"), "cuda"),
        (lambda x: x.to("meta").to("mps"), "mps"),
        (lambda x: x.to("meta"), "meta"),
    ],
)
def test_devices_without_metadata(function, expected):
    assert fa.device_type(traced(function).graph) == expected


def test_a_factory_a_weight_and_a_nested_graph():
    graph = fx.Graph()
    graph.call_function(torch.ones, (3,), {"device": "cuda"})
    assert fa.device_type(graph) == "cuda"

    layers = nn.Sequential(nn.Linear(1, 1))
    layers[0].weight = nn.Parameter(fake("cuda:0", 1, 1), requires_grad=False)
    assert fa.device_type(fx.symbolic_trace(layers).graph) == "cuda"

    inner = traced(lambda x: x.cuda().cpu())
    outer = fa.outline(inner, fa.partition(inner, lambda node: True))
    assert fa.device_type(outer.graph) == "cuda"
    assert [move.node.name for move in fa.transfers(outer)] == ["cpu"]


def test_each_node_and_each_transfer():
    def program(x, y):
        a = x.cuda(0).relu().to(x.dtype)
        b = a.to("cuda:1").to("cuda")
        return b.to(x.device), y.sin(), a.size(0), x.copy_(a)

    module = traced(program, torch.ones(2))
    assert {node.name: str(d) for node, d in fa.devices(module).items() if d} == {
        **dict.fromkeys(["x", "to_3", "copy_"], "cpu"),
        **dict.fromkeys(["cuda", "relu", "to"], "cuda:0"),
        "to_1": "cuda:1",
        "to_2": "cuda",
    }
    assert [f"{m.value}: {m.source} -> {m.target}" for m in fa.transfers(module)] == [
        "x: cpu -> cuda:0",
        "to: cuda:0 -> cuda:1",
        "to_2: cuda -> cpu",
        "to: cuda:0 -> cpu",
    ]


def test_mixed_devices():
    gpu, cpu = fake("cuda:0", 2), torch.ones(2)
    (finding,) = fa.check(traced(lambda x, y: x.relu() + y, gpu, cpu))
    assert (finding.severity, finding.code, finding.location) == ("error", "mixed-devices", "add")
    assert finding.message == "relu is on cuda:0, but y is on cpu"
    assert found(traced(lambda x, y: torch.cat([x, y]), gpu, fake("cuda:1", 2)))
    assert not found(traced(lambda x, y: x + y, gpu, torch.tensor(1.0)))
    assert not found(traced(lambda x, y: (x[y], y.to(x), x.view_as(y)), gpu, cpu.long()))


@pytest.mark.parametrize(
    ("function", "waits"),
    [
        (lambda x, mask: x.sum().item(), ["item"]),
        (lambda x, mask: x.tolist(), ["tolist"]),
        (lambda x, mask: x.cpu(), ["cpu"]),
        (lambda x, mask: x.nonzero(), ["nonzero"]),
        (lambda x, mask: x[mask], ["getitem"]),
        (lambda x, mask: torch.where(mask), ["where"]),
        (lambda x, mask: torch.equal(x, x), ["equal"]),
        (lambda x, mask: x.repeat_interleave(x), ["repeat_interleave"]),
        (lambda x, mask: x.repeat_interleave(2), []),
        (lambda x, mask: torch.where(x > 0, x, 0)[0], []),
        (lambda x, mask: x.to("cpu", non_blocking=True), []),
        (lambda x, mask: x.to("cpu", torch.half, True), []),
    ],
)
def test_host_synchronisation(function, waits):
    module = traced(function, fake("cuda:0", 2), torch.ones(2, dtype=torch.bool))
    assert found(module) == [("host-sync", name) for name in waits]


def test_one_finding_for_each_dead_end():
    findings = fa.check(traced(lambda x: (x.sin().cos().tan(), x.exp(), x.max(0)[1], x)[-1]))
    assert [(finding.location, finding.message) for finding in findings] == [
        ("tan", "nothing needs this result, or the 2 nodes leading to it"),
        ("exp", "nothing needs this result"),
        ("max_1", "nothing needs this result"),
    ]


def test_broken_graphs():
    module = traced(lambda x: x.sin().cos())
    x, sin, cos, _ = module.graph.nodes
    assert found(module) == []
    cos.append(sin)
    assert found(module) == [("use-before-definition", "cos")]
    assert names(fa.analyze(module, torch.ones(1)).nodes) == ["sin", "cos"]
    sin.args = (cos,)
    assert found(module) == [("cycle", "cos"), ("use-before-definition", "cos")]
    with pytest.raises(InputError, match="cos -> sin -> cos"):
        fa.analyze(module, torch.ones(1))
    x.append(sin)
    sin.args = (fx.Graph().placeholder("stranger"),)
    assert found(module) == [("undefined-name", "sin")]


def test_findings_in_a_nested_graph_give_their_path():
    program = export(lambda x: torch.cond(x.any(), torch.sin, torch.cos, (x,)), torch.ones(2))
    body = program.graph_module.true_graph_0.graph
    with body.inserting_before(body.output_node()):
        body.call_function(operator.neg, (next(iter(body.nodes)),))
    assert found(program) == [("dead-node", "true_graph_0/neg"), ("host-sync", "cond")]
